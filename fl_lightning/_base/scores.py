"""Classification scores as pure functions of a confusion matrix, whose rows are true classes.

Classes keep their place in the matrix when absent, so distances between grades stay right.
An undefined score is NaN.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.chains import Cells, area_under_heaviest
from fl_lightning._base.clinical import ERRORS, is_clinical

# Up to here, trying every cell at each β is quicker than sorting out those that matter.
FEW_CLASSES = 16


def confusion_matrix(predictions: NDArray, labels: NDArray, num_classes: int) -> NDArray:
    cells = np.bincount(labels * num_classes + predictions, minlength=num_classes**2)
    return cells.reshape(num_classes, num_classes)


def accuracy(confusion: NDArray) -> float:
    return _ratio(confusion.trace(), confusion.sum())


def accuracy_within_one(confusion: NDArray) -> float:
    return _ratio(confusion[_distances(confusion) <= 1].sum(), confusion.sum())


def per_class_recall(confusion: NDArray) -> NDArray:
    with np.errstate(invalid="ignore"):
        return confusion.diagonal() / confusion.sum(1)


def balanced_accuracy(confusion: NDArray) -> float:
    shares, present = _row_shares(confusion)
    return _ratio(shares.trace(), present)


def mae(confusion: NDArray) -> float:
    return _ratio((confusion * _distances(confusion)).sum(), confusion.sum())


def amae(confusion: NDArray) -> float:
    shares, present = _row_shares(confusion)
    return _ratio((shares * _distances(confusion)).sum(), present)


def quadratic_kappa(confusion: NDArray) -> float:
    counts = confusion.astype(np.float64)
    cost = _distances(counts) ** 2
    by_chance = np.outer(counts.sum(1), counts.sum(0))
    return 1 - _ratio((cost * counts).sum() * counts.sum(), (cost * by_chance).sum())


def kendall_tau_b(confusion: NDArray) -> float:
    counts = confusion.astype(np.float64)
    grades = np.arange(len(counts))
    order = np.sign(grades[:, None] - grades)
    # All three sums count each pair of samples twice, which cancels.
    concordant_less_discordant = (counts * (order @ counts @ order.T)).sum()
    untied_labels = counts.sum() ** 2 - (counts.sum(1) ** 2).sum()
    untied_predictions = counts.sum() ** 2 - (counts.sum(0) ** 2).sum()
    return _ratio(concordant_less_discordant, math.sqrt(untied_labels * untied_predictions))


def auoc(confusion: NDArray) -> float:
    """The exact integral of UOC(β) over [0, 1]."""
    shares, present = _row_shares(confusion)
    if not present:
        return math.nan
    errors = shares * _distances(confusion)
    gains, losses = shares / (present + errors.sum()), errors / present
    if len(confusion) <= FEW_CLASSES:
        return max(_area_under_cheapest((-gains).tolist(), losses.tolist()), 0.0)
    # The cells that gain more than they lose lie in a band around the diagonal, and a path can join
    # any chain of them without leaving it. So empty cells, and those outside, need no visit.
    filled = np.nonzero(confusion)
    return max(1 - area_under_heaviest(Cells(filled[1], gains[filled], losses[filled])), 0.0)


def auoc_of_many(confusions: NDArray, steps: int = 64) -> NDArray:
    """A_UOC for a stack of matrices at once, by the trapezoid rule: within 1e-3 of `auoc`."""
    totals = confusions.sum(2, keepdims=True)
    shares, present = confusions / np.maximum(totals, 1), (totals > 0).sum(1, keepdims=True)
    errors = shares * _distances(confusions[0])
    offsets = (-shares / (present + errors.sum((1, 2), keepdims=True))).transpose(1, 2, 0)
    slopes, betas = (errors / present).transpose(1, 2, 0), np.linspace(0, 1, steps + 1)[:, None]
    above: list[Any] = [0.0] + [math.inf] * len(offsets)
    for row_offsets, row_slopes in zip(offsets, slopes, strict=True):
        row: list[Any] = [math.inf]
        for column, (offset, slope) in enumerate(zip(row_offsets, row_slopes, strict=True)):
            cheapest = np.minimum(np.minimum(above[column], above[column + 1]), row[column])
            row.append(cheapest + offset + betas * slope)
        above = row
    return 1 + np.trapezoid(above[-1], dx=1 / steps, axis=0)


@np.errstate(invalid="ignore", divide="ignore")
def scores_of_many(confusions: NDArray) -> dict[str, NDArray]:
    """The other `SCORES`, for a stack of matrices at once."""
    true, said, distances = confusions.sum(2), confusions.sum(1), _distances(confusions[0])
    total, present = true.sum(1), (true > 0).sum(1)
    shares, grades = confusions / np.maximum(true, 1)[..., None], np.arange(len(distances))
    order = np.sign(grades[:, None] - grades)
    untied = (total**2 - (true**2).sum(1)) * (total**2 - (said**2).sum(1))
    by_chance = ((true @ distances**2) * said).sum(1)
    return {
        "mae": (confusions * distances).sum((1, 2)) / total,
        "amae": (shares * distances).sum((1, 2)) / present,
        "kendall_tau_b": (confusions * (order @ confusions @ order.T)).sum((1, 2)) / untied**0.5,
        "balanced_accuracy": shares.trace(0, 1, 2) / present,
        "quadratic_kappa": 1 - (confusions * distances**2).sum((1, 2)) * total / by_chance,
        "accuracy": confusions.trace(0, 1, 2) / total,
    }


SCORES: dict[str, Callable[[NDArray], float]] = {
    score.__name__: score
    for score in (auoc, mae, amae, kendall_tau_b, balanced_accuracy, quadratic_kappa, accuracy)
}
LOWER_IS_BETTER = {"auoc", "mae", "amae", "loss"}
NEED_ORDER = {"auoc", "mae", "amae", "kendall_tau_b", "quadratic_kappa"}
WORST_SITE = "worst_site_"
# What stands beside the scores in results and reports.
NO_SCORES = (
    "per_class_recall",
    "confusion_matrix",
    "by_site",
    "by_column",
    "images",
    "worst_site",
    "seconds",
)


def is_higher_better(name: str) -> bool | None:
    """None unless it is a shipped score."""
    is_shipped = name in ("loss", *SCORES) or is_clinical(name)
    return name not in (*LOWER_IS_BETTER, *ERRORS) if is_shipped else None


def is_reserved(name: str) -> bool:
    """Whether a user's metric cannot have this name. It may take a clinical score's place."""
    return name in ("loss", *SCORES, *NO_SCORES) or name.startswith(WORST_SITE)


def score_names(report: Mapping[str, Any]) -> list[str]:
    """The shipped scores and the user's own, in one set's scores."""
    own = [name for name in report if not is_reserved(name)]
    return [name for name in SCORES if name in report] + own


def is_part_of(name: str, metrics: Iterable[str]) -> bool:
    """Whether one of these metrics may give a value of this name, such as one for each class."""
    return any(name == metric or name.startswith(f"{metric}_") for metric in metrics)


Line = tuple[float, float]


def _area_under_cheapest(offsets: list[list[float]], slopes: list[list[float]]) -> float:
    """Each path through the matrix costs a line in β, and UOC is 1 plus their lower envelope.

    Where the best lines of two points cross, either no line lies lower or the interval splits.
    """
    area = 1.0
    pending = [(0.0, _best_line(offsets, slopes, 0), 1.0, _best_line(offsets, slopes, 1))]
    while pending:
        start, left, end, right = pending.pop()
        steeper = left[1] - right[1]
        cross = min(max((right[0] - left[0]) / steeper, start), end) if steeper > 0 else end
        middle = _best_line(offsets, slopes, cross)
        lowest = min(_height(left, cross), _height(right, cross))
        if _height(middle, cross) < lowest - 1e-12:
            pending += [(start, left, cross, middle), (cross, middle, end, right)]
        else:
            area += (cross - start) * _height(left, (start + cross) / 2)
            area += (end - cross) * _height(right, (cross + end) / 2)
    return area


def _height(line: Line, beta: float) -> float:
    return line[0] + beta * line[1]


def _best_line(offsets: list[list[float]], slopes: list[list[float]], beta: float) -> Line:
    """Offset and slope of the path from corner to corner that is cheapest at `beta`."""
    unreachable = (math.inf, 0.0, 0.0)
    above = [(0.0, 0.0, 0.0)] + [unreachable] * len(offsets)
    for row_offsets, row_slopes in zip(offsets, slopes, strict=True):
        row = [unreachable]
        for column, (offset, slope) in enumerate(zip(row_offsets, row_slopes, strict=True)):
            cost, path_offset, path_slope = min(above[column], above[column + 1], row[column])
            row.append((cost + offset + beta * slope, path_offset + offset, path_slope + slope))
        above = row
    return above[-1][1:]


def _distances(confusion: NDArray) -> NDArray:
    grades = np.arange(len(confusion))
    return np.abs(grades[:, None] - grades)


def _row_shares(confusion: NDArray) -> tuple[NDArray, int]:
    """The matrix with its rows normalised, and the number of rows that are not empty."""
    totals = confusion.sum(1, keepdims=True)
    return confusion / np.maximum(totals, 1), int(np.count_nonzero(totals))


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.nan
