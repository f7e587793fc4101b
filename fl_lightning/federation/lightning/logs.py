"""What `self.log` is given, reduced as Lightning reduces it over an epoch."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from fl_lightning._base.running_mean import RunningMean
from fl_lightning.errors import require

FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}
# These concern the progress bar, several devices, or rows for single steps, which a run lacks.
OF_NO_EFFECT = (
    *("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "sync_dist", "sync_dist_group"),
    *("add_dataloader_idx", "metric_attribute", "rank_zero_only"),
)


class Logs:
    """Of one client's round, or of one pass over the validation or test images.

    Attributes:
        batch_size: The weight of a value that names none.
        latest: Each name's last value. When an epoch ends, that is its value over the epoch.
    """

    def __init__(self) -> None:
        self.batch_size = 1
        self.latest: dict[str, Tensor] = {}
        self._open: dict[str, RunningMean | Tensor | Metric] = {}
        self._epochs: dict[str, RunningMean] = {}

    def add(
        self,
        name: str,
        value: Any,
        *_: Any,
        reduce_fx: Any = "mean",
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        unknown = sorted(options.keys() - OF_NO_EFFECT)
        require(not unknown, f"self.log({name!r}) has no argument {', '.join(unknown)}")
        if isinstance(value, Metric):
            self._open[name] = value
            return
        require(
            isinstance(value, Number | Tensor | np.ndarray | np.generic),
            f"self.log({name!r}) takes a number, a tensor or a Metric, not {type(value).__name__}",
        )
        self.latest[name] = value = _as_tensor(value)
        reduction = getattr(reduce_fx, "__name__", reduce_fx)
        so_far = self._open.get(name)
        if reduction in ("mean", "avg"):
            mean = self._open[name] = so_far if isinstance(so_far, RunningMean) else RunningMean()
            mean.add(value, batch_size or self.batch_size)
            return
        require(reduction in FOLDS, f"self.log({name!r}): reduce_fx must be mean, sum, min or max")
        value = value.double().mean()
        self._open[name] = FOLDS[reduction](so_far, value) if isinstance(so_far, Tensor) else value

    def sum_up(self) -> None:
        """Bring `latest` up to date for the hooks at an epoch's end."""
        self.batch_size = 1
        for name, kept in self._open.items():
            value = kept.compute() if isinstance(kept, Metric) else float(kept)
            require(
                not isinstance(value, Mapping | tuple | list) and _as_tensor(value).numel() == 1,
                f"self.log({name!r}): its Metric must compute one number",
            )
            self.latest[name] = _as_tensor(value)

    def end_epoch(self) -> None:
        self.sum_up()
        for name, kept in self._open.items():
            self._epochs.setdefault(name, RunningMean()).add(self.latest[name].item())
            if isinstance(kept, Metric):
                kept.reset()
        self._open.clear()

    def means(self, group: str) -> dict[str, float]:
        """Over the epochs, by names that do not repeat the `group` that they will stand in."""
        return {name.removeprefix(f"{group}/"): float(one) for name, one in self._epochs.items()}


def _as_tensor(value: Any) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
