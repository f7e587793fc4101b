"""How workers find each other, and how many there are to be."""

import itertools
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from fl_lightning.errors import RunError, first_line
from fl_lightning.files import writing
from fl_lightning.runtime.cluster import Placement

# Another node may first have to decode the whole data set.
JOIN_TIMEOUT = timedelta(hours=1)
# This also bounds the wait for the slowest client.
COLLECTIVE_TIMEOUT = timedelta(days=7)

_meetings = itertools.count()


@dataclass(frozen=True)
class Meeting:
    """A file that all workers can reach, or else an address."""

    key: str
    file: Path | None = None
    address: tuple[str, int] = ("", 0)
    one_node: bool = False

    def open(self, host: bool = False) -> dist.Store:
        store: dist.Store
        if self.file:
            store = dist.FileStore(str(self.file), -1)
            store.set_timeout(JOIN_TIMEOUT)
        else:
            store = dist.TCPStore(
                *self.address, is_master=host, timeout=JOIN_TIMEOUT, multi_tenant=True
            )
        return dist.PrefixStore(self.key, store)


@contextmanager
def meet(placement: Placement, run_dir: Path) -> Iterator[tuple[Meeting, dist.Store]]:
    """Use a file wherever no address was given: unlike a port, it cannot be taken."""
    if placement.count == 1:
        with tempfile.TemporaryDirectory(prefix="fl-lightning-") as folder:
            meeting = Meeting("workers", Path(folder) / "meeting", one_node=True)
            yield meeting, meeting.open()
        return
    env = os.environ
    restarts = env.get("SLURM_RESTART_COUNT", "0"), env.get("TORCHELASTIC_RESTART_COUNT", "0")
    key = "-".join(["meeting", *restarts, str(next(_meetings))])
    if placement.launcher == "srun":
        file = run_dir / f".{key}-{env['SLURM_JOB_ID']}-{env['SLURM_STEP_ID']}"
        with writing(run_dir):
            run_dir.mkdir(parents=True, exist_ok=True)
        meeting = Meeting(key, file, one_node=env["SLURM_STEP_NUM_NODES"] == "1")
    else:
        address = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        meeting = Meeting(key, address=address, one_node=address[0] in ("127.0.0.1", "localhost"))
    host = placement.index == 0 and env.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        store = meeting.open(host)
    except RuntimeError as error:
        where = meeting.file or ":".join(map(str, meeting.address))
        raise RunError(f"cannot meet the other nodes at {where}: {first_line(error)}") from error
    try:
        yield meeting, store
    finally:
        if meeting.file and placement.index == 0:
            meeting.file.unlink(missing_ok=True)


def assign_ranks(store: dist.Store, placement: Placement, local: int) -> tuple[int, int]:
    """This process's rank and the number of workers, when it brings `local` of them."""
    store.set(f"workers/{placement.index}", str(local))
    counts = [int(store.get(f"workers/{index}")) for index in range(placement.count)]
    return sum(counts[: placement.index]), sum(counts)


@contextmanager
def process_group(meeting: Meeting, store: dist.Store, rank: int, count: int) -> Iterator[None]:
    if meeting.one_node and "lo" in dict(socket.if_nameindex()).values():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=COLLECTIVE_TIMEOUT
    )
    try:
        yield
    finally:
        dist.destroy_process_group()
