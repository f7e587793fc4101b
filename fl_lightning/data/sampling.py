"""Which of a client's images make up an epoch, and in what order."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Sampling = Literal["shuffled", "balanced"]


def balanced_order(labels: NDArray, rng: np.random.Generator) -> NDArray:
    """As many positions as there are labels, shuffled, with equally many from each class there.

    Within a class, no image comes again before all the others have come.
    """
    classes = rng.permutation(np.unique(labels))
    # The classes that come first get what does not divide evenly.
    quotas = np.bincount(np.arange(len(labels)) % len(classes))
    drawn = [
        np.resize(rng.permutation(np.flatnonzero(labels == label)), quota)
        for label, quota in zip(classes, quotas, strict=True)
    ]
    return rng.permutation(np.concatenate(drawn))
