"""A paired bootstrap over test patients: every run is scored on the same resamples."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from fl_lightning._base.scores import SCORES, auoc_of_many
from fl_lightning.report.records import Record
from fl_lightning.report.statistics import LEVEL
from fl_lightning.tracking.tables import inert


@dataclass(frozen=True)
class Resampled:
    test_set: str
    scores: NDArray


class Bootstrap:
    """A patient is a `group` of `predictions.csv`, or else an image."""

    def __init__(self, metric: str, resamples: int) -> None:
        self.metric, self.resamples = metric, resamples
        self.units: set[str] = set()
        self._runs: dict[Record, Resampled | None] = {}
        self._draws: dict[int, NDArray] = {}

    def interval(self, pairs: list[tuple[Record, Record]]) -> tuple[float, float] | None:
        """The percentile interval of the pairs' mean difference, if they share their test set."""
        both = [[self._resampled(run) for run in pair] for pair in pairs]
        found = [(ours, theirs) for ours, theirs in both if ours and theirs]
        if len(found) < len(pairs) or len({one.test_set for two in found for one in two}) != 1:
            return None
        means = np.mean([ours.scores - theirs.scores for ours, theirs in found], axis=0)
        if not len(means := means[np.isfinite(means)]):
            return None
        low, high = np.quantile(means, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        return float(low), float(high)

    def _resampled(self, run: Record) -> Resampled | None:
        if run not in self._runs:
            possible = self.resamples and self.metric in SCORES
            self._runs[run] = self._resample(run) if possible else None
        return self._runs[run]

    def _resample(self, run: Record) -> Resampled | None:
        table = run.table("predictions.csv")
        if len(table) < 2:
            return None
        columns = {name: cells for name, *cells in zip(*table, strict=False)}
        classes = run.results["classes"]
        ranks = {inert(name): rank for rank, name in enumerate(classes)}
        try:
            labels, predicted = (
                [ranks[c] for c in columns[key]] for key in ("label", "prediction")
            )
        except KeyError:
            return None
        grouped = "group" in columns
        self.units.add("patients" if grouped else "images")
        patients = np.unique(columns["group"], return_inverse=True)[1] if grouped else None
        patients = np.arange(len(labels)) if patients is None else patients
        size, count = len(classes), int(patients.max()) + 1
        cells = np.array(labels) * size + predicted
        by_patient = sparse.csr_array(
            (np.ones(len(cells), np.float32), (cells, patients)), shape=(size**2, count)
        )
        confusions = (by_patient @ self._draw(count)).T.reshape(-1, size, size).astype(np.float64)
        if self.metric == "auoc":
            scores = auoc_of_many(confusions)
        else:
            scores = np.array([*map(SCORES[self.metric], confusions)])
        identity = repr((columns["image"], labels, patients.tolist())).encode()
        return Resampled(hashlib.sha256(identity).hexdigest(), scores)

    def _draw(self, patients: int) -> NDArray:
        """How often each patient is in each resample."""
        if patients not in self._draws:
            rng = np.random.default_rng(0)
            self._draws[patients] = draws = np.empty((patients, self.resamples), np.float32)
            for column in draws.T:
                column[:] = np.bincount(rng.integers(patients, size=patients), minlength=patients)
        return self._draws[patients]
