"""Collections of images that have not been decoded yet."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.console import with_progress
from fl_lightning.data.decoding import (
    Header,
    Preprocessing,
    UnreadableError,
    Window,
    decode_file,
    read_file,
    survey_file,
)
from fl_lightning.data.decoding.pixels import Scan, conform
from fl_lightning.errors import InputError, require
from fl_lightning.runtime.cluster import available_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

FILES_PER_TASK = 16
MAX_THREADS = 16
FILES_SAMPLED = 16


@dataclass(frozen=True)
class Pass:
    """One reading of all images. For a bad one, what is wrong stands in place of either result.

    Attributes:
        headers: What each image is expected to be like, until `decode` has seen it.
        decode: Yields each image in height, width and channel order. It can be called once.
    """

    headers: list[Header | str]
    decode: Callable[[Preprocessing], Iterator[NDArray | str]]


class Images(ABC):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def version(self) -> str:
        """Text that changes whenever the pixels may have, and is cheap to compute."""

    @abstractmethod
    def open(self, window: Window | None, as_first_release: bool) -> Pass: ...

    def any_readable(self, positions: Iterable[int], preprocessing: Preprocessing) -> bool:
        return False


class FileImages(Images):
    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def version(self) -> str:
        return version_of_files(self.paths)

    def open(self, window: Window | None, as_first_release: bool) -> Pass:
        # Millions of files share a few headers.
        shared = cache(lambda header: header)
        survey = partial(survey_file, window=window, as_first_release=as_first_release)
        found = map(shared, _in_threads(survey, self.paths))
        headers = list(with_progress(found, len(self), f"Opening {len(self):,} images", False))
        unsure = {at: h for at, h in enumerate(headers) if isinstance(h, Header) and h.provisional}

        def scan(at: int) -> Scan:
            # A file that fails to decode has no say in the preprocessing.
            headers[at] = "unreadable"
            read = read_file(self.paths[at], window, as_first_release)
            headers[at] = shared(read.header(unsure[at].kind))
            return read

        # A few files from all over the set foretell its bit depth, and are kept for `decode`.
        sample = list(unsure)[:: len(unsure) // FILES_SAMPLED + 1]
        scans = dict(zip(sample, _in_threads(scan, sample), strict=True))

        def decode(preprocessing: Preprocessing, at: int) -> NDArray | str:
            if at not in unsure:
                return decode_file(self.paths[at], preprocessing)
            read = scans.pop(at) if at in scans else scan(at)
            return read if isinstance(read, str) else conform(read, preprocessing)

        return Pass(headers, lambda how: _in_threads(partial(decode, how), range(len(self))))

    def any_readable(self, positions: Iterable[int], preprocessing: Preprocessing) -> bool:
        some = [self.paths[position] for position in positions]
        results = _in_threads(partial(decode_file, preprocessing=preprocessing), some)
        return not all(isinstance(result, str) for result in results)


def _in_threads(read: Callable[[Item], Result], files: Sequence[Item]) -> Iterator[Result | str]:
    """In order, and a stretch of the files at a time to bound memory."""

    def read_one(file: Item) -> Result | str:
        try:
            return read(file)
        except UnreadableError as error:
            return str(error)
        # A missing library is no fault of the file, and no reason to skip it.
        except ImportError as error:
            raise InputError(str(error)) from error

    def read_some(start: int) -> list[Result | str]:
        return [read_one(file) for file in files[start : start + FILES_PER_TASK]]

    threads = min(available_cores(), MAX_THREADS)
    starts = range(0, len(files), FILES_PER_TASK)
    with ThreadPoolExecutor(threads) as pool:
        for stretch in range(0, len(starts), 4 * threads):
            for results in pool.map(read_some, starts[stretch : stretch + 4 * threads]):
                yield from results


class ArrayImages(Images):
    """Images in arrays, which are loaded one after another, and only if the cache lacks them."""

    def __init__(self, load: Callable[[], Iterable[NDArray]], count: int, version: str) -> None:
        self._load, self._count, self._version = load, count, version

    def __len__(self) -> int:
        return self._count

    def version(self) -> str:
        return self._version

    def open(self, window: Window | None, as_first_release: bool) -> Pass:
        images = self._each()
        first = next(images)
        headers: list[Header | str] = [_array_header(first.shape)] * len(self)

        def decode(preprocessing: Preprocessing) -> Iterator[NDArray]:
            for at, pixels in enumerate(chain([first], images)):
                headers[at] = _array_header(pixels.shape)
                yield conform(Scan(pixels), preprocessing)

        return Pass(headers, decode)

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


@cache
def _array_header(shape: tuple[int, ...]) -> Header:
    height, width, channels = shape
    kind = f"array, 8-bit {'grey' if channels == 1 else 'colour'}"
    return Header((channels, height, width), kind)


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
