"""Arranging a run's callbacks. The one place in the engine that imports the shipped methods."""

import math
from collections.abc import Iterable, Mapping
from importlib import import_module
from numbers import Real
from typing import Any

from lightning.pytorch import Callback as LightningCallback

from fl_lightning._base.configurable import given_arguments
from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning.errors import require, suggestion
from fl_lightning.hooks import Callback

# Type checkers know that folder only by its place in the checkout.
shipped = import_module("fl_lightning.callbacks")


def merge_settings(entries: Iterable[tuple[type, Mapping[str, Any]]]) -> dict[type, dict[str, Any]]:
    """One entry per class, in its first place, with later settings over earlier ones.

    FedAvg goes first even if it was named later, since its weights replace those before it.
    """
    entries = list(entries)
    own = [cls for cls, _ in entries if issubclass(cls, shipped.FedAvg)]
    merged: dict[type, dict[str, Any]] = {cls: {} for cls in own or [shipped.FedAvg]}
    for cls, settings in entries:
        merged.setdefault(cls, {}).update(settings)
    return merged


def arrange(callbacks: Iterable[Callback | LightningCallback | str]) -> list[Any]:
    """Resolve short names, put FedAvg first, and merge the callbacks of one class."""
    given = [_by_name(entry) if isinstance(entry, str) else entry for entry in callbacks]
    for entry in given:
        require(
            isinstance(entry, Callback | LightningCallback),
            "trainer.callbacks takes instances of fl_lightning.hooks.Callback or of "
            f"lightning.pytorch.Callback, not {entry!r}",
        )
    arranged: list[Any] = []
    for cls, settings in merge_settings((type(one), given_arguments(one)) for one in given).items():
        instances = [one for one in given if type(one) is cls]
        # Only ours know their arguments. A run refuses two of Lightning's with one name.
        is_merged = len(instances) != 1 and issubclass(cls, Callback)
        arranged += [cls(**settings)] if is_merged else instances
    return arranged


def in_running_order(callbacks: Iterable[Callback], revision: int) -> list[Callback]:
    """By `run_order`, and then as listed. The first revision went by the listing alone."""
    if revision == FIRST_REVISION:
        return list(callbacks)
    places: list[tuple[float, Callback]] = []
    for callback in callbacks:
        place = callback.run_order
        if place is None:
            # Its author may count on those listed before it.
            place = max([0, *(earlier for earlier, _ in places)])
        require(
            isinstance(place, Real) and not math.isnan(place),
            f"{type(callback).__name__}.run_order must be a number, not {place!r}",
        )
        places.append((place, callback))
    return [callback for _, callback in sorted(places, key=lambda entry: entry[0])]


def _by_name(name: str) -> Callback:
    require(name in shipped.__all__, f"no callback {name!r}{suggestion(name, shipped.__all__)}")
    return getattr(shipped, name)()
