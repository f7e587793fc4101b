"""Finding image files on disk."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

from fl_lightning.data.decoding import SUFFIXES
from fl_lightning.errors import InputError, listing, require

SYSTEM_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from error
    return [
        entry
        for entry in entries
        if not entry.name.startswith(".") and entry.name.lower() not in SYSTEM_LITTER
    ]


def files_under(folder: Path, _above: frozenset[Path] = frozenset()) -> list[Path]:
    """The files at any depth, in the order of their names, following links but not in circles."""
    if (real := folder.resolve()) in _above:
        return []
    files = []
    for entry in visible_entries(folder):
        path = folder / entry.name
        files += files_under(path, _above | {real}) if entry.is_dir() else [path]
    return files


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


class ImageFinder:
    """Resolves a table's entries under `root`: paths in either slash, or ids with no extension."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, entry: str) -> Path:
        require(entry, "the image's name is empty")
        slashed = entry.replace("\\", "/")
        relative = slashed.lstrip("/")
        for path in (self.root / slashed, self.root / relative):
            if os.path.isfile(path):  # noqa: PTH113  # Path.is_file raises on an overlong name.
                return path
        matches = self._by_ending.get(_key(str(PurePosixPath(relative))), [])
        require(matches, f"no image {entry!r} under {self.root}")
        if len(matches) > 1:
            names = [path.relative_to(self.root) for path in matches]
            raise InputError(f"{entry!r} could be any of {listing(names, 3)}")
        return matches[0]

    @cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in filter(is_image, files_under(self.root)):
            parts = path.relative_to(self.root).parts
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                index[_key(ending)].append(path)
                index[_key(ending.removesuffix(path.suffix))].append(path)
        return index


def _key(name: str) -> str:
    """Windows ignores case in names, and macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name).casefold()
