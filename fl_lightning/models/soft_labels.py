"""Heads that spread each label over its neighbouring grades, by dlordinal's distributions."""

import warnings

from dlordinal.losses import BetaLoss, BinomialLoss, ExponentialLoss, TriangularLoss
from dlordinal.losses.custom_targets_loss import CustomTargetsLoss
from torch import Tensor, nn
from torch.nn import functional

from fl_lightning.errors import require, require_positive, require_share
from fl_lightning.models.heads import Head

BETA_CLASSES = range(3, 15)
MOST_SPILL = 2 / 9


class SoftLabels(Head):
    """Cross-entropy against (1 − η)·one-hot + η·(a distribution around the label)."""

    def __init__(self, eta: float = 1.0) -> None:
        super().__init__()
        require_share(eta=eta)
        self.eta = eta

    def build(self, num_features: int, num_classes: int) -> None:
        super().build(num_features, num_classes)
        self.criterion = self._criterion(num_classes)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.criterion(logits, labels)

    def target_mass(self, counts: Tensor) -> Tensor:
        return counts.lerp(counts @ self.criterion.cls_probs.to(counts), self.eta)

    def _image_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        hard = functional.cross_entropy(logits, labels, reduction="none")
        targets = self.criterion.cls_probs[labels]
        soft = functional.cross_entropy(logits, targets, reduction="none")
        return (1 - self.criterion.eta) * hard + self.criterion.eta * soft

    def _criterion(self, num_classes: int) -> CustomTargetsLoss:
        raise NotImplementedError


class Binomial(SoftLabels):
    """The default head: it spreads each label over nearby grades, by a binomial distribution.

    The loss is the cross-entropy against the target `(1 − η)·one-hot + η·q`. For an image of grade
    y among C, the soft label q gives grade c the probability

        q_c = binom(C − 1, c)·p^c·(1 − p)^(C − 1 − c),  with  p = 0.1 + 0.8·y/(C − 1)

    With ten classes or more, the targets of the outer classes do not peak at the true class, and
    the head warns of that. Features of shape (B, `num_features`) give logits of shape (B, C).

    Source: Liu et al., 2020, through dlordinal's `BinomialLoss`.

    Args:
        eta: The weight η of the soft label in the target, from 0 to 1. At 0 the loss is plain
            cross-entropy.

    Examples:
        The target for one image of the middle grade of five:

        >>> import torch
        >>> from fl_lightning.models import Binomial
        >>> head = Binomial()
        >>> head.build(num_features=64, num_classes=5)
        >>> target = head.target_mass(torch.tensor([0.0, 0.0, 1.0, 0.0, 0.0]))
        >>> [round(share, 4) for share in target.tolist()]
        [0.0625, 0.25, 0.375, 0.25, 0.0625]
    """

    def _criterion(self, num_classes: int) -> CustomTargetsLoss:
        if num_classes >= 10:
            warnings.warn(
                f"With {num_classes} classes, Binomial's soft labels for the outer classes do not "
                "peak at the true class; lower model.head.eta or use another head",
                stacklevel=3,
            )
        return BinomialLoss(nn.CrossEntropyLoss(), num_classes, self.eta)


class Beta(SoftLabels):
    """Spreads each label over nearby grades, by a beta distribution.

    The loss is the cross-entropy against the target `(1 − η)·one-hot + η·q`. For an image of grade
    y among C, the soft label q gives grade c the probability

        q_c = F_y((c + 1)/C) − F_y(c/C)

    The grades divide [0, 1] into C equal intervals. `F_y` is the cumulative distribution function
    of a beta distribution that is concentrated on the interval of grade y. Its parameters come from
    a table, which covers 3 to 14 classes. Features of shape (B, `num_features`) give logits of
    shape (B, C).

    Source: Vargas et al., 2022, through dlordinal's `BetaLoss`.

    Args:
        eta: The weight η of the soft label in the target, from 0 to 1. At 0 the loss is plain
            cross-entropy.

    Examples:
        The target for one image of the middle grade of five:

        >>> import torch
        >>> from fl_lightning.models import Beta
        >>> head = Beta()
        >>> head.build(num_features=64, num_classes=5)
        >>> target = head.target_mass(torch.tensor([0.0, 0.0, 1.0, 0.0, 0.0]))
        >>> [round(share, 2) for share in target.tolist()]
        [0.0, 0.16, 0.67, 0.16, 0.0]
    """

    def _criterion(self, num_classes: int) -> CustomTargetsLoss:
        require(
            num_classes in BETA_CLASSES,
            f"the Beta head is defined for {BETA_CLASSES[0]} to {BETA_CLASSES[-1]} classes, "
            f"and the data has {num_classes}: choose another model.head",
        )
        return BetaLoss(nn.CrossEntropyLoss(), num_classes, eta=self.eta)


class Triangular(SoftLabels):
    """Gives a small part of each label to the neighbouring grades, and none to the others.

    The loss is the cross-entropy against the target `(1 − η)·one-hot + η·q`. For an image of grade
    y among C, the soft label q gives grade c the probability

        q_(y−1) = q_(y+1) = spill,  q_y = 1 − 2·spill

    These are the areas of a triangular distribution over the grades' intervals. The lowest and the
    highest grade have a one-sided triangle, which reaches their only neighbour. Features of shape
    (B, `num_features`) give logits of shape (B, C).

    Source: Vargas et al., 2023, through dlordinal's `TriangularLoss`.

    Args:
        eta: The weight η of the soft label in the target, from 0 to 1. At 0 the loss is plain
            cross-entropy.
        spill: The probability that an inner grade gives to each neighbour. At most 2/9.

    Examples:
        The target for one image of the middle grade of five:

        >>> import torch
        >>> from fl_lightning.models import Triangular
        >>> head = Triangular()
        >>> head.build(num_features=64, num_classes=5)
        >>> target = head.target_mass(torch.tensor([0.0, 0.0, 1.0, 0.0, 0.0]))
        >>> [round(share, 2) for share in target.tolist()]
        [0.0, 0.05, 0.9, 0.05, 0.0]
    """

    def __init__(self, eta: float = 1.0, spill: float = 0.05) -> None:
        super().__init__(eta)
        require(0 < spill <= MOST_SPILL, f"spill must be above 0 and at most 2/9, not {spill}")
        self.spill = spill

    def _criterion(self, num_classes: int) -> CustomTargetsLoss:
        return TriangularLoss(nn.CrossEntropyLoss(), num_classes, self.spill, self.eta)


class Exponential(SoftLabels):
    """Spreads each label over all grades, with a share that falls exponentially with distance.

    The loss is the cross-entropy against the target `(1 − η)·one-hot + η·q`. For an image of grade
    y among C, the soft label q gives grade c the probability

        q_c = exp(−|c − y|^p / τ) / Σ_j exp(−|j − y|^p / τ)

    Features of shape (B, `num_features`) give logits of shape (B, C).

    Source: Vargas et al., 2023, through dlordinal's `ExponentialLoss`.

    Args:
        eta: The weight η of the soft label in the target, from 0 to 1. At 0 the loss is plain
            cross-entropy.
        power: The exponent p of the distance. The higher it is, the less goes to distant grades.
        temperature: Divides the distance's power (τ). The higher it is, the wider the labels.

    Examples:
        The target for one image of the middle grade of five:

        >>> import torch
        >>> from fl_lightning.models import Exponential
        >>> head = Exponential()
        >>> head.build(num_features=64, num_classes=5)
        >>> target = head.target_mass(torch.tensor([0.0, 0.0, 1.0, 0.0, 0.0]))
        >>> [round(share, 2) for share in target.tolist()]
        [0.07, 0.18, 0.5, 0.18, 0.07]
    """

    def __init__(self, eta: float = 1.0, power: float = 1.0, temperature: float = 1.0) -> None:
        super().__init__(eta)
        require_positive(power=power, temperature=temperature)
        self.power = power
        self.temperature = temperature

    def _criterion(self, num_classes: int) -> CustomTargetsLoss:
        return ExponentialLoss(
            nn.CrossEntropyLoss(), num_classes, self.power, self.temperature, self.eta
        )
