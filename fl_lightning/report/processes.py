"""Doing a report's slow jobs on several cores."""

import multiprocessing
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from fl_lightning.runtime.cluster import available_cores
from fl_lightning.runtime.forking import end_with_parent

# Reports are often made on a login node, which others share.
MAX_PROCESSES = 4

Result = TypeVar("Result")

_inherited: list[Callable[[], Any]] = []


def side_by_side(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    processes = min(available_cores(), MAX_PROCESSES, len(jobs))
    # A fork hands over the runs without pickling them, but is safe only without other threads.
    if processes <= 1 or threading.active_count() > 1:
        return [job() for job in jobs]
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(processes, fork, _inherit, (jobs,)) as pool:
        return list(pool.map(_do_inherited, range(len(jobs))))


def _inherit(jobs: Sequence[Callable[[], Any]]) -> None:
    end_with_parent()
    _inherited[:] = jobs


def _do_inherited(number: int) -> Any:
    return _inherited[number]()
