"""study/ordinal on generated images in CSAW-M's layout. Run it again to continue.

    python benchmarks/ordinal.py grid [OPTION]...    all 189 runs, tiny and short, and their report
    python benchmarks/ordinal.py memory              each method's peak memory at 632×512

The backbone starts from random weights. Options go to `sweep`.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from fl_lightning.study.plan import Plan

COMMAND = [sys.executable, "-m", "fl_lightning"]
SHORT = ["--trainer.local_epochs=1", "--model.backbone.weights=null"]
SHORT += ["--trainer.wandb.mode=disabled"]
METHODS = ("FedAvg", "FedProx", "MOON", "FedALA")


def generate(root: Path, counts: dict[str, int], size: tuple[int, int]) -> None:
    """Noise that brightens with the grade."""
    rng = np.random.default_rng(0)
    for split, count in counts.items():
        table = root / "labels" / f"CSAW-M_{split}.csv"
        if table.exists():
            continue
        (images := root / "images/preprocessed" / split).mkdir(parents=True, exist_ok=True)
        grades = {f"{split}_{number}.png": number % 8 + 1 for number in range(count)}
        for name, grade in grades.items():
            pixels = rng.integers(0, 90, size, dtype=np.uint8) + 20 * grade
            Image.fromarray(pixels).save(images / name)
        table.parent.mkdir(exist_ok=True)
        table.write_text("Filename;Label\n" + "".join(f"{n};{g}\n" for n, g in grades.items()))


def sweep(folder: Path, *options: str) -> None:
    place = [f"--folder={folder}", f"--data.source.path={folder / 'CSAW-M'}"]
    subprocess.run([*COMMAND, "sweep", "study/ordinal", *place, *SHORT, *options], check=True)


def grid(options: list[str]) -> None:
    folder = Path("runs/ordinal-tiny")
    generate(folder / "CSAW-M", {"train": 64, "test": 16}, (20, 16))
    tiny = ["--trainer.rounds=1", "--data.image_size=[20,16]", "--drop_resume_state"]
    sweep(folder, *tiny, *options)
    subprocess.run([*COMMAND, "report", folder], check=True)


def memory() -> None:
    """One client holds one batch. MOON and FedALA come into their own in the second round."""
    folder = Path("runs/ordinal-memory")
    generate(folder / "CSAW-M", {"train": 20, "test": 2}, (632, 512))
    one_batch = ["--data.partition=IID", "--data.partition.num_clients=1", "--trainer.devices=1"]
    sweep(folder, *one_batch, "--trainer.rounds=2", "--prepare", "--only", "index=0")
    runs = Plan.load(folder).runs
    for method in METHODS:
        index = next(at for at, run in enumerate(runs) if run.labels["method"] == method)
        noted = folder / f"{method}.txt"
        if not noted.exists():
            process = subprocess.Popen([*COMMAND, "sweep", folder, f"--index={index}"])
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{method} failed")
            noted.write_text(
                f"{method}: peak resident memory {usage.ru_maxrss * 1024 / 1e9:.1f} GB"
            )
        print(noted.read_text(), flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["grid", *options]:
            grid(options)
        case ["memory"]:
            memory()
        case _:
            sys.exit(__doc__)
