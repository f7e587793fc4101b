"""Fitting a calibration, and choosing the operating points, on a model's validation outputs."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from fl_lightning._base.calibration import Calibration, at_least, logarithms, softmax

# The standard deviation of a normal prior on each bias, and on the temperature's logarithm. A few
# images, or a class without any, would otherwise drive them to infinity.
PRIOR_SPREAD = 1.0
WIDEST_LOG_TEMPERATURE = 5.0


def calibrate(
    probabilities: NDArray, labels: NDArray, ordered: bool, target_sensitivity: float | None
) -> Calibration | None:
    """None if training has diverged."""
    if not np.isfinite(probabilities).all():
        return None
    log_temperature, *biases = _most_probable(logarithms(probabilities), labels).tolist()
    tails, grades = at_least(probabilities), range(1, probabilities.shape[1]) if ordered else ()
    cutoffs = [_cutoff(tails[:, grade], labels >= grade, target_sensitivity) for grade in grades]
    return Calibration(math.exp(log_temperature), biases, cutoffs, target_sensitivity)


def _most_probable(logs: NDArray, labels: NDArray) -> NDArray:
    """No matrix is multiplied, since the number of threads would then change the bits."""
    truth = np.arange(len(labels)), labels

    def loss_and_gradient(point: NDArray) -> tuple[float, NDArray]:
        scaled = logs * math.exp(-point[0])
        excess = softmax(scaled + point[1:])
        loss = -np.log(np.maximum(excess[truth], np.finfo(float).tiny)).sum()
        excess[truth] -= 1
        gradient = np.array([-(excess * scaled).sum(), *excess.sum(0)]) + point / PRIOR_SPREAD**2
        return (loss + (point**2).sum() / (2 * PRIOR_SPREAD**2)) / len(logs), gradient / len(logs)

    count = logs.shape[1]
    bounds = [(-WIDEST_LOG_TEMPERATURE, WIDEST_LOG_TEMPERATURE), *[(None, None)] * count]
    return minimize(loss_and_gradient, np.zeros(1 + count), jac=True, bounds=bounds).x


def _cutoff(scores: NDArray, positive: NDArray, target_sensitivity: float | None) -> float | None:
    """Halfway between two images' scores, so that rounding moves no image across it."""
    if positive.all() or not positive.any():
        return None
    values, ranks = np.unique(-scores, return_inverse=True)
    found, false = (np.bincount(ranks, side).cumsum() for side in (positive, ~positive))
    if target_sensitivity is None:
        last = np.argmax(found * false[-1] - false * found[-1])
    else:
        last = np.argmax(found / found[-1] >= target_sensitivity)
    return float(-values[last : last + 2].mean()) if last + 1 < len(values) else 0.0
