"""What a TorchMetrics metric is given as `preds`: probabilities, classes or grades."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor
from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric
from torchmetrics.wrappers import BootStrapper, ClasswiseWrapper

from fl_lightning.errors import require
from fl_lightning.metrics import ConfusionMatrix, RankedProbabilityScore

WRAPPERS = (BootStrapper, ClasswiseWrapper, CompositionalMetric)
# The ends of the names of the TorchMetrics classes that rank or weigh, and of their parents.
OF_PROBABILITIES = ("PrecisionRecallCurve", "CalibrationError", "HingeLoss")


@dataclass(frozen=True)
class Outputs:
    """A model's, for N images: probabilities of shape (N, C), and classes of shape (N,)."""

    probabilities: Tensor
    predictions: Tensor
    labels: Tensor


Input = Callable[[Outputs], tuple[Tensor, Tensor]]


def probabilities(outputs: Outputs) -> tuple[Tensor, Tensor]:
    return outputs.probabilities, outputs.labels


def second_class_probability(outputs: Outputs) -> tuple[Tensor, Tensor]:
    return outputs.probabilities[:, 1], outputs.labels


def classes(outputs: Outputs) -> tuple[Tensor, Tensor]:
    return outputs.predictions, outputs.labels


def grades(outputs: Outputs) -> tuple[Tensor, Tensor]:
    return outputs.predictions.float(), outputs.labels.float()


def possible_inputs(name: str, metric: Metric, num_classes: int) -> list[Input]:
    """The likeliest first. Only a trial can tell what the user's own `update` takes."""
    parts = list(_unwrapped(metric))
    known = {_library_input(name, part, num_classes) for part in parts}
    require(
        len(known) == 1,
        f"model.metrics.{name} combines metrics that take different inputs: name each by itself",
    )
    (usual,) = known
    if not any(map(_has_own_update, parts)):
        require(
            usual,
            f"model.metrics.{name} is a {type(parts[0]).__name__}, which does not score one set of "
            "predictions against its labels: use a metric for classification or regression",
        )
        return [usual] if usual else []
    return list(dict.fromkeys([*filter(None, [usual]), probabilities, classes, grades]))


def _unwrapped(metric: Metric) -> Iterator[Metric]:
    if not isinstance(metric, WRAPPERS):
        yield metric
        return
    copies = [metric.metrics[0]] if isinstance(metric, BootStrapper) else metric.children()
    for child in copies:
        if isinstance(child, Metric):
            yield from _unwrapped(child)


def _has_own_update(metric: Metric) -> bool:
    return not type(metric).update.__module__.startswith(("torchmetrics.", "fl_lightning."))


def _library_input(name: str, metric: Metric, num_classes: int) -> Input | None:
    parents = [cls for cls in type(metric).__mro__ if cls.__module__.startswith("torchmetrics.")]
    family, names = parents[0].__module__.split(".")[1], [cls.__name__ for cls in parents]
    is_binary = family == "classification" and names[0].startswith("Binary")
    if not _has_own_update(metric):
        expected = 2 if is_binary else getattr(metric, "num_classes", None) or num_classes
        require(
            expected == num_classes,
            f"model.metrics.{name} is for {expected} classes, but the data has {num_classes}: "
            f"give it {'task=multiclass and ' * is_binary}num_classes={num_classes}",
        )
    if isinstance(metric, RankedProbabilityScore):
        return probabilities
    if family == "regression":
        return grades
    if isinstance(metric, ConfusionMatrix) or family in ("nominal", "clustering"):
        return classes
    if family != "classification":
        return None
    decides_itself = getattr(metric, "top_k", 1) != 1 or getattr(metric, "threshold", 0.5) != 0.5
    if decides_itself or any(one.endswith(OF_PROBABILITIES) for one in names):
        return second_class_probability if is_binary else probabilities
    return classes
