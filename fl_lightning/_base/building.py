"""Telling the layers that `build` made from those that the user has changed since."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import nn

from fl_lightning._base.configurable import Configurable
from fl_lightning._base.fingerprint import fingerprint
from fl_lightning._base.members import BUILT, members
from fl_lightning._base.seeding import generators_kept
from fl_lightning.errors import require

BUILDERS = ("build", "load_pretrained")
# On a layer that a model's `build` has put into a module of the user's.
REPLACES = "_replaces"

_under_construction: list[nn.Module] = []


class Buildable(Configurable, nn.Module):
    """A module whose layers come from `build`. It notes which those are, and how they were left."""

    _seeds_itself = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in BUILDERS:
            if name in vars(cls):
                setattr(cls, name, _noting(vars(cls)[name]))

    def _finish_build(self) -> None:
        """Runs once the `build` of the last subclass has returned, so that all layers are there."""


def as_built(module: object) -> set[str]:
    """The names of what the next `build` would replace without loss."""
    now = members(module)
    return {
        name
        for name, (_, ours) in _notes(module).items()
        if name in now and fingerprint(now[name]).whole in ours
    }


def made_by_build(module: object) -> set[str]:
    layers = module._modules.items() if isinstance(module, nn.Module) else ()
    return {*_notes(module), *(name for name, one in layers if hasattr(one, REPLACES))}


def built_members(model: nn.Module, unchanged: bool = False) -> set[int]:
    """The ids of the layers and parameters that come from `build`, or only of `unchanged` ones."""
    found: set[int] = set()
    # What lies within any other module was built by the user, once.
    if not isinstance(model, Buildable):
        return found
    now = members(model)
    for name in as_built(model) if unchanged else _notes(model).keys() & now.keys():
        one = now[name]
        inner = (*one.modules(), *one.parameters()) if isinstance(one, nn.Module) else (one,)
        found.update(map(id, inner))
    return found.union(*(built_members(part, unchanged) for part in model.children()))


@contextmanager
def changes_ours(model: nn.Module) -> Iterator[None]:
    """What the block does to built layers does not count as the user's, in copies of them too."""
    untouched = [(part, as_built(part)) for part in _parts(model)]
    yield
    for part, names in untouched:
        now, notes = members(part), dict(_notes(part))
        for name in names & now.keys():
            structure, ours = notes[name]
            notes[name] = structure, (*ours, fingerprint(now[name]).whole)
        vars(part)[BUILT] = notes


@contextmanager
def edits_kept(model: nn.Module) -> Iterator[None]:
    """Put back the built layers that the user had changed, once the block has built anew."""
    edits = [
        (part, name, members(part)[name], _notes(part)[name])
        for part in _parts(model)
        for name in (_notes(part).keys() - as_built(part)) & members(part).keys()
    ]
    yield
    for part, name, value, note in edits:
        require(
            _notes(part)[name][0] == note[0],
            f"you have changed {type(part).__name__}.{name} since it was built, but this run's "
            "images, classes or settings need other layers there: build it for those, or create "
            "a new model",
        )
        setattr(part, name, value)
        vars(part)[BUILT] = _notes(part) | {name: note}


def _parts(model: nn.Module) -> list[nn.Module]:
    return [part for part in model.modules() if isinstance(part, Buildable)]


def _notes(module: object) -> dict[str, tuple[str, tuple[str, ...]]]:
    """By name, the structure that was built, and the states in which we have left it."""
    return vars(module).get(BUILT, {})


@contextmanager
def _in_float32() -> Iterator[None]:
    """Layers train in float32, and under another default a seed would draw other weights."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(default)


def _noting(build: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(build)
    def noted(module: Buildable, *args: Any, **kwargs: Any) -> Any:
        if module in _under_construction:
            return build(module, *args, **kwargs)
        before = members(module)
        _under_construction.append(module)
        try:
            with generators_kept() if module._seeds_itself else nullcontext(), _in_float32():
                result = build(module, *args, **kwargs)
                module._finish_build()
        finally:
            _under_construction.remove(module)
        made = {name for name, value in members(module).items() if before.get(name) is not value}
        vars(module)[BUILT] = dict.fromkeys(made | _notes(module).keys(), ("", ()))
        # A model's build goes on to try its parts, which may change them, and notes them then.
        is_a_part = any(module in _parts(whole) for whole in _under_construction)
        for part in [] if is_a_part else _parts(module):
            now = members(part)
            prints = {name: fingerprint(now[name]) for name in _notes(part).keys() & now.keys()}
            vars(part)[BUILT] = {name: (p.structure, (p.whole,)) for name, p in prints.items()}
        return result

    return noted
