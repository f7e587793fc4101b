"""Times `report` on 2,000 run folders: python benchmarks/report.py RUN_FOLDER

They are copies of that finished run, laid out as 5 partitions × 8 methods × 5 heads × 10 seeds.
"""

import itertools
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fl_lightning.study.plan import Plan, PlannedRun

SIZES = {"partition": 5, "method": 8, "head": 5}
SEEDS = 10
COPIED = ("run.json", "metrics.jsonl", "predictions.csv", "partition.csv")


def multiply(original: Path, folder: Path) -> None:
    config = json.loads((original / "run.json").read_text())["config"]
    results = json.loads((original / "results.json").read_text())
    axes = {axis: [f"{axis}{n}" for n in range(size)] for axis, size in SIZES.items()}
    rng, runs = random.Random(0), []
    for number, (*labels, seed) in enumerate(itertools.product(*axes.values(), range(SEEDS))):
        (copy := folder / str(number)).mkdir()
        for name in COPIED:
            shutil.copy(original / name, copy)
        scores = {
            key: rng.random() for key, value in results["test"].items() if type(value) is float
        }
        (copy / "results.json").write_text(json.dumps(results | {"test": results["test"] | scores}))
        own = config | {"seed_everything": seed}
        runs.append(PlannedRun(copy.name, copy.name, dict(zip(axes, labels, strict=True)), own))
    Plan(folder, "large", axes, {}, str(folder), "", runs).save()


def seconds(*arguments: str) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "fl_lightning", "report", *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        multiply(Path(sys.argv[1]), Path(scratch))
        for options in ([], ["--no_figures"]):
            times = [seconds(scratch, *options) for _ in range(3)]
            spread = f"{min(times):.1f} to {max(times):.1f}"
            print(" ".join(["report", *options]), f"{statistics.median(times):.1f} s ({spread})")
