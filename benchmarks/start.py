"""Seconds from a command to its first gradient step, against importing Lightning.

    python benchmarks/start.py [REPEATS]

The runs are the built-in example with a warm image cache. W&B runs offline, as it does for a user
without a key. The repeats are interleaved, and the table has their medians.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

COMMAND = [sys.executable, "-m", "fl_lightning"]
IMPORT = "Importing Lightning"
FURTHER_RUNS = 4
STOPWATCH = """
import os, time
from fl_lightning.hooks import Callback

class Stopwatch(Callback):
    def on_before_step(self, *_):
        self._note("step")

    def on_round_end(self, *_):
        self._note("round")

    def _note(self, event):
        with open(f"{event}.times", "a") as file:
            print(time.time(), file=file)
"""
SCRIPT = """
from fl_lightning import Client, FederatedData, FederatedTrainer
from stopwatch import Stopwatch

FederatedTrainer(rounds=1, callbacks=[Stopwatch()]).fit(Client(), FederatedData())
"""
TIMED = ["--trainer.rounds=1", "--trainer.callbacks+=stopwatch.Stopwatch"]
TINY = ["--data.source.train_size=200", "--data.source.test_size=50", "--data.source.side=16"]


def timed(command: list[str], cache: str, seeds: int = 1) -> dict[str, float]:
    """When the first step, the end of the last round and the exit came, in a new folder."""
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "XDG_CACHE_HOME": cache}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "stopwatch.py").write_text(STOPWATCH)
        Path(folder, "study.yaml").write_text(f"seeds: {[*range(seeds)]}\n")
        start = time.time()
        subprocess.run(
            command, cwd=folder, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True
        )
        times = {"exit": time.time() - start}
        for event, pick in (("step", min), ("round", max)):
            if (file := Path(folder, f"{event}.times")).exists():
                times[event] = pick(map(float, file.read_text().split())) - start
    return times


def measurements(cache: str) -> Iterator[tuple[str, float]]:
    # Python would take a while longer to end.
    bare = "import lightning, os; os._exit(0)"
    yield IMPORT, timed([sys.executable, "-c", bare], cache)["exit"]
    for name, options in (("default workers", []), ("one worker", ["--trainer.devices=1"])):
        times = timed([*COMMAND, "fit", *TIMED, *options], cache)
        yield f"`fit` to its first step, {name}", times["step"]
        yield f"From its last round to its exit, {name}", times["exit"] - times["round"]
    script = timed([sys.executable, "-c", SCRIPT], cache)
    yield "A script to its first step, default workers", script["step"]
    sweep = [*COMMAND, "sweep", "study.yaml", "--jobs=1", "--trainer.devices=1", *TIMED, *TINY]
    one, more = timed(sweep, cache), timed(sweep, cache, 1 + FURTHER_RUNS)
    yield "`sweep` to its first step", one["step"]
    yield "Each further tiny run of it, one at a time", (more["exit"] - one["exit"]) / FURTHER_RUNS


def main(repeats: int = 3) -> None:
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as cache:
        for options in ([], TINY):
            timed([*COMMAND, "fit", *TIMED, *options], cache)
        for _ in range(repeats):
            for name, value in measurements(cache):
                seconds[name].append(value)
    print("| Work | Seconds | Against the import |\n|---|---|---|")
    for name, values in seconds.items():
        median = statistics.median(values)
        print(f"| {name} | {median:.1f} | {median / statistics.median(seconds[IMPORT]):.2f} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
