"""Which parameters do not train, and which layers stay in eval mode while the others train."""

from collections.abc import Collection, Iterator, Sequence

from torch import Tensor, nn

from fl_lightning._base.building import built_members
from fl_lightning.errors import InputError, listing, suggestion

# On a layer that outlives the next `build`: its parameters that a setting froze.
FROZEN_BY_SETTINGS = "_frozen_by_settings"


def freeze(model: nn.Module, tensors: Collection[Tensor]) -> None:
    chosen, built = set(map(id, tensors)), built_members(model)
    for layer in model.modules():
        own = layer.named_parameters(recurse=False)
        changed = {name: one for name, one in own if id(one) in chosen and one.requires_grad}
        if lasting := [name for name, one in changed.items() if id(one) not in built]:
            vars(layer)[FROZEN_BY_SETTINGS] = (*vars(layer).get(FROZEN_BY_SETTINGS, ()), *lasting)
        for tensor in changed.values():
            tensor.requires_grad_(False)


def thaw(model: nn.Module) -> None:
    """Take back what `freeze` did to the user's own layers."""
    for layer in model.modules():
        for name in vars(layer).pop(FROZEN_BY_SETTINGS, ()):
            layer.get_parameter(name).requires_grad_(True)


def require_matches(model: nn.Module, prefixes: Sequence[str]) -> None:
    names = [*model.state_dict()]
    for prefix in prefixes:
        if any(name.startswith(prefix) for name in names):
            continue
        # The commonest slip is to leave out the first parts of a name.
        within = [name.partition(f".{prefix}")[0] for name in names if f".{prefix}" in name]
        starts = dict.fromkeys(".".join(name.split(".")[:-1][:3]) + "." for name in names)
        hint = f" (did you mean {within[0]}.{prefix}?)" if within else suggestion(prefix, starts)
        raise InputError(
            f"model.freeze: no parameter's name starts with {prefix!r}{hint}. They start with "
            f"{listing([*starts], 8)}"
        )


def layers_at_rest(model: nn.Module, prefixes: tuple[str, ...]) -> Iterator[nn.Module]:
    """The layers under `prefixes` that have statistics to keep, and nothing to train."""
    for name, layer in model.named_modules():
        buffers = [f"{name}.{key}" for key in persistent_buffers(layer)]
        learns = any(one.requires_grad for one in layer.parameters(recurse=False))
        if buffers and not learns and all(key.startswith(prefixes) for key in buffers):
            yield layer


def frozen_in_eval_mode(model: nn.Module, passed_over: Collection[int] = ()) -> list[nn.Module]:
    """The layers in eval mode that are, or lie in, a part in eval mode whose parameters are frozen.

    Args:
        passed_over: The ids of parameters that do not count as frozen.
    """
    found: list[nn.Module] = []
    for part in model.children():
        frozen = [not (one.requires_grad or id(one) in passed_over) for one in part.parameters()]
        if frozen and all(frozen) and not part.training:
            found += [layer for layer in part.modules() if not layer.training]
        elif any(frozen):
            found += frozen_in_eval_mode(part, passed_over)
    return found


def persistent_buffers(layer: nn.Module) -> dict[str, Tensor]:
    passing = getattr(layer, "_non_persistent_buffers_set", ())
    return {name: one for name, one in layer.named_buffers(recurse=False) if name not in passing}
