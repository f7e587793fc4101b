"""Estimating a study's time, memory and disk from short trials on a part of its data."""

import multiprocessing
import tempfile
import time
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
import torch
from rich.filesize import decimal

from fl_lightning._base.console import say, with_progress
from fl_lightning.data.partitions import NOBODY
from fl_lightning.data.prepared import PreparedData
from fl_lightning.data.splitting import members_by_client
from fl_lightning.errors import RunError, first_line
from fl_lightning.hooks import Callback
from fl_lightning.runtime.forking import start_process
from fl_lightning.study.footprint import peak_memory
from fl_lightning.study.grid import shown
from fl_lightning.study.pool import become_task, divide_machine, environment_of
from fl_lightning.study.rehearsal import build_for_trial, parts_of
from fl_lightning.study.task import KEPT_OF_STAGES, LOG, Task
from fl_lightning.tracking.history import History, Row
from fl_lightning.tracking.tables import aligned

BATCHES_PER_CLIENT = 8
TRIAL_ROUNDS = 3


@dataclass(frozen=True)
class Trial:
    """What a run costs on one device, scaled up to all of its data.

    Attributes:
        fixed_seconds: Start-up, earlier stages and the test.
        epoch_seconds: One pass of a cohort, or all of its `local_steps`.
        round_seconds: The rest of a round.
        kept_disk: What is left of `disk` once the resume state is dropped.
    """

    fixed_seconds: float
    epoch_seconds: float
    round_seconds: float
    memory: int
    gpu_memory: int
    disk: int
    kept_disk: int

    def seconds(self, task: Task) -> float:
        trainer = task.run.config["trainer"]
        per_round = self.round_seconds + trainer["local_epochs"] * self.epoch_seconds
        return self.fixed_seconds + trainer["rounds"] * per_round


def estimate(tasks: list[Task], jobs: int | None) -> None:
    if not tasks:
        say("No run is pending, so there is nothing to estimate")
        return
    kinds: dict[str, list[Task]] = {}
    for task in tasks:
        kinds.setdefault(task.kind, []).append(task)
    slots = divide_machine(tasks, jobs)
    rows = [["", "runs", "longest run", "memory", "GPU memory", "disk a run"]]
    seconds, disk, kept = 0.0, 0, 0
    for alike in with_progress(kinds.values(), len(kinds), f"Running {len(kinds)} short trials"):
        trial = _in_own_process(alike[0], environment_of(slots[0]))
        times = [trial.seconds(task) for task in alike]
        seconds += sum(times)
        disk, kept = disk + len(alike) * trial.disk, kept + len(alike) * trial.kept_disk
        common = set.intersection(*(set(task.run.labels.items()) for task in alike))
        title = shown(dict(item for item in alike[0].run.labels.items() if item in common))
        sizes = [decimal(n) if n else "" for n in (trial.memory, trial.gpu_memory, trial.disk)]
        rows.append([title, str(len(alike)), _clock(max(times)), *sizes])
    say(aligned(rows, left=1))
    say(
        f"Time: {_clock(seconds)} on one device, or {_clock(seconds / len(slots))} here with "
        f"{len(slots)} at a time. Early stopping and resuming make it less"
    )
    say(f"Disk: {decimal(disk)}, or {decimal(kept)} with --drop_resume_state")


def _in_own_process(task: Task, environment: dict[str, str]) -> Trial:
    """Peak memory is a property of a process."""
    with tempfile.TemporaryDirectory(prefix="fl-lightning-") as scratch:
        ours, theirs = multiprocessing.Pipe()
        trial = replace(task, folder=Path(scratch))
        process = start_process(_serve, trial, task.folder, environment, theirs)
        theirs.close()
        try:
            outcome = ours.recv()
        except EOFError:
            outcome = "its process was killed, perhaps for lack of memory"
        finally:
            process.kill()
            process.join()
    if not isinstance(outcome, Trial):
        raise RunError(f"the trial of {task.run.title} failed: {outcome}")
    return outcome


def _serve(task: Task, real_folder: Path, environment: dict[str, str], pipe: Connection) -> None:
    become_task(environment, task.folder / LOG)
    try:
        pipe.send(_trial(task, real_folder))
    except Exception as error:
        pipe.send(first_line(error))


def _trial(task: Task, real_folder: Path) -> Trial:
    started = time.perf_counter()
    config = deepcopy(task.run.config)
    config["trainer"] |= {"run_dir": str(task.folder), "local_epochs": 1}
    config["trainer"]["wandb"]["mode"] = "disabled"
    steps = config["trainer"].get("local_steps")
    if steps:
        config["trainer"]["local_steps"] = min(steps, BATCHES_PER_CLIENT)
    trainer, model, data = parts_of(task.run, config)
    period = max(
        callback.period for callback in trainer.callbacks if isinstance(callback, Callback)
    )
    trainer.rounds = min(trainer.rounds, max(TRIAL_ROUNDS, period + 1))
    run = trainer._plan(model, data, task.run.seed)
    thinned = _thinned(run.data)
    scale, test_scale = (len(run.data.rows(s)) / len(thinned.rows(s)) for s in ("train", "test"))
    hardware = trainer._hardware()
    with hardware.applied():
        build_for_trial(run, real_folder)
        results = replace(run, data=thinned)(hardware.one_worker())
    outside_rounds = time.perf_counter() - started - results["totals"]["round_seconds"]
    rows = list(History(task.folder).rows())
    earlier = results["totals"]["round_seconds"] - sum(row["round_seconds"] for row in rows)
    # The first round also pays for the first use of each kernel.
    later = rows[1:] or rows
    aggregation, training = _mean(later, "aggregate_seconds"), _mean(later, "train_seconds")
    scoring = _mean(later, "round_seconds") - training
    test_seconds = (
        test_scale * scoring * len(thinned.rows("test")) / max(len(thinned.rows("val")), 1)
    )
    rounds = task.run.config["trainer"]["rounds"]
    growth = {"predictions.csv": test_scale, "metrics.jsonl": rounds / len(rows), "last.ckpt": 0}
    kept = round(sum(_size([file]) * growth.get(file.name, 1) for file in task.folder.iterdir()))
    return Trial(
        fixed_seconds=outside_rounds + scale * earlier + test_seconds,
        epoch_seconds=(steps / trainer.local_steps if steps else scale) * (training - aggregation),
        round_seconds=aggregation + scale * scoring,
        memory=peak_memory(),
        gpu_memory=torch.cuda.max_memory_reserved() if hardware.uses_cuda else 0,
        disk=kept + _resume_state(task.folder, len(run.data.layout.client_names), scale),
        kept_disk=kept,
    )


def _thinned(data: PreparedData) -> PreparedData:
    """The same share of every client's images, and a few batches of the test split."""
    owners, splits = data.layout.owners.copy(), data.layout.splits.copy()
    clients, enough = len(data.layout.client_names), BATCHES_PER_CLIENT * data.batch_size
    share = min(1, enough * clients / len(data.rows("train")))
    rng = np.random.default_rng(0)
    for members in members_by_client(data.layout.owners, clients):
        for split in ("train", "val"):
            own = rng.permutation(members[splits[members] == split])
            owners[own[max(2, round(share * len(own))) :]] = NOBODY
    # These belong to nobody, and so are left out.
    splits[rng.permutation(data.rows("test"))[enough:]] = "train"
    layout = replace(data.layout, owners=owners, splits=splits)
    return replace(data, layout=layout, is_thinned=True)


def _resume_state(folder: Path, clients: int, scale: float) -> int:
    """At worst, the best and the last round each have a checkpoint and every client's state."""
    of_clients = list(folder.glob("clients/*/*"))
    owners = {file.parent for file in of_clients}
    state = 2 * clients * len(owners) * _size(of_clients) / max(len(of_clients), 1)
    of_stages = [file for file in folder.glob("stages/*/*") if file.suffix not in KEPT_OF_STAGES]
    stages = sum(_size([file]) * (1 if file.suffix == ".ckpt" else scale) for file in of_stages)
    return round(_size([folder / "last.ckpt"]) + state + stages)


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files if file.is_file())


def _mean(rows: list[Row], key: str) -> float:
    return float(np.mean([row[key] for row in rows]))


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
