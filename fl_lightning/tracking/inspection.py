"""What was read, for a person to check before training."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_lightning.data.catalog import SPLITS
from fl_lightning.data.prepared import PreparedData
from fl_lightning.data.problems import counted, summarised
from fl_lightning.data.shift import Scanner, Sites
from fl_lightning.data.survey import BLANKS_SHOWN, blank_notes
from fl_lightning.errors import listing
from fl_lightning.tracking.tables import aligned

SETS_SHOWN = 50


def summary(data: PreparedData, blanks_shown: int = BLANKS_SHOWN) -> list[str]:
    """In brief, with everything that was decided or left out on the way."""
    cache, catalog = data.cache, data.catalog
    channels, height, width = cache.shape
    train, val, test = (len(data.rows(split)) for split in SPLITS)
    mapping = [
        name if name == str(rank) else f"{name} -> {rank}" for rank, name in enumerate(data.classes)
    ]
    lines = [
        f"Images: {train:,} training, {val:,} validation, {test:,} test; {height}x{width} "
        f"{'grey' if channels == 1 else 'colour'}; clients: {len(data.layout.client_names)}",
        f"Classes{'' if catalog.ordered else ' (in no order)'}: {listing(mapping, 20)}",
        *catalog.notes,
        *data.layout.notes,
        *(data.shifted.notes if data.shifted else ()),
        *cache.survey.notes(cache.preprocessing),
        *blank_notes(data.blank, blanks_shown),
        *_gaps(data),
    ]
    if across := sum(len(_splits_of(data, rows)) > 1 for rows in cache.identical):
        lines.append(f"{across:,} images are in two splits, as copies with the same pixels")
    return lines


def inspection(data: PreparedData) -> str:
    """In full."""
    survey, problems = data.cache.survey, data.problems
    sizes = [f"{count:,} of {height}x{width}" for height, width, count in survey.sizes]
    others = survey.size_count - len(sizes)
    files = [
        f"Files: {'; '.join(f'{count:,} {kind}' for kind, count in survey.kinds.items())}",
        f"Sizes: {', '.join(sizes)}{f', and {others:,} other sizes' * (others > 0)}",
    ]
    if groups := data.catalog.groups:
        counts = [len({groups[row] for row in data.rows(split).tolist()}) for split in SPLITS]
        files.append("Groups: {:,} training, {:,} validation, {:,} test".format(*counts))
    found = [f"{counted(problems)}{':' * bool(problems)}", *summarised(problems)]
    parts = [summary(data, len(data.cache.blank)) + files, [_by_class(data)], [_by_client(data)]]
    if data.shifted:
        parts.append([_by_scanner(data.shifted, data.rows("test"))])
    return "\n\n".join(["\n".join(part) for part in parts] + [_copies(data), "\n  ".join(found)])


def _gaps(data: PreparedData) -> Iterator[str]:
    def clients(chosen: Any) -> str:
        return listing([n for n, one in zip(data.layout.client_names, chosen, strict=True) if one])

    trains = data.class_counts("train").any(1)
    if not trains.all():
        yield f"Left out, with nothing to train on: clients {clients(~trains)}"
    if not len(data.rows("val")):
        yield "There are no validation images, so the last round is selected"
    elif (without := trains & ~data.class_counts("val").any(1)).any():
        yield f"Without validation images: clients {clients(without)}"
    for split, name in zip(SPLITS, ("training", "validation", "test"), strict=True):
        present = set(data.labels[data.rows(split)].tolist())
        absent = [label for rank, label in enumerate(data.classes) if rank not in present]
        if present and absent:
            yield f"Absent from the {name} images: classes {listing(absent)}"


def _by_class(data: PreparedData) -> str:
    size = len(data.classes)
    counts = [np.bincount(data.labels[data.rows(split)], minlength=size) for split in SPLITS]
    rows = zip(data.classes, range(size), *counts, strict=True)
    return aligned([("class", "rank", *SPLITS), *rows], left=1)


def _by_client(data: PreparedData) -> str:
    header = ("client", "train", "val", *(f"n{rank}" for rank in range(len(data.classes))))
    train, val = data.class_counts("train"), data.class_counts("val")
    rows = zip(data.layout.client_names, train.sum(1), val.sum(1), *(train + val).T, strict=True)
    return aligned([header, *rows], left=1)


def _by_scanner(sites: Sites, test: NDArray) -> str:
    tested = np.bincount(sites.of_image[test], minlength=len(sites.names))
    rows = (
        (name, *(f"{value:.3f}" for value in scanner), count)
        for name, scanner, count in zip(sites.names, sites.scanners, tested, strict=True)
    )
    return aligned([("site", *Scanner._fields, "test"), *rows], left=1)


def _copies(data: PreparedData) -> str:
    """Those that can mislead come first."""
    found = []
    for rows in data.cache.identical:
        labels = [data.classes[label] for label in np.unique(data.labels[rows])]
        remarks = [
            f"; {what} {', '.join(values)}"
            for what, values in (("in", _splits_of(data, rows)), ("labelled", labels))
            if len(values) > 1
        ]
        places = listing([data.catalog.place(row) for row in rows], 10, " = ")
        found.append((-len(remarks), places + "".join(remarks)))
    if not found:
        return "No two images have the same pixels"
    lines = [line for _, line in sorted(found, key=lambda entry: entry[0])]
    heading = f"Sets of images with the same pixels: {len(lines):,}\n  "
    return heading + listing(lines, SETS_SHOWN, "\n  ")


def _splits_of(data: PreparedData, rows: list[int]) -> list[str]:
    return [split for split in SPLITS if split in data.layout.splits[rows]]
