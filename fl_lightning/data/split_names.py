"""Recognising the names of splits in cells, folders and files."""

import re
from functools import lru_cache

from fl_lightning.data.catalog import SPLIT_SPELLINGS

NEGATIONS = {"no", "non", "not"}
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(maxsize=1024)
def split_in(text: str) -> str | None:
    """The one split that is named in `train_0`, `b. Testing Set` or `scans/valid/7.png`."""
    words = {word.lower().removesuffix("set") for word in WORD.findall(text)}
    named = {SPLIT_SPELLINGS[word] for word in words if word in SPLIT_SPELLINGS}
    return named.pop() if len(named) == 1 and not words & NEGATIONS else None
