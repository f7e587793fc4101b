"""The clinical scores of a whole split or cohort, from TorchMetrics.

That library gives 0 for a score that is undefined, which would pass for a bad one. Here it is NaN.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torchmetrics import Metric
from torchmetrics import classification as library

from fl_lightning._base.calibration import at_least
from fl_lightning._base.clinical import AT_LEAST, CALIBRATED, CALIBRATION_BINS, Cases
from fl_lightning.metrics import AccuracyWithinOne, RankedProbabilityScore

# Every worker has all the outputs already.
LOCAL: dict[str, Any] = {"sync_on_compute": False}
TRUSTING: dict[str, Any] = LOCAL | {"validate_args": False}


def clinical_scores(cases: Cases) -> dict[str, float]:
    cases = cases.in_fixed_order()
    scores = _of_decisions(cases)
    # A run that has diverged has no probabilities.
    if np.isfinite(cases.probabilities).all():
        scores |= _of_ranking(cases) | _of_probabilities(cases.probabilities, cases.labels)
        if cases.calibration:
            calibrated = cases.calibration.applied(cases.probabilities)
            again = _of_probabilities(calibrated, cases.labels)
            scores |= {f"{CALIBRATED}{name}": value for name, value in again.items()}
            for grade, referred in cases.calibration.referrals(cases.probabilities).items():
                scores |= _named_at(cases, grade, _of_referral(referred, cases.labels >= grade))
    return {name: scores.get(name, math.nan) for name in cases.names()}


def _of_decisions(cases: Cases) -> dict[str, float]:
    count, given = len(cases.classes), (cases.predictions, cases.labels)
    metrics: dict[str, Metric] = {
        "f1": library.MulticlassF1Score(count, **TRUSTING),
        "precision": library.MulticlassPrecision(count, **TRUSTING),
        "accuracy_within_one": AccuracyWithinOne(count, **LOCAL),
    }
    if all(map(np.ptp, given)):
        metrics["mcc"] = library.MulticlassMatthewsCorrCoef(count, **TRUSTING)
    return {name: _value(metric, *given) for name, metric in metrics.items()}


def _of_ranking(cases: Cases) -> dict[str, float]:
    columns = enumerate(cases.probabilities.T)
    by_class = [_of_one_ranking(column, cases.labels == label) for label, column in columns]
    scores = {
        name: float(np.mean([one[name] for one in by_class if name in one]))
        for name in {name for one in by_class for name in one}
    }
    tails = at_least(cases.probabilities)
    for grade in range(1, len(cases.classes)) if cases.ordered else ():
        scores |= _named_at(cases, grade, _of_one_ranking(tails[:, grade], cases.labels >= grade))
    return scores


def _of_one_ranking(scores: NDArray, positive: NDArray) -> dict[str, float]:
    has_both = positive.any() and not positive.all()
    metrics = {
        "auroc": (library.BinaryAUROC, has_both),
        "average_precision": (library.BinaryAveragePrecision, has_both),
    }
    # Beyond these bounds, the library would take them for logits.
    return _defined(metrics, scores.clip(0, 1), positive)


def _of_referral(referred: NDArray, positive: NDArray) -> dict[str, float]:
    metrics = {
        "sensitivity": (library.BinaryRecall, positive.any()),
        "specificity": (library.BinarySpecificity, not positive.all()),
        "ppv": (library.BinaryPrecision, referred.any()),
        "npv": (library.BinaryNegativePredictiveValue, not referred.all()),
    }
    return _defined(metrics, referred.astype(np.int64), positive)


def _of_probabilities(probabilities: NDArray, labels: NDArray) -> dict[str, float]:
    count = probabilities.shape[1]
    error = library.MulticlassCalibrationError(count, CALIBRATION_BINS, **TRUSTING)
    return {
        "rps": _value(RankedProbabilityScore(count, **LOCAL), probabilities, labels),
        "ece": _value(error, probabilities.clip(0, 1), labels),
    }


def _defined(metrics: dict[str, Any], preds: NDArray, positive: NDArray) -> dict[str, float]:
    return {
        name: _value(cls(**TRUSTING), preds, positive.astype(np.int64))
        for name, (cls, is_defined) in metrics.items()
        if is_defined
    }


def _named_at(cases: Cases, grade: int, scores: dict[str, float]) -> dict[str, float]:
    return {f"{name}{AT_LEAST}{cases.classes[grade]}": value for name, value in scores.items()}


def _value(metric: Metric, preds: NDArray, target: NDArray) -> float:
    with warnings.catch_warnings(action="ignore"):
        metric.set_dtype(torch.float64).update(
            *(torch.tensor(one.copy()) for one in (preds, target))
        )
        return metric.compute().item()
