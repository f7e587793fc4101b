"""GroupNorm in the place of BatchNorm, whose statistics differ from client to client."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fl_lightning.errors import require
from fl_lightning.models.replacing import replace_layers

MOST_GROUPS = 32
PLAIN = (_BatchNorm.forward, nn.SyncBatchNorm.forward)


class ActivatedGroupNorm(nn.GroupNorm):
    """For timm's layers, which hold the dropout and the activation that follow them."""

    drop: nn.Module
    act: nn.Module

    def forward(self, maps: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(maps)))


def use_group_norm(backbone: nn.Module) -> None:
    old = [one for one in backbone.modules() if isinstance(one, _BatchNorm) and one is not backbone]
    require(old, "model.norm is group, but the backbone has no BatchNorm to replace: unset it")
    replace_layers(backbone, {layer: _like(layer) for layer in old}, ("norm", "group"))


def _like(old: _BatchNorm) -> nn.GroupNorm:
    is_timms = type(old).__module__ == "timm.layers.norm_act"
    require(
        is_timms or type(old).forward in PLAIN,
        f"model.norm cannot replace {type(old).__name__}, which has a forward of its own: put "
        "nn.GroupNorm into the backbone yourself",
    )
    channels = old.num_features
    # A group of one channel would turn a map of one pixel into a constant.
    most = max(1, min(MOST_GROUPS, channels // 2))
    groups = max(count for count in range(1, most + 1) if channels % count == 0)
    new = (ActivatedGroupNorm if is_timms else nn.GroupNorm)(groups, channels, old.eps, old.affine)
    for name, child in old.named_children():
        new.add_module(name, child)
    for name, tensor in old.named_parameters(recurse=False):
        setattr(new, name, nn.Parameter(tensor.detach().clone(), tensor.requires_grad))
    return new
