"""Passing a batch through its sites' simulated scanners, on the training device.

An image must get the same bits in any batch. So this uses only look-ups, and sums and products of
single values: a power or a convolution may round differently with a batch's size or threads.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fl_lightning._base.seeding import generator
from fl_lightning._base.transfer import to_device
from fl_lightning.data.shift import Scanner

NOISE_PLACES = 2**20
BLUR_REACH = 3


def scanned(
    pixels: Tensor, white: int, scanners: list[Scanner], image_ids: NDArray, seed: int
) -> Tensor:
    """From whole numbers of shape (N, H, W, C) to values in [0, 1]. Each image has a scanner."""
    device = pixels.device
    number_of = {scanner: number for number, scanner in enumerate(dict.fromkeys(scanners))}
    curves = np.concatenate([_tone_curve(scanner, white) for scanner in number_of])
    starts = np.array([number_of[scanner] * (white + 1) for scanner in scanners], np.int32)
    positions = pixels.int() + to_device(starts, device).view(-1, 1, 1, 1)
    images = to_device(curves, device).index_select(0, positions.flatten()).view(pixels.shape)
    images = _blurred(images, [scanner.blur for scanner in scanners])
    # Each image has its own stretch of one field, which spares drawing and copying noise for it.
    size = math.prod(pixels.shape[1:])
    field = _noise_field(seed, size, device)
    noise = torch.stack([field[at : at + size] for at in (image_ids % NOISE_PLACES).tolist()])
    levels = to_device(np.array([[scanner.noise] for scanner in scanners], np.float32), device)
    return images.add_(noise.mul_(levels).view(pixels.shape)).clamp_(0, 1)


@lru_cache(maxsize=256)
def _tone_curve(scanner: Scanner, white: int) -> NDArray:
    curve = scanner.contrast * ((np.arange(white + 1) / white) ** scanner.gamma - 0.5) + 0.5
    return curve.clip(0, 1).astype(np.float32)


def _blurred(images: Tensor, deviations: list[float]) -> Tensor:
    reach = math.ceil(BLUR_REACH * max(deviations))
    kernels = np.stack([_kernel(deviation, reach) for deviation in deviations], 1)
    weights = to_device(kernels, images.device)[..., None, None, None]
    _, height, width, _ = images.shape
    padded = functional.pad(images.permute(0, 3, 1, 2), (reach,) * 4, mode="replicate")
    images = padded.permute(0, 2, 3, 1)
    for axis, length in ((1, height), (2, width)):
        total = images.narrow(axis, 0, length) * weights[0]
        for offset in range(1, 2 * reach + 1):
            total += images.narrow(axis, offset, length) * weights[offset]
        images = total
    return images.contiguous()


@lru_cache(maxsize=1024)
def _kernel(deviation: float, reach: int) -> NDArray:
    """Zero beyond its own reach, so that a wider kernel in the batch changes nothing."""
    own = math.ceil(BLUR_REACH * deviation)
    weights = np.exp(-0.5 * (np.arange(-own, own + 1) / max(deviation, 0.01)) ** 2)
    # Denormal products would be slow.
    weights[weights < 1e-9] = 0
    return np.pad(weights / weights.sum(), reach - own).astype(np.float32)


@lru_cache(maxsize=2)
def _noise_field(seed: int, size: int, device: torch.device) -> Tensor:
    rng = generator(seed, "scanner noise")
    return to_device(rng.standard_normal(NOISE_PLACES + size, np.float32), device)
