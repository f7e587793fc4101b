"""Trying a backbone on blank images, to learn how it wants them and what it gives."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fl_lightning.data.decoding import Shape
from fl_lightning.errors import InputError, first_line, require

IMAGENET_CLASSES = (1000, 11821, 21841, 21843)
FAILURES = (RuntimeError, ValueError, AssertionError, AttributeError, TypeError, IndexError)


class NoFeaturesError(InputError):
    """The backbone has run, so other images would not help."""


@contextmanager
def laid_out(model: nn.Module, shape: Shape, channels_last: bool) -> Iterator[Tensor]:
    """Gives two blank images. They and the weights lie in memory as they would in training."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    known = [one for one in model.parameters() if not nn.parameter.is_lazy(one)]
    kernels = [(one, one.data) for one in known if one.dim() == 4]
    try:
        for parameter, data in kernels:
            parameter.data = data.clone(memory_format=layout)
        yield torch.zeros(2, *shape).clone(memory_format=layout)
    finally:
        for parameter, data in kernels:
            parameter.data = data


def as_features(output: object, backbone: nn.Module) -> Tensor:
    if isinstance(output, Tensor) and output.dim() > 1:
        return output.flatten(1)
    kind = "no row for each image" if isinstance(output, Tensor) else f"a {type(output).__name__}"
    is_hugging_faces = type(output).__module__.startswith("transformers.")
    raise NoFeaturesError(
        f"model.backbone must return one tensor of features, but {type(backbone).__name__} "
        f"returns {kind}: {'use the backbone Transformers, or ' * is_hugging_faces}wrap it in a "
        "module that picks the features"
    )


def unfit_images(shape: Shape, failures: list[Exception], usual_size: int | None) -> InputError:
    # One about channels may only be the first of the backbone's troubles.
    cause = next((one for one in failures if "channel" not in str(one).lower()), failures[0])
    is_of_shapes = isinstance(cause, RuntimeError | ValueError | AssertionError)
    advice = (
        "data.image_size and data.channels" if is_of_shapes else "that its forward takes images"
    )
    if usual_size and is_of_shapes:
        advice += f". The model was made for data.image_size={usual_size}"
    return InputError(
        f"model.backbone cannot turn images of shape {shape} into a tensor of features "
        f"({first_line(cause)}): check {advice}"
    )


def check_classifier(backbone: nn.Module, num_features: int) -> None:
    """For whole networks, such as torchvision's, that were given as backbones."""
    name = type(backbone).__name__
    is_torchvisions = type(backbone).__module__.startswith("torchvision.")
    require(
        not (is_torchvisions and getattr(backbone, "aux_logits", False)),
        f"model.backbone must return one tensor of features, but in training {name} also returns "
        "the logits of its auxiliary classifiers: set its aux_logits to False",
    )
    widths = {
        path: getattr(layer, "out_features", None) or getattr(layer, "out_channels", None)
        for path, layer in backbone.named_modules()
    }
    last = [path for path, width in widths.items() if width == num_features][-1:]
    if num_features in IMAGENET_CLASSES and last:
        warnings.warn(
            f"the backbone's {num_features:,} features seem to be the ImageNet logits of its "
            f"classifier. To use the features before it, replace {name}.{last[0]} by "
            "nn.Identity(), or use the backbone Timm",
            stacklevel=1,
        )
