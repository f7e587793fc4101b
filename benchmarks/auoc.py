"""Seconds of processor time for one A_UOC, and how they grow with ten times the classes.

python benchmarks/auoc.py [REPEATS]
"""

import statistics
import sys
import time

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.scores import auoc, confusion_matrix

IMAGES_PER_CLASS = 50
KINDS = ("near the true grade", "at random", "in every cell")


def confusion(kind: str, count: int, seed: int) -> NDArray:
    rng = np.random.default_rng(seed)
    if kind == "in every cell":
        return rng.integers(1, 20, (count, count))
    labels = np.repeat(np.arange(count), IMAGES_PER_CLASS)
    near = np.rint(rng.normal(labels, count / 10)).clip(0, count - 1).astype(int)
    predictions = rng.integers(0, count, len(labels)) if kind == "at random" else near
    return confusion_matrix(predictions, labels, count)


def seconds(counts: NDArray) -> float:
    start = time.process_time()
    auoc(counts)
    return time.process_time() - start


def main(repeats: int = 3) -> None:
    print("| Predictions | Classes | Seconds | At ten times the classes | Ratio |")
    print("|---|---|---|---|---|")
    for kind in KINDS:
        for count in (30, 100):
            pairs = [
                [seconds(confusion(kind, size, seed)) for size in (count, 10 * count)]
                for seed in range(repeats)
            ]
            few, many = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {kind.capitalize()} | {count} | {few:.3f} | {many:.2f} | {many / few:.0f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
