"""Decoded images in one uint8 file, which every worker and run maps into memory."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from fl_lightning.console import with_progress
from fl_lightning.data.decoding import Shape
from fl_lightning.data.images import Images
from fl_lightning.files import atomic_write, write_text, writing

# Part of every cache's name. Raise it when decoding changes, and old caches are left unread.
FORMAT_VERSION = 1
LONGEST_DEFAULT_SIDE = 640


@dataclass
class ImageCache:
    path: Path
    count: int
    shape: Shape
    sha256: str
    original_sizes: int
    commonest_size: tuple[int, int]

    @cached_property
    def pixels(self) -> NDArray:
        channels, height, width = self.shape
        layout = (self.count, height, width, channels)
        return np.asarray(np.memmap(self.path, dtype=np.uint8, mode="r", shape=layout))

    def __getstate__(self) -> dict[str, Any]:
        """Workers get the path, and map the file for themselves."""
        return {name: value for name, value in vars(self).items() if name != "pixels"}


def open_cache(
    images: Images, folder: Path, size: tuple[int, int] | None, channels: int | None
) -> ImageCache:
    """The cache of these images at this size, built first if need be, by one process only."""
    key = repr((FORMAT_VERSION, images.version(), size, channels))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.uint8"
    if cache := _load(path):
        return cache
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            return _load(path) or _build(images, path, size, channels)


def _load(path: Path) -> ImageCache | None:
    try:
        index = json.loads(path.with_suffix(".json").read_text())
        cache = ImageCache(
            path,
            index["count"],
            tuple(index["shape"]),
            index["sha256"],
            index["original_sizes"],
            tuple(index["commonest_size"]),
        )
        return cache if path.stat().st_size == cache.count * np.prod(cache.shape) else None
    except (OSError, ValueError, KeyError):
        return None


def _build(
    images: Images, path: Path, size: tuple[int, int] | None, channels: int | None
) -> ImageCache:
    shapes = list(images.shapes())
    sizes = Counter((height, width) for _, height, width in shapes)
    commonest = sizes.most_common(1)[0][0]
    shape = (channels or max(shape[0] for shape in shapes), *(size or _capped(commonest)))
    digest = hashlib.sha256(repr(shape).encode())
    with atomic_write(path) as file:
        description = f"Decoding {len(images):,} images into the cache"
        for pixels in with_progress(images.decode(shape), len(images), description):
            raw = pixels.tobytes()
            digest.update(raw)
            file.write(raw)
    cache = ImageCache(path, len(images), shape, digest.hexdigest(), len(sizes), commonest)
    # Readers look for the index, so it comes last.
    index = vars(cache) | {"path": path.name, "format_version": FORMAT_VERSION}
    write_text(path.with_suffix(".json"), json.dumps(index))
    return cache


def _capped(size: tuple[int, int]) -> tuple[int, int]:
    scale = min(1, LONGEST_DEFAULT_SIDE / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
