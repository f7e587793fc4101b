"""The limits to sharing a GPU, and how many workers `devices=auto` puts on one within them.

Processes take turns on a card, so a second one gains only what the first leaves idle. That is much
where the host takes longer to launch a step's kernels than the card takes to run them, and nothing
elsewhere. The host's times are fitted to rounds on an H100. The card is taken to be far slower than
that one, which errs towards one worker for each card.
"""

import multiprocessing
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from fl_lightning.runtime.cluster import available_cores
from fl_lightning.runtime.hardware import Hardware

# The host's time for a step's batch, augmentation and optimiser, and for each of its operators.
STEP_SECONDS, LAUNCH_SECONDS = 2e-3, 20e-6
# The pace of a modest card: operations and bytes a second.
CARD_FLOPS, CARD_BYTES = 10e12, 300e9
# Of a round's sum, which goes to the host, through gloo and back.
SUM_BYTES = 0.5e9
# CUDA's context and libraries, which PyTorch does not count, and a whole worker on the host.
CONTEXT_BYTES, HOST_BYTES = 2**30, 4e9
# Of the free memory, on a card and on the host.
USABLE_SHARE = 0.5
MOST_ON_A_CARD = 4
QUERY = ("--query-gpu=uuid,compute_mode,memory.free", "--format=csv,noheader,nounits")
QUERY_SECONDS = 10
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Load:
    """What a run asks of a GPU.

    Attributes:
        operators: Those of a training step.
        flops: Its floating-point operations.
        moved: The bytes that it reads and writes.
        steps: A client's steps in a round, on average.
        summed: The bytes of a round's sum.
        memory: The most bytes that a worker's tensors take.
    """

    operators: int
    flops: float
    moved: float
    steps: float
    summed: int
    memory: float


def may_share(hardware: Hardware, cohort: int) -> bool:
    """What can be told without looking at the model or asking the driver."""
    return (
        hardware.devices is None
        and hardware.uses_cuda
        and hardware.backend == "gloo"
        and not multiprocessing.current_process().daemon
        and min(cohort, _fed_by_cores(hardware)) > torch.cuda.device_count()
    )


def sharing_workers(hardware: Hardware, cohort: int, load: Load) -> int | None:
    """For a node that trains `cohort` clients in a round. None leaves each card one worker."""
    cards, launching = torch.cuda.device_count(), STEP_SECONDS + load.operators * LAUNCH_SECONDS
    running = max(load.flops / CARD_FLOPS, load.moved / CARD_BYTES)
    if running > launching:
        return None

    def round_seconds(workers: int) -> float:
        busiest = max(-(-cohort // workers) * launching, -(-cohort // cards) * running)
        return load.steps * busiest + workers * load.summed / SUM_BYTES

    room = int(USABLE_SHARE * free_card_memory() // (CONTEXT_BYTES + load.memory))
    on_the_host = int(USABLE_SHARE * free_host_memory() // (HOST_BYTES + 2 * load.summed))
    most = min(cards * min(room, MOST_ON_A_CARD), on_the_host, _fed_by_cores(hardware))
    workers = min(range(cards, most + 1), key=round_seconds, default=cards)
    return workers if workers > cards else None


def _fed_by_cores(hardware: Hardware) -> int:
    return available_cores() // cores_on_a_gpu(hardware.threads)


def cores_on_a_gpu(threads: int) -> int:
    """One issues the kernels."""
    return threads + 1


def free_card_memory() -> int:
    """The fewest bytes that a visible card has free, or 0 if one may admit no second process.

    That goes for a MIG slice too, which the driver does not list.
    Asking PyTorch would open a context on each card, and so shut others out of an exclusive one.
    """
    try:
        said = subprocess.check_output(
            ["nvidia-smi", *QUERY], text=True, timeout=QUERY_SECONDS, stderr=subprocess.DEVNULL
        )
    except (OSError, subprocess.SubprocessError):
        return 0
    free = {}
    for line in said.splitlines():
        match line.split(", "):
            case [uuid, "Default", mebibytes] if mebibytes.isdecimal():
                free[uuid.removeprefix("GPU-")] = int(mebibytes) * 2**20
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return min(min(free.get(str(card.uuid), 0), card.total_memory) for card in cards)


def free_host_memory() -> int:
    """In bytes. A job or a container is killed at its own limit, however much the machine has."""
    limits = [psutil.virtual_memory().available]
    for name, times in (("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", available_cores())):
        # 0 asks for all of it.
        if (mebibytes := os.environ.get(name, "")).isdecimal() and int(mebibytes):
            limits.append(int(mebibytes) * times * 2**20)
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for one in (group, *group.parents):
                for file in (one / "memory.max", "memory" / one / "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):
                        limits.append(int((CGROUPS / file).read_text()))
    return min(limits)
