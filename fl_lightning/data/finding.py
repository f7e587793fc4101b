"""Finding image files on disk."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from fl_lightning._base.limits import MAX_FOLDER_DEPTH, MAX_IMAGES, MAX_LINKS
from fl_lightning._base.spelling import id_key
from fl_lightning.data.decoding import SUFFIXES
from fl_lightning.data.first_release import is_image
from fl_lightning.errors import InputError, listing, require

SYSTEM_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "dicomdir"}
ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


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


def is_folder(entry: os.DirEntry[str]) -> bool:
    """A link that leads in a circle is none."""
    try:
        return entry.is_dir()
    except OSError:
        return False


def files_under(folder: Path) -> list[Path]:
    """The files at any depth, in the order of their names, following links but not in circles."""
    found = list(islice(_walk(folder, (), Counter()), MAX_IMAGES + 1))
    require(len(found) <= MAX_IMAGES, f"{folder} holds more than the limit of {MAX_IMAGES:,} files")
    return found


def _walk(folder: Path, above: tuple[Path, ...], visits: Counter[Path]) -> Iterator[Path]:
    require(
        len(above) < MAX_FOLDER_DEPTH,
        f"{folder} is nested deeper than the limit of {MAX_FOLDER_DEPTH} folders",
    )
    if (real := folder.resolve()) in above:
        return
    visits[real] += 1
    require(
        visits[real] <= MAX_LINKS, f"links lead to {real} more than the limit of {MAX_LINKS} times"
    )
    for entry in visible_entries(folder):
        path = folder / entry.name
        yield from _walk(path, (*above, real), visits) if is_folder(entry) else [path]


class ImageFinder:
    """Resolves a table's entries under `root`: paths in either slash, or ids with no extension."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find(self, entry: str) -> Path:
        require(entry, "the image's name is empty")
        slashed = entry.replace("\\", "/")
        parts = PurePosixPath(slashed.lstrip("/")).parts
        # A full path from another machine ends with the path under the root.
        starts = range(len(parts) if ABSOLUTE.match(slashed) else 0)
        for tail in (slashed, *("/".join(parts[start:]) for start in starts)):
            path = os.path.normpath(os.path.join(self.root, tail))  # noqa: PTH118  # For speed.
            if os.path.isfile(path):  # noqa: PTH113  # Path.is_file raises on an overlong name.
                return Path(path)
        index = self._by_ending
        matches = index.get(_key("/".join(parts))) or index.get(f"/{id_key(entry)}")
        if not matches:
            raise InputError(f"no image {entry!r} under {self.root}")
        if len(matches) > 1:
            names = [path.relative_to(self.root) for path in matches[:3]]
            raise InputError(f"{entry!r} could be any of {listing(names)}")
        return matches[0]

    @cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        """Numbers are also under a slash and their value, for ids that have lost their zeros."""
        index, depth = defaultdict(list), len(self.root.parts)
        for path in filter(is_image, files_under(self.root)):
            parts = path.parts[depth:]
            suffix = path.suffix if path.suffix.lower() in SUFFIXES else ""
            for start in range(len(parts)):
                ending = "/".join(parts[start:])
                for key in {_key(ending), _key(ending.removesuffix(suffix))}:
                    index[key].append(path)
            if (stem := path.name.removesuffix(suffix)).isdecimal():
                index[f"/{id_key(stem)}"].append(path)
        return index


def _key(name: str) -> str:
    """Windows ignores case, macOS stores accents apart, and pasted text has no-break spaces."""
    return unicodedata.normalize("NFC", name).replace("\xa0", " ").casefold()
