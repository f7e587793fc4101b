"""Finding the files whose names hold an id, or differ from it in the extension."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from fl_lightning._base.spelling import id_key
from fl_lightning.data.decoding import SUFFIXES

Words = tuple[str, ...]


class NearNames:
    """Compares whole words, so that `12` is in `12_left.png` and not in `112.png`."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._by_word: dict[str, list[tuple[Words, Path]]] = defaultdict(list)
        for file in files:
            words = _words(file.name)
            for word in set(words):
                self._by_word[word].append((words, file))

    def fitting(self, entry: str) -> list[Path]:
        """Those that differ only in extension or punctuation or, failing that, have more words."""
        path = PurePosixPath(entry.replace("\\", "/").lstrip("/"))
        wanted, folders = _words(path.name), path.parent.parts
        rarest = min((self._by_word.get(word, []) for word in wanted), key=len, default=[])
        fits = [
            (words, file)
            for words, file in rarest
            if _holds(words, wanted) and file.parts[-1 - len(folders) : -1] == folders
        ]
        return [file for words, file in fits if words == wanted] or [file for _, file in fits]


def _words(name: str) -> Words:
    stem, dot, suffix = name.rpartition(".")
    stem = id_key(stem if dot + suffix.lower() in SUFFIXES else name)
    # Only a plain prefix is split off: within a hash, digits are no number.
    prefixed = re.fullmatch(r"([a-z]+)(\d+)", stem)
    return tuple(map(id_key, prefixed.groups() if prefixed else re.findall(r"[^\W_]+", stem)))


def _holds(words: Words, part: Words) -> bool:
    return any(words[at : at + len(part)] == part for at in range(len(words)))
