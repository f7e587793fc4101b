"""How much memory a run takes, as its own process tells the sweep."""

import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from fl_lightning.runtime.sharing import CONTEXT_BYTES, free_card_memory
from fl_lightning.tracking.history import History

LOOK_SECONDS = 0.5
# Some methods hold more from a client's second visit on.
ROUNDS_TO_SEE = 2


@dataclass(frozen=True)
class Footprint:
    """A run's peaks, and what its card had free before it started, in bytes."""

    on_card: int
    on_host: int
    card_free: int


@contextmanager
def footprint_told(pipe: Connection, folder: Path) -> Iterator[None]:
    """From the run's second round on, and whenever it grows."""
    try:
        free = free_card_memory()
    except (RuntimeError, torch.cuda.DeferredCudaCallError):
        # The run itself will say what is wrong with the card.
        yield
        return
    enough, over = _rounds_done(folder) + ROUNDS_TO_SEE, threading.Event()

    def now() -> Footprint:
        # This only reads PyTorch's own counts, so it cannot disturb the capture of a CUDA graph.
        return Footprint(torch.cuda.max_memory_reserved(0) + CONTEXT_BYTES, peak_memory(), free)

    def watch() -> None:
        told = None
        while not over.wait(LOOK_SECONDS):
            if (told or _rounds_done(folder) >= enough) and (seen := now()) != told:
                pipe.send(told := seen)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()
    # One that had only its test left to do says nothing about training.
    if _rounds_done(folder) > enough - ROUNDS_TO_SEE:
        pipe.send(now())


def peak_memory() -> int:
    """Of this process, in bytes. Linux counts in kilobytes, and macOS in bytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _rounds_done(folder: Path) -> int:
    with suppress(OSError):
        return History(folder).path.read_bytes().count(b"\n")
    return 0
