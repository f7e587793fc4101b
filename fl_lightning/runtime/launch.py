"""Running one job on every worker. The calling process is the first worker of its node."""

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from fl_lightning.errors import InputError, RunError, first_line
from fl_lightning.runtime.cluster import Placement
from fl_lightning.runtime.forking import end_with_parent, start_process
from fl_lightning.runtime.hardware import Hardware
from fl_lightning.runtime.rendezvous import Meeting, assign_ranks, meet, process_group
from fl_lightning.runtime.workers import WorkerLostError, Workers

Result = TypeVar("Result")

EXIT_SECONDS = 5
GRACE_SECONDS = 45


def launch(
    job: Callable[[Workers], Result],
    hardware: Hardware,
    placement: Placement,
    useful: int,
    run_dir: Path,
) -> Result:
    """`useful` is the number of workers beyond which some would have no client."""
    per_node = -(-useful // placement.count)
    local = hardware.local_workers(per_node) if placement.alone else 1
    device = hardware.device(placement.local_index)
    if local == placement.count == 1:
        return job(Workers(device, hardware.precision))
    with meet(placement, run_dir) as (meeting, store):
        rank, count = assign_ranks(store, placement, local)
        seats = [_Seat(meeting, hardware, index, rank + index, count) for index in range(1, local)]
        with _children(job, seats) as lost, process_group(meeting, store, rank, count):
            return job(Workers(device, hardware.precision, rank, count, lost))


@dataclass(frozen=True)
class _Seat:
    meeting: Meeting
    hardware: Hardware
    local_rank: int
    rank: int
    count: int


@dataclass(frozen=True)
class _Child:
    rank: int
    process: BaseProcess
    pipe: Connection

    def failure(self) -> Exception | None:
        """Why it ended, unless that was only the loss of another worker."""
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                if isinstance(message := self.pipe.recv(), Exception):
                    return None if isinstance(message, WorkerLostError) else message
        if not (code := self.process.exitcode):
            return None
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else "failed (see above)"
        return RunError(f"worker {self.rank} {cause}. The same command resumes the run")


@contextmanager
def _children(job: Callable[[Workers], object], seats: list[_Seat]) -> Iterator[threading.Event]:
    """Start the node's other workers and end them afterwards. Yields an event set if one dies."""
    children: list[_Child] = []
    lost, finished = threading.Event(), threading.Event()
    watcher = threading.Thread(target=_watch, args=(children, lost, finished), daemon=True)
    try:
        if seats:
            _start(job, seats, children)
            watcher.start()
        yield lost
        finished.set()
        for child in children:
            wait([child.process.sentinel], EXIT_SECONDS)
    except WorkerLostError as error:
        for child in children:
            wait([child.process.sentinel], EXIT_SECONDS / len(children))
        raise next(filter(None, map(_Child.failure, children)), error) from None
    finally:
        finished.set()
        if watcher.is_alive():
            watcher.join()
        for child in children:
            if child.process.is_alive():
                child.process.kill()
            child.process.join()
            child.pipe.close()


def _start(job: Callable[[Workers], object], seats: list[_Seat], children: list[_Child]) -> None:
    try:
        # By value, so that classes and lambdas from scripts and notebooks reach the workers.
        payload = cloudpickle.dumps(job)
    except Exception as error:
        raise InputError(
            f"the model, data and callbacks cannot be sent to other workers ({first_line(error)}): "
            "create such objects in a callback's setup(), or set trainer.devices=1"
        ) from error
    ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    on_interrupt = signal.SIG_IGN if ignored else signal.SIG_DFL
    for seat in seats:
        ours, theirs = multiprocessing.Pipe()
        process = start_process(_serve, seat, theirs, dict(os.environ), on_interrupt)
        theirs.close()
        children.append(_Child(seat.rank, process, ours))
    try:
        for child in children:
            child.pipe.send_bytes(payload)
        for child in children:
            child.pipe.recv()
    except (EOFError, OSError) as error:
        raise WorkerLostError("a worker could not start") from error


def _watch(children: list[_Child], lost: threading.Event, finished: threading.Event) -> None:
    while not finished.wait(0.1):
        if any(child.process.exitcode for child in children):
            lost.set()
            if not finished.wait(GRACE_SECONDS):
                # The main thread is stuck below Python, waiting for the worker that died.
                print("error: a worker died. The same command resumes the run", file=sys.stderr)
                os._exit(1)


def _serve(
    seat: _Seat, pipe: Connection, environment: dict[str, str], on_interrupt: signal.Handlers
) -> None:
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, on_interrupt)
    # The first worker meets the same warnings, and shows them.
    warnings.simplefilter("ignore")
    end_with_parent()
    job: Callable[[Workers], Any] = cloudpickle.loads(pipe.recv_bytes())
    store = seat.meeting.open()
    pipe.send("ready")
    hardware = seat.hardware
    with hardware.applied(), process_group(seat.meeting, store, seat.rank, seat.count):
        try:
            job(
                Workers(hardware.device(seat.local_rank), hardware.precision, seat.rank, seat.count)
            )
        except (InputError, RunError) as error:
            pipe.send(error)
            sys.exit(1)
