"""Decoded images in one file, which every worker and run maps into memory."""

import hashlib
import json
import math
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import Tensor

from fl_lightning._base.console import with_progress
from fl_lightning._base.files import atomic_write, partial_of, write_text, writing
from fl_lightning._base.formats import require_known_format
from fl_lightning.data.decoding import Preprocessing, Shape, is_blank
from fl_lightning.data.decoding.container import is_dicom
from fl_lightning.data.images import FileImages, Images, Pass
from fl_lightning.data.survey import ImageSettings, Survey
from fl_lightning.errors import require

# Part of every cache's name. Raise it when decoding changes, and old caches are left unread.
FORMAT_VERSION = 2
NAME_LENGTH = 32
SHARE_OF_FREE_MEMORY = 0.1
BYTES_AT_A_TIME = 2**26
# Longer than clusters let a job run. One on another node may have mapped the file, unseen.
UNUSED_SECONDS = 30 * 24 * 3600


@dataclass
class ImageCache:
    """The images that could be read, in their order.

    Attributes:
        unreadable: By its position in the source, what is wrong with each of the others.
        identical: The sets of rows that hold the same pixels.
        marks: The start of each row's hash, in hexadecimal.
        blank: The rows that have one colour throughout.
    """

    path: Path
    count: int
    sha256: str
    preprocessing: Preprocessing
    survey: Survey
    unreadable: dict[int, str]
    identical: list[list[int]]
    marks: str
    blank: list[int]

    @property
    def shape(self) -> Shape:
        return self.preprocessing.shape

    @cached_property
    def image_ids(self) -> NDArray:
        """A number for each image, by which its pixels are known again in another set."""
        return np.frombuffer(bytes.fromhex(self.marks), "<i8")

    @cached_property
    def pixels(self) -> NDArray:
        channels, height, width = self.shape
        layout = (self.count, height, width, channels)
        return np.asarray(np.memmap(self.path, self.preprocessing.dtype, mode="r", shape=layout))

    def held_on(self, device: torch.device) -> Tensor:
        """All pixels, copied once for this process. Those of 16 bits pass for signed there."""
        if device not in self._copies:
            pixels = self.pixels.view(np.int16) if self.pixels.itemsize == 2 else self.pixels
            dtype = torch.int16 if pixels.itemsize == 2 else torch.uint8
            held = torch.empty(pixels.shape, dtype=dtype, device=device)
            step = max(1, BYTES_AT_A_TIME // pixels[0].nbytes)
            for start in range(0, self.count, step):
                held[start : start + step] = torch.tensor(pixels[start : start + step])
            self._copies[device] = held
        return self._copies[device]

    def fits_on(self, device: torch.device) -> bool:
        """Easily, since other workers may share the GPU, and training has yet to take its part."""
        if device.type != "cuda":
            return False
        free, _ = torch.cuda.mem_get_info(device)
        return device in self._copies or self.pixels.nbytes <= SHARE_OF_FREE_MEMORY * free

    @cached_property
    def _copies(self) -> dict[torch.device, Tensor]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        """Workers get the path, and map the file for themselves."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def open_cache(
    images: Images,
    folder: Path,
    settings: ImageSettings,
    fixed: Preprocessing | None = None,
    source: str | None = None,
) -> ImageCache:
    """The cache of these images, built first if need be, by one process only.

    Args:
        fixed: A trained model's preprocessing, which stands whatever these images would suggest.
        source: Names where the images come from, and stays the same when they change.
    """
    version = images.version()
    origin = {"source": source, "images_version": version}
    if source:
        _remove_superseded(folder, source, version)
    path = _path(folder, version, settings)
    cache = _load(path, images)
    if fixed and not (cache and cache.preprocessing == fixed):
        path = _path(folder, version, fixed)
        cache = _load(path, images)
    if cache:
        return cache
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            return _load(path, images) or _build(images, path, settings, fixed, origin)


def misread_rows(cache: ImageCache, files: Sequence[Path]) -> list[int]:
    """Where the first release's reading differs from today's. `files` are those of the rows."""
    if not cache.preprocessing.as_first_release:
        return []
    rows = [row for row, file in enumerate(files) if is_dicom(file)]
    today = replace(cache.preprocessing, as_first_release=False)
    decoded = FileImages([files[row] for row in rows]).open(today.window, False).decode(today)
    return [
        row
        for row, pixels in zip(rows, decoded, strict=True)
        if isinstance(pixels, str) or np.abs(pixels.astype(int) - cache.pixels[row]).max() > 1
    ]


def _remove_superseded(folder: Path, source: str, version: str) -> None:
    """Remove the caches of what this source held earlier, once nobody has opened them for long."""
    for file in folder.glob(f"{'?' * NAME_LENGTH}.json"):
        # The folder may be read-only, or hold the files of other users and releases.
        with suppress(OSError, ValueError, KeyError, TypeError):
            if time.time() - file.stat().st_mtime < UNUSED_SECONDS:
                continue
            index = json.loads(file.read_bytes())
            if index["source"] == source and index["images_version"] != version:
                for suffix in (".pixels", ".json", ".lock"):
                    file.with_suffix(suffix).unlink(missing_ok=True)


def _path(folder: Path, version: str, settings: ImageSettings | Preprocessing) -> Path:
    key = repr((FORMAT_VERSION, version, settings))
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:NAME_LENGTH]}.pixels"


def _load(path: Path, images: Images) -> ImageCache | None:
    # The index's time is that of the last use.
    with suppress(OSError):
        os.utime(path.with_suffix(".json"))
    try:
        index, size = json.loads(path.with_suffix(".json").read_text()), path.stat().st_size
    except (OSError, ValueError):
        return None
    require_known_format(index, path.with_suffix(".json"), FORMAT_VERSION)
    try:
        cache = ImageCache(
            path,
            index["count"],
            index["sha256"],
            Preprocessing.restore(index["preprocessing"]),
            Survey(**index["survey"]),
            {int(position): fault for position, fault in index["unreadable"].items()},
            index["identical"],
            index["marks"],
            index["blank"],
        )
    except (KeyError, TypeError):
        return None
    whole = size == cache.count * _bytes_each(cache.preprocessing)
    # The fault may have been a file server's, or a decoder that has since been installed.
    return (
        cache if whole and not images.any_readable(cache.unreadable, cache.preprocessing) else None
    )


def _build(
    images: Images,
    path: Path,
    settings: ImageSettings,
    fixed: Preprocessing | None,
    origin: dict[str, str | None],
) -> ImageCache:
    how = fixed or settings
    reading = images.open(how.window, how.as_first_release)
    cache = _decode(reading, path, fixed or settings.settle(Survey.of(reading.headers)))
    # Seldom, the pixels call for another preprocessing than was expected.
    if (settled := fixed or settings.settle(cache.survey)) != cache.preprocessing:
        path.unlink()
        cache = _decode(images.open(how.window, how.as_first_release), path, settled)
    # Readers look for the index, so it comes last.
    index = asdict(cache) | origin | {"path": path.name, "format_version": FORMAT_VERSION}
    write_text(path.with_suffix(".json"), json.dumps(index))
    return cache


def _decode(reading: Pass, path: Path, preprocessing: Preprocessing) -> ImageCache:
    total = len(reading.headers)
    for leftover in (path.with_suffix(".json"), partial_of(path)):
        leftover.unlink(missing_ok=True)
    _require_room(path.parent, total * _bytes_each(preprocessing))
    digests, unreadable = bytearray(), {}
    marks: list[str] = []
    blank: list[int] = []
    with atomic_write(path) as file:
        description = f"Decoding {total:,} images into the cache"
        decoded = with_progress(reading.decode(preprocessing), total, description)
        for position, pixels in enumerate(decoded):
            if isinstance(pixels, str):
                unreadable[position] = pixels
            else:
                file.write(raw := pixels.tobytes())
                digests += (digest := hashlib.sha256(raw).digest())
                if is_blank(pixels, preprocessing.white):
                    blank.append(len(marks))
                marks.append(digest[:8].hex())
    sha256 = hashlib.sha256(repr(preprocessing.shape).encode() + digests).hexdigest()
    count, identical = total - len(unreadable), _identical(np.frombuffer(digests, "V32"))
    survey = Survey.of(reading.headers)
    return ImageCache(
        path, count, sha256, preprocessing, survey, unreadable, identical, "".join(marks), blank
    )


def _bytes_each(preprocessing: Preprocessing) -> int:
    return math.prod(preprocessing.shape) * preprocessing.dtype.itemsize


def _require_room(folder: Path, size: int) -> None:
    usage = shutil.disk_usage(folder)
    # Some network file systems report no size at all.
    require(
        size <= usage.free or not usage.total,
        f"the cache needs {decimal(size)}, and {folder} has {decimal(usage.free)} free: "
        "lower data.image_size, or choose another data.cache_dir",
    )


def _identical(digests: NDArray) -> list[list[int]]:
    _, kinds, counts = np.unique(digests, return_inverse=True, return_counts=True)
    sets: dict[int, list[int]] = {}
    for row in np.flatnonzero(counts[kinds] > 1).tolist():
        sets.setdefault(kinds[row], []).append(row)
    return list(sets.values())
