"""Running one job on every worker. The calling process is the first worker of its node.

Fabric's launchers would run the user's script again in each worker, or fork after CUDA is in use,
and they kill the first worker outright when another dies.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from fl_lightning._base.console import say
from fl_lightning.runtime.children import Children
from fl_lightning.runtime.cluster import available_cores
from fl_lightning.runtime.failures import CollectiveError, WorkerLostError, for_others
from fl_lightning.runtime.group import Seat, join, left_afterwards
from fl_lightning.runtime.hardware import Hardware
from fl_lightning.runtime.placement import Placement
from fl_lightning.runtime.rendezvous import Meeting, meet
from fl_lightning.runtime.sharing import cores_on_a_gpu
from fl_lightning.runtime.waiting import waiting, waits_watched
from fl_lightning.runtime.workers import Workers

Result = TypeVar("Result")

INQUIRY_SECONDS = 5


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
    if device.type == "cuda":
        _mention_too_few_cores(local, hardware.threads)
    if local == placement.count == 1:
        return job(Workers(device, hardware.precision))
    with meet(placement, run_dir) as meeting:
        rank, count = meeting.assign_ranks(local)
        interface = meeting.choose_interface()
        own, *others = (
            Seat(meeting.venue, interface, hardware, index, rank + index, count)
            for index in range(local)
        )
        # The children end first: until they do, leaving the group may wait for them.
        with (
            left_afterwards(hardware.backend),
            Children() as children,
            _cause_passed_on(meeting, children, rank),
            waits_watched(meeting.venue, meeting.store, rank, count),
        ):
            with waiting():
                children.start(job, others)
                meeting.exchange("ready", True)
            return job(join(own, meeting.store, device, children.lost))


def _mention_too_few_cores(workers: int, threads: int) -> None:
    wanted = workers * cores_on_a_gpu(threads)
    if "SLURM_JOB_ID" in os.environ and (cores := available_cores()) < wanted:
        say(
            f"{workers} GPU worker(s) have {cores} core(s), and may wait for them: "
            f"ask SLURM for {wanted} or more, with --cpus-per-gpu or --cpus-per-task"
        )


@contextmanager
def _cause_passed_on(meeting: Meeting, children: Children, rank: int) -> Iterator[None]:
    """Raise what ended the job rather than its echo here, and let the first process know it."""
    try:
        yield
    except Exception as error:
        cause = _inquire(meeting, children, error) if isinstance(error, WorkerLostError) else error
        if failure := for_others(error, rank) if cause is error else cause:
            meeting.report(failure)
        if cause is error:
            raise
        raise cause from None


def _inquire(meeting: Meeting, children: Children, own: WorkerLostError) -> Exception:
    """The worker that failed may take a moment to say so."""
    hears_other_nodes = meeting.placement.index == 0 and meeting.placement.count > 1
    deadline = time.monotonic() + INQUIRY_SECONDS * (2 if hears_other_nodes else 1)
    while True:
        is_last_look = time.monotonic() > deadline or not (hears_other_nodes or children.any_alive)
        failures = [*children.failures(), *filter(None, [meeting.reported()])]
        if causes := [one for one in failures if not isinstance(one, CollectiveError)]:
            return causes[0]
        if is_last_look:
            return next(iter(failures), own)
        time.sleep(0.05)
