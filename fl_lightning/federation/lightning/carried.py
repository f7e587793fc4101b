"""What a user's hooks keep outside the parameters and buffers, such as a counter.

A worker trains many clients on one module, so none of this may be left over from the client before.
It cannot be averaged either. So every client starts from the same values, and the run goes on with
those of the cohort's first client.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from torchmetrics import Metric

from fl_lightning._base.transfer import to_host
from fl_lightning.client import Client
from fl_lightning.errors import listing, require

State = dict[str, Any]
Accessors = tuple[Callable[[], Any], Callable[[Any], object]]

SCALARS = (bool, int, float, str, type(None), np.number, np.bool_)
ABSENT: Any = object()
THAWING = (
    "what is frozen before training is never sent, and so cannot train later. Leave it trainable, "
    "and freeze it in on_train_epoch_start for the first epochs"
)


class Carried:
    """Of a module and some Lightning callbacks.

    Args:
        has_hooks: False if only shipped code runs on the module, which keeps nothing there.

    Attributes:
        state: What has changed since the run began, for its checkpoints.
    """

    def __init__(self, module: nn.Module, callbacks: Iterable[Any], has_hooks: bool) -> None:
        self.state: State = {}
        self._module, self._original = module, State()
        self._holders: dict[str, Any] = {}
        self._opaque: dict[str, Accessors] = {}
        self._has_hooks, self._frozen = has_hooks, list[str]()
        if has_hooks:
            self._opaque["frozen"] = lambda: self._frozen, partial(setattr, self, "_frozen")
        for name, layer in module.named_modules(prefix="module"):
            if isinstance(layer, Metric):
                self._add_metric(name, layer)
            elif has_hooks:
                self._holders[name] = layer
            if type(layer).get_extra_state is not nn.Module.get_extra_state:
                self._opaque[f"{name} extra state"] = layer.get_extra_state, layer.set_extra_state
        for callback in callbacks:
            self._holders[name := type(callback).__name__] = callback
            self._opaque[f"{name} state"] = callback.state_dict, partial(_load, callback)
            for attribute, value in vars(callback).items():
                if isinstance(value, Metric):
                    self._add_metric(f"{name}.{attribute}", value)

    @contextmanager
    def set_aside(self) -> Iterator[State]:
        """Undo what the block changes. Afterwards, the dict holds those changes."""
        before, changes = self._read(), State()
        yield changes
        for key, value in self._read().items():
            if not _is_same(value, old := before.get(key, ABSENT)):
                changes[key] = to_host(value)
                self._write(key, old)

    @contextmanager
    def freezing(self, model: nn.Module) -> Iterator[None]:
        """What hooks have frozen stays so, though each client resets the parameters."""
        parameters = dict(model.named_parameters()) if self._has_hooks else {}
        trained = {name for name, one in parameters.items() if one.requires_grad}
        for name in trained.intersection(self._frozen):
            parameters[name].requires_grad_(False)
        yield
        now = {name for name, one in parameters.items() if one.requires_grad}
        require(
            now <= trained, f"a hook has unfrozen {listing(sorted(now - trained), 3)}: {THAWING}"
        )
        self._frozen = sorted({*self._frozen, *trained} - now)

    def adopt(self, changes: Mapping[str, Any]) -> None:
        now = self._read() if changes.keys() - self._original.keys() else {}
        device = next(self._module.parameters(), torch.empty(0)).device
        for key, value in changes.items():
            self._original.setdefault(key, now.get(key, ABSENT))
            self._write(key, move_data_to_device(deepcopy(value), device))
        self.state |= changes

    def restore(self, state: Mapping[str, Any]) -> None:
        for key, value in self._original.items():
            self._write(key, deepcopy(value) if value is not ABSENT else value)
        self.state = {}
        self.adopt(state)

    def _add_metric(self, name: str, metric: Metric) -> None:
        def write(state: State) -> None:
            vars(metric).update(state, _computed=None)

        self._opaque[f"{name} metric"] = (
            lambda: metric.metric_state | {"_update_count": metric.update_count},
            write,
        )

    def _read(self) -> State:
        found = {key: _copied(read()) for key, (read, _) in self._opaque.items()}
        theirs = _of_a_client() if isinstance(self._module, Client) else ("training",)
        for name, holder in self._holders.items():
            ours = theirs if holder is self._module else ("training",)
            for attribute, value in vars(holder).items():
                # A batch of images does not belong in a checkpoint.
                is_small = type(value) is Tensor and value.dim() <= 2
                if (is_small or isinstance(value, SCALARS)) and attribute not in ours:
                    found[f"{name}:{attribute}"] = _copied(value)
        return found

    def _write(self, key: str, value: Any) -> None:
        name, _, attribute = key.rpartition(":")
        if key in self._opaque:
            self._opaque[key][1](value)
        elif name in self._holders and value is ABSENT:
            vars(self._holders[name]).pop(attribute, None)
        elif name in self._holders:
            vars(self._holders[name])[attribute] = value


@cache
def _of_a_client() -> frozenset[str]:
    return frozenset(vars(Client(nn.Identity())))


def _load(callback: Any, state: State) -> None:
    if state:
        callback.load_state_dict(state)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.item() if isinstance(value, np.generic) else value


def _is_same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Tensor):
        return one.device == other.device and torch.equal(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return np.array_equal(one, other)
