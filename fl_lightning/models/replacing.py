"""Putting other layers in the place of a backbone's, in a way that the next `build` can take back.

A `Backbone` makes its layers anew in each `build`. The user's own modules do not, so a layer that
we put into one remembers what it replaced.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch import nn

from fl_lightning._base.building import REPLACES, built_members
from fl_lightning._base.fingerprint import tensor_hash


@dataclass(frozen=True)
class Replaced:
    """`setting` is the one that asked for it. `made` tells the new weights as `build` left them."""

    layer: nn.Module
    setting: tuple[str, object]
    made: tuple[str, ...] = ()


def replace_layers(
    backbone: nn.Module, new: Mapping[nn.Module, nn.Module], setting: tuple[str, object]
) -> None:
    built = built_members(backbone)
    for parent, name, layer in [*_places(backbone)]:
        if layer in new:
            setattr(parent, name, new[layer])
            if id(layer) not in built:
                vars(new[layer])[REPLACES] = Replaced(layer, setting)


def note_as_made(backbone: nn.Module) -> None:
    for _, _, layer in _replacements(backbone):
        if not (note := vars(layer)[REPLACES]).made:
            vars(layer)[REPLACES] = replace(note, made=_new_weights(layer))


def put_back(backbone: nn.Module) -> dict[str, object]:
    """Unless the user has loaded weights into the new layers. Returns the settings of those."""
    found = [(*place, vars(place[2])[REPLACES]) for place in _replacements(backbone)]
    staying = dict(
        note.setting for _, _, layer, note in found if note.made not in ((), _new_weights(layer))
    )
    for parent, name, _, note in found:
        if note.setting[0] not in staying:
            setattr(parent, name, note.layer)
    return staying


def _places(backbone: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    for parent in backbone.modules():
        # Unlike named_children, this has a layer that is used twice in both its places.
        yield from ((parent, name, one) for name, one in parent._modules.items() if one is not None)


def _replacements(backbone: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    return [place for place in _places(backbone) if REPLACES in vars(place[2])]


def _new_weights(layer: nn.Module) -> tuple[str, ...]:
    old = set(map(id, vars(layer)[REPLACES].layer.parameters()))
    return tuple(tensor_hash(one) for one in layer.parameters() if id(one) not in old)
