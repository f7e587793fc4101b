"""Learning-rate schedules over rounds."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fl_lightning._base.configurable import class_path, describe, parameters_of
from fl_lightning.errors import InputError, first_line, require

SchedulerFactory = Callable[[Optimizer], LRScheduler]


class WarmUp(LRScheduler):
    """Step k of `steps`, from 1, has k / (steps + 1) of the rate. Then `after` takes over.

    Unlike `SequentialLR`, it also leads into `ReduceLROnPlateau`, and into a scheduler that starts
    from another rate than the optimiser's.
    """

    def __init__(self, optimizer: Optimizer, steps: int, after: LRScheduler | None) -> None:
        self.steps, self.after = steps, after
        self.rates = [group["lr"] for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [rate * ((self.last_epoch + 1) / (self.steps + 1)) for rate in self.rates]

    def step(self, *monitored: Any) -> None:
        if self.last_epoch < self.steps:
            super().step()
        elif self.after:
            self.after.step(*monitored)
            self._last_lr = [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"after": self.after and self.after.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"after": self.after})
        if self.after:
            self.after.load_state_dict(state_dict["after"])


def trial_scheduler(
    factory: SchedulerFactory, optimizer: Optimizer
) -> tuple[LRScheduler, dict[str, Any]]:
    """A scheduler to inspect, and its constructor's arguments.

    Schedulers do not keep all of these, and a lambda does not show them. So the calls are watched.
    """
    calls: dict[int, dict[str, Any]] = {}

    def watch(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name == "__init__":
            given = inspect.getargvalues(frame)
            keywords = given.locals[given.keywords] if given.keywords else {}
            calls.setdefault(id(given.locals.get("self")), {**given.locals, **keywords})

    profiler = sys.getprofile()
    sys.setprofile(watch)
    try:
        scheduler = factory(optimizer)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"model.lr_scheduler: {first_line(error)}") from error
    finally:
        sys.setprofile(profiler)
    require(
        isinstance(scheduler, LRScheduler),
        "model.lr_scheduler must make a scheduler from an optimiser, as "
        "partial(CosineAnnealingLR, T_max=20) does",
    )
    given = calls.get(id(scheduler), {})
    names = list(parameters_of(type(scheduler)))[1:]
    return scheduler, {name: given[name] for name in names if name in given}


def describe_scheduler(factory: SchedulerFactory, optimizer: Optimizer) -> dict[str, Any]:
    scheduler, arguments = trial_scheduler(factory, optimizer)
    return {"class_path": class_path(type(scheduler)), "init_args": describe(arguments)}


def needs_python(entry: dict[str, Any]) -> bool:
    """Whether a described scheduler holds others, or code that cannot be imported."""
    is_nested = "schedulers" in entry.get("init_args", {})
    return is_nested or any(mark in str(entry) for mark in ("<lambda>", "<locals>", "__main__."))
