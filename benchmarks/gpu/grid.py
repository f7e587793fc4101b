"""Times one work of the speed benchmark for each number of workers, precision and kind of kernel.

All are timed in this one process, which spares each the import of Lightning.
"""

import argparse
import io
import re
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from precisions import precisions
from prepare import generated, write_inputs
from steps import report
from with_ours import clock, fit
from work import HELD_OUT, WORKS, Work, options

from fl_lightning.data import Catalog, Source
from fl_lightning.runtime.forking import warm_up


class GreyNoise(Source):
    """For the paper's round, in a shape that `Phantom` does not have."""

    def __init__(self, work: Work, height: int, width: int) -> None:
        self.count, self.shape = work.clients * work.images, (height, width)

    def read(self) -> Catalog:
        splits = ["train"] * self.count + ["test"] * HELD_OUT["phantom"]
        images = np.random.default_rng(0).integers(0, 256, (len(splits), *self.shape), np.uint8)
        return Catalog(images, np.arange(len(splits)) % 8, range(8), splits=splits)


def measure(given: argparse.Namespace, **settings: Any) -> dict[str, Any]:
    torch.cuda.empty_cache()
    with redirect_stdout(io.StringIO()) as said:
        fit(given.folder, given.work, accelerator="cuda", **settings)
    *_, start, end = clock.round_ends
    (workers,) = re.findall(r"^Workers: (\d+)", said.getvalue(), re.MULTILINE)
    return {"workers": int(workers), "round_seconds": round(end - start, 3)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--size", type=int, nargs=2, help="Of the paper's images.")
    parser.add_argument("--grid", type=int, nargs="+", default=[], help="Workers, beside auto.")
    parser.add_argument("of_the_work", nargs="+")
    own = parser.parse_args()
    warm_up()
    given, name = options(own.of_the_work), own.of_the_work[1]
    given.folder.mkdir(exist_ok=True)
    source = generated(given.work, side=8 if own.small else 128)
    write_inputs(
        given.folder, WORKS[name], GreyNoise(given.work, *own.size) if own.size else source
    )
    # More workers than clients would only stand by.
    counts = ["auto", *sorted({min(count, given.work.cohort) for count in own.grid})]
    kernels = (None,) if own.compile else (None, False)
    for deterministic, precision, devices in product(kernels, precisions(), counts):
        settings = {"devices": devices, "precision": precision, "compile": own.compile}
        row = {"work": name, "contender": "fl-lightning"} | settings
        row["deterministic"] = deterministic is None
        report(row, partial(measure, given, deterministic=deterministic, **settings))
