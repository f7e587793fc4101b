"""The shipped backbones. Any other `nn.Module` that maps images to features serves as well."""

from collections import OrderedDict
from pathlib import Path
from typing import Any, Self

import torchvision
from torch import Tensor, nn

from fl_lightning._base.building import Buildable, made_by_build
from fl_lightning._base.files import absolute
from fl_lightning.errors import require, require_at_least, require_share
from fl_lightning.models.narrow_maps import guard_narrow_maps
from fl_lightning.models.pretrained import fetch_weights, load_weights, names_a_file
from fl_lightning.models.widening import widened
from fl_lightning.models.winograd import use_winograd


class Backbone(Buildable):
    """The base class of backbones whose layers depend on the images' shape.

    A subclass creates its layers in `build`, which is called under the run's seed. Its `forward`
    takes normalised images of shape (B, channels, height, width). `Client` flattens the result to
    features of shape (B, `num_features`).

    Any other `nn.Module` from images to features also works as a backbone. It keeps the weights
    that it was created with.

    Examples:
        >>> from torch import nn
        >>> from fl_lightning import Client
        >>> from fl_lightning.models import Backbone
        >>> class Perceptron(Backbone):
        ...     def build(self, channels, height, width):
        ...         self.hidden = nn.Linear(channels * height * width, 100)
        ...     def forward(self, images):
        ...         return self.hidden(images.flatten(1)).relu()
        >>> model = Client(Perceptron())
        >>> model.build((1, 28, 28), num_classes=5, seed=0)
        >>> model.num_features
        100
    """

    # The mean and deviation that its weights were trained with, once it is built.
    _normalisation: tuple[Any, Any] | None = None
    _is_built_frozen = False
    # The side of the images that it was designed for, which a refusal suggests.
    _usual_size: int | None = None

    def __init__(self) -> None:
        super().__init__()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """As in PyTorch. Called before `build`, it also holds for the layers to come."""
        if requires_grad:
            vars(self).pop("_is_built_frozen", None)
        elif not made_by_build(self):
            self._is_built_frozen = True
        return super().requires_grad_(requires_grad)

    def build(self, channels: int, height: int, width: int) -> None:
        """Create the layers for images of this shape, with random weights."""
        raise NotImplementedError

    def load_pretrained(self) -> None:
        """Load pretrained weights after `build`. It is skipped if a checkpoint will be loaded."""


class SmallNet(Backbone):
    """The default backbone: a small convolutional network that trains quickly on a CPU.

    It has four 3×3 convolutions, each with batch normalisation and a ReLU, and 2×2 max-pooling
    between them. The features are the last one's averages over the image. If both sides have 48
    pixels or more, the first convolution has a stride of 2.

    Images of shape (B, channels, height, width), of any size, give features of shape (B, 4 × the
    setting `width`).

    Args:
        width: The channels of the first convolution. The others have 2, 4 and 4 times as many.
        dropout: The probability with which a feature is dropped in training.

    Examples:
        >>> import torch
        >>> from fl_lightning.models import SmallNet
        >>> backbone = SmallNet(width=16)
        >>> backbone.build(1, 32, 32)
        >>> backbone(torch.rand(8, 1, 32, 32)).shape
        torch.Size([8, 64])
    """

    def __init__(self, width: int = 16, dropout: float = 0.0) -> None:
        super().__init__()
        require_at_least(1, width=width)
        require_share(dropout=dropout)
        self.width = width
        self.dropout = dropout

    def build(self, channels: int, height: int, width: int) -> None:
        layers: list[nn.Module] = []
        stride = 2 if min(height, width) >= 48 else 1
        for factor in (1, 2, 4, 4):
            if layers:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            convolution = nn.Conv2d(channels, factor * self.width, 3, stride, 1, bias=False)
            channels, stride = convolution.out_channels, 1
            layers += [convolution, nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]
        pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(self.dropout)]
        self.layers = nn.Sequential(*layers, *pooling)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)


class ConvNet(Backbone):
    """A network for CIFAR-10 without normalisation layers, as used by Durán González (2025).

    It has two blocks of a 5×5 convolution with 64 channels and no padding, 3×3 max-pooling with a
    stride of 2, and a ReLU. Two dense layers of 384 and 192 units follow, each with a ReLU.

    Images of shape (B, channels, height, width) give features of shape (B, 192). They must be at
    least 19×19, and have the size that the network was built for.

    Examples:
        With a head for CIFAR-10's ten classes, it has 576,778 parameters.

        >>> from fl_lightning import Client
        >>> from fl_lightning.models import ConvNet, CrossEntropy
        >>> model = Client(ConvNet(), CrossEntropy())
        >>> model.build((3, 32, 32), num_classes=10, seed=0)
        >>> sum(parameter.numel() for parameter in model.parameters())
        576778
    """

    def build(self, channels: int, height: int, width: int) -> None:
        _require_side(self, 19, height, width)
        layers: list[nn.Module] = []
        for inputs in (channels, 64):
            layers += [nn.Conv2d(inputs, 64, 5), nn.MaxPool2d(3, stride=2), nn.ReLU()]
            height, width = (height - 5) // 2, (width - 5) // 2
        layers += [nn.Flatten(), nn.Linear(64 * height * width, 384), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(384, 192), nn.ReLU())
        use_winograd(self)

    def forward(self, images: Tensor) -> Tensor:
        # The first pooling never reads what an even side's last row or column would give.
        height, width = (side - 1 + side % 2 for side in images.shape[2:])
        return self.layers(images[..., :height, :width])


class LeNet(Backbone):
    """The small network of NIID-Bench (Li et al., 2022), which much of the field has taken up.

    It has two blocks of a 5×5 convolution without padding, 2×2 max-pooling and a ReLU, with 6 and
    16 channels. Two dense layers of 120 and 84 units follow, each with a ReLU. The ReLU after the
    pooling is the same function as the usual one before it, on a quarter of the values.

    Images of shape (B, channels, height, width) give features of shape (B, 84). They must be at
    least 16×16, and have the size that the network was built for.

    Examples:
        With a head for CIFAR-10's ten classes, it has 62,006 parameters.

        >>> from fl_lightning import Client
        >>> from fl_lightning.models import CrossEntropy, LeNet
        >>> model = Client(LeNet(), CrossEntropy())
        >>> model.build((3, 32, 32), num_classes=10, seed=0)
        >>> sum(parameter.numel() for parameter in model.parameters())
        62006
    """

    def build(self, channels: int, height: int, width: int) -> None:
        _require_side(self, 16, height, width)
        layers: list[nn.Module] = []
        for inputs, outputs in ((channels, 6), (6, 16)):
            layers += [nn.Conv2d(inputs, outputs, 5), nn.MaxPool2d(2), nn.ReLU()]
            height, width = (height - 4) // 2, (width - 4) // 2
        layers += [nn.Flatten(), nn.Linear(16 * height * width, 120), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(120, 84), nn.ReLU())

    def forward(self, images: Tensor) -> Tensor:
        return widened(self.layers, images)


class ResNet(Backbone):
    """A torchvision ResNet, ResNeXt or Wide ResNet, without its last layer.

    Images of shape (B, channels, height, width), of any size, give features of shape (B, 512) under
    `resnet18` and `resnet34`, and (B, 2048) under the others. A grey channel is repeated three
    times. With pretrained weights, give `Client` the `mean` and `std` that they were trained with.

    Source: He et al., 2016, for the ResNet itself.

    Args:
        arch: The architecture's name in torchvision.
        weights: A torchvision name such as `IMAGENET1K_V1`, a Hugging Face id such as
            `timm/resnet18.a1_in1k`, or a file. By default the weights are random.

    Examples:
        >>> import torch
        >>> from fl_lightning.models import ResNet
        >>> backbone = ResNet("resnet18")
        >>> backbone.build(1, 64, 64)
        >>> backbone(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 512])
    """

    def __init__(self, arch: str = "resnet18", weights: str | Path | None = None) -> None:
        super().__init__()
        known = torchvision.models.list_models(torchvision.models, include=["*resne[tx]*"])
        require(arch in known, f"model.backbone.arch {arch!r} is not one of {', '.join(known)}")
        self.arch = arch
        self.weights = absolute(weights) if weights and names_a_file(weights) else weights

    def build(self, channels: int, height: int, width: int) -> None:
        *body, _ = torchvision.models.get_model(self.arch).named_children()
        self.layers = nn.Sequential(OrderedDict(body))
        use_winograd(self)
        guard_narrow_maps(self)

    def load_pretrained(self) -> None:
        if self.weights:
            weights = fetch_weights(self.arch, self.weights)
            load_weights(self.layers, weights, f"{self.weights} does not fit {self.arch}")

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images.expand(-1, 3, -1, -1)).flatten(1)


def _require_side(backbone: Backbone, least: int, height: int, width: int) -> None:
    require(
        min(height, width) >= least,
        f"{type(backbone).__name__} needs images of {least}x{least} or more, not {height}x{width}: "
        "set data.image_size",
    )
