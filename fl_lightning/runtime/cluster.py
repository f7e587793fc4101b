"""How this process was started, and what it may use. Light to import."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fl_lightning.errors import InputError, require

SLURM_INTERACTIVE_STEP = 0xFFFFFFFA


@dataclass(frozen=True)
class Placement:
    """This process among those that the user, srun or torchrun started.

    Attributes:
        index: Its number among them.
        count: How many there are.
        local_index: Its number on its node.
        alone: Whether each has a node to itself, and so starts that node's other workers.
        launcher: "srun", "torchrun" or "".
    """

    index: int = 0
    count: int = 1
    local_index: int = 0
    alone: bool = True
    launcher: str = ""


def find_placement(devices: int | None, num_nodes: int | None) -> Placement:
    if "LOCAL_WORLD_SIZE" in os.environ:
        count = _number("WORLD_SIZE")
        nodes = count // _number("LOCAL_WORLD_SIZE")
        found = Placement(_number("RANK"), count, _number("LOCAL_RANK"), count == nodes, "torchrun")
    elif _under_srun():
        count, nodes = _number("SLURM_STEP_NUM_TASKS"), _number("SLURM_STEP_NUM_NODES")
        found = Placement(
            _number("SLURM_PROCID"), count, _number("SLURM_LOCALID"), count == nodes, "srun"
        )
    elif num_nodes is not None and num_nodes > 1:
        missing = [v for v in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if v not in os.environ]
        require(
            not missing,
            f"trainer.num_nodes is {num_nodes}: start it with srun or torchrun, "
            f"or set {', '.join(missing)} on each node",
        )
        index = _number("NODE_RANK")
        require(0 <= index < num_nodes, f"NODE_RANK must be below {num_nodes}, not {index}")
        return Placement(index, num_nodes)
    else:
        return Placement()
    require(
        num_nodes in (None, nodes),
        f"trainer.num_nodes is {num_nodes}, but {found.launcher} started the job on {nodes}",
    )
    require(
        found.alone or devices is None or devices * nodes == count,
        f"trainer.devices is {devices}, but {found.launcher} started {count} processes on "
        f"{nodes} node(s): make them agree, or leave trainer.devices at auto",
    )
    return found


def available_cores() -> int:
    """The cores that this process was given, which may be far fewer than the machine has."""
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for variable in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        if os.environ.get(variable, "").isdecimal():
            limits.append(int(os.environ[variable]))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def has_the_machine() -> bool:
    """Whether nobody has allotted this process its cores."""
    allotted = any(name.startswith(("SLURM_JOB_", "SLURM_CPUS_")) for name in os.environ)
    return not allotted and available_cores() == os.cpu_count()


def is_srun_follower() -> bool:
    """Whether this is one of a run's several tasks, and not the first, which speaks for them."""
    return _under_srun() and _number("SLURM_PROCID") > 0


def _under_srun() -> bool:
    """A batch script has most of srun's variables too, but is one process."""
    step = os.environ.get("SLURM_STEP_ID", "")
    return (
        step.isdecimal()
        and int(step) < SLURM_INTERACTIVE_STEP
        and _number("SLURM_STEP_NUM_TASKS") > 1
    )


def _number(variable: str) -> int:
    try:
        return int(os.environ[variable])
    except (KeyError, ValueError):
        raise InputError(f"the environment variable {variable} must hold a number") from None
