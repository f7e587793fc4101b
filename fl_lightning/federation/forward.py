"""Calling a `training_step`, whichever signature it has and whatever it returns."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from fl_lightning.client import Client
from fl_lightning.errors import require
from fl_lightning.federation.lightning.stand_in import with_index
from fl_lightning.hooks import Batch, Callback, Local
from fl_lightning.hooks.wrapped import Wrapped, overrides

Outputs = Mapping[str, Any]


class Forward:
    """A user's step need not know of the methods: they reach its logits through the last layer.

    Args:
        own: The module whose step it is.
        is_watched: Whether a method wants the step's features and logits.
    """

    def __init__(
        self, local: Local, own: Any, adjusting: Sequence[Callback], is_watched: bool
    ) -> None:
        self._local, self._own, self._adjusting = local, own, adjusting
        self._step = with_index(own.training_step)
        model = local.module
        self._hands_over = bool(adjusting) and own is model and _takes_adjust(own.training_step)
        self._taps_logits = bool(adjusting) and not self._hands_over
        self._outlet: nn.Module | None = None
        is_needed = self._taps_logits or (is_watched and overrides(own, "training_step"))
        if is_needed and isinstance(model, Client):
            self._outlet = model.outlet if isinstance(model, Wrapped) else model.head

    def __call__(self, batch: Batch, index: int) -> Outputs:
        seen: dict[str, Tensor] = {}

        def tap(_: nn.Module, arguments: tuple[Any, ...], logits: Tensor) -> Tensor | None:
            if len(logits) == len(batch[1]) and not seen:
                seen["logits"] = logits.float()
                if arguments and self._local.module.num_features:
                    seen["features"] = arguments[0]
            is_adjusted.append(self._taps_logits)
            return self._adjusted(logits.float()) if self._taps_logits else None

        is_adjusted: list[bool] = []
        with self._outlet.register_forward_hook(tap) if self._outlet is not None else nullcontext():
            if self._hands_over:
                output = self._own.training_step(batch, index, self._adjusted)
            else:
                output = self._step(batch, index)
        if output is None:
            return {}
        outputs = output if isinstance(output, Mapping) else {"loss": output}
        name = f"{type(self._own).__name__}.training_step"
        require(
            isinstance(outputs.get("loss"), Tensor),
            f"{name} must return the loss as a tensor, or a dict that has it under 'loss'",
        )
        require(
            is_adjusted or not self._taps_logits,
            f"{name} must get its logits from self(images), for a method to adjust them",
        )
        # A plain module's own `features` may be any others.
        is_ours = self._taps_logits or self._own is not self._local.module
        return {**outputs, **seen} if is_ours else {**seen, **outputs}

    def _adjusted(self, logits: Tensor) -> Tensor:
        for callback in self._adjusting:
            logits = callback.adjust_logits(self._local, logits)
        return logits


def _takes_adjust(step: Any) -> bool:
    try:
        return "dataloader_idx" not in inspect.signature(step).bind(None, 0, None).arguments
    except TypeError:
        return False
