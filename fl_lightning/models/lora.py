"""Low-rank adapters (Hu et al., 2022), through peft. A layer's weight W becomes W + B·A."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from fl_lightning._base.extras import import_extra
from fl_lightning.errors import require
from fl_lightning.models.narrow_maps import StridedConv2d, guard_narrow_maps
from fl_lightning.models.replacing import replace_layers
from fl_lightning.models.winograd import WinogradConv2d

# As peft names them.
BASE, DOWN, UP = "base_layer.", "lora_A.default.weight", "lora_B.default.weight"
# A subclass may pad, or transform its weight, in a way that an adapter would not follow.
CONVOLUTIONS = (nn.Conv2d, StridedConv2d, WinogradConv2d)


@contextmanager
def adaptable_layers(backbone: nn.Module) -> Iterator[set[nn.Module]]:
    """Collects those that the block calls. An adapter does nothing if only the weight is read."""
    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for layer in backbone.modules():
            if layer is not backbone and _is_adaptable(layer):
                hooks.enter_context(layer.register_forward_hook(lambda one, *_: called.add(one)))
        yield called


def add_adapters(backbone: nn.Module, layers: set[nn.Module], rank: int) -> None:
    """The backbone's own parameters are frozen already."""
    peft = import_extra("peft", "model.lora_rank")
    require(not adapters(backbone), "model.backbone has adapters already: unset model.lora_rank")
    require(layers, "model.lora_rank: the backbone calls no nn.Linear or nn.Conv2d to adapt")
    chosen = [layer for layer in backbone.modules() if layer in layers]
    # peft matches names by their ends, and leaves its settings on the module that it is given.
    holder = nn.ModuleDict({f"layer{number}": layer for number, layer in enumerate(chosen)})
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=r"layer\d+")
    peft.inject_adapter_in_model(config, holder)
    for layer, adapted in zip(chosen, holder.values(), strict=True):
        # The code around a layer may ask for its stride, for example.
        for name in vars(layer).keys() & set(getattr(layer, "__constants__", ())):
            vars(adapted).setdefault(name, vars(layer)[name])
        # peft gives both factors the layer's own class, whose fast path is for other shapes.
        for factor in (
            *adapted.get_submodule("lora_A").children(),
            *adapted.get_submodule("lora_B").children(),
        ):
            if isinstance(factor, nn.Conv2d):
                factor.__class__ = nn.Conv2d
        guard_narrow_maps(adapted.get_submodule("lora_A"))
    replace_layers(backbone, dict(zip(chosen, holder.values(), strict=True)), ("lora_rank", rank))


def adapters(backbone: nn.Module) -> list[Tensor]:
    return [one for name, one in backbone.named_parameters() if is_an_adapters(name)]


def is_an_adapters(name: str) -> bool:
    return name.endswith((DOWN, UP))


def merged(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict of the same function without adapters."""
    plain = {name.replace(BASE, ""): state[name] for name in state if not is_an_adapters(name)}
    for layer in (name.removesuffix(DOWN) for name in state if name.endswith(DOWN)):
        change = state[layer + UP].flatten(1) @ state[layer + DOWN].flatten(1)
        weight = plain[f"{layer}weight"]
        plain[f"{layer}weight"] = weight + change.view(weight.shape)
    return plain


def _is_adaptable(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv2d):
        return type(layer) in CONVOLUTIONS and (layer.groups, layer.padding_mode) == (1, "zeros")
    return type(layer).forward is nn.Linear.forward
