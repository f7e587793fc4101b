"""Running a study's tasks on this machine, each in a process of its own."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import torch

from fl_lightning._base.console import say, set_up_console
from fl_lightning._base.files import writing
from fl_lightning.errors import InputError, RunError
from fl_lightning.runtime import slurm
from fl_lightning.runtime.cluster import available_cores
from fl_lightning.runtime.forking import end_with_parent, start_process
from fl_lightning.runtime.locks import BusyError
from fl_lightning.runtime.sharing import MOST_ON_A_CARD
from fl_lightning.runtime.signals import raise_on_signals
from fl_lightning.runtime.spares import dismiss_spares, fork_spares
from fl_lightning.study.footprint import Footprint, footprint_told
from fl_lightning.study.sharing import Machine, SharedCards, Slot, cores_of
from fl_lightning.study.status import status_of
from fl_lightning.study.task import LOG, Task

STOP_SECONDS = 20
LOOK_SECONDS = 60
# The exit status of a run that was stopped, or that another process has taken.
NOT_FAILED = 75


@dataclass
class _Running:
    task: Task
    process: BaseProcess
    started: float
    pipe: Connection | None

    def footprints(self) -> Iterator[Footprint]:
        try:
            while self.pipe and self.pipe.poll():
                yield self.pipe.recv()
        except (EOFError, OSError):
            self.pipe = None


def divide_machine(tasks: list[Task], jobs: int | None) -> list[Slot]:
    """Many runs on one device each are quicker than each run on many."""
    trainers = [task.run.config["trainer"] for task in tasks]
    gpus = _gpus() if any(trainer["accelerator"] != "cpu" for trainer in trainers) else []
    capacity = len(gpus) or max(1, available_cores() // max(t["threads"] for t in trainers))
    asked = max(1 if t["devices"] == "auto" else t["devices"] for t in trainers)
    jobs = min(jobs or max(1, capacity // asked), len(tasks))
    each = max(1, capacity // jobs)
    return [
        Slot(
            [gpus[(job * each + n) % len(gpus)] for n in range(each)] if gpus else [],
            None if jobs == 1 else each,
        )
        for job in range(jobs)
    ]


def run_here(tasks: list[Task], jobs: int | None) -> None:
    slots = divide_machine(tasks, jobs)
    machine = Machine(slots)
    at_a_time = f"{len(slots)} at a time"
    if not jobs and _may_share(tasks, slots):
        machine = SharedCards(slots)
        at_a_time += f", or up to {MOST_ON_A_CARD} on a GPU if they are small"
    say(f"Running {len(tasks)}, {at_a_time}. Each writes to {LOG} in its folder")
    for count, (ended, seconds) in enumerate(_run_all(tasks, machine), 1):
        status = status_of(ended.run, ended.folder)
        elapsed = timedelta(seconds=round(seconds))
        detail = f": {status.detail}" if status.detail else ""
        say(f"[{count}/{len(tasks)}] {status.state} {elapsed} {ended.run.title}{detail}")


def _may_share(tasks: list[Task], slots: list[Slot]) -> bool:
    """Runs that ask for several workers, or for the CPU, keep to their slots."""
    trainers = [task.run.config["trainer"] for task in tasks]
    return (
        len(tasks) > len(slots)
        and all(len(slot.gpus) == 1 for slot in slots)
        and all(one["devices"] in ("auto", 1) and one["accelerator"] != "cpu" for one in trainers)
        # Where no second run could have its cores, the first keeps its choice of workers.
        and available_cores() >= (len(slots) + 1) * min(map(cores_of, tasks))
    )


def _run_all(tasks: list[Task], machine: Machine) -> Iterator[tuple[Task, float]]:
    waiting = tasks[::-1]
    running: dict[int, _Running] = {}
    try:
        while waiting or running:
            while waiting and (slot := machine.admit(waiting[-1])):
                one = _start(waiting.pop(), slot, isinstance(machine, SharedCards))
                running[one.process.sentinel] = one
            # The runs save their rounds in their own processes.
            slurm.progress.set()
            ready = _wait_for_one(running)
            for one in running.values():
                for footprint in one.footprints():
                    machine.hear(one.task, footprint)
            for ended in [running.pop(key) for key in list(running) if key in ready]:
                ended.process.join()
                _record_silent_death(ended)
                has_failed = ended.process.exitcode not in (0, NOT_FAILED)
                if machine.release(ended.task, has_failed):
                    _put_back(ended.task, waiting)
                else:
                    yield ended.task, time.monotonic() - ended.started
    finally:
        _end([one.process for one in running.values()])


def _start(task: Task, slot: Slot, is_measured: bool) -> _Running:
    ours, theirs = multiprocessing.Pipe(duplex=False) if is_measured else (None, None)
    task = replace(task, devices=slot.devices)
    # A run may take more workers than it has devices, to keep them all busy.
    workers = task.most_workers(MOST_ON_A_CARD * len(slot.gpus) or 2 * available_cores())
    process = start_process(_work, task, environment_of(slot), workers, theirs)
    if theirs:
        theirs.close()
    return _Running(task, process, time.monotonic(), ours)


def _put_back(task: Task, waiting: list[Task]) -> None:
    detail = status_of(task.run, task.folder).detail
    say(f"{task.run.title} failed on a shared GPU ({detail}), and will resume alone")
    # Pending again, even if the sweep is interrupted before its turn.
    with suppress(RunError):
        task.record()
    waiting.append(task)


def _wait_for_one(running: dict[int, _Running]) -> list[object]:
    named = set()
    pipes = [one.pipe for one in running.values() if one.pipe]
    while not (ready := wait([*running, *pipes], LOOK_SECONDS)):
        for one in running.values():
            with suppress(psutil.Error):
                process = psutil.Process(one.process.pid)
                if process.status() == psutil.STATUS_STOPPED and process.pid not in named:
                    named.add(process.pid)
                    say(f"Waiting for {one.task.run.title}, whose process {process.pid} is stopped")
    return [*ready]


def _end(processes: list[BaseProcess]) -> None:
    try:
        for process in filter(BaseProcess.is_alive, processes):
            process.terminate()
            # One that is stopped has to run again to close its W&B run and end its workers.
            with suppress(psutil.Error):
                psutil.Process(process.pid).resume()
        deadline = time.monotonic() + STOP_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()


def environment_of(slot: Slot) -> dict[str, str]:
    return dict(os.environ) | ({"CUDA_VISIBLE_DEVICES": ",".join(slot.gpus)} if slot.gpus else {})


def become_task(environment: dict[str, str], log: Path, workers: int = 1) -> None:
    """Set up a process that `start_process` has made."""
    os.environ.clear()
    os.environ.update(environment)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    # Before any thread starts.
    fork_spares(workers - 1)
    raise_on_signals(lambda _: NOT_FAILED)
    # Ctrl-C reaches the whole group, and the parent passes it on.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_with_parent()
    set_up_console()


def _work(task: Task, environment: dict[str, str], workers: int, pipe: Connection | None) -> None:
    try:
        with writing(task.folder):
            task.folder.mkdir(parents=True, exist_ok=True)
            become_task(environment, task.folder / LOG, workers)
        with footprint_told(pipe, task.folder) if pipe else nullcontext():
            task.execute()
    except BusyError:
        sys.exit(NOT_FAILED)
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(NOT_FAILED)
    finally:
        dismiss_spares()


def _record_silent_death(ended: _Running) -> None:
    code, task = ended.process.exitcode or 0, ended.task
    if code in (0, NOT_FAILED) or status_of(task.run, task.folder).state != "pending":
        return
    cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with {code}"
    hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else f": see its {LOG}"
    with suppress(RunError):
        task.record(f"the process {cause}{hint}")


def _gpus() -> list[str]:
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]
