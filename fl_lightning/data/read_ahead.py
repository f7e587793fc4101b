"""Reading the next batch's pixels for a GPU, while the present batch is in use."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from threading import Thread

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def read_ahead(pixels: NDArray, batches: Sequence[NDArray]) -> Iterator[Tensor]:
    """The rows of each batch, in pinned memory. There is at least one batch."""
    reading = _Reading(pixels, batches[0])
    try:
        for rows in batches[1:]:
            ready, reading = reading.result(), _Reading(pixels, rows)
            yield ready
        yield reading.result()
    finally:
        reading.join()


class _Reading(Thread):
    """It ends with its one batch, so a loop that an error has left open keeps no thread.

    It calls nothing of CUDA, which would use the first GPU, and could spoil a graph's capture.
    """

    def __init__(self, pixels: NDArray, rows: NDArray) -> None:
        super().__init__(name="read-ahead", daemon=True)
        dtype = torch.uint16 if pixels.itemsize == 2 else torch.uint8
        self._pinned = torch.empty(len(rows), *pixels.shape[1:], dtype=dtype, pin_memory=True)
        self._pixels, self._rows, self._into = pixels, rows, self._pinned.numpy()
        self._outcome: Future[Tensor] = Future()
        self.start()

    def run(self) -> None:
        try:
            # NumPy lets go of the GIL. To check the rows, it would copy them twice.
            np.take(self._pixels, self._rows, axis=0, out=self._into, mode="clip")
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(self._pinned)

    def result(self) -> Tensor:
        self.join()
        return self._outcome.result()
