"""The pixels and the label in an item of a torch Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from fl_lightning.data.decoding import UnreadableError
from fl_lightning.errors import listing, require

CHANNELS = (1, 3)
# Far less than a grey level. Resizing leaves white a rounding error above 1.
ROUNDING = 1e-5


def image_and_label(item: Any, image_key: str, label_key: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        require(
            image_key in item and label_key in item,
            f"its keys are {listing([*item], 10)}: set data.source.image_key and label_key",
        )
        return item[image_key], item[label_key]
    require(
        isinstance(item, tuple | list) and len(item) > 1,
        f"it is a {type(item).__name__}: give (image, label), or a dict",
    )
    return item[0], item[1]


def label_of(label: Any) -> str:
    """As a table would spell it."""
    if isinstance(label, Tensor | np.ndarray | np.generic | list | tuple):
        values = np.asarray(label.tolist() if hasattr(label, "tolist") else label)
        require(values.size == 1, f"its label has {values.size} values: give the class alone")
        label = values.item()
    if label is None or label != label:
        raise UnreadableError("it has no label")
    require(
        isinstance(label, str | int | float),
        f"its label is a {type(label).__name__}: give a number or a word",
    )
    return label if isinstance(label, str) else f"{label:.15g}"


def pixels_of(image: Any) -> NDArray:
    """In height, width and channel order: uint8, uint16, or float32 in [0, 1]."""
    pixels = _channels_last(_array(image), was_a_tensor=isinstance(image, Tensor))
    if pixels.dtype.kind == "u" and pixels.itemsize <= 2:
        return pixels.astype(f"u{pixels.itemsize}", copy=False)
    require(
        pixels.dtype.kind in "fb",
        f"its pixels are {pixels.dtype}: give uint8, uint16, or floats in [0, 1]",
    )
    pixels = pixels.astype(np.float32, copy=False)
    low, high = pixels.min(), pixels.max()
    require(
        low >= -ROUNDING and high <= 1 + ROUNDING,
        f"its pixels run from {low:.5g} to {high:.5g}: scale them to [0, 1], and leave "
        "normalising to the model, as with model.mean and model.std",
    )
    # What ToTensor made of bytes needs no more room than they did.
    levels = (pixels * 255).round()
    if np.abs(pixels - levels / 255).max() < ROUNDING:
        return levels.astype(np.uint8)
    return pixels.clip(0, 1)


def origin_of(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that holds an item, and its index there."""
    if isinstance(dataset, Subset):
        return origin_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = int(np.searchsorted(dataset.cumulative_sizes, index, side="right"))
        before = dataset.cumulative_sizes[part - 1] if part else 0
        return origin_of(dataset.datasets[part], index - before)
    return dataset, index


def _array(image: Any) -> NDArray:
    if isinstance(image, Tensor):
        # NumPy has no bfloat16.
        return (image.float() if image.is_floating_point() else image).numpy(force=True)
    if isinstance(image, Image.Image):
        if not image.mode.startswith(("I", "F")):
            is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
            image = image.convert("L" if is_grey else "RGB")
        return np.atleast_3d(np.asarray(image))
    require(
        isinstance(image, np.ndarray),
        f"its image is a {type(image).__name__}: give a tensor, a PIL image or a NumPy array",
    )
    return np.asarray(image)


def _channels_last(pixels: NDArray, was_a_tensor: bool) -> NDArray:
    shape = pixels.shape
    if len(shape) == 2 and pixels.size:
        return pixels[..., None]
    require(
        len(shape) == 3 and pixels.size and (shape[0] in CHANNELS or shape[2] in CHANNELS),
        f"its image has the shape {shape}: give two dimensions, with one channel or three",
    )
    is_first = shape[0] in CHANNELS and (was_a_tensor or shape[2] not in CHANNELS)
    return np.moveaxis(pixels, 0, 2) if is_first else pixels
