"""Collections of images that have not been decoded yet."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fl_lightning.data.decoding import Shape, decode_array, decode_file, shape_of_file
from fl_lightning.errors import InputError, listing, require
from fl_lightning.runtime.cluster import available_cores

Result = TypeVar("Result")

FILES_PER_TASK = 16
MAX_THREADS = 16


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def version(self) -> str:
        """Text that changes whenever the pixels may have, and is cheap to compute."""

    @abstractmethod
    def shapes(self) -> Iterator[Shape]: ...

    @abstractmethod
    def decode(self, shape: Shape) -> Iterator[NDArray]:
        """Each image as uint8, in height, width and channel order."""


class FileImages(Images):
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def version(self) -> str:
        return version_of_files(self.paths)

    def shapes(self) -> Iterator[Shape]:
        return self._map(shape_of_file)

    def decode(self, shape: Shape) -> Iterator[NDArray]:
        return self._map(partial(decode_file, shape=shape))

    def _map(self, read: Callable[[Path], Result]) -> Iterator[Result]:
        """Read in threads, a window at a time to bound memory, and name every bad file at once."""
        problems: list[str] = []

        def read_some(start: int) -> list[Result]:
            results = []
            for path in self.paths[start : start + FILES_PER_TASK]:
                try:
                    results.append(read(path))
                except InputError as error:
                    problems.append(str(error))
            return results

        threads = min(available_cores(), MAX_THREADS)
        starts = range(0, len(self), FILES_PER_TASK)
        with ThreadPoolExecutor(threads) as pool:
            for window in range(0, len(starts), 4 * threads):
                for results in pool.map(read_some, starts[window : window + 4 * threads]):
                    yield from results
        require(not problems, f"unreadable images: {listing(sorted(problems), 10, '; ')}")


class ArrayImages(Images):
    """Images in arrays, which are loaded only if the cache lacks them."""

    def __init__(self, load: Callable[[], Sequence[NDArray]], count: int, version: str) -> None:
        self._load, self._count, self._version = load, count, version

    def __len__(self) -> int:
        return self._count

    def version(self) -> str:
        return self._version

    def shapes(self) -> Iterator[Shape]:
        for array in self._arrays:
            count, height, width, channels = array.shape
            yield from [(channels, height, width)] * count

    def decode(self, shape: Shape) -> Iterator[NDArray]:
        return (decode_array(pixels, shape) for array in self._arrays for pixels in array)

    @cached_property
    def _arrays(self) -> list[NDArray]:
        arrays = [array[..., None] if array.ndim == 3 else array for array in self._load()]
        for array in arrays:
            require(
                array.dtype == np.uint8 and array.ndim == 4 and array.shape[3] in (1, 3),
                "images must be uint8, of shape (N, H, W) or (N, H, W, 3), "
                f"not {array.dtype} of shape {array.shape}",
            )
        found = sum(len(array) for array in arrays)
        require(found == self._count, f"the source has {found} images, {self._count} labels")
        return arrays


def as_images(images: Sequence[Path] | NDArray | Images) -> Images:
    if isinstance(images, Images):
        return images
    if isinstance(images, np.ndarray):
        digest = hashlib.sha256(images.tobytes()).hexdigest()
        return ArrayImages(lambda: [images], len(images), f"{images.shape} {digest}")
    return FileImages([Path(path) for path in images])


def version_of_files(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            stat = path.stat()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        # The change time also reveals edits by tools that put the modification time back.
        digest.update(repr((str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    return digest.hexdigest()
