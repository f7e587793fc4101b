"""What a model makes of two fixed images, by which it is known again."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_lightning._base.seeding import generators_kept, reseed
from fl_lightning.client import Client
from fl_lightning.data.decoding import Shape
from fl_lightning.models.network import freshly_evaluating
from fl_lightning.runtime.switches import attribute_set

MOST_VALUES = 256
NORMALISATION = ("pixel_mean", "pixel_std")
# As a share of the outputs' length. A GPU may round factors to ten bits.
TOLERANCE = {"cpu": 1e-4, "cuda": 2e-2}

Probe = dict[str, Any]


@torch.no_grad()
def probe(model: Client, shape: Shape, like: Probe | None = None) -> Probe:
    """Under the normalisation of `like`, since a user may choose another on purpose."""
    channels, height, width = shape
    noise = np.random.RandomState(0).rand(2, channels, height, width)
    slope = np.linspace(0, 1, height)[:, None] * np.linspace(1, 0.5, width)
    images = torch.tensor(np.stack([noise[0], 0.8 * slope + 0.2 * noise[1]]), dtype=torch.float32)
    images = images.to(model.pixel_mean.device).contiguous(memory_format=torch.channels_last)
    normalisation = {name: like[name] if like else getattr(model, name) for name in NORMALISATION}
    freshly_evaluating(model)
    with generators_kept(), ExitStack() as undo:
        for name, values in normalisation.items():
            undo.enter_context(attribute_set(model, name, values.to(images.device)))
        reseed("probe")
        logits = model(images).float()
        outputs = {"logits": logits, "probabilities": model.head.probabilities(logits)}
        # A subclass may decide in its own way. The rule is the user's to choose.
        undo.enter_context(attribute_set(model, "prediction", "mode"))
        shares = np.random.RandomState(0).dirichlet([1] * outputs["probabilities"].shape[1], 64)
        outputs["decisions"] = model.decide(torch.tensor(shares, dtype=torch.float32))
        # Early in training, the logits hardly depend on them.
        features = model.features(images).float()
    outputs |= normalisation
    outputs["features"] = features[:, :: max(1, features.shape[1] // MOST_VALUES)]
    return {"device": images.device.type} | {
        name: one.cpu().clone() for name, one in outputs.items()
    }


def proof_of(model: Client, header: Mapping[str, Any]) -> dict[str, Probe]:
    """For a checkpoint with this header. A model that its config says all of needs none."""
    if header["config_says_all"]:
        return {}
    return {"probe": probe(model, header["preprocessing"]["shape"])}


def agree(one: Probe, other: Probe) -> bool:
    tolerance = max(TOLERANCE[found["device"]] for found in (one, other))
    pairs = [(one[name], other[name]) for name in one.keys() - {"device"}]
    return all(_is_close(ours, theirs, tolerance) for ours, theirs in pairs)


def _is_close(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    ours, theirs = (one.double().nan_to_num(0, 0, 0) for one in (ours, theirs))
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= tolerance * theirs.norm())
