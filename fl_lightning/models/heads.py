"""A head owns its layer, its loss, and the way from logits to class probabilities."""

import warnings

import torch
from dlordinal.losses import BinomialLoss
from torch import Tensor, nn
from torch.nn import functional

from fl_lightning.configurable import Configurable
from fl_lightning.errors import require_share


class Head(Configurable, nn.Module):
    """A linear layer with one logit per class, under a softmax. Subclasses supply the loss.

    Attributes:
        ordinal: Whether the head relies on the order of the classes.
    """

    ordinal = True

    def __init__(self) -> None:
        super().__init__()

    def build(self, num_features: int, num_classes: int) -> None:
        """Create the layers, once the sizes are known."""
        self.linear = nn.Linear(num_features, num_classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean loss of a batch."""
        raise NotImplementedError

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)


class CrossEntropy(Head):
    """Plain classification, which ignores the order of the classes."""

    ordinal = False

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels)


class Binomial(Head):
    """Cross-entropy against (1−η)·one-hot + η·Binomial(C−1, p_y), with p from 0.1 to 0.9.

    Args:
        eta: η, the weight of the binomial soft labels.
    """

    def __init__(self, eta: float = 1.0) -> None:
        super().__init__()
        require_share(eta=eta)
        self.eta = eta

    def build(self, num_features: int, num_classes: int) -> None:
        super().build(num_features, num_classes)
        if num_classes >= 10:
            warnings.warn(
                f"With {num_classes} classes, Binomial's soft labels for the outer classes do not "
                "peak at the true class; lower model.head.eta or use another head",
                stacklevel=2,
            )
        self.criterion = BinomialLoss(nn.CrossEntropyLoss(), num_classes, self.eta)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.criterion(logits, labels)


class OrdinalEncoding(Head):
    """C−1 logits g_i for "the grade is above i", under binary cross-entropy.

    The probability of grade i is σ(g_{i−1}) − σ(g_i), clamped at 0 and renormalised.
    """

    def build(self, num_features: int, num_classes: int) -> None:
        super().build(num_features, num_classes - 1)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        above = labels[:, None] > torch.arange(logits.shape[1], device=logits.device)
        return functional.binary_cross_entropy_with_logits(logits, above.to(logits.dtype))

    def probabilities(self, logits: Tensor) -> Tensor:
        above = logits.sigmoid()
        mass = functional.pad(above, (1, 0), value=1) - functional.pad(above, (0, 1), value=0)
        return functional.normalize(mass.clamp(min=0), p=1, dim=1)
