"""The differential privacy of the released pixels."""

from collections.abc import Sequence

import numpy as np

NOT_COVERED = (
    "It covers the released pixels, given q and a secret seed. It does not cover their labels, "
    "q itself, or the model updates"
)
# Opacus' own orders end too soon for a very small or a very large ε.
ORDERS = (1 + np.geomspace(1e-4, 1e4, 400)).tolist()


def epsilon(noise: Sequence[float], max_norm: float, delta: float) -> float:
    """ε for replacing one image, which moves its residual by twice the bound at most.

    Each view is one Gaussian release of that residual, composed by Opacus' Rényi accountant.
    """
    from opacus.accountants import RDPAccountant  # Slow to import, and seldom needed.

    accountant = RDPAccountant()
    for deviation in noise:
        accountant.step(noise_multiplier=deviation / (2 * max_norm), sample_rate=1.0)
    return max(0.0, float(accountant.get_epsilon(delta, alphas=ORDERS)))
