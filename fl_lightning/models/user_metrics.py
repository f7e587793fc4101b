"""The TorchMetrics of `Client(metrics=...)`, as named numbers.

Each set of images is scored in one `update` of a fresh copy, on the CPU. So neither batches nor
workers can change a value, and the user's own objects stay as they are.
"""

import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.classification import BinaryAUROC, MulticlassAUROC
from torchmetrics.wrappers import ClasswiseWrapper

from fl_lightning._base.scores import is_reserved
from fl_lightning._base.seeding import generators_kept, reseed
from fl_lightning.errors import InputError, first_line, require
from fl_lightning.models.metric_inputs import (
    Input,
    Outputs,
    classes,
    possible_inputs,
    probabilities,
)

NAME = re.compile(r"\w[\w-]*")
# How a metric says that it has too few images, or images of too few classes.
UNDEFINED = (ArithmeticError, IndexError, RuntimeError, ValueError)


def named_metrics(given: Any) -> dict[str, Metric] | None:
    """`model.metrics`, with the members of each MetricCollection under names of their own."""
    if given is None:
        return None
    require(
        isinstance(given, Mapping | MetricCollection),
        f'metrics must be a dict such as {{"auroc": AUROC(...)}}, not a {type(given).__name__}',
    )
    named: dict[str, Metric] = {}
    for name, metric in _members(given):
        require(
            isinstance(metric, Metric),
            f"model.metrics.{name} must be an instance of torchmetrics.Metric, not {metric!r}",
        )
        require(
            isinstance(name, str) and NAME.fullmatch(name),
            f"model.metrics: name {name!r} with letters, digits, _ and - alone. val/ is added",
        )
        require_free(name, named)
        named[name] = metric
    return named or None


def require_free(name: str, taken: Mapping[str, object]) -> None:
    require(
        not is_reserved(name) and name not in taken,
        f"model.metrics: a run has a score named {name} already, so choose another name",
    )


def fresh_copy(metric: Metric) -> Metric:
    copy = deepcopy(metric)
    for part in copy.modules():
        if isinstance(part, Metric):
            part.reset()
    return copy.cpu()


class UserMetric:
    """One metric, tried on made-up predictions. It is refused if it cannot score them."""

    def __init__(self, name: str, metric: Metric, num_classes: int) -> None:
        self._name, self._metric, self._num_classes = name, metric, num_classes

    @property
    def higher_is_better(self) -> bool | None:
        metric = self._metric
        said = (metric.metric if isinstance(metric, ClasswiseWrapper) else metric).higher_is_better
        return None if said is None else bool(said)

    @cached_property
    def keys(self) -> list[str]:
        """The names of its values."""
        first, second = ([*self._tried(self._input, more)] for more in (0, 1))
        require(
            first and first == second,
            f"model.metrics.{self._name} does not give the same number of values for any images, "
            "as a curve does not: use a metric that gives a number, or one for each class",
        )
        return first

    def __call__(self, outputs: Outputs) -> dict[str, float]:
        given = self._input
        try:
            return self._values(given, outputs)
        except UNDEFINED as error:
            message = f"model.metrics.{self._name} is undefined for some images"
            warnings.warn(f"{message}: {first_line(error)}", stacklevel=1)
            return dict.fromkeys(self.keys, math.nan)

    @cached_property
    def _input(self) -> Input:
        possible = possible_inputs(self._name, self._metric, self._num_classes)
        if len(possible) == 1:
            return possible[0]
        failures = []
        for given in possible:
            try:
                values = self._tried(given)
            except InputError as error:
                failures.append(error)
                continue
            # One that takes either would pick the most probable class, whatever the run's rule.
            with suppress(InputError):
                if given is probabilities and self._tried(classes) == values:
                    return classes
            return given
        raise failures[0]

    def _tried(self, given: Input, more: int = 0) -> dict[str, float]:
        try:
            return self._values(given, _made_up(self._num_classes, more))
        except Exception as error:
            raise InputError(
                f"model.metrics.{self._name} cannot score {self._num_classes} classes "
                f"({first_line(error)}): its update must take the predictions and the labels"
            ) from error

    def _values(self, given: Input, outputs: Outputs) -> dict[str, float]:
        metric = fresh_copy(self._metric)
        for part in metric.modules():
            if isinstance(part, Metric):
                # Every worker has all the outputs already.
                part.distributed_available_fn = lambda: False
        with torch.no_grad(), generators_kept(), warnings.catch_warnings(action="ignore"):
            reseed("metric")
            metric.update(*(tensor.clone() for tensor in given(outputs)))
            is_auroc = type(metric) in (BinaryAUROC, MulticlassAUROC)
            value = _auroc(metric, outputs) if is_auroc else metric.compute()
        return dict(_numbers(self._name, value))


def _members(given: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, metric in given.items():
        if isinstance(metric, MetricCollection):
            yield from _members(metric, f"{prefix}{name}_")
        else:
            yield f"{prefix}{name}" if prefix else name, metric


def _made_up(num_classes: int, more: int) -> Outputs:
    """Of more images than classes, so that no wrong shape broadcasts."""
    rng, count = np.random.default_rng(0), 2 * num_classes + 31 + more
    shares = torch.from_numpy(rng.dirichlet([1] * num_classes, count)).float()
    return Outputs(shares, shares.argmax(1), torch.from_numpy(np.arange(count) % num_classes))


def _auroc(metric: Any, outputs: Outputs) -> Tensor:
    """TorchMetrics counts a class without images as 0, which would make a small site look bad."""
    present = outputs.labels.bincount(minlength=outputs.probabilities.shape[1]) > 0
    if present.all():
        return metric.compute()
    if present.sum() < 2:
        return metric.compute() * math.nan
    if metric.average == "weighted":
        return metric.compute()
    average, metric.average = metric.average, None
    by_class = metric.compute().where(present, math.nan)
    return by_class.nanmean() if average == "macro" else by_class


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(f"{name}_" + re.sub(r"[^\w-]", "_", str(key)), item)
    else:
        yield name, float(value) if value is not None and math.isfinite(value) else math.nan
