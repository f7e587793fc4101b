"""Every shipped score for many weightings of the images at once, as a bootstrap needs them.

With weights of 1 these are the scores of a run's TorchMetrics, in a fraction of their time. An
undefined score is NaN.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.calibration import at_least
from fl_lightning._base.clinical import (
    AT_LEAST,
    CALIBRATED,
    CALIBRATION_BINS,
    OF_RANKING,
    Cases,
)
from fl_lightning._base.scores import SCORES, auoc_of_many, scores_of_many

LEVEL = 0.95
RESAMPLES = 1000
MOST_WEIGHTS_AT_ONCE = 2**20


def estimates(cases: Cases, names: Sequence[str]) -> dict[str, float]:
    weighted = _Weighted(cases.in_fixed_order(), np.ones((1, len(cases.labels))))
    return {name: float(weighted.score(name)[0]) for name in names}


def resampled(
    cases: Cases, patients: NDArray, names: Sequence[str], resamples: int
) -> dict[str, NDArray]:
    """Each score in each resample of the `patients`, of whom each image has one.

    The resamples depend on `patients` alone, so models that share their images are paired.
    """
    parts = []
    for weights in _weights(patients, resamples, len(cases.classes) ** 2):
        weighted = _Weighted(cases, weights)
        parts.append([weighted.score(name) for name in names])
    return dict(zip(names, map(np.concatenate, zip(*parts, strict=True)), strict=True))


def interval(scores: NDArray) -> tuple[float, float]:
    """The percentile interval, of the resamples in which the score is defined."""
    if not len(defined := scores[np.isfinite(scores)]):
        return np.nan, np.nan
    low, high = np.quantile(defined, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
    return float(low), float(high)


def _weights(patients: NDArray, resamples: int, cells: int) -> Iterator[NDArray]:
    ids, owners = np.unique(patients, return_inverse=True)
    draws = _draws(len(ids), resamples)
    step = max(1, MOST_WEIGHTS_AT_ONCE // max(len(owners), cells))
    for start in range(0, resamples, step):
        yield draws[start : start + step].take(owners, 1).astype(float)


@lru_cache(64)
def _draws(patients: int, resamples: int) -> NDArray:
    """How often each patient is in each resample. Every run of a report needs the same."""
    rng, draws = np.random.default_rng(0), np.empty((resamples, patients), np.uint8)
    for row in draws:
        row[:] = np.bincount(rng.integers(patients, size=patients), minlength=patients)
    return draws


class _Weighted:
    """`weights` has a row for each weighting, and a column for each image."""

    def __init__(self, cases: Cases, weights: NDArray) -> None:
        self._cases, self._weights = cases, weights
        self._at_grade: dict[int, dict[str, NDArray]] = {}

    @np.errstate(invalid="ignore", divide="ignore")
    def score(self, name: str) -> NDArray:
        kind, _, threshold = name.partition(AT_LEAST)
        if threshold:
            return self._at(self._cases.grade_of(name))[kind]
        if name == "auoc" and len(self._weights) > 1:
            return auoc_of_many(self._confusions)
        if name in SCORES and len(self._weights) > 1:
            return self._of_confusions[name]
        if name in SCORES:
            return np.array([SCORES[name](self._confusions[0])])
        if name in OF_RANKING:
            return _mean_of_defined(np.stack([one[name] for one in self._by_class], 1))
        if name in ("f1", "precision", "mcc"):
            return self._of_decisions[name]
        if name == "accuracy_within_one":
            return self._mean(np.abs(self._cases.labels - self._cases.predictions) <= 1)
        probabilities = self._cases.probabilities
        if name.startswith(CALIBRATED) and (calibration := self._cases.calibration):
            probabilities = calibration.applied(probabilities)
        return {"rps": self._rps, "ece": self._ece}[name.removeprefix(CALIBRATED)](probabilities)

    def _mean(self, values: NDArray, among: NDArray | bool = True) -> NDArray:
        among = np.broadcast_to(among, values.shape).astype(float)
        total, count = (np.einsum("ij,j", self._weights, one) for one in (values * among, among))
        return total / count

    def _sums(self, keys: NDArray, *values: NDArray | float) -> tuple[NDArray, ...]:
        """The distinct keys in rising order, and for each of `values` its weighted sums by key."""
        order = np.argsort(keys, kind="stable")
        distinct, starts = np.unique(keys[order], return_index=True)
        weights = self._weights[:, order]
        columns = (np.broadcast_to(one, keys.shape)[order] for one in values)
        return distinct, *(np.add.reduceat(weights * one, starts, axis=1) for one in columns)

    @cached_property
    def _confusions(self) -> NDArray:
        count = len(self._cases.classes)
        cells = self._cases.labels * count + self._cases.predictions
        confusions = [np.bincount(cells, weights, count**2) for weights in self._weights]
        return np.reshape(confusions, (-1, count, count))

    @cached_property
    def _of_confusions(self) -> dict[str, NDArray]:
        return scores_of_many(self._confusions)

    @cached_property
    def _of_decisions(self) -> dict[str, NDArray]:
        """A class counts if it is a label or a prediction, as in TorchMetrics and scikit-learn."""
        confusions = self._confusions
        right, true, said = confusions.diagonal(0, 1, 2), confusions.sum(2), confusions.sum(1)
        total = true.sum(1)
        spreads = (total**2 - (true**2).sum(1)) * (total**2 - (said**2).sum(1))
        precisions = np.where(true + said > 0, right / np.maximum(said, 1), np.nan)
        return {
            "f1": _mean_of_defined(2 * right / (true + said)),
            "precision": _mean_of_defined(precisions),
            "mcc": (right.sum(1) * total - (true * said).sum(1)) / np.sqrt(spreads),
        }

    @cached_property
    def _by_class(self) -> list[dict[str, NDArray]]:
        columns = enumerate(self._cases.probabilities.T)
        return [self._ranking(scores, self._cases.labels == label) for label, scores in columns]

    @cached_property
    def _tails(self) -> NDArray:
        return at_least(self._cases.probabilities)

    @cached_property
    def _referrals(self) -> dict[int, NDArray]:
        calibration, probabilities = self._cases.calibration, self._cases.probabilities
        is_possible = calibration is not None and np.isfinite(probabilities).all()
        return calibration.referrals(probabilities) if calibration and is_possible else {}

    def _at(self, grade: int) -> dict[str, NDArray]:
        if grade not in self._at_grade:
            positive = self._cases.labels >= grade
            referred = self._referrals.get(grade, np.full(len(positive), np.nan)).astype(float)
            self._at_grade[grade] = self._ranking(self._tails[:, grade], positive) | {
                "sensitivity": self._mean(referred, positive),
                "specificity": self._mean(1 - referred, ~positive),
                "ppv": self._mean(positive, referred),
                "npv": self._mean(~positive, 1 - referred),
            }
        return self._at_grade[grade]

    def _ranking(self, scores: NDArray, positive: NDArray) -> dict[str, NDArray]:
        if not np.isfinite(scores).all():
            return dict.fromkeys(OF_RANKING, np.full(len(self._weights), np.nan))
        # Both curves change only at the positive images' scores.
        levels = np.unique(-scores[positive])
        found_above, found, all_found = self._reaching(levels, -scores, positive)
        false_above, false, all_false = self._reaching(levels, -scores, ~positive)
        positives = found - found_above
        outranked = np.einsum("ij,ij->j", positives, false + false_above) / 2
        precise = np.einsum("ij,ij->j", positives, found / np.maximum(found + false, 1))
        return {
            "auroc": 1 - outranked / (all_found * all_false),
            "average_precision": np.where(all_false > 0, precise / all_found, np.nan),
        }

    def _reaching(self, levels: NDArray, keys: NDArray, among: NDArray) -> list[NDArray]:
        """The weight of the keys below each level, that up to each level, and that of all."""
        rows = np.flatnonzero(among)[np.argsort(keys[among])]
        sums = np.zeros((len(rows) + 1, len(self._weights)))
        np.cumsum(self._weights.T[rows], 0, out=sums[1:])
        ends = np.searchsorted(keys[rows], levels), np.searchsorted(keys[rows], levels, "right")
        return [sums[ends[0]], sums[ends[1]], sums[-1]]

    def _rps(self, probabilities: NDArray) -> NDArray:
        reached = self._cases.labels[:, None] >= np.arange(1, probabilities.shape[1])
        return self._mean(((at_least(probabilities)[:, 1:] - reached) ** 2).mean(1))

    def _ece(self, probabilities: NDArray) -> NDArray:
        confidence, right = probabilities.max(1), probabilities.argmax(1) == self._cases.labels
        _, gaps = self._sums(bins_of(confidence), right - confidence.astype(float))
        return np.abs(gaps).sum(1) / self._weights.sum(1)


def bins_of(confidence: NDArray) -> NDArray:
    """Those of TorchMetrics, where a confidence of exactly 1 has a bin to itself."""
    edges = np.linspace(0, 1, CALIBRATION_BINS + 1).astype(np.float32)
    return np.searchsorted(edges, confidence.astype(np.float32), side="right") - 1


def _mean_of_defined(by_class: NDArray) -> NDArray:
    return np.nansum(by_class, 1) / np.isfinite(by_class).sum(1)
