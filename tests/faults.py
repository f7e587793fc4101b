"""Kills a run at random moments, restarts it each time, and compares it with an undisturbed one.

python tests/faults.py moon-climb --kills 30
python tests/faults.py behind --kills 10
python tests/faults.py fedfed --kills 30
"""

import argparse
import os
import random
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from support import (
    COMMAND,
    TINY,
    assert_same_run,
    cli,
    members,
    results,
    rows,
    started,
    timeless_rows,
    wait_until,
)

FAULTS = [
    ("the group", signal.SIGKILL),
    ("one worker", signal.SIGKILL),
    ("the command", signal.SIGTERM),
    ("the group", signal.SIGINT),
]
# A restart gets through at most about this many rounds, so the run outlasts its kills.
ROUNDS_PER_KILL = 4
SHARE_DURING_START = 0.2


def scenario(name, rounds):
    """The run's options, and the folder within it of the stage that is to be hit."""
    if name == "fedfed":
        options = ["--config=method/fedfed", f"--trainer.callbacks.FedFed.rounds={rounds}"]
        return options, "stages/distillation"
    # A model of this size has its checkpoints written behind the next round.
    wide = ["--model.backbone.width=36"] * (name == "behind")
    return [
        *wide,
        "--config=method/moon",
        "--config=method/climb",
        "--trainer.callbacks.CLIMB.period=2",
        "--trainer.clients_per_round=3",
        f"--trainer.rounds={rounds}",
    ], "."


def logged(folder):
    file = folder / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def files(run):
    return {path.relative_to(run) for path in Path(run).rglob("*") if path.suffix != ".png"}


def strike(process, target, number, rng):
    if target == "the group":
        os.killpg(process.pid, number)
        return
    # The command is the first worker. The others are children of the server that it started.
    others = [one for one in members(process) if process.pid not in (one.pid, one.ppid())]
    victim = rng.choice(others) if target == "one worker" and others else process
    with suppress(psutil.NoSuchProcess):
        victim.send_signal(number)


def torment(name, kills, seed, during_start=SHARE_DURING_START):
    rng, rounds = random.Random(seed), ROUNDS_PER_KILL * (kills + 1)
    options, stage = scenario(name, rounds)
    fit, hit = ["fit", *TINY, *options], Path("run", stage)
    cli(*fit, "--trainer.run_dir=calm", "--trainer.devices=1")
    round_seconds = min(row["round_seconds"] for row in rows(Path("calm", stage)))
    faults = [fault for _ in range(kills) for fault in rng.sample(FAULTS, len(FAULTS))]
    start_seconds = 0.0
    for count, (target, number) in enumerate(faults[:kills]):
        workers = rng.choice([2, 3] if target == "one worker" else [1, 2, 3]) if count else 2
        early, moment = rng.random() < during_start and count, rng.random()
        before, began = logged(hit), time.monotonic()
        with started(COMMAND, *fit, "--trainer.run_dir=run", f"--trainer.devices={workers}") as run:
            if early:
                time.sleep(moment * start_seconds)
            else:
                wait_until(lambda: logged(hit) > before or run.poll() is not None)  # noqa: B023
                start_seconds = min(start_seconds or 1e9, time.monotonic() - began)
                time.sleep(moment * round_seconds)
            assert run.poll() is None, run.communicate()
            strike(run, target, number, rng)
            _, errors = run.communicate(timeout=60)
            wait_until(lambda: not members(run), seconds=60)
        assert run.returncode != 0
        assert logged(hit) < rounds, "the stage ended before its last kill"
        assert early or "Traceback" not in errors, errors
        when = "while starting" if early else f"at round {logged(hit)}"
        print(f"{count + 1}: {number.name} to {target} of {workers}, {when}: exit {run.returncode}")
    cli(*fit, "--trainer.run_dir=run", "--trainer.devices=2")
    assert_same_run("run", "calm")
    assert timeless_rows(hit) == timeless_rows(Path("calm", stage))
    assert [row["round"] for row in rows(hit)] == list(range(1, rounds + 1))
    assert not (strays := files("run") ^ files("calm")), strays
    return results()["weights_sha256"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario", choices=["moon-climb", "behind", "fedfed"])
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    os.environ["WANDB_MODE"] = "disabled"
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        weights = torment(given.scenario, given.kills, given.seed)
    print(
        f"After {given.kills} kills: the same bits ({weights[:12]}), files and rows, and no orphan"
    )
