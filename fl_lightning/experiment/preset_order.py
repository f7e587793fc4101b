"""Noticing a preset that comes too late, and so undoes what it was meant to be the base of."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fl_lightning.errors import listing
from fl_lightning.experiment.masks import unmasked
from fl_lightning.experiment.plain_yaml import load_yaml
from fl_lightning.experiment.presets import ConfigText
from fl_lightning.experiment.scalars import Bare

KINDS = ("protocol", "data", "recipe", "method")
"""Each is meant to go over those before it, and users' own settings over all."""
METHODS = "trainer.callbacks"


class Given(NamedTuple):
    source: str
    rank: int
    value: Any


def undone_by_presets(options: list[str]) -> Iterator[str]:
    """A note for each preset and what it undoes. `options` are masked, with the configs read."""
    undone: dict[str, list[tuple[Given, Given]]] = {}
    standing: dict[str, list[Given]] = {}
    for option in options:
        for name, given in _settings(option):
            key = name.removesuffix("+")
            if name.endswith("+"):
                standing.setdefault(key, []).append(given)
                continue
            # What was undone counts until something of its own rank has set the key again.
            before = [*standing.get(key, []), *(earlier for earlier, _ in undone.get(key, []))]
            undone[key] = [
                (earlier, given)
                for earlier in before
                if earlier.rank > given.rank and not _are_equal(earlier.value, given.value)
            ]
            standing[key] = [given]
    by_sources: dict[tuple[str, str], list[str]] = {}
    for key, pairs in undone.items():
        for earlier, later in pairs:
            by_sources.setdefault((later.source, earlier.source), []).append(key)
    for (preset, source), keys in by_sources.items():
        names = ["the methods" if key == METHODS else key for key in dict.fromkeys(keys)]
        yield (
            f"{preset} comes after {source}, and so replaces what was given there for "
            f"{listing(names)}. To keep that, give {preset} first"
        )


def _settings(option: str) -> Iterator[tuple[str, Given]]:
    if isinstance(option, ConfigText):
        # A run's config holds every default too, so any preset after it is meant to change some.
        if not option.run_folder:
            rank = KINDS.index(option.name.partition("/")[0]) if option.is_preset else len(KINDS)
            for key, value in _flat("", load_yaml(option)):
                yield key, Given(option.name, rank, value)
    elif option.startswith("--") and "=" in option:
        name, _, mask = option.removeprefix("--").partition("=")
        for key, value in _flat(name, unmasked(mask)):
            yield key, Given("your own settings", len(KINDS), value)


def _flat(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Under the shortest name that an option may have for each setting."""
    parts = [part for part in key.split(".") if part not in ("", "init_args", "class_path")]
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flat(".".join([*parts, str(name)]), item)
    else:
        yield ".".join(parts), value


def _are_equal(one: Any, other: Any) -> bool:
    """Of numbers however they are spelled, and of a class with or without its module."""
    first, second = (Bare(value) for value in (one, other))
    if first.value is not None:
        return first.value == second.value
    return first == second or first.endswith(f".{second}") or second.endswith(f".{first}")
