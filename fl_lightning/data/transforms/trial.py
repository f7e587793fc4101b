"""Trying the user's transforms before training, for what no single batch would show."""

import math

import torch

from fl_lightning._base.seeding import generator
from fl_lightning.data.decoding import Shape
from fl_lightning.data.transforms.augmentation import Transforms
from fl_lightning.errors import require

DRAWS = 16
# Noise and shifts may leave [0, 1] in some draws. Normalising does so in all.
MARGIN = 0.1


def try_transforms(transforms: Transforms, shape: Shape) -> None:
    dark = torch.linspace(0, MARGIN, math.prod(shape), dtype=torch.float32).view(1, *shape)
    dark = dark.expand(DRAWS, *shape)
    darks, again, brights = (
        transforms(images, generator("trial")) for images in (dark, dark, dark + 1 - MARGIN)
    )
    require(darks.isfinite().all(), "data.augmentation gives pixels that are not finite")
    require(
        torch.equal(darks, again),
        "data.augmentation draws from a generator that the run cannot seed: give transforms "
        "themselves, not a function around them, and draw from the global generators",
    )
    low, high = darks.flatten(1).mean(1), brights.flatten(1).mean(1)
    is_levelled = (high - low).abs().max() < MARGIN / 10
    require(
        not (low.max() < -MARGIN or high.min() > 1 + MARGIN or is_levelled),
        "data.augmentation normalises or rescales every image, which validation would not get: "
        "keep the pixels in [0, 1], and normalise in the model, as with model.mean and model.std",
    )
