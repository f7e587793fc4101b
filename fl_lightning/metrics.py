"""TorchMetrics for ordinal and imbalanced classification, usable in any Lightning project.

All but `RankedProbabilityScore` are computed from one confusion matrix, so a class that the data
lacks keeps its place, and distances between grades stay right. They take `num_classes`, and their
inputs, as `ConfusionMatrix` does. An undefined score is NaN, which a run's files give as `null`. A
score has PyTorch's default dtype, or that of `set_dtype`. Runs are scored by these classes, in
float64.
"""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from fl_lightning._base import scores
from fl_lightning.errors import require, require_at_least

__all__ = [
    "AMAE",
    "AUOC",
    "MAE",
    "Accuracy",
    "AccuracyWithinOne",
    "BalancedAccuracy",
    "ConfusionMatrix",
    "KendallTauB",
    "PerClassRecall",
    "QuadraticKappa",
    "RankedProbabilityScore",
]


class ConfusionMatrix(Metric):
    """Counts the samples of each true class by the class that was predicted for them.

        M[r, c] = the number of samples of true class r that were predicted as class c

    `target` holds classes from 0 to C − 1, in shape (B,). `preds` holds classes in the same shape,
    or scores in shape (B, C), of which the highest counts. The result is an integer tensor of shape
    (C, C). In distributed training, the processes' counts are added up.

    Args:
        num_classes: The number C of classes, including any that the data lacks.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from fl_lightning.metrics import ConfusionMatrix
        >>> preds, target = torch.tensor([0, 1, 2]), torch.tensor([0, 0, 2])
        >>> ConfusionMatrix(num_classes=3)(preds, target)
        tensor([[1, 1, 0],
                [0, 0, 0],
                [0, 0, 1]])
    """

    is_differentiable = False
    full_state_update = False
    confusion: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_at_least(2, num_classes=num_classes)
        self.num_classes = num_classes
        empty = torch.zeros(num_classes, num_classes, dtype=torch.long)
        self.add_state("confusion", default=empty, dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Count a batch. `preds` holds a class per sample, or a row of `num_classes` scores."""
        count = self.num_classes
        if preds.shape == (*target.shape, count):
            preds = preds.argmax(-1)
        require(
            preds.shape == target.shape,
            f"preds of shape {tuple(preds.shape)} are neither classes nor {count} scores "
            f"for a target of shape {tuple(target.shape)}",
        )
        for name, classes in (("preds", preds), ("target", target)):
            valid = (classes == classes.long()) & (classes >= 0) & (classes.long() < count)
            require(valid.all(), f"{name} must hold whole numbers from 0 to {count - 1}")
        cells = (target.long() * count + preds.long()).flatten()
        self.confusion += torch.bincount(cells, minlength=count**2).view(count, count)

    def compute(self) -> Tensor:
        """The result for all batches since the last `reset`."""
        return self.confusion.clone()


class _Score(ConfusionMatrix):
    formula: Callable[[NDArray], Any]

    def compute(self) -> Tensor:
        value = self.formula(self.confusion.cpu().numpy())
        return torch.tensor(value, dtype=self.dtype, device=self.confusion.device)


class AUOC(_Score):
    """Scores both how often and how far grades are missed, with each grade counting equally.

    It is the area under the uniform ordinal classification index, UOC (Silva et al., 2018). It runs
    from 0, for perfect predictions, to 1.

        UOC(β) = min over paths of  1 − Σ_path P[r, c]/(K + D) + (β/K)·Σ_path P[r, c]·|r − c|
        AUOC   = the integral of UOC(β) over β from 0 to 1

    `P[r, c]` is the share of the samples of true class r that were predicted as class c. K is the
    number of classes that have samples, and D is the sum of `P[r, c]·|r − c|` over all cells. A
    path leads from the top left cell of P to the bottom right one, by steps right, down or
    diagonally. β weighs the penalty for distant errors, and the integral over it is exact.

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result is a scalar, which a run logs as `auoc`.

    Examples:
        One wrong prediction scores worse the further off it is.

        >>> import torch
        >>> from fl_lightning.metrics import AUOC
        >>> auoc, target = AUOC(num_classes=3), torch.tensor([0, 1, 2])
        >>> for preds in ([0, 1, 2], [1, 1, 2], [2, 1, 2]):
        ...     print(f"{auoc(torch.tensor(preds), target):.2f}")
        0.00
        0.41
        0.60
    """

    higher_is_better = False
    formula = staticmethod(scores.auoc)


class MAE(_Score):
    """The mean absolute error: how many grades a prediction is off, on average over the samples.

        MAE = (1/n)·Σ_i |p_i − y_i|

    `p_i` is the predicted and `y_i` the true class of sample i, of n. Lower is better. Frequent
    grades dominate it, unlike in `AMAE`.

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result is a scalar, which a run logs as `mae`.

    Examples:
        >>> import torch
        >>> from fl_lightning.metrics import MAE
        >>> preds, target = torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 2])
        >>> MAE(num_classes=3)(preds, target)
        tensor(0.5000)
    """

    higher_is_better = False
    formula = staticmethod(scores.mae)


class AMAE(_Score):
    """The mean error in grades, with each grade counting equally however rare it is.

        AMAE = (1/K)·Σ_c MAE_c

    The name stands for average mean absolute error. `MAE_c` is the mean distance between the
    predicted and the true class over the samples of true class c. The sum runs over the K classes
    that have samples. Lower is better. The "MAE" in the tables of Corbetta et al., 2025, is this
    score.

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result is a scalar, which a run logs as `amae`.

    Examples:
        Always predicting the frequent grade gives an MAE of 0.5 here. AMAE is the mean of that
        grade's error, 0, and the rare grade's, 2.

        >>> import torch
        >>> from fl_lightning.metrics import AMAE
        >>> preds, target = torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 2])
        >>> AMAE(num_classes=3)(preds, target)
        tensor(1.)
    """

    higher_is_better = False
    formula = staticmethod(scores.amae)


class KendallTauB(_Score):
    """Kendall's rank correlation: how well the predictions put the samples in their true order.

        τ_b = (concordant − discordant) / √(U_true·U_predicted)

    A pair of samples is concordant if the predictions and the true classes order it in the same
    way, and discordant if in opposite ways. `U_true` counts the pairs whose true classes differ,
    and `U_predicted` those whose predictions differ. The score runs from −1 to 1, and higher is
    better. It is NaN if all predictions, or all true classes, are the same.

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result is a scalar, which a run logs as `kendall_tau_b`.

    Examples:
        Only the order counts, so predictions that are all one grade too high score 1.

        >>> import torch
        >>> from fl_lightning.metrics import KendallTauB
        >>> KendallTauB(num_classes=4)(torch.tensor([1, 2, 3]), torch.tensor([0, 1, 2]))
        tensor(1.)
    """

    higher_is_better = True
    formula = staticmethod(scores.kendall_tau_b)


class BalancedAccuracy(_Score):
    """The share of correct predictions, with each class counting equally however rare it is.

        balanced accuracy = (1/K)·Σ_c recall_c

    `recall_c` is the share of the samples of true class c that were predicted as c. The sum runs
    over the K classes that have samples. The score runs from 0 to 1, and higher is better.

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result is a scalar, which a run logs as `balanced_accuracy`.

    Examples:
        Always predicting the frequent class is right for three samples of four, but for only one
        class of two.

        >>> import torch
        >>> from fl_lightning.metrics import BalancedAccuracy
        >>> preds, target = torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 2])
        >>> BalancedAccuracy(num_classes=3)(preds, target)
        tensor(0.5000)
    """

    higher_is_better = True
    formula = staticmethod(scores.balanced_accuracy)


class QuadraticKappa(_Score):
    """Cohen's kappa for grades: agreement beyond chance, where an error costs its distance squared.

        κ = 1 − Σ (r − c)²·M[r, c] / Σ (r − c)²·E[r, c]

    `M[r, c]` counts the samples of true class r that were predicted as class c. `E[r, c]` is the
    count expected by chance: the total of row r times that of column c, divided by the number of
    samples. 1 is perfect, and 0 is no better than chance. It is NaN if all predictions and true
    classes are one and the same class.

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result is a scalar, which a run logs as `quadratic_kappa`.

    Examples:
        A constant prediction is no better than chance, however often it is right.

        >>> import torch
        >>> from fl_lightning.metrics import QuadraticKappa
        >>> preds, target = torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 2])
        >>> QuadraticKappa(num_classes=3)(preds, target)
        tensor(0.)
    """

    higher_is_better = True
    formula = staticmethod(scores.quadratic_kappa)


class Accuracy(_Score):
    """The share of the samples whose class is predicted exactly.

        accuracy = correct predictions / samples

    It ignores how far off a wrong prediction is, and frequent classes dominate it.

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result is a scalar, which a run logs as `accuracy`.

    Examples:
        >>> import torch
        >>> from fl_lightning.metrics import Accuracy
        >>> preds, target = torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 2])
        >>> Accuracy(num_classes=3)(preds, target)
        tensor(0.7500)
    """

    higher_is_better = True
    formula = staticmethod(scores.accuracy)


class AccuracyWithinOne(_Score):
    """The share of the samples whose prediction is at most one grade off.

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result is a scalar, which a run gives as `accuracy_within_one`.

    Examples:
        >>> import torch
        >>> from fl_lightning.metrics import AccuracyWithinOne
        >>> preds, target = torch.tensor([0, 0, 0, 0]), torch.tensor([0, 1, 1, 2])
        >>> AccuracyWithinOne(num_classes=3)(preds, target)
        tensor(0.7500)
    """

    higher_is_better = True
    formula = staticmethod(scores.accuracy_within_one)


class PerClassRecall(_Score):
    """For each class, the share of its samples that are predicted correctly.

        recall_c = samples of true class c that were predicted as c / samples of true class c

    It takes classes of shape (B,) or scores of shape (B, C), and true classes of shape (B,). The
    result has shape (C,), with NaN for a class without samples. A run's test results have it as
    `per_class_recall`.

    Examples:
        >>> import torch
        >>> from fl_lightning.metrics import PerClassRecall
        >>> preds, target = torch.tensor([0, 0, 0, 0]), torch.tensor([0, 0, 0, 2])
        >>> PerClassRecall(num_classes=3)(preds, target)
        tensor([1., nan, 0.])
    """

    higher_is_better = True
    formula = staticmethod(scores.per_class_recall)


class RankedProbabilityScore(Metric):
    """Scores the probabilities of ordered grades: those far from the true grade cost the most.

        RPS = the mean over the samples i, and over k from 1 to C − 1, of (P_i(≥ k) − [y_i ≥ k])²

    `P_i(≥ k)` is the probability that sample i has grade k or a higher one. The bracket is 1 if its
    true grade is that high, and else 0. The score runs from 0, which is best, to 1. With two
    classes it is the Brier score.

    It takes probabilities of shape (B, C), and true classes of shape (B,). The result is a scalar,
    which a run gives as `rps`.

    Args:
        num_classes: The number C of classes.
        **kwargs: Passed on to `torchmetrics.Metric`.

    Examples:
        >>> import torch
        >>> from fl_lightning.metrics import RankedProbabilityScore
        >>> preds, target = torch.tensor([[0.5, 0.5, 0.0]]), torch.tensor([0])
        >>> RankedProbabilityScore(num_classes=3)(preds, target)
        tensor(0.1250)
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, num_classes: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_at_least(2, num_classes=num_classes)
        self.num_classes = num_classes
        self.add_state("total", default=torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("count", default=torch.zeros((), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Count a batch. `preds` holds a row of `num_classes` probabilities for each sample."""
        require(
            preds.shape == (*target.shape, self.num_classes) and not (preds < 0).any(),
            f"preds must hold {self.num_classes} probabilities for each of the target's samples",
        )
        tails = preds.to(self.total.dtype).flip(-1).cumsum(-1).flip(-1)[..., 1:]
        reached = target[..., None] >= torch.arange(1, self.num_classes, device=target.device)
        self.total += (tails - reached.to(tails.dtype)).square().mean(-1).sum()
        self.count += target.numel()

    def compute(self) -> Tensor:
        """The result for all batches since the last `reset`."""
        return self.total / self.count
