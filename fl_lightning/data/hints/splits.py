"""Signs of an official split that the settings do not follow."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fl_lightning.data.finding import visible_entries
from fl_lightning.data.split_names import WORD, split_in
from fl_lightning.errors import InputError, listing

SPLIT_COLUMN = re.compile(
    r"(is|in|for) (test|train|val|hold ?out)\w*( \w+)?|(test|train|val|hold ?out)\w* set"
    r"|test|train|training|hold ?out|(.* )?split( .*)?|(.* )?partition|(sub)?set"
)
FOLD_COLUMN = re.compile(r"(strat\w*|official|cv|test) fold")
# Too vague to be followed unasked, but two of them in one column are a sign.
SPLIT_WORDS = {
    *("tr", "va", "te", "trn", "tst", "dev", "development", "derivation", "discovery"),
    *("val", "valid", "validation", "test", "testing", "eval", "evaluation", "holdout", "external"),
}
TEST_TABLE = re.compile(r"(?i)h[eo]ld[-_ ]?out|(?<![a-z])solution")
MOST = 0.9
MOST_VALUES = 4
RISK = "so official test images may be trained on"


def may_hold_splits(column: str, first_cells: Sequence[str]) -> bool:
    is_named = _is_named(SPLIT_COLUMN, column) or _is_named(FOLD_COLUMN, column)
    return is_named or any(split_in(cell) or _is_split_word(cell) for cell in first_cells)


def splits_among(texts: Sequence[str]) -> list[str]:
    """The splits that `texts` name, if nearly all name one and training is one of several."""
    texts = [text for text in texts if text]
    # Most sets have no such names, and need not be searched in full.
    if not any(map(split_in, texts[:: len(texts) // 100 + 1])):
        return []
    counts = Counter(filter(None, map(split_in, texts)))
    is_a_split = "train" in counts and len(counts) > 1 and counts.total() >= MOST * len(texts)
    return sorted(counts) if is_a_split else []


def split_column_hints(columns: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for name, cells in columns.items():
        option = f"set data.source.split_column to {name!r}"
        values = sorted(set(cells))
        is_suggestive = len(values) <= MOST_VALUES and (
            _is_named(SPLIT_COLUMN, name)
            or "train" in map(split_in, values)
            or sum(map(_is_split_word, values)) > 1
        )
        if splits := splits_among(cells):
            yield f"The column {name!r} says {listing(splits)} but is unused, {RISK}: {option}"
        elif len(values) > 1 and (is_suggestive or _is_named(FOLD_COLUMN, name)):
            yield (
                f"The column {name!r}, with {listing([*map(repr, values)])}, looks like a split "
                f"but is unused, {RISK}: {option}, and data.source.test_values to the "
                "values that mean test"
            )


def namesakes(path: Path, split: str) -> list[Path]:
    """What lies beside `path`, or in its place beside its folder, and is named for `split`."""

    def beside(one: Path) -> list[Path]:
        try:
            entries = visible_entries(one.parent)
        except InputError:
            return []
        names = (entry.name for entry in entries if entry.name.endswith(one.suffix))
        return [one.with_name(name) for name in names if _split_of_table(name) == split]

    if _split_of_table(path.name) not in (None, "train"):
        return []
    found = beside(path)
    if split_in(path.parent.name) == "train":
        found += [folder / path.name for folder in beside(path.parent)]
    return found


def _split_of_table(name: str) -> str | None:
    return split_in(name) or ("test" if TEST_TABLE.search(name) else None)


def _is_split_word(cell: str) -> bool:
    return "".join(filter(str.isalpha, cell)).lower() in SPLIT_WORDS


def _is_named(pattern: re.Pattern[str], column: str) -> bool:
    return bool(pattern.fullmatch(" ".join(WORD.findall(column)).lower()))
