"""How reading and caching scale, and that a cache larger than the allowed memory trains.

python benchmarks/reading.py SCRATCH_FOLDER
"""

import json
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

SIZES = (10_000, 100_000)
REPEATS = 1
MEMORY_CAP = 2 * 10**9


def write_set(folder: Path, count: int) -> None:
    """The table gives ids alone, so that each has to be looked up."""
    rng, lines = np.random.default_rng(0), ["image,label,patient"]
    for number in range(count):
        file = folder / f"{number // 1000}" / f"{number:07}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (64, 64), dtype=np.uint8)).save(file)
        lines.append(f"{file.stem},{number % 5},{number // 2}")
    (folder / "t.csv").write_text("\n".join(lines))


def read(folder: Path) -> None:
    from fl_lightning.data import ImageTable
    from fl_lightning.data.module import FederatedData, prepare

    shutil.rmtree(folder / ".cache", ignore_errors=True)
    source = ImageTable(folder / "t.csv", group_column="patient")
    figures = {}
    for cache in ("cold", "warm"):
        started = time.perf_counter()
        prepare(FederatedData(source, cache_dir=folder / ".cache"), 0)
        figures[f"{cache} seconds"] = time.perf_counter() - started
    figures["peak MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(json.dumps(figures))


def train_under_a_cap(folder: Path) -> None:
    """The cap counts all that the process allocates, and not the files that it maps."""
    options = {
        "data.source": "ImageTable",
        "data.source.path": folder / "t.csv",
        "data.image_size": 640,
        "data.batch_size": 4,
        "data.cache_dir": folder / ".large",
        "model.backbone": "torch.nn.AdaptiveAvgPool2d",
        "model.backbone.output_size": 4,
        "trainer.rounds": 1,
        "trainer.devices": 1,
        "trainer.run_dir": folder / ".run",
        "trainer.wandb.mode": "disabled",
    }
    subprocess.run(
        [sys.executable, "-m", "fl_lightning", "fit", *(f"--{k}={v}" for k, v in options.items())],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP)),
        check=True,
    )
    size = sum(file.stat().st_size for file in (folder / ".large").iterdir())
    print(f"Trained from a cache of {size / 1e9:.1f} GB under a cap of {MEMORY_CAP / 1e9:.1f} GB")
    for name in (".large", ".run"):
        shutil.rmtree(folder / name)


def main(scratch: Path) -> None:
    runs: dict[int, list[dict[str, float]]] = {count: [] for count in SIZES}
    for count in SIZES:
        if not (scratch / f"{count}/t.csv").exists():
            write_set(scratch / f"{count}", count)
    for count in SIZES * REPEATS:
        command = [sys.executable, __file__, scratch / f"{count}", "--read"]
        runs[count].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    for count, own in runs.items():
        medians = {key: round(statistics.median(run[key] for run in own), 1) for key in own[0]}
        print(f"{count:,} images: {medians}")
    train_under_a_cap(scratch / f"{SIZES[0]}")


if __name__ == "__main__":
    (read if "--read" in sys.argv else main)(Path(sys.argv[1]).absolute())
