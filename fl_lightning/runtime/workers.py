"""One worker's view of all of them: its Fabric, its share of the work, and the collectives."""

import heapq
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision, Precision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from torch import Tensor, nn

from fl_lightning.errors import InputError, RunError, first_line

Value = TypeVar("Value")

POLL_SECONDS = 0.0005


class WorkerLostError(RunError):
    """Another worker has ended, so this one cannot go on."""


class _JoinedEnvironment(LightningEnvironment):
    """The workers exist and have met before Fabric hears of them."""

    def __init__(self, rank: int, count: int) -> None:
        super().__init__()
        self._place = rank, count

    def global_rank(self) -> int:
        return self._place[0]

    def world_size(self) -> int:
        return self._place[1]

    def local_rank(self) -> int:
        return 0


class _IndependentClients(DDPStrategy):
    """Stock DDP would average the gradients of different clients, and start processes itself."""

    def setup_module(self, module: nn.Module) -> Any:
        return module

    def _configure_launcher(self) -> None:
        pass


class Workers:
    """Objects travel over gloo, which notices a dead peer. NCCL carries only the tensors."""

    def __init__(
        self,
        device: torch.device,
        precision: Any,
        rank: int = 0,
        count: int = 1,
        lost: threading.Event | None = None,
    ) -> None:
        self.device, self.rank, self.count = device, rank, count
        self.precision, self.is_main = precision, rank == 0
        self._lost = lost or threading.Event()
        environment = _JoinedEnvironment(rank, count)
        strategy: Strategy = SingleDeviceStrategy(device)
        if count > 1:
            strategy = _IndependentClients(
                parallel_devices=[device], cluster_environment=environment
            )
        # Given a name instead, Fabric would turn 16-mixed into bf16-mixed on a CPU.
        plugin = Precision() if precision == "32-true" else MixedPrecision(precision, device.type)
        self.fabric = Fabric(
            accelerator=device.type,
            strategy=strategy,
            devices=[device.index] if device.type == "cuda" else 1,
            plugins=[plugin] if count > 1 else [plugin, environment],
        )
        self.fabric.launch()
        self._tensor_group: Any = None
        if count > 1 and device.type == "cuda":
            cards = self.gather({rank: str(torch.cuda.get_device_properties(device).uuid)})
            # NCCL refuses two workers on one GPU.
            if len(set(cards.values())) == count:
                self._tensor_group = dist.new_group(backend="nccl")

    def check_alive(self) -> None:
        if self._lost.is_set():
            raise WorkerLostError("another worker has ended")

    def share(self, costs: Mapping[int, int]) -> list[int]:
        """This worker's keys, when each goes to the least loaded worker, the largest first."""
        loads = [(0, rank) for rank in range(self.count)]
        own = []
        for key in sorted(costs, key=lambda key: (-costs[key], key)):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[key], rank))
            if rank == self.rank:
                own.append(key)
        return own

    def gather(self, own: Mapping[int, Value]) -> dict[int, Value]:
        """Every worker's entries, in the order of their keys."""
        parts = [own] * self.count
        if self.count > 1:
            with self._together():
                dist.all_gather_object(parts, own)
        merged = {key: value for part in parts for key, value in part.items()}
        return {key: merged[key] for key in sorted(merged)}

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count == 1:
            return tensor
        with self._together():
            return self.fabric.strategy.all_reduce(tensor, self._tensor_group, "sum")

    def copy_from_main(self, tensors: list[Tensor]) -> None:
        if self.count > 1:
            with self._together():
                for tensor in tensors:
                    dense = tensor.contiguous()
                    dist.broadcast(dense.view(-1).view(torch.uint8), 0, self._tensor_group)
                    tensor.copy_(dense)

    def on_main(self, action: Callable[[], Value]) -> Value:
        """Run `action` on the main worker. All get its result, or raise its error."""
        if self.count == 1:
            return action()
        outcome: dict[int, Any] = {}
        if self.is_main:
            try:
                outcome[0] = action()
            except (InputError, RunError) as error:
                outcome[0] = error
        result = self.gather(outcome)[0]
        if isinstance(result, InputError | RunError):
            raise result
        return result

    @contextmanager
    def _together(self) -> Iterator[None]:
        try:
            # The wait for the slowest worker can be long, and signals are heard only in Python.
            arrival = dist.barrier(async_op=True)
            while not arrival.is_completed():
                self.check_alive()
                time.sleep(POLL_SECONDS)
            arrival.wait()
            yield
        except WorkerLostError:
            raise
        except RuntimeError as error:
            raise WorkerLostError(f"lost contact with a worker: {first_line(error)}") from error
