"""The tables that a run writes and prints."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.clinical import AT_LEAST, OVERALL, is_at_threshold, is_clinical
from fl_lightning._base.files import write_text
from fl_lightning._base.scores import NEED_ORDER, score_names

if TYPE_CHECKING:
    from fl_lightning.evaluation.scoring import Evaluation

SIGNED_NUMBER = re.compile(r"[+-][\d.,]+(e[+-]?\d+)?", re.IGNORECASE)
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
MAX_SITES_SHOWN = 30
MAX_THRESHOLDS_SHOWN = 10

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
    evaluation: "Evaluation",
    names: Iterable[str],
    classes: Sequence[str],
    columns: Mapping[str, Sequence[Any]],
    labelled: bool = True,
) -> Table:
    """Labels and predictions are in the user's own terms. Of `columns`, empty ones are left out."""
    outputs = names, evaluation.labels, evaluation.predictions, evaluation.probabilities.tolist()
    added = {key: column for key, column in columns.items() if any(one != "" for one in column)}
    return [
        {"image": name}
        | ({"label": classes[label]} if labelled else {})
        | {"prediction": classes[prediction]}
        | {f"p_{of}": float(f"{p:.8g}") for of, p in zip(classes, probabilities, strict=True)}
        | {key: column[row] for key, column in added.items()}
        for row, (name, label, prediction, probabilities) in enumerate(zip(*outputs, strict=True))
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
    names = meaningful(score_names(report), ordered)
    shown = {name: number(report[name]) for name in names if not is_clinical(name)}
    if "per_class_recall" in report:
        shown["per_class_recall"] = " ".join(map(number, report["per_class_recall"]))
    clinical = {name: number(report[name]) for name in names if name in OVERALL}
    blocks = [_named_lines(shown), _named_lines(clinical), _threshold_lines(report)]
    return "\n\n".join("\n".join(f"  {line}" for line in block) for block in blocks if block)


def _named_lines(shown: Mapping[str, str]) -> list[str]:
    width = max([17, *map(len, shown)])
    return [f"{name:<{width}}  {text}" for name, text in shown.items()]


def _threshold_lines(report: Mapping[str, Any]) -> list[str]:
    by_grade: dict[str, dict[str, str]] = {}
    for name in filter(is_at_threshold, report):
        kind, _, grade = name.partition(AT_LEAST)
        by_grade.setdefault(grade, {})[kind] = number(report[name])
    if not 0 < len(by_grade) <= MAX_THRESHOLDS_SHOWN:
        return []
    kinds = [*next(iter(by_grade.values()))]
    rows = [[grade, *map(own.get, kinds)] for grade, own in by_grade.items()]
    return aligned([["grade at least", *kinds], *rows], left=1).splitlines()


def site_lines(by_site: Mapping[str, Any], worst: Mapping[str, Any], ordered: bool) -> str:
    header, *rows = _group_rows("Site", by_site, ordered)
    last = ["Worst site", "", *(number(worst.get(name, {}).get("value")) for name in header[2:])]
    return aligned([header, *rows * (len(rows) <= MAX_SITES_SHOWN), last], left=1)


def group_lines(column: str, groups: Mapping[str, Any], ordered: bool) -> str:
    return aligned(_group_rows(column, groups, ordered), left=1)


def _group_rows(title: str, groups: Mapping[str, Any], ordered: bool) -> list[list[str]]:
    """A terminal has no room for all the clinical scores."""
    names = meaningful(score_names(next(iter(groups.values()))), ordered)
    names = [name for name in names if name == "auroc" or not is_clinical(name)]
    return [[title, "n", *names]] + [
        [value or "(empty)", f"{_count(own):,}", *(number(own.get(name)) for name in names)]
        for value, own in groups.items()
    ]


def _count(report: Mapping[str, Any]) -> int:
    return report.get("images") or sum(map(sum, report["confusion_matrix"]))


def meaningful(names: Iterable[str], ordered: bool) -> list[str]:
    return [name for name in names if ordered or name not in NEED_ORDER]


def one_class_warning(report: Mapping[str, Any], classes: Sequence[str]) -> str:
    confusion = np.array(report["confusion_matrix"])
    said, present = np.flatnonzero(confusion.sum(0)), np.flatnonzero(confusion.sum(1))
    if len(said) > 1 or len(present) < 2:
        return ""
    return f"Warning: the model predicts the class {classes[said[0]]!r} for every image"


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
