"""The layers of a `Client`: normalisation, a backbone and a head."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning._base.building import Buildable
from fl_lightning._base.seeding import reseed
from fl_lightning.data.decoding import Shape
from fl_lightning.errors import InputError, first_line, require
from fl_lightning.models.backbones import Backbone
from fl_lightning.models.heads import Head
from fl_lightning.models.options import Options

# The names of the model itself start with these, unlike those of what callbacks add to it.
OWN_PARTS = ("backbone.", "head.")
RULES = ("mode", "median")


class Network(Buildable, LightningModule):
    """`Client` sets the attributes, which are its settings."""

    backbone: nn.Module
    head: Head
    additions: nn.ModuleDict
    mean: float | list[float]
    std: float | list[float]
    pixel_mean: Tensor
    pixel_std: Tensor
    _options: Options
    _seeds_itself = True
    # Whether weights and images are laid out with the channels last, which is faster.
    _channels_last = True

    def __init__(self) -> None:
        super().__init__()
        self.num_features = 0
        self._validated_rule = RULES[0]
        self._channels = -1
        self.register_load_state_dict_post_hook(_after_loading)

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting that is changed later takes effect, and is checked, as in the constructor."""
        if name in ("mean", "std"):
            tensor = _per_channel(name, value)
            require(name == "mean" or (tensor > 0).all(), f"std must be positive, not {value}")
            self.register_buffer(f"pixel_{name}", tensor.to(self.device), persistent=False)
        super().__setattr__(name, value)

    def build(self, shape: Shape, num_classes: int, seed: int, pretrained: bool = True) -> None:
        """Create the layers of the head, and of the backbone if it is a `Backbone`.

        Args:
            shape: The images' channels, height and width.
            num_classes: The number of classes.
            seed: Decides the new layers' random weights.
            pretrained: Whether to load the backbone's pretrained weights, if it names any.
        """
        self.cpu().float()
        self.additions.clear()
        self._validated_rule = RULES[0]
        reseed(seed, "backbone")
        if isinstance(self.backbone, Backbone):
            channels = max(shape[0], self.pixel_mean.numel(), self.pixel_std.numel())
            self.backbone.build(channels, *shape[1:])
            if pretrained:
                self.backbone.load_pretrained()
        self.num_features = self._count_features(shape)
        reseed(seed, "head")
        self.head.build(self.num_features, num_classes)

    def features(self, images: Tensor) -> Tensor:
        """Normalise images with values in [0, 1], and return their features, one row for each."""
        normalised = (images - self.pixel_mean) / self.pixel_std
        return self.backbone(normalised.expand(-1, self._channels, -1, -1)).flatten(1)

    def forward(self, images: Tensor) -> Tensor:
        """The head's logits for images with values in [0, 1], one row for each."""
        return self.head(self.features(images))

    @torch.no_grad()
    def _count_features(self, shape: Shape) -> int:
        """Try the images as they are, then grey ones in the three channels that many expect."""
        self.eval()
        failures = []
        for self._channels in (-1, 3):
            try:
                return self.features(torch.zeros(2, *shape)).shape[1]
            except (RuntimeError, ValueError, AssertionError, AttributeError) as error:
                failures.append(error)
        raise InputError(
            f"model.backbone cannot turn images of shape {shape} into a tensor of features "
            f"({first_line(failures[0])}): check data.image_size and data.channels"
        ) from failures[0]


def freshly_evaluating(module: nn.Module) -> None:
    """Eval mode, after the weights have changed. Some layers cache values until they train."""
    module.train()
    module.eval()


def _after_loading(module: nn.Module, _: object) -> None:
    if not module.training:
        freshly_evaluating(module)


def _per_channel(name: str, values: float | Sequence[float]) -> Tensor:
    tensor = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
    require(len(tensor) in (1, 3), f"{name} must be one number or three, not {values}")
    return tensor
