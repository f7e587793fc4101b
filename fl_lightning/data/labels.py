"""From labels as users write them to ranks from 0."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from fl_lightning.errors import listing, require

MAX_CLASSES = 1000
NUMBER = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d\d?)?")

Classes = list[int | float | str]


@dataclass(frozen=True)
class Ranking:
    classes: list[str]
    ordered: bool
    ranks: list[int]


def rank_labels(labels: Sequence[str], classes: Classes | None) -> Ranking:
    """Order labels by `classes`, else by value, else alphabetically (and say it is no order)."""
    keys = {label: _key(label) for label in dict.fromkeys(labels)}
    numbers = sorted({key for key in keys.values() if isinstance(key, float)})
    words = sorted({key: label for label, key in keys.items() if isinstance(key, str)}.values())
    if classes is not None:
        names = [str(name) for name in classes]
    elif words:
        require(
            not numbers,
            f"the labels mix numbers with {listing([repr(word) for word in words])}: "
            "correct them, or give data.source.classes in order",
        )
        names = words
    elif numbers and all(number.is_integer() for number in numbers):
        require(
            numbers[-1] - numbers[0] < MAX_CLASSES,
            f"the labels span {numbers[0]:g} to {numbers[-1]:g}, more than {MAX_CLASSES} grades: "
            "give data.source.classes in order",
        )
        # A grade that nobody has still separates its neighbours.
        names = [str(grade) for grade in range(int(numbers[0]), int(numbers[-1]) + 1)]
    else:
        names = [f"{number:.15g}" for number in numbers]
    require(len(names) <= MAX_CLASSES, f"{len(names)} classes exceed the limit of {MAX_CLASSES}")
    rank_of = {_key(name): rank for rank, name in enumerate(names)}
    require(len(rank_of) == len(names), f"data.source.classes names a class twice: {names}")
    unknown = [repr(label) for label, key in keys.items() if key not in rank_of]
    require(not unknown, f"data.source.classes lacks the labels {listing(unknown)}")
    ordered = classes is not None or not words or len(names) <= 2
    return Ranking(names, ordered, [rank_of[keys[label]] for label in labels])


def _key(label: str) -> float | str:
    """What two spellings of one label have in common."""
    text = unicodedata.normalize("NFC", label).strip()
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) else text.casefold()
