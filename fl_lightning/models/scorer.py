"""All the scores of a model's outputs: the shipped TorchMetrics, and the user's."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torchmetrics import Metric, MetricCollection

from fl_lightning import metrics
from fl_lightning._base.scores import confusion_matrix
from fl_lightning.models.metric_inputs import Outputs
from fl_lightning.models.user_metrics import UserMetric, named_metrics, require_free

SHIPPED: dict[str, Any] = {
    "auoc": metrics.AUOC,
    "mae": metrics.MAE,
    "amae": metrics.AMAE,
    "kendall_tau_b": metrics.KendallTauB,
    "balanced_accuracy": metrics.BalancedAccuracy,
    "quadratic_kappa": metrics.QuadraticKappa,
    "accuracy": metrics.Accuracy,
}


class Scorer:
    """Turns outputs into scores by name.

    Args:
        given: The user's `model.metrics`.
        of_clients: Whether it scores every client in every round. It then calls the shipped
            metrics' formulas directly, since their bookkeeping takes ten times as long.
    """

    def __init__(
        self, num_classes: int, given: Mapping[str, Metric] | None = None, of_clients: bool = False
    ) -> None:
        self._num_classes, self.of_clients = num_classes, of_clients
        named = named_metrics(given) or {}
        self._users = [UserMetric(name, metric, num_classes) for name, metric in named.items()]

    def higher_is_better(self) -> dict[str, bool | None]:
        """For each value of the user's metrics. This refuses any metric that is unfit."""
        found: dict[str, bool | None] = {}
        for metric in self._users:
            for key in metric.keys:
                require_free(key, found)
                found[key] = metric.higher_is_better
        return found

    def __call__(self, outputs: Outputs) -> dict[str, float]:
        if self.of_clients:
            columns = outputs.predictions.numpy(), outputs.labels.numpy()
            confusion = confusion_matrix(*columns, self._num_classes)
            scores = {name: cls.formula(confusion) for name, cls in SHIPPED.items()}
        else:
            self._shipped.reset()
            self._shipped.update(outputs.predictions, outputs.labels)
            values = self._shipped.compute()
            scores = {name: values[name].item() for name in SHIPPED}
        for metric in self._users:
            scores |= metric(outputs)
        return scores

    @cached_property
    def _shipped(self) -> MetricCollection:
        """One group, so that they share a confusion matrix."""
        members: dict[str, Any] = {
            name: cls(self._num_classes, sync_on_compute=False).set_dtype(torch.float64)
            for name, cls in SHIPPED.items()
        }
        return MetricCollection(members, compute_groups=[[*members]])
