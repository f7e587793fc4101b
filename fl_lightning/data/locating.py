"""From the names in a table to image files."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from fl_lightning._base.console import with_progress
from fl_lightning._base.spelling import id_key
from fl_lightning.data import first_release
from fl_lightning.data.decoding import SUFFIXES
from fl_lightning.data.finding import files_under
from fl_lightning.data.first_release import is_image
from fl_lightning.data.near_names import NearNames
from fl_lightning.data.split_names import split_in
from fl_lightning.errors import listing

ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


def find_files(
    entries: Sequence[str], root: Path, splits: Sequence[str]
) -> tuple[list[Path | str], list[str]]:
    """Each entry's file or else its fault, and notes on what had to be inferred.

    Where several files fit, one in a folder that is named for the entry's split is taken.
    """
    finder = _Finder(root)
    title = f"Finding {len(entries):,} images"
    fits = [finder.named(one) for one in with_progress(entries, len(entries), title, False)]
    doubted: dict[int, Path] = {}
    notes = []
    # A run that began by leaving such rows out must go on without them.
    if not first_release.applies():
        guesses, doubted = _guesses(finder, entries, fits)
        fits = [guesses.get(at, files) for at, files in enumerate(fits)]
        settled = {
            at: own
            for at, files in enumerate(fits)
            if len(files) > 1
            and len(own := [one for one in files if finder.split_of(one) == splits[at]]) == 1
        }
        fits = [settled.get(at, files) for at, files in enumerate(fits)]
        for chosen, how in (
            (guesses, "No file has the listed name, but one alone has a name like it"),
            (settled, "Several files have the listed name, but one alone is in its split's folder"),
        ):
            if found := [at for at in chosen if len(fits[at]) == 1]:
                example = f"{entries[found[0]]!r} is {finder.shown(fits[found[0]][0])}"
                notes.append(f"{how}, for {len(found):,} of the images: {example}")
    return [
        files[0] if len(files) == 1 else finder.fault(entries[at], files, doubted.get(at))
        for at, files in enumerate(fits)
    ], notes


def _guesses(
    finder: "_Finder", entries: Sequence[str], fits: list[list[Path]]
) -> tuple[dict[int, list[Path]], dict[int, Path]]:
    """The unlisted files that fit entries without a file: those to take, and those to doubt."""
    if all(fits):
        return {}, {}
    listed = {file for files in fits for file in files}
    near = NearNames(file for file in finder.images if file not in listed)
    missing = (at for at, files in enumerate(fits) if not files)
    guesses = {
        at: files for at in missing if (files := near.fitting(finder.tails(entries[at])[-1]))
    }
    # Where images have companions, such as masks, that is all that is left of a missing one.
    if guesses and any(near.fitting(files[0].name) for files in fits if files):
        return {}, {at: files[0] for at, files in guesses.items()}
    return guesses, {}


class _Finder:
    """Resolves a table's entries under `root`: paths in either slash, or ids with no extension."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def named(self, entry: str) -> list[Path]:
        if not entry:
            return []
        slashed = entry.replace("\\", "/")
        if file := self._file(slashed):
            return [file]
        parts = PurePosixPath(slashed.lstrip("/")).parts
        # A full path from another machine ends with the path under the root.
        for start in range(len(parts) if ABSOLUTE.match(slashed) else 0):
            if file := self._file("/".join(parts[start:])):
                return [file]
        for key in (*map(_key, self.tails(entry)), f"/{id_key(entry)}"):
            if key in self._by_ending:
                return self._by_ending[key]
        return []

    def tails(self, entry: str) -> list[str]:
        """The entry, and its rest if it starts with the root's own folders, as CheXpert's do."""
        parts = PurePosixPath(entry.replace("\\", "/").lstrip("/")).parts
        counts = () if first_release.applies() else range(1, len(parts))
        starts = [count for count in counts if parts[:count] == self.root.parts[-count:]]
        return ["/".join(parts[start:]) for start in (0, *starts)]

    def split_of(self, file: Path) -> str | None:
        return split_in(self.shown(file.parent))

    def shown(self, file: Path) -> str:
        return file.relative_to(self.root).as_posix()

    def fault(self, entry: str, files: list[Path], doubted: Path | None) -> str:
        if not entry:
            return "the image's name is empty"
        if files:
            names = listing([*map(self.shown, files[:3])])
            return f"{entry!r} could be any of {names}: give more of its path, or a closer root"
        if os.path.isdir(self.root / entry):  # noqa: PTH112  # See `_file`.
            return f"{entry!r} is a folder, and each image needs a row of its own"
        unlike = f" ({self.shown(doubted)!r} may be a mask or a copy)" if doubted else ""
        return f"no image {entry!r} under {self.root}{unlike}"

    @cached_property
    def images(self) -> list[Path]:
        return list(filter(is_image, files_under(self.root)))

    def _file(self, tail: str) -> Path | None:
        path = os.path.normpath(os.path.join(self.root, tail))  # noqa: PTH118  # For speed.
        # Path.is_file raises on an overlong name.
        return Path(path) if os.path.isfile(path) else None  # noqa: PTH113

    @cached_property
    def _by_ending(self) -> dict[str, list[Path]]:
        """Numbers are also under a slash and their value, for ids that have lost their zeros."""
        index, depth = defaultdict(list), len(self.root.parts)
        for path in self.images:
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
