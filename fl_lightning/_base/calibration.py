"""What validation has settled about a model's probabilities. Exports have a copy of this file."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A head may give a class no probability at all, which no scaling could raise.
LEAST_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Calibration:
    """Plain values, as checkpoints and JSON files keep them.

    Attributes:
        temperature: Divides the logarithms of the probabilities.
        biases: Are then added, one for each class.
        cutoffs: For each grade but the lowest, the probability of that grade or a higher one from
            which an image is referred. None where validation had images on one side only.
        target_sensitivity: What the cutoffs were chosen for. None for Youden's index.
    """

    temperature: float
    biases: list[float]
    cutoffs: list[float | None]
    target_sensitivity: float | None = None

    @classmethod
    def restore(cls, stored: Mapping[str, Any] | None) -> "Calibration | None":
        return cls(*(stored[field.name] for field in fields(cls))) if stored else None

    def applied(self, probabilities: NDArray) -> NDArray:
        return softmax(logarithms(probabilities) / self.temperature + self.biases)

    def referrals(self, probabilities: NDArray) -> dict[int, NDArray]:
        """Whether each image is referred, by each grade that has a cutoff."""
        tails = at_least(probabilities)
        cutoffs = enumerate(self.cutoffs, 1)
        return {grade: tails[:, grade] >= one for grade, one in cutoffs if one is not None}

    def columns(self, probabilities: NDArray, classes: list[str]) -> dict[str, list[float]]:
        """Those of a table of calibrated predictions."""
        calibrated = zip(classes, self.applied(probabilities).T.tolist(), strict=True)
        return {f"p_{name}": [float(f"{p:.8g}") for p in column] for name, column in calibrated} | {
            f"refer_ge_{classes[grade]}": referred.astype(int).tolist()
            for grade, referred in self.referrals(probabilities).items()
        }


def at_least(probabilities: NDArray) -> NDArray:
    """For each class, the probability of it or a later one."""
    return np.minimum(probabilities[:, ::-1].cumsum(1, dtype=np.float64)[:, ::-1], 1)


def logarithms(probabilities: NDArray) -> NDArray:
    return np.log(np.maximum(probabilities.astype(np.float64), LEAST_PROBABILITY))


def softmax(logits: NDArray) -> NDArray:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)
