"""Times fl-lightning beside Flower, pfl and a plain loop, and prints the tables.

    python benchmarks/speed/run.py CIFAR [--device cuda]

CIFAR is the official archive, or a folder with train/ and test/ class folders. Each measurement is
added to a file in --folder, and the same command goes on from there.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from launching import HERE, install_peers, leave_the_network, measure
from tables import BESIDE_PEERS, ONE_MORE, OURS, PROBE, WITHOUT, print_tables
from work import WORKS

from fl_lightning.runtime.cluster import available_cores
from fl_lightning.runtime.hardware import Hardware, device_name

SCALING = ("100 clients", "10 clients, 200 images", "10 clients, 2,000 images")
WORKERS_PER_GPU = (1, 2, 4)


@dataclass(frozen=True)
class Entry:
    """`settings` are workers and threads. After the first repeat, the fastest alone runs."""

    work: str
    name: str
    script: str = "ours"
    flags: tuple[str, ...] = ()
    settings: tuple[tuple[int | None, int], ...] = ((None, 1),)
    is_main: bool = False


def entries(device: str) -> Iterator[Entry]:
    cores, gpus = available_cores(), torch.cuda.device_count()
    spread = [(n, cores // n) for n in range(cores, 0, -1) if cores % n == 0]
    ours: Any = [(None, 1)]
    if device == "cuda":
        ours = spread = [(n * gpus, max(1, cores // (n * gpus))) for n in WORKERS_PER_GPU]
    # pfl gives each process a GPU of its own.
    for_pfl = tuple(spread[:1] if device == "cuda" else spread)
    native = Hardware(device, None, None, 1, "auto", False).with_precision_chosen().precision
    for work in (*BESIDE_PEERS, "paper"):
        is_main = work in ("thesis", "niid", "paper")
        beside = partial(Entry, work, is_main=is_main)
        yield Entry(work, OURS, settings=tuple(ours), is_main=is_main or work == "cross-device")
        if native != "32-true":
            yield beside(f"{OURS}, bf16", flags=("--precision=bf16-mixed",), settings=ours)
        if work != "paper":
            yield beside("pfl", "pfl", settings=for_pfl)
            yield beside("pfl, channels-last", "pfl", ("--channels_last",), for_pfl[:1])
            yield beside("Flower", "flower", settings=tuple(spread))
        yield Entry(work, "Plain loop", "loop", settings=((1, cores),), is_main=work == "paper")
        if device == "cpu" and work == "paper":
            yield beside(ONE_MORE, settings=((min(cores + 1, 5), 1),))
        if device == "cpu" and work in ("thesis", "niid"):
            yield from without_each_trick(work)
    yield Entry("paper-short", OURS, is_main=True)
    yield from without_each_trick("paper-short") if device == "cpu" else ()
    yield Entry("paper-short", PROBE, flags=("--probe", "--rounds=3"), is_main=True)
    yield Entry("1,000 clients", OURS, is_main=True)
    yield Entry("1,000 clients", "MOON", flags=("--method=MOON",), is_main=True)
    yield Entry("thesis", f"{OURS}, one worker", settings=((1, 1),))
    for method, rounds in (("FedProx", 2), ("MOON", 2), ("FedALA", 3)):
        yield Entry("paper", method, flags=(f"--method={method}", f"--rounds={rounds}"))
    yield from (Entry(work, OURS) for work in SCALING)
    yield Entry("10 clients", "MOON", flags=("--method=MOON",))
    for work in ("10 clients", "1,000 clients"):
        yield Entry(work, "SCAFFOLD", flags=("--method=SCAFFOLD",))


def without_each_trick(work: str) -> Iterator[Entry]:
    for name, switch in WITHOUT.items():
        yield Entry(work, name, flags=(f"--off={switch}",), is_main=True)


def run(entry: Entry, workers: int | None, threads: int, given: argparse.Namespace) -> dict:
    python = (
        sys.executable if entry.script in ("ours", "loop") else given.folder / "peers/bin/python"
    )
    command = [python]
    if entry.script == "pfl" and workers != 1:
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
        command += ["--master-addr=127.0.0.1"]
    command += [HERE / f"with_{entry.script}.py", given.folder, entry.work, *entry.flags]
    command += [f"--device={given.device}", f"--threads={threads}"]
    command += [f"--workers={workers}"] * bool(workers)
    return measure(
        command,
        {"OMP_NUM_THREADS": str(threads), "PFL_PYTORCH_DEVICE": "cpu" * (given.device == "cpu")},
    )


def matmul_rate(device: str) -> float:
    """The best of many float32 products, in FLOP/s, on all cores or GPUs."""
    torch.set_num_threads(available_cores())
    side, best = 8192 if device == "cuda" else 2048, float("inf")
    square = torch.randn(side, side, device=device)
    for _ in range(20):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * side**3 / best * (torch.cuda.device_count() if device == "cuda" else 1)


def main(given: argparse.Namespace) -> None:
    given.folder.mkdir(parents=True, exist_ok=True)
    install_peers(given.folder / "peers")
    leave_the_network()
    if not WORKS["paper"].initial_weights(given.folder).exists():
        subprocess.run([sys.executable, HERE / "prepare.py", given.folder, given.cifar], check=True)
    file = given.folder / f"results-{given.device}.jsonl"
    rows = [*map(json.loads, file.read_text().splitlines())] if file.exists() else []
    rate = matmul_rate(given.device)
    for repeat in range(max(given.repeats, given.other_repeats)):
        for entry in entries(given.device):
            if repeat >= (given.repeats if entry.is_main else given.other_repeats):
                continue
            own = [row for row in rows if (row["work"], row["name"]) == (entry.work, entry.name)]
            fastest = [min(own, key=lambda row: row["round"])["setting"]] if repeat else []
            for setting in fastest or map(list, entry.settings):
                key = {"work": entry.work, "name": entry.name, "setting": setting, "repeat": repeat}
                if not any(key.items() <= row.items() for row in own):
                    rows.append(row := key | run(entry, *setting, given))
                    with file.open("a") as results:
                        print(json.dumps(row), file=results)
                    print(f"{entry.work}, {entry.name}: {row['round']:.2f} s", file=sys.stderr)
    print(f"{device_name(torch.device(given.device))}, {available_cores()} cores, ", end="")
    print(f"PyTorch {torch.__version__}, matmul at {rate / 1e9:.0f} GFLOP/s\n")
    print_tables(rows, rate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cifar", type=Path)
    parser.add_argument("--folder", type=lambda text: Path(text).absolute(), default="runs/speed")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=3, help="Of the main comparisons.")
    parser.add_argument("--other_repeats", type=int, default=3)
    main(parser.parse_args())
