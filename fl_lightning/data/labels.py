"""From labels as users write them to ranks from 0."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fl_lightning._base.limits import MAX_CLASSES
from fl_lightning.errors import listing, require

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?")
NOT_LISTED = "is not in data.source.classes"
IN_ORDER = "give data.source.classes in order"
IGNORE = "data.source.ignore_labels"

# Text comes first, or the parser would turn a name such as 1:30 into a number.
Classes = list[str | int | float]


@dataclass(frozen=True)
class Ranking:
    """`ranks` has each label that is a class, and `refused` says why the others are none."""

    classes: list[str]
    ordered: bool
    ranks: dict[str, int]
    refused: dict[str, str]
    notes: list[str]


def rank_labels(labels: Sequence[str], classes: Classes | None) -> Ranking:
    """Order labels by `classes`, else by value, else alphabetically (and say it is no order)."""
    counts = Counter(labels)
    keys = {label: _key(label) for label in counts}
    numbers = sorted({key for key in keys.values() if isinstance(key, float)})
    words = {key: label for label, key in reversed(keys.items()) if isinstance(key, str)}
    in_words = sum(counts[label] for label, key in keys.items() if isinstance(key, str))
    notes, ordered = [], True
    if classes is not None:
        names, fault = [str(name) for name in classes], NOT_LISTED
    elif 2 * in_words > len(labels):
        names, ordered = sorted(words.values()), len(words) <= 2
        fault = f"is a number among words: correct it, or {IN_ORDER}"
    else:
        names, fault = _grades(numbers), f"is a word among numbers: correct it, or {IN_ORDER}"
        if gaps := [name for name in names if float(name) not in numbers]:
            notes.append(
                f"No image has the grades {listing(gaps)}, which still count in distances. "
                f"If they are no grades, {IN_ORDER}"
            )
    require(len(names) <= MAX_CLASSES, f"{len(names)} classes exceed the limit of {MAX_CLASSES}")
    rank_of = {_key(name): rank for rank, name in enumerate(names)}
    require(len(rank_of) == len(names), f"data.source.classes names a class twice: {names}")
    ranks = {label: rank_of[key] for label, key in keys.items() if key in rank_of}
    refused = {label: f"the label {label!r} {fault}" for label in keys if label not in ranks}
    return Ranking(names, ordered, ranks, refused, notes)


def labels_to_ignore(
    labels: Sequence[str], ignored: Classes | None, classes: Classes | None, notes: list[str]
) -> set[str]:
    """Those of `labels` that are among `ignored`, in any spelling."""
    name_of = {_key(str(label)): repr(str(label)) for label in ignored or ()}
    both = [name_of[key] for name in classes or () if (key := _key(str(name))) in name_of]
    require(not both, f"{listing(both)} is in data.source.classes and in {IGNORE}")
    counts = Counter(labels)
    found = {label for label in counts if _key(label) in name_of}
    present = {_key(label) for label in found}
    if absent := [name for key, name in name_of.items() if key not in present]:
        fault = (
            f"{IGNORE} names {listing(absent)}, but the labels are {listing(sorted(counts), 12)}"
        )
        # With `classes`, the label that was meant cannot become a class unnoticed.
        require(classes is not None, fault)
        notes.append(fault)
    if found:
        each = [f"{counts[label]:,} with the label {label!r}" for label in sorted(found)]
        notes.append(f"Images left out by {IGNORE}: {listing(each)}")
    return found


def label_hints(ranking: Ranking, classes: Classes | None) -> Iterator[str]:
    """For the sources that have `ignore_labels`."""
    if classes is None and (odd := _odd_ends(ranking)):
        yield (
            f"These labels count as grades: {listing(odd)}. If they mean ungradable or unknown, "
            f"set {IGNORE}=[{','.join(odd)}]"
        )
    if refused := sorted(map(repr, ranking.refused)):
        yield f"To leave out all images that are labelled {listing(refused)}, set {IGNORE}"
    if classes is None and len(ranking.classes) == 2 and isinstance(_key(ranking.classes[1]), str):
        first, last = map(repr, ranking.classes)
        yield (
            f"{last} sorts last, so it is the positive class for sensitivity and the like. If it "
            f"should be {first}, list that last in data.source.classes"
        )
    if not ranking.ordered:
        yield (
            "The classes have no known order, and are sorted alphabetically. If they are grades, "
            f"{IN_ORDER}"
        )


def _odd_ends(ranking: Ranking) -> list[str]:
    """Negative codes below a scale that is not symmetric, and a 9 or 99 well above it."""
    used = [ranking.classes[rank] for rank in sorted(set(ranking.ranks.values()))]
    values = [key for key in map(_key, used) if isinstance(key, float)]
    if len(values) < 3:
        return []
    odd = [name for name, value in zip(used, values, strict=True) if value < 0]
    odd = odd if len(odd) == 1 or 2 * len(odd) + 1 < len(values) else []
    return odd + used[-1:] * (values[-1] in (9, 99, 999) and values[-1] - values[-2] > 2)


def _grades(numbers: list[float]) -> list[str]:
    if not (numbers and all(number.is_integer() for number in numbers)):
        return [f"{number:.15g}" for number in numbers]
    require(
        numbers[-1] - numbers[0] < MAX_CLASSES,
        f"the labels span {numbers[0]:g} to {numbers[-1]:g}, more than {MAX_CLASSES} grades: "
        f"{IN_ORDER} or, for a code such as 9999 in a table, set {IGNORE}",
    )
    # A grade that nobody has still separates its neighbours.
    return [str(grade) for grade in range(int(numbers[0]), int(numbers[-1]) + 1)]


def _key(label: str) -> float | str:
    """What two spellings of one label have in common."""
    text = " ".join(unicodedata.normalize("NFC", label).replace("\N{MINUS SIGN}", "-").split())
    if NUMBER.fullmatch(text):
        return float(f"{float(text.replace(',', '.')):.15g}")
    return text.casefold()
