"""What a run's live objects hold beyond what its config says."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule
from torch import nn

from fl_lightning._base.building import as_built, made_by_build
from fl_lightning._base.configurable import (
    Configurable,
    apply_reassigned,
    arguments_of,
    changed_since_construction,
    reassigned,
)
from fl_lightning._base.fingerprint import fingerprint
from fl_lightning._base.hashing import text_hash
from fl_lightning._base.members import is_shipped, members
from fl_lightning.client import OPTIONS, Client, settings_of
from fl_lightning.experiment.settings import VARIABLE, WEIGHTS
from fl_lightning.models.network import brings_normalisation

# These follow from the settings, or are a run's own state.
NOT_OF_A_CLIENT = {
    *members(LightningModule()).keys(),
    *("optimizer", "additions", "num_features", "_channels", "_validated_rule"),
    *("_options", "lr_scheduler", "_class_weights"),
    *("_channels_last", "_kept_in_eval", "_sets_frozen_apart", "_sends_frozen"),
    "_load_state_dict_post_hooks",
}


@dataclass
class Inventory:
    """Hashes, by a description of what they cover. A run of shipped parts alone has none.

    Attributes:
        objects: Layers, weights, and what was given or set that no config can hold.
        derived: What users' constructors made of their arguments, and of whatever else they read.
        assigned: The settings that were assigned after construction.
        code: The user's classes and functions that were met.
    """

    objects: dict[str, str] = field(default_factory=dict)
    derived: dict[str, str] = field(default_factory=dict)
    assigned: list[str] = field(default_factory=list)
    code: list[Any] = field(default_factory=list)

    def add(self, path: str, part: object) -> None:
        if not isinstance(part, Configurable) or (
            isinstance(part, nn.Module) and not _is_built(path)
        ):
            self._add_object(path, part)
            return
        if isinstance(part, Client):
            self._add_modes(path, part)
        else:
            self.settle(path, part)
        self.code.append(type(part))
        arguments, changed = arguments_of(part), changed_since_construction(part)
        held = members(part)
        edited = made_by_build(part) - as_built(part)
        left_out = made_by_build(part) - edited
        if isinstance(part, Client):
            left_out |= _implied_by_settings(part)
            own = {name: one for name, one in arguments.items() if name in held and name in OPTIONS}
            arguments |= settings_of(part) | own
            # `identify` adds those that the config cannot give.
            left_out |= {"metrics"} - held.keys()
        for name in sorted((arguments.keys() | held.keys()) - left_out):
            where, value = f"{path}.{name}", held.get(name, arguments.get(name))
            is_said = name in arguments and _is_in_config(arguments[name])
            if isinstance(value, Configurable):
                self.add(where, value)
            elif isinstance(value, nn.Module | nn.Parameter) or name in edited:
                self._add_object(where, value)
            elif name in arguments and not is_said:
                self._add_object(where, arguments[name])
            elif name in changed and (name not in arguments or value is not arguments[name]):
                self._add_object(where, value)
            elif not is_shipped(type(part)) and name not in arguments:
                found = fingerprint(value)
                self.derived[VARIABLE + where] = found.whole
                self.code += found.code

    def add_beyond_config(self, path: str, value: object) -> None:
        if not _is_in_config(value):
            self._add_object(path, value)

    def settle(self, path: str, part: object) -> None:
        self.assigned += [f"{path}.{name}" for name in reassigned(part)]
        apply_reassigned(part)

    def _add_modes(self, path: str, model: Client) -> None:
        # What the settings did in an earlier build is in the config, and is no part of the layers.
        model._take_back_settings()
        kept = set(model._users_modes())
        if names := [name for name, layer in model.named_modules() if layer in kept]:
            self.objects[f"what stays in eval mode of {path}"] = text_hash(" ".join(names))

    def _add_object(self, path: str, value: object) -> None:
        found = fingerprint(value)
        self.code += found.code
        # The engine sets the modes of the model alone, but for those that `_add_modes` covers.
        modes = "" if path.startswith("model") else found.modes
        if not isinstance(value, nn.Module | nn.Parameter):
            self.objects[path] = text_hash(found.whole + modes)
            return
        self.objects[f"the layers of {path}"] = text_hash(found.structure + modes)
        if found.weights:
            self.objects[f"{WEIGHTS} of {path}"] = found.weights
        if found.frozen:
            self.objects[f"what is frozen of {path}"] = found.frozen


def _is_built(path: str) -> bool:
    """Whether the run builds the module there. Any other, such as a teacher, counts as it is."""
    return path == "model" or path.split(".")[:2] in (["model", "backbone"], ["model", "head"])


def _implied_by_settings(model: Client) -> set[str]:
    plain = Client(nn.Identity(), mean=model.mean, std=model.std)
    buffers = ("pixel_mean", "pixel_std")
    if brings_normalisation(model.backbone):
        return NOT_OF_A_CLIENT | set(buffers)
    return NOT_OF_A_CLIENT | {
        name for name in buffers if getattr(model, name).tolist() == getattr(plain, name).tolist()
    }


def _is_in_config(value: object) -> bool:
    """Whether `describe` tells this value from every other."""
    if isinstance(value, Mapping):
        return all(map(_is_in_config, (*value, *value.values())))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_in_config, value))
    if is_dataclass(value) and not isinstance(value, type | Configurable):
        return all(_is_in_config(getattr(value, one.name)) for one in fields(value))
    plain = int | float | str | Path | Enum | range | np.ndarray | np.generic
    return value is None or isinstance(value, plain)
