"""The hardware settings of a run, and how a worker takes them on."""

import logging
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

import torch

from fl_lightning.errors import require
from fl_lightning.runtime.allocator import freed_memory_kept
from fl_lightning.runtime.cluster import available_cores, has_the_machine

MOST_IDLE = 0.15


@dataclass(frozen=True)
class Hardware:
    """`devices` and `num_nodes` are None where they are left to the launcher or the machine."""

    accelerator: str
    devices: int | None
    num_nodes: int | None
    threads: int
    precision: str
    deterministic: bool

    @property
    def uses_cuda(self) -> bool:
        available = self.accelerator != "cpu" and torch.cuda.is_available()
        require(
            available or self.accelerator in ("auto", "cpu"),
            f"trainer.accelerator is {self.accelerator}, but PyTorch finds no CUDA device",
        )
        return available

    def with_precision_chosen(self) -> Self:
        if self.precision != "auto":
            return self
        if self.uses_cuda:
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = torch.cpu._is_avx512_bf16_supported()
        return replace(self, precision="bf16-mixed" if native else "32-true")

    def local_workers(self, useful: int) -> int:
        """Unless told, one worker per GPU or per `threads` cores, while each has a client."""
        if self.devices is not None:
            return self.devices
        fitting = torch.cuda.device_count() if self.uses_cuda else available_cores() // self.threads
        workers = max(1, min(fitting, useful))
        # Five clients on four cores would leave three idle for half of the round. The system
        # shares the cores among five workers, but a job keeps to as many as it was given.
        idle = 1 - useful / (workers * math.ceil(useful / workers))
        if idle >= MOST_IDLE and self.threads == 1 and not self.uses_cuda and has_the_machine():
            return math.ceil(useful / (useful // workers))
        return workers

    def device(self, local_rank: int) -> torch.device:
        if self.uses_cuda:
            return torch.device("cuda", local_rank % torch.cuda.device_count())
        return torch.device("cpu")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set the process-wide switches that decide the bits, and put them back afterwards."""
        fabric_log = logging.getLogger("lightning.fabric.utilities.rank_zero")
        trainer_log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
        levels = fabric_log.level, trainer_log.level
        threads = torch.get_num_threads()
        deterministic = torch.are_deterministic_algorithms_enabled()
        benchmark = torch.backends.cudnn.benchmark
        fabric_log.setLevel(logging.WARNING)
        trainer_log.setLevel(logging.WARNING)
        torch.set_num_threads(self.threads)
        if self.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False
        try:
            with freed_memory_kept():
                yield
        finally:
            fabric_log.setLevel(levels[0])
            trainer_log.setLevel(levels[1])
            torch.set_num_threads(threads)
            if self.deterministic:
                torch.use_deterministic_algorithms(deterministic)
            torch.backends.cudnn.benchmark = benchmark


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({platform.machine()}, {torch.backends.cpu.get_cpu_capability()})"
