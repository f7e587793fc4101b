"""A client's optimiser and schedulers, as they would stand had it trained in every round."""

import inspect
import math
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from copy import deepcopy
from typing import Any

from lightning.pytorch.core.optimizer import (
    _configure_optimizers,
    _configure_schedulers_automatic_opt,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import nn
from torch.optim import Optimizer, SparseAdam

from fl_lightning._base.storage import require_storable
from fl_lightning.errors import InputError, first_line, listing, require
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.hooks.wrapped import overrides
from fl_lightning.models.optimizers import fuse
from fl_lightning.runtime.switches import attribute_set


class Schedule:
    """Made anew for each client, and then taken through the earlier rounds.

    Args:
        replays: Where earlier clients' schedules stood, which spares going through all rounds.
    """

    def __init__(self, module: nn.Module, trainer: StandInTrainer, replays: dict[str, Any]) -> None:
        self._trainer, self._replays = trainer, replays
        self.optimizer, self.configs = _configured(module, trainer)
        trainer.optimizers, trainer.lr_scheduler_configs = [self.optimizer], self.configs
        if self.configs:
            # PyTorch warns of a scheduler that steps before its optimiser has.
            vars(self.optimizer)["_opt_called"] = True

    @property
    def rate(self) -> float:
        groups = self.optimizer.param_groups
        return float(next((one for one in groups if one["params"]), groups[0]).get("lr", math.nan))

    def go_to(self, round: int) -> None:
        """To the start of this round."""
        trainer, done = self._trainer, 0
        batches, window = trainer.num_training_batches, trainer.accumulate_grad_batches
        by_step = any(config.interval == "step" for config in self.configs)
        key = repr((batches * by_step, self._state())) if self.configs else ""
        if key in self._replays and self._replays[key][0] < round:
            done, state = self._replays[key]
            self._load(deepcopy(state))
        for earlier in range(done, round - 1) if self.configs else ():
            for epoch in range(
                earlier * trainer.local_epochs, (earlier + 1) * trainer.local_epochs
            ):
                trainer.current_epoch = epoch
                trainer.global_step = epoch * math.ceil(batches / window)
                for end in range(window, batches + window, window) if by_step else ():
                    trainer.global_step += 1
                    self.after("step", min(end, batches))
                self.after("epoch", epoch + 1)
            self._after_validation(earlier)
        # Only plain values are sure to mean the same in the next client's schedulers.
        with suppress(InputError):
            if self.configs:
                require_storable(state := self._state(), "a schedule")
                self._replays[key] = round - 1, deepcopy(state)

    def after(self, interval: str, count: int) -> None:
        """`count` is that of the epoch's batches, or of the epochs, so far."""
        for config in self.configs:
            is_due = config.interval == interval and count % config.frequency == 0
            if is_due and not config.reduce_on_plateau:
                self._step(config, None)

    def _after_validation(self, earlier: int) -> None:
        epochs = self._trainer.local_epochs
        for config in self.configs:
            is_due = (
                earlier + 1
            ) * epochs // config.frequency > earlier * epochs // config.frequency
            if config.reduce_on_plateau and is_due and earlier < len(self._trainer.past):
                row = self._trainer.past[earlier]
                if key := monitored(config, row):
                    self._step(config, row[key])

    def _step(self, config: LRSchedulerConfig, metric: float | None) -> None:
        try:
            if self._trainer.has("lr_scheduler_step"):
                self._trainer.call("lr_scheduler_step", config.scheduler, metric)
            else:
                config.scheduler.step(*[] if metric is None else [metric])  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(
                f"the scheduler cannot last the run's {self._trainer.max_epochs} epochs "
                f"({first_line(error)}): lengthen it, or lower trainer.rounds"
            ) from error

    def _state(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        groups = [
            {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for group in self.optimizer.param_groups
        ]
        return groups, [config.scheduler.state_dict() for config in self.configs]

    def _load(self, state: tuple[list[dict[str, Any]], list[dict[str, Any]]]) -> None:
        for config, own in zip(self.configs, state[1], strict=True):
            config.scheduler.load_state_dict(own)
        for group, own in zip(self.optimizer.param_groups, state[0], strict=True):
            group.update(own)


def monitored(config: LRSchedulerConfig, keys: Mapping[str, Any]) -> str | None:
    """The key of a round's row that a plateau scheduler follows."""
    name = str(config.monitor).removesuffix("_epoch")
    key = next((key for key in (name, f"val/{name}", f"train/{name}") if key in keys), None)
    require(
        key or not config.strict,
        f"the scheduler monitors {config.monitor}, but a round has only {listing([*keys], 20)}",
    )
    return key


def _configured(module: Any, trainer: StandInTrainer) -> tuple[Optimizer, list[LRSchedulerConfig]]:
    origin = f"{type(trainer.lightning_module).__name__}.configure_optimizers"
    # Lightning calls it before the first step.
    with attribute_set(trainer, "current_epoch", 0), attribute_set(trainer, "global_step", 0):
        try:
            optimizers, schedulers, monitor = _configure_optimizers(module.configure_optimizers())
            # Lightning warns of OneCycleLR by epochs, which is how a `Client` is meant to step it.
            is_own = overrides(module, "configure_optimizers")
            with nullcontext() if is_own else warnings.catch_warnings(action="ignore"):
                configs = _configure_schedulers_automatic_opt(schedulers, monitor)
        except (MisconfigurationException, ValueError) as error:
            raise InputError(f"{origin}: {first_line(error)}") from error
    require(
        len(optimizers) == 1 and isinstance(optimizers[0], Optimizer),
        f"{origin} must return one optimiser. For several rates, give it parameter groups",
    )
    (optimizer,) = optimizers
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    require(
        not (closure and closure.default is closure.empty) and type(optimizer) is not SparseAdam,
        f"{type(optimizer).__name__} cannot be used: a step has one dense gradient. "
        "Choose an optimiser such as Adam or SGD",
    )
    require(
        not any(config.reduce_on_plateau and config.interval == "step" for config in configs),
        f"{origin}: ReduceLROnPlateau is stepped after a round, so its interval must be epoch",
    )
    if module is not trainer.lightning_module:
        added = [one for one in module.additions.parameters() if one.requires_grad]
        optimizer.param_groups[0]["params"] += added
    return fuse(optimizer), configs
