"""Collections of images that have not been decoded yet."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fl_lightning.data.decoding import (
    Header,
    Preprocessing,
    UnreadableError,
    Window,
    decode_file,
    survey_file,
)
from fl_lightning.data.decoding.pixels import Scan, conform
from fl_lightning.errors import InputError, require
from fl_lightning.runtime.cluster import available_cores

Result = TypeVar("Result")

FILES_PER_TASK = 16
MAX_THREADS = 16


class Images(ABC):
    """`survey` and `decode` yield something for each image: for a bad one, what is wrong."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def version(self) -> str:
        """Text that changes whenever the pixels may have, and is cheap to compute."""

    @abstractmethod
    def survey(self, window: Window | None) -> Iterator[Header | str]: ...

    @abstractmethod
    def decode(self, preprocessing: Preprocessing) -> Iterator[NDArray | str]:
        """In height, width and channel order."""

    def any_readable(self, positions: Iterable[int], preprocessing: Preprocessing) -> bool:
        return False


class FileImages(Images):
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def version(self) -> str:
        return version_of_files(self.paths)

    def survey(self, window: Window | None) -> Iterator[Header | str]:
        return self._map(partial(survey_file, window=window))

    def decode(self, preprocessing: Preprocessing) -> Iterator[NDArray | str]:
        return self._map(partial(decode_file, preprocessing=preprocessing))

    def any_readable(self, positions: Iterable[int], preprocessing: Preprocessing) -> bool:
        some = FileImages([self.paths[position] for position in positions])
        return not all(isinstance(result, str) for result in some.decode(preprocessing))

    def _map(self, read: Callable[[Path], Result]) -> Iterator[Result | str]:
        """Read in threads, a window at a time to bound memory."""

        def read_one(path: Path) -> Result | str:
            try:
                return read(path)
            except UnreadableError as error:
                return str(error)
            # A missing library is no fault of the file, and no reason to skip it.
            except ImportError as error:
                raise InputError(str(error)) from error

        def read_some(start: int) -> list[Result | str]:
            return [read_one(path) for path in self.paths[start : start + FILES_PER_TASK]]

        threads = min(available_cores(), MAX_THREADS)
        starts = range(0, len(self), FILES_PER_TASK)
        with ThreadPoolExecutor(threads) as pool:
            for window in range(0, len(starts), 4 * threads):
                for results in pool.map(read_some, starts[window : window + 4 * threads]):
                    yield from results


class ArrayImages(Images):
    """Images in arrays, which are loaded one after another, and only if the cache lacks them."""

    def __init__(self, load: Callable[[], Iterable[NDArray]], count: int, version: str) -> None:
        self._load, self._count, self._version = load, count, version

    def __len__(self) -> int:
        return self._count

    def version(self) -> str:
        return self._version

    def survey(self, window: Window | None) -> Iterator[Header]:
        for pixels in self._each():
            yield Scan(pixels).header(
                f"array, 8-bit {'grey' if pixels.shape[2] == 1 else 'colour'}"
            )

    def decode(self, preprocessing: Preprocessing) -> Iterator[NDArray]:
        return (conform(Scan(pixels), preprocessing) for pixels in self._each())

    def _each(self) -> Iterator[NDArray]:
        found = 0
        for given in self._load():
            array = given[..., None] if given.ndim == 3 else given
            require(
                array.dtype == np.uint8 and array.ndim == 4 and array.shape[3] in (1, 3),
                "images must be uint8, of shape (N, H, W) or (N, H, W, 3), "
                f"not {array.dtype} of shape {array.shape}",
            )
            found += len(array)
            require(found <= self._count, f"the source has more images than {self._count} labels")
            yield from array
        require(found == self._count, f"the source has {found} images, {self._count} labels")


def as_images(images: Sequence[Path] | NDArray | Images) -> Images:
    if isinstance(images, Images):
        return images
    if isinstance(images, np.ndarray):
        digest = hashlib.sha256()
        for pixels in images:
            digest.update(pixels.tobytes())
        return ArrayImages(lambda: [images], len(images), f"{images.shape} {digest.hexdigest()}")
    return FileImages([path if isinstance(path, Path) else Path(path) for path in images])


def version_of_files(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            stat = path.stat()
            # The change time also reveals edits by tools that put the modification time back.
            state: object = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        except OSError as error:
            state = error.errno
        digest.update(repr((str(path), state)).encode())
    return digest.hexdigest()
