"""Noting what a command does to one object, and undoing it."""

import copy
import random
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning._base.building import made_by_build
from fl_lightning._base.configurable import Configurable, changed_since_construction
from fl_lightning._base.fingerprint import fingerprint, tensor_hash
from fl_lightning._base.members import (
    BEFORE_FIT,
    BEFORE_USE,
    BUILT,
    GIVEN,
    REGISTERS,
    gradient_hooks,
    homes,
    is_users,
)
from fl_lightning.data.catalog import Source
from fl_lightning.errors import require

# One of an object's `homes`, and a name there.
Slot = tuple[int, str]

ABSENT: Any = object()
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
CONTAINERS = (list, set, deque, dict)


@dataclass
class _Trained:
    """A parameter or buffer: where it lives, its start, and how it ended."""

    home: dict[str, Any]
    name: str
    start: Tensor
    end: str
    writes: int
    was_changed: bool

    @property
    def is_parameter(self) -> bool:
        return isinstance(_get(self.home, self.name), nn.Parameter)

    @cached_property
    def has_its_end(self) -> bool:
        tensor = _get(self.home, self.name)
        return tensor is not None and tensor_hash(tensor) == self.end

    @property
    def is_as_left(self) -> bool:
        """To load the very same values is to ask for them."""
        return self.has_its_end and (
            not self.is_parameter or _writes(self.home[self.name]) == self.writes
        )


@dataclass
class _Record:
    """What a command did to one object. For each attribute: its start, its end, and that's hash."""

    attributes: dict[Slot, tuple[Any, Any, str | None]] = field(default_factory=dict)
    tensors: list[_Trained] = field(default_factory=list)
    was_frozen: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and saved models do without it."""
        return type(None), ()


@dataclass
class _Gradient:
    """How a parameter takes its gradient."""

    is_taken: bool
    hooks: set[int]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        hooks = {key for some in gradient_hooks(tensor).values() for key in some}
        return cls(tensor.requires_grad, hooks)

    def restore(self, tensor: Tensor) -> None:
        if isinstance(tensor, nn.Parameter):
            tensor.grad = None
            tensor.requires_grad_(self.is_taken)
            for some in gradient_hooks(tensor).values():
                for key in some.keys() - self.hooks:
                    del some[key]


class Snapshot:
    """One object's attributes, with copies of those that can change in place."""

    def __init__(self, owner: object, note: str = BEFORE_FIT) -> None:
        self._owner, self._note = owner, note
        self._was_frozen = _is_frozen(owner)
        self._spared: dict[Slot, Tensor] = {}
        self._values = _slots(owner)
        self._copies = _copies(owner, self._values)
        self._tensors = {
            slot: (tensor.data, _Gradient.of(tensor))
            for slot, tensor in self._values.items()
            if slot[0] and isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        }

    def take_built(self) -> None:
        now, built = Snapshot(self._owner), {BUILT, *made_by_build(self._owner)}
        for ours, theirs in zip(self._tables(), now._tables(), strict=True):
            ours.update({slot: value for slot, value in theirs.items() if slot[1] in built})

    def spare_tensors(self) -> None:
        """Training gets memory of its own, and the start stays as it is."""
        for slot, (start, _) in self._tensors.items():
            if self._spared.get(slot) is not start:
                self._values[slot].data, self._spared[slot] = start.clone(), start

    def restore(self) -> None:
        for slot in _slots(self._owner).keys() | self._values.keys():
            value = self._values.get(slot, ABSENT)
            _put(self._owner, slot, self._copies[slot] if self._was_altered(slot) else value)
        for slot, (start, gradient) in self._tensors.items():
            self._values[slot].data = start
            gradient.restore(self._values[slot])

    def leave_record(self) -> None:
        record, now, places = _Record(), _slots(self._owner), list(homes(self._owner))
        for slot in now.keys() | self._values.keys():
            before, after = self._values.get(slot, ABSENT), now.get(slot, ABSENT)
            if slot in self._tensors and isinstance(after, Tensor):
                start, gradient = self._tensors[slot]
                gradient.restore(after)
                end = tensor_hash(after)
                was_changed = end != tensor_hash(start)
                record.tensors.append(
                    _Trained(places[slot[0]], slot[1], start, end, _writes(after), was_changed)
                )
            elif (was_altered := self._was_altered(slot)) or after is not before:
                start = self._copies[slot] if was_altered else before
                record.attributes[slot] = start, after, _hash(after) if after is before else None
        record.was_frozen = self._was_frozen
        if record.attributes or record.tensors:
            vars(self._owner)[self._note] = record

    def _was_altered(self, slot: Slot) -> bool:
        return slot in self._copies and _hash(self._values[slot]) != _hash(self._copies[slot])

    def _tables(self) -> list[dict[Slot, Any]]:
        return [self._values, self._copies, self._tensors]


def frozen_since(model: nn.Module) -> list[nn.Module]:
    """The layers in eval mode, of parts that the user has frozen since their last fit."""
    return [
        layer
        for part in model.modules()
        if (record := vars(part).get(BEFORE_FIT)) and not record.was_frozen and _is_frozen(part)
        for layer in part.modules()
        if not (part.training or layer.training)
    ]


def _is_frozen(owner: object) -> bool:
    return isinstance(owner, nn.Module) and not any(p.requires_grad for p in owner.parameters())


def undo_attributes(owner: object, note: str) -> list[_Trained]:
    """Returns its parameters and buffers, which are judged together with its neighbours'."""
    record, now = vars(owner).pop(note, None) or _Record(), _slots(owner)
    vars(owner).pop(BEFORE_USE, None)
    for slot, (start, end, end_hash) in record.attributes.items():
        if now.get(slot, ABSENT) is end and (end_hash is None or end_hash == _hash(end)):
            _put(owner, slot, start)
    return record.tensors


def undo_weights(tensors: list[_Trained], part: str) -> bool:
    """Says whether it did. Parameters decide, as one pass in training mode moves the buffers."""
    parameters = [one for one in tensors if one.is_parameter]
    as_left = [one for one in parameters if one.is_as_left]
    if len(as_left) < len(parameters):
        require(
            not any(one.was_changed for one in as_left),
            f"{part} holds some weights that an earlier fit trained, and some that you have set "
            "since. Create it anew or, to go on from these very weights, pass a copy.deepcopy",
        )
        return False
    back = [one for one in tensors if one.name in one.home and (one.was_changed or one.is_as_left)]
    for one in back:
        one.home[one.name].data = one.start
    return True


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def owners(
    value: object, seen: set[int], passed_over: Callable[[object], bool] = lambda _: False
) -> Iterator[object]:
    """The layers, the configurable objects and the user's own objects in `value`."""
    if id(value) in seen or passed_over(value):
        return
    if isinstance(value, (*CONTAINERS, tuple)):
        seen.add(id(value))
        for item in list(value.values() if isinstance(value, dict) else value):
            yield from owners(item, seen, passed_over)
    elif _is_owner(value):
        seen.add(id(value))
        yield value
        if not isinstance(value, Source):
            for item in _slots(value).values():
                yield from owners(item, seen, passed_over)


def _is_owner(value: object) -> bool:
    return isinstance(value, nn.Module | Configurable) or (
        is_users(type(value)) and isinstance(getattr(value, "__dict__", None), dict)
    )


def is_lazy(owner: object) -> bool:
    return any(map(nn.parameter.is_lazy, _slots(owner).values()))


def _slots(owner: object) -> dict[Slot, Any]:
    registers = REGISTERS if isinstance(owner, nn.Module) else ()
    return {
        (place, name): value
        for place, home in enumerate(homes(owner))
        for name, value in home.items()
        if name not in registers
    }


def _get(home: dict[str, Any], name: str) -> Any:
    """TorchScript's tables are no real dicts."""
    return home[name] if name in home else None  # noqa: SIM401


def _put(owner: object, slot: Slot, value: Any) -> None:
    home = list(homes(owner))[slot[0]]
    if value is ABSENT:
        del home[slot[1]]
    elif _get(home, slot[1]) is not value:
        home[slot[1]] = value


def _copies(owner: object, values: dict[Slot, Any]) -> dict[Slot, Any]:
    """A list that the user handed over may be collecting results, and a source's arrays are big."""
    if isinstance(owner, Source):
        return {}
    handed = [*vars(owner).get(GIVEN, {}).values()]
    handed += [vars(owner).get(name) for name in changed_since_construction(owner)]
    theirs = {id(value) for value in handed if isinstance(value, CONTAINERS)}
    copies = {slot: _copy(value, theirs) for slot, value in values.items() if not slot[0]}
    return {slot: one for slot, one in copies.items() if one is not values[slot]}


def _copy(value: Any, theirs: set[int]) -> Any:
    if id(value) in theirs or isinstance(value, nn.Parameter):
        return value
    if isinstance(value, Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    if isinstance(value, (*GENERATORS, np.ndarray)):
        return copy.deepcopy(value)
    if not isinstance(value, CONTAINERS):
        return value
    copied: Any = copy.copy(value)
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            copied[key] = _copy(item, theirs | {id(value)})
    return copied


def _hash(value: object) -> str:
    # Most are a layer's empty tables of hooks.
    is_empty = isinstance(value, CONTAINERS) and not value
    return "" if is_empty else fingerprint(value, parameters=False).whole
