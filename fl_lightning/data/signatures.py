"""Knowing an image again by its values, on any device."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_lightning._base.seeding import generator
from fl_lightning._base.transfer import to_device

SIGNATURE = np.dtype("V16")


def signatures(images: Tensor) -> NDArray:
    """One for each float32 image of a batch, however that lies in memory.

    It is two sums of the values' bits under random factors, modulo 2**64. Images that differ share
    it by a chance of 2**-66 at most. Whole numbers add up alike in any order.
    """
    bits = images.detach().permute(0, 2, 3, 1).flatten(1).view(torch.int32).long()
    sums = [(bits * factors).sum(1) for factors in _factors(bits.shape[1], bits.device)]
    return torch.stack(sums, 1).cpu().numpy().view(SIGNATURE)[:, 0]


class Index:
    """Finds images among some that are known. Of identical ones, it finds the first."""

    def __init__(self, known: NDArray) -> None:
        self._sorted, self._positions = np.unique(known, return_index=True)

    def positions(self, images: Tensor) -> NDArray | None:
        """None unless all are there."""
        wanted = signatures(images)
        places = np.searchsorted(self._sorted, wanted).clip(max=len(self._sorted) - 1)
        return self._positions[places] if np.array_equal(self._sorted[places], wanted) else None


@lru_cache(maxsize=1)
def _factors(count: int, device: torch.device) -> Tensor:
    drawn = generator("signatures").bit_generator.random_raw((2, count))
    return to_device(np.asarray(drawn).view(np.int64), device)
