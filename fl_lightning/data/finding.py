"""Finding image files on disk."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from fl_lightning._base.limits import MAX_FOLDER_DEPTH, MAX_IMAGES, MAX_LINKS
from fl_lightning.errors import InputError, require

SYSTEM_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "dicomdir"}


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
