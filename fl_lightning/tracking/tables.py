"""The tables that a run writes and prints."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from fl_lightning._base.files import write_text
from fl_lightning._base.scores import NEED_ORDER, score_names

if TYPE_CHECKING:
    from fl_lightning.evaluation.scoring import Evaluation

SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
MAX_SITES_SHOWN = 30

Table = list[dict[str, Any]]


def write_csv(path: Path, table: Table) -> None:
    write_text(path, csv_text([table[0], *(row.values() for row in table)]))


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue()


def partition_table(counts: NDArray, client_names: Sequence[str]) -> Table:
    return [
        {"client": name} | {f"n{label}": count for label, count in enumerate(row)}
        for name, row in zip(client_names, counts.tolist(), strict=True)
    ]


def prediction_table(
    evaluation: "Evaluation", names: Iterable[str], classes: Sequence[str], labelled: bool
) -> Table:
    """Labels and predictions are in the user's own terms."""
    columns = names, evaluation.labels, evaluation.predictions, evaluation.probabilities.tolist()
    return [
        {"image": name}
        | ({"label": classes[label]} if labelled else {})
        | {"prediction": classes[prediction]}
        | {f"p_{of}": float(f"{p:.8g}") for of, p in zip(classes, probabilities, strict=True)}
        for name, label, prediction, probabilities in zip(*columns, strict=True)
    ]


def aligned(rows: Sequence[Sequence[object]], left: int = 0) -> str:
    """The first `left` columns are flush left, and the others flush right."""
    from tabulate import tabulate  # Slow to import.

    return tabulate(
        [[str(cell) for cell in row] for row in rows],
        tablefmt="plain",
        colalign=["left" if column < left else "right" for column in range(len(rows[0]))],
        disable_numparse=True,
        preserve_whitespace=True,
    )


def score_lines(report: Mapping[str, Any], ordered: bool) -> str:
    shown = {name: number(report[name]) for name in _meaningful(report, ordered)}
    if "per_class_recall" in report:
        shown["per_class_recall"] = " ".join(map(number, report["per_class_recall"]))
    width = max(17, *map(len, shown))
    return "\n".join(f"  {name:<{width}}  {text}" for name, text in shown.items())


def site_lines(by_site: Mapping[str, Any], worst: Mapping[str, Any], ordered: bool) -> str:
    names = _meaningful(next(iter(by_site.values())), ordered)
    rows = [[site, *(number(own.get(name)) for name in names)] for site, own in by_site.items()]
    last = ["Worst site", *(number(worst.get(name, {}).get("value")) for name in names)]
    return aligned([["Site", *names], *rows * (len(rows) <= MAX_SITES_SHOWN), last], left=1)


def _meaningful(report: Mapping[str, Any], ordered: bool) -> list[str]:
    return [name for name in score_names(report) if ordered or name not in NEED_ORDER]


def number(value: float | None) -> str:
    return "n/a" if value is None or math.isnan(value) else f"{value:.3f}"


def inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if (
        isinstance(cell, str)
        and cell.startswith(FORMULA_STARTS)
        and not SIGNED_NUMBER.fullmatch(cell)
    ):
        return f"'{cell}"
    return cell
