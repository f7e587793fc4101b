"""Turning the signals that end a job into an exception, so that it ends in good order."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from fl_lightning.runtime.cluster import is_srun_follower

# SLURM sends the first on preemption and cancellation, and the second before the time limit.
ENDING = (signal.SIGTERM, signal.SIGUSR1)
FOLLOWER_DELAY_SECONDS = 2

received: list[int] = []
"""The signals so far. A library may turn their exception into another, as some imports do."""


def raise_on_signals() -> None:
    for number in ENDING:
        signal.signal(number, _raise)
    # A shell starts background jobs with SIGINT ignored, and `kill -INT` should still end a run.
    signal.signal(signal.SIGINT, _raise)


@contextmanager
def children_deaf_to_warning() -> Iterator[None]:
    """SLURM warns a task's whole process group. Processes started here leave it to this one."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _raise(number: int, frame: FrameType | None) -> None:
    received.append(number)
    # A second signal must not cut the clean-up short. Ctrl-C still can.
    for ending in ENDING:
        signal.signal(ending, lambda *_: None)
    if is_srun_follower():
        # The first task should hear the signal before it misses this one.
        time.sleep(FOLLOWER_DELAY_SECONDS)
    raise KeyboardInterrupt
