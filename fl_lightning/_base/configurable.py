"""Turning objects back into the configuration that builds them.

Runs started from Python and from the command line are both described here, from their objects,
so either can resume or repeat the other.
"""

import inspect
import sys
from abc import ABCMeta
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import nn
from torch.optim import Optimizer

from fl_lightning._base.fingerprint import fingerprint
from fl_lightning._base.members import BUILT, CONSTRUCTED, GIVEN, is_shipped, members
from fl_lightning._base.plain_numbers import plain
from fl_lightning.errors import require

PUBLIC_PACKAGES = (
    "fl_lightning",
    "fl_lightning.callbacks",
    "fl_lightning.data",
    "fl_lightning.models",
    "torch.nn",
    "torch.optim",
)
MEANT_AS_TRUE = ("true", "yes", "on", "1")


class _NotingConstruction(ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        instance = super().__call__(*plain(args), **{key: plain(kwargs[key]) for key in kwargs})
        if is_shipped(cls):
            require_switches(cls, vars(instance)[GIVEN])
        vars(instance)[CONSTRUCTED] = _attribute_hashes(instance)
        return instance

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's, which `__call__` and `__new__` would hide."""
        whole = inspect.signature(inspect.getattr_static(cls, "__init__"))
        return whole.replace(parameters=[*whole.parameters.values()][1:])


class Configurable(metaclass=_NotingConstruction):
    """Remembers its constructor's arguments, and notices the attributes that are set later."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        positional = dict(zip(parameters_of(cls), args, strict=False))
        remember(instance, positional | kwargs)
        return instance


def require_switches(cls: type, arguments: Mapping[str, Any]) -> None:
    """Any text counts as true, even "false"."""
    for name, value in arguments.items():
        is_misread = isinstance(value, str) and value.lower() not in MEANT_AS_TRUE
        if is_misread and (parameter := parameters_of(cls).get(name)):
            is_a_switch = parameter.annotation in (bool, bool | None)
            require(not is_a_switch, f"{name} must be true or false, not {value!r}")


def remember(instance: object, arguments: Mapping[str, Any]) -> None:
    vars(instance)[GIVEN] = dict(arguments)


def changed_since_construction(instance: object) -> set[str]:
    if (before := vars(instance).get(CONSTRUCTED)) is None:
        return set()
    now = _attribute_hashes(instance)
    return {name for name in now if now[name] != before.get(name)} - set(
        vars(instance).get(BUILT, ())
    )


def given_arguments(instance: object) -> dict[str, Any]:
    """With the present value of each that has been set as an attribute since."""
    return vars(instance).get(GIVEN, {}) | reassigned(instance)


def apply_reassigned(instance: object) -> None:
    """Let a shipped constructor check the arguments that were set later, and derive from them."""
    if not (is_shipped(type(instance)) and (later := reassigned(instance))):
        return
    others = changed_since_construction(instance) - later.keys()
    twin = type(instance)(**given_arguments(instance))
    for name in later:
        delattr(instance, name)
    for name, value in members(twin).items():
        if name not in others:
            setattr(instance, name, value)
    vars(instance).update({note: vars(twin)[note] for note in (GIVEN, CONSTRUCTED)})


def construct_again(instance: object, cls: type) -> None:
    """Where the attributes are the arguments, check and settle any that were set later."""
    twin = cls(**attributes_of(instance, cls))
    vars(instance).update(attributes_of(twin))


def defaults_of(cls: type) -> dict[str, Any]:
    return {
        name: parameter.default
        for name, parameter in parameters_of(cls).items()
        if parameter.default is not parameter.empty
    }


def class_path(cls: type) -> str:
    """The public import path where there is one, since the files behind it may move."""
    for package in PUBLIC_PACKAGES:
        if getattr(sys.modules.get(package), cls.__name__, None) is cls:
            return f"{package}.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def attributes_of(instance: object, cls: type | None = None) -> dict[str, Any]:
    """The attributes that are named like the parameters of its constructor, or of `cls`'s."""
    names = parameters_of(cls or type(instance))
    return {name: getattr(instance, name) for name in names if hasattr(instance, name)}


def arguments_of(instance: object) -> dict[str, Any]:
    attributes = attributes_of(instance)
    if GIVEN not in getattr(instance, "__dict__", {}):
        # An object of someone else's class, built in Python: its attributes are all there is.
        return {name: value for name, value in attributes.items() if _is_plain(value)}
    resolved_paths = {name: value for name, value in attributes.items() if isinstance(value, Path)}
    return defaults_of(type(instance)) | given_arguments(instance) | resolved_paths


def is_described(instance: object) -> bool:
    """Whether `describe` gives all the arguments that built it."""
    return GIVEN in vars(instance) or not parameters_of(type(instance))


def describe(value: Any) -> Any:
    """`value` as plain data, in the form that config files use."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(describe(item) for item in value)
    if isinstance(value, type) or inspect.isroutine(value):
        return f"{value.__module__}.{value.__qualname__}"
    if is_dataclass(value) and not isinstance(value, Configurable):
        return {field.name: describe(getattr(value, field.name)) for field in fields(value)}
    return {"class_path": class_path(type(value)), "init_args": describe(arguments_of(value))}


def components(value: Any) -> Iterator[object]:
    """Every configurable object, layer and optimiser in `value`, at any depth."""
    if isinstance(value, Mapping):
        yield from components(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from components(item)
    elif isinstance(value, nn.Module):
        yield from value.modules()
    elif isinstance(value, Configurable | Optimizer):
        yield value
        yield from components(given_arguments(value))


def parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """The constructor's named parameters, with those that its `**kwargs` hand to a parent."""
    found: dict[str, inspect.Parameter] = {}
    for parent in cls.__mro__[:-1]:
        if "__init__" not in vars(parent):
            continue
        parameters = list(inspect.signature(vars(parent)["__init__"]).parameters.values())[1:]
        for parameter in parameters:
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                found.setdefault(parameter.name, parameter)
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def reassigned(instance: object) -> dict[str, Any]:
    """A user's constructor may keep an argument under another name, and never read this one."""
    names = changed_since_construction(instance) & parameters_of(type(instance)).keys()
    read = names if is_shipped(type(instance)) else vars(instance).get(CONSTRUCTED, {})
    return {name: getattr(instance, name) for name in names if name in read}


def _attribute_hashes(instance: object) -> dict[str, str]:
    """A configurable part notices its own changes."""
    return {
        name: fingerprint(
            (type(value), vars(value)[GIVEN]) if isinstance(value, Configurable) else value,
            parameters=False,
        ).whole
        for name, value in members(instance).items()
    }


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_plain(item) for item in value)
    return value is None or isinstance(value, bool | int | float | str)
