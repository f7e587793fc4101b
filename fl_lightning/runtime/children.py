"""The other workers of a node, which its first one starts, watches and ends."""

import os
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Self

import cloudpickle

from fl_lightning.errors import InputError, RunError, first_line
from fl_lightning.runtime.failures import WorkerLostError, for_others, worker_name
from fl_lightning.runtime.forking import end_with_parent
from fl_lightning.runtime.group import Seat, join
from fl_lightning.runtime.signals import kill_children
from fl_lightning.runtime.spares import dismiss_spares, start_with_pipe
from fl_lightning.runtime.waiting import waits_watched
from fl_lightning.runtime.workers import Workers

Job = Callable[[Workers], object]

EXIT_SECONDS = 5
GRACE_SECONDS = 45
# The exit status of a worker that has only lost another.
ECHO = 75
# A child sends its error, and its traceback if the error was unforeseen.
READY = (None, "")


@dataclass
class _Child:
    rank: int
    process: BaseProcess
    pipe: Connection
    error: Exception | None = None

    def receive(self) -> None:
        self.error, trace = self.pipe.recv()
        # Its own stderr is not a notebook's, nor one that a script has redirected.
        print(trace, end="", file=sys.stderr)

    def failure(self) -> Exception | None:
        """Why it ended, unless that was only the loss of another worker."""
        code = self.process.exitcode
        with suppress(EOFError, OSError):
            while self.pipe.poll():
                self.receive()
        if self.error or not code or code == ECHO:
            return self.error
        cause = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"ended with {code}"
        return RunError(
            f"worker {self.rank} {cause} on {socket.gethostname()}. "
            "The same command resumes the run"
        )


class Children:
    """None outlives the `with` block.

    Attributes:
        lost: Set once one has died.
    """

    def __init__(self) -> None:
        self.lost = threading.Event()
        self._all: list[_Child] = []
        self._finished = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._stop_watching()
        for child in self._all:
            if error is None:
                wait([child.process.sentinel], EXIT_SECONDS)
            if child.process.is_alive():
                child.process.kill()
        for child in self._all:
            child.process.join()
            child.pipe.close()

    @property
    def any_alive(self) -> bool:
        """This leaves the exit status unread: of two threads that read it, one would get 255."""
        return len(wait([child.process.sentinel for child in self._all], 0)) < len(self._all)

    def start(self, job: Job, seats: list[Seat]) -> None:
        """Returns once each has the job, and a device that works."""
        if not seats:
            return
        payload = _pickled(job)
        ignored = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        on_interrupt = signal.SIG_IGN if ignored else signal.SIG_DFL
        for seat in seats:
            process, ours = start_with_pipe(_serve, seat, dict(os.environ), on_interrupt)
            self._all.append(_Child(seat.rank, process, ours))
        dismiss_spares()
        try:
            for child in self._all:
                child.pipe.send_bytes(payload)
            for child in self._all:
                child.receive()
        except (EOFError, OSError) as error:
            raise WorkerLostError("a worker could not start") from error
        if any(child.error for child in self._all):
            raise WorkerLostError("a worker could not start")
        self._watcher.start()

    def failures(self) -> list[Exception]:
        """For when the job is over: two threads must not ask for one exit status."""
        self._stop_watching()
        return self._failures()

    def _failures(self) -> list[Exception]:
        return [failure for child in self._all if (failure := child.failure())]

    def _stop_watching(self) -> None:
        self._finished.set()
        if self._watcher.is_alive():
            self._watcher.join()

    def _watch(self) -> None:
        while not self._finished.wait(0.1):
            if any(child.process.exitcode for child in self._all):
                self.lost.set()
                if not self._finished.wait(GRACE_SECONDS):
                    # The main thread is stuck below Python, waiting for the worker that died.
                    cause = next(iter(self._failures()), "a worker has ended")
                    print(f"error: {cause}", file=sys.stderr, flush=True)
                    kill_children()
                    os._exit(1)


def _pickled(job: Job) -> bytes:
    try:
        # By value, so that classes and lambdas from scripts and notebooks reach the workers.
        return cloudpickle.dumps(job)
    except Exception as error:
        raise InputError(
            f"the model, data and callbacks cannot be sent to other workers ({first_line(error)}): "
            "create such objects in a callback's setup(), or set trainer.devices=1"
        ) from error


def _serve(
    pipe: Connection, seat: Seat, environment: dict[str, str], on_interrupt: signal.Handlers
) -> None:
    """This never leaves the group, which could mean waiting. The end of the process does that."""
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, on_interrupt)
    # The first worker meets the same warnings, and shows them.
    warnings.simplefilter("ignore")
    end_with_parent()
    status = 0
    try:
        job: Job = cloudpickle.loads(pipe.recv_bytes())
        with seat.hardware.applied():
            device, store = seat.hardware.device(seat.local_rank), seat.venue.open()
            with waits_watched(seat.venue, store, seat.rank, seat.count):
                pipe.send(READY)
                job(join(seat, store, device))
    except SystemExit as error:
        pipe.send((RunError(f"{worker_name(seat.rank)} called sys.exit({error.code!r})"), ""))
        status = 1
    except Exception as error:
        failure, foreseen = for_others(error, seat.rank), isinstance(error, InputError | RunError)
        pipe.send((failure, "" if foreseen else traceback.format_exc()))
        status = 1 if failure else ECHO
    sys.stdout.flush()
    os._exit(status)
