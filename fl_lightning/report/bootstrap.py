"""A paired bootstrap over test patients: every run is scored on the same resamples."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.resampling import interval
from fl_lightning.report.predictions import predictions_if_sound
from fl_lightning.report.records import Record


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

    def interval(self, pairs: list[tuple[Record, Record]]) -> tuple[float, float] | None:
        """The percentile interval of the pairs' mean difference, if they share their test set."""
        both = [[self._resampled(run) for run in pair] for pair in pairs]
        found = [(ours, theirs) for ours, theirs in both if ours and theirs]
        if len(found) < len(pairs) or len({one.test_set for two in found for one in two}) != 1:
            return None
        low, high = interval(np.mean([ours.scores - theirs.scores for ours, theirs in found], 0))
        return None if math.isnan(low) else (low, high)

    def _resampled(self, run: Record) -> Resampled | None:
        if run not in self._runs:
            self._runs[run] = self._resample(run) if self.resamples else None
        return self._runs[run]

    def _resample(self, run: Record) -> Resampled | None:
        if self.metric not in run.results["test"] or not (predicted := predictions_if_sound(run)):
            return None
        names = predicted.reproduced([self.metric], run.results["test"])
        if not (draws := predicted.resampled(names, self.resamples)):
            return None
        self.units.add("patients" if predicted.first.is_grouped else "images")
        return Resampled(predicted.identity, draws[self.metric])
