"""Features that a frozen backbone has computed before, in the place of running it.

Images and backbones are known by their values. So methods, evaluation and copies of the model gain
without knowing, and whatever changes an image or a weight gets features that are computed anew.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import forward_ad

from fl_lightning._base.transfer import to_device
from fl_lightning.data.decoding import Shape
from fl_lightning.data.signatures import Index
from fl_lightning.models.backbone_state import BackboneState

_in_use: ContextVar["KeptFeatures | None"] = ContextVar("kept_features", default=None)


@dataclass(frozen=True)
class KeptFeatures:
    """What one backbone gives for some images.

    Attributes:
        rows: The bytes of each image's features, which are of `dtype`.
        autocast: The `autocast_state` that they were computed in.
        in_training: Whether training batches can be among the images, and are worth looking for.
    """

    backbone: BackboneState
    shape: Shape
    index: Index
    rows: NDArray
    dtype: torch.dtype
    autocast: list[torch.dtype | None]
    in_training: bool

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def of(self, model: Any, images: Tensor) -> Tensor | None:
        if (
            (model.training and not self.in_training)
            or _is_followed(images)
            or (images.dtype, images.shape[1:]) != (torch.float32, self.shape)
            or autocast_state() != self.autocast
            or not len(images)
            or (positions := self.index.positions(images)) is None
            or not self.backbone.matches(model)
        ):
            return None
        return to_device(self.rows[positions], images.device).view(self.dtype)


def look_up(model: Any, images: Tensor) -> Tensor | None:
    """What the model's backbone would give, if that is known."""
    kept = _in_use.get()
    return kept.of(model, images) if kept else None


def autocast_state() -> list[torch.dtype | None]:
    return [
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        for kind in ("cpu", "cuda")
    ]


def _is_followed(images: Tensor) -> bool:
    """By any kind of differentiation or tracing."""
    return (
        type(images) is not Tensor
        or images.requires_grad
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
    )
