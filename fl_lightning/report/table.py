"""A table of a report, before it is given a format."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fl_lightning._base.scores import LOWER_IS_BETTER, WORST_SITE

METRIC_TITLES = {
    "auoc": "A_UOC",
    "mae": "MAE",
    "amae": "AMAE",
    "kendall_tau_b": "Kendall's τ-b",
    "balanced_accuracy": "Balanced accuracy",
    "quadratic_kappa": "Quadratic κ",
    "accuracy": "Accuracy",
}


class OwnMetric(str):
    """The name of a score that is not shipped, with the direction that its runs recorded."""

    higher_is_better: bool | None = None

    @classmethod
    def of(cls, name: str, higher_is_better: bool | None) -> Self:
        metric = cls(name)
        metric.higher_is_better = higher_is_better
        return metric


def plain_metric(metric: str) -> str:
    name = metric.removeprefix(WORST_SITE)
    return OwnMetric.of(name, metric.higher_is_better) if isinstance(metric, OwnMetric) else name


def title_of(metric: str) -> str:
    name = plain_metric(metric)
    return "Worst site's " * (name != metric) + METRIC_TITLES.get(name, name)


def lower_is_better(metric: str) -> bool | None:
    """None if nothing says."""
    if isinstance(metric, OwnMetric):
        return None if metric.higher_is_better is None else not metric.higher_is_better
    return plain_metric(metric) in LOWER_IS_BETTER


def file_name_of(metric: str) -> str:
    """A user's metric may be named like another table."""
    return "metric-" + re.sub(r"[^\w-]", "_", metric) if isinstance(metric, OwnMetric) else metric


@dataclass
class Stat:
    """A mean and its sample standard deviation.

    Attributes:
        count: How many values it is over, of the `planned` ones. Some that have `finished` may
            be undefined.
    """

    mean: float
    std: float = math.nan
    digits: int = 3
    count: int = 0
    planned: int = 0
    finished: int = 0
    best: bool = False

    @classmethod
    def of(cls, values: Iterable[float], digits: int, planned: int = 0, finished: int = 0) -> Self:
        array = np.fromiter(values, float)
        mean = float(array.mean()) if len(array) else math.nan
        std = float(array.std(ddof=1)) if len(array) > 1 else math.nan
        return cls(mean, std, digits, len(array), planned, finished)

    @property
    def incomplete(self) -> bool:
        return self.count < self.planned

    def __str__(self) -> str:
        if math.isnan(self.mean):
            return "undefined" if self.finished else "missing"
        spread = "" if math.isnan(self.std) else f" ± {self.std:.{self.digits}f}"
        share = f" ({self.count}/{self.planned})" if self.incomplete else ""
        return f"{self.mean:.{self.digits}f}{spread}{share}"


Cell = Stat | str
Row = list[Cell]


@dataclass
class Table:
    """`name` is its files' name, and `sections` its rows under headings, which may be empty."""

    name: str
    title: str
    header: list[str]
    sections: list[tuple[str, list[Row]]]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sections = [(heading, rows) for heading, rows in self.sections if rows]
        if any(isinstance(c, Stat) and c.incomplete for row in self.rows for c in row):
            self.notes.append("(1/3) means one of three runs: the rest are missing or undefined.")

    @property
    def rows(self) -> list[Row]:
        return [row for _, rows in self.sections for row in rows]
