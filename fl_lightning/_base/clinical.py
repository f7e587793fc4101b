"""The clinical scores' names, and the predictions that they are computed from. Light to import.

Those "at a threshold" end in `_ge_` and a class's name, and concern that grade or a higher one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.calibration import Calibration

OVERALL = (
    *("auroc", "average_precision", "f1", "precision", "mcc", "accuracy_within_one"),
    *("rps", "ece", "calibrated_rps", "calibrated_ece"),
)
OF_RANKING = ("auroc", "average_precision")
OF_REFERRAL = ("sensitivity", "specificity", "ppv", "npv")
ERRORS = ("rps", "ece", "calibrated_rps", "calibrated_ece")
OF_GRADES = ("accuracy_within_one", "rps", "calibrated_rps")
CALIBRATED = "calibrated_"
AT_LEAST = "_ge_"
CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Cases:
    """A model's outputs for N labelled images: classes of shape (N,), probabilities of (N, C)."""

    labels: NDArray
    predictions: NDArray
    probabilities: NDArray
    classes: Sequence[str]
    ordered: bool
    calibration: Calibration | None = None

    def subset(self, rows: NDArray | slice) -> Self:
        columns = ("labels", "predictions", "probabilities")
        return replace(self, **{name: getattr(self, name)[rows] for name in columns})

    def in_fixed_order(self) -> Self:
        """Sums round by the order of their terms, and a sorted table must give the same scores."""
        return self.subset(np.lexsort((self.labels, *self.probabilities.T)))

    def names(self) -> list[str]:
        return clinical_names(self.classes, self.ordered, self.calibration is not None)

    def grade_of(self, name: str) -> int:
        """That of a score at a threshold."""
        return self.classes.index(name.partition(AT_LEAST)[2])


def clinical_names(classes: Sequence[str], ordered: bool, calibrated: bool = True) -> list[str]:
    thresholds = classes[1:] if ordered else ()
    names = [name for name in OVERALL if ordered or name not in OF_GRADES]
    names += [f"{one}{AT_LEAST}{grade}" for grade in thresholds for one in OF_RANKING + OF_REFERRAL]
    return [name for name in names if calibrated or not needs_calibration(name)]


def is_clinical(name: str) -> bool:
    return name in OVERALL or is_at_threshold(name)


def is_at_threshold(name: str) -> bool:
    kind, _, grade = name.partition(AT_LEAST)
    return bool(grade) and kind in OF_RANKING + OF_REFERRAL


def needs_calibration(name: str) -> bool:
    return name.startswith(CALIBRATED) or name.partition(AT_LEAST)[0] in OF_REFERRAL
