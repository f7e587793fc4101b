"""Running the user's transforms on each image, under the batch's own seed."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning._base.seeding import generators_kept, reseed
from fl_lightning.data.augmentation import Augmentation
from fl_lightning.data.entries import Entry, Written, is_written, stand_in
from fl_lightning.data.transforms.state import (
    copy_of,
    is_monai,
    libraries_of,
    name_of,
    seed_generators,
    settings_of,
)
from fl_lightning.errors import InputError, first_line, require

SETTING = "data.augmentation.transforms"
MIXERS = {"_BaseMixUpCutMix", "MixAugmentationBaseV2", "Mixer"}

if TYPE_CHECKING:
    Given = Callable[..., Any] | Sequence[Any] | dict[str, Any] | str
else:
    Given = Written


class Transforms(Augmentation):
    """Your own torchvision, Kornia or MONAI transforms, or functions, for the training images.

    Each gets one image at a time: a float tensor of shape (C, H, W) with values in [0, 1], on the
    training device. All their draws derive from the run's seed, and leave the model's own draws
    alone. They run as copies, so your objects stay as they are.

    Validation and test images do not pass through them. So transforms that change the size or that
    normalise are refused: use `data.image_size`, and the model's `mean` and `std`.

    Args:
        transforms: One transform, or a list to apply in turn. A config names each by `class_path`
            and `init_args`.

    Examples:
        >>> import numpy as np
        >>> import torch
        >>> from torchvision.transforms import v2
        >>> from fl_lightning.data import Transforms
        >>> images = torch.tensor([[[[0.0, 0.25, 0.5, 1.0]]]])
        >>> augmentation = Transforms([v2.RandomHorizontalFlip(p=1), v2.RandomInvert(p=1)])
        >>> augmentation(images, np.random.default_rng(0)).tolist()
        [[[[0.0, 0.5, 0.75, 1.0]]]]
    """

    def __init__(self, transforms: Given) -> None:
        self.transforms = stand_in(self, "transforms", transforms, _entries(transforms))

    def __call__(self, images: Tensor, rng: np.random.Generator) -> Tensor:
        """Augment a batch of shape (N, C, H, W) with values in [0, 1]."""
        # A new copy for each batch carries nothing from one client to the next.
        steps = [_ready(entry.kept(), images.device, rng) for entry in _entries(self.transforms)]
        # Transforms may work in place, and expect PyTorch's usual layout.
        results = images.clone(memory_format=torch.contiguous_format)
        with generators_kept(), torch.no_grad():
            reseed(int(rng.integers(2**63)))
            each = [reduce(lambda image, step: step(image), steps, image) for image in results]
        return torch.stack(each)


def with_transforms_wrapped(augmentation: Any) -> Any:
    """A function that also takes the generator augments whole batches as it is."""
    if augmentation is None or isinstance(augmentation, Augmentation):
        return augmentation
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(augmentation, "forward", augmentation)).parameters
        needed = [one for one in parameters.values() if one.default is one.empty]
        if sum(one.kind <= one.POSITIONAL_OR_KEYWORD for one in needed) == 2:
            return augmentation
    return Transforms(augmentation)


def _entries(transforms: Any) -> list[Entry]:
    steps = transforms if isinstance(transforms, list | tuple) else [transforms]
    for step in steps:
        if not (is_written(step) or (callable(step) and not isinstance(step, type))):
            raise InputError(f"{SETTING} has {step!r}: give a transform, or the class_path of one")
    return [one if isinstance(one, Entry) else Entry(SETTING, one, settings_of) for one in steps]


def _ready(
    original: Any, device: torch.device, rng: np.random.Generator
) -> Callable[[Tensor], Tensor]:
    transform, parts = copy_of(original)
    seed_generators(parts, rng)
    name = name_of(original)
    bases = {parent.__name__ for part in parts for parent in type(part).__mro__}
    require(
        not bases & MIXERS,
        f"data.augmentation: {name} mixes images and their labels, but gets one image at a time: "
        "mix them in your training_step",
    )
    key = next((part.keys[0] for part in parts if is_monai(part, "MapTransform")), None)
    is_kornia = "kornia" in libraries_of(type(transform))
    # Kornia follows the image by itself, and would move its draws along too.
    if isinstance(transform, nn.Module) and not is_kornia:
        transform.to(device)
    return partial(_apply, transform, name, key, is_kornia)


def _apply(transform: Any, name: str, key: Any, takes_batches: bool, image: Tensor) -> Tensor:
    given = image[None] if takes_batches else image
    try:
        result = transform(given) if key is None else transform({key: given})[key]
    # It is someone else's code, and may raise anything.
    except Exception as error:
        raise InputError(
            f"data.augmentation: {name} fails on a float tensor of shape {tuple(image.shape)} "
            f"({first_line(_root_of(error))}). Transforms get no PIL or uint8 images"
        ) from error
    if not (isinstance(result, Tensor) and result.is_floating_point()):
        kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"data.augmentation: {name} must return a float tensor, not {kind}")
    # MONAI's and torchvision's own kinds of tensor are slow, and Kornia's have a batch dimension.
    result = result.as_subclass(Tensor)
    result = result[0] if result.ndim == 4 and len(result) == 1 else result
    if result.shape != image.shape:
        raise InputError(
            f"data.augmentation: {name} turns images of shape {tuple(image.shape)} into "
            f"{tuple(result.shape)}, which validation would not get: set data.image_size and "
            "data.channels, and let the transforms end at that shape"
        )
    return result.to(image.dtype)


def _root_of(error: BaseException) -> BaseException:
    """MONAI's Compose only says which transform it was applying."""
    return _root_of(error.__cause__) if error.__cause__ else error
