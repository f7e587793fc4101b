"""A head owns its layer, its loss, and the way from logits to class probabilities."""

import math
from typing import Literal

import torch
from dlordinal.output_layers import CLM
from torch import Tensor, nn
from torch.nn import functional

from fl_lightning._base.building import Buildable
from fl_lightning.errors import InputError, require, require_at_least

LINKS = ("logit", "probit", "cloglog")
LEAST_PROBABILITY = 1e-12
LEAST_DISAGREEMENT = 1e-10
# Relative and absolute, and wide enough for a loss that is computed in bfloat16.
TOLERANCES = (0.03, 1e-3)


class Head(Buildable):
    """The base class of heads, which own the last layer, the loss, and the class probabilities.

    By default a linear layer turns features of shape (B, `num_features`) into logits of shape (B,
    C), and their softmax gives the probabilities. A subclass must write `loss`. If its targets are
    soft, it should write `target_mass` too.

    Attributes:
        ordinal: Whether the head relies on the order of the classes.

    Examples:
        A head whose loss is the expected error in grades:

        >>> import torch
        >>> from fl_lightning.models import Head
        >>> class ExpectedError(Head):
        ...     def loss(self, logits, labels):
        ...         grades = torch.arange(logits.shape[1], device=logits.device)
        ...         errors = (grades - labels[:, None]).abs()
        ...         return (self.probabilities(logits) * errors).sum(1).mean()
        >>> ExpectedError().loss(torch.zeros(1, 4), torch.tensor([0]))
        tensor(1.5000)
    """

    ordinal = True

    def __init__(self) -> None:
        super().__init__()

    def build(self, num_features: int, num_classes: int) -> None:
        """Create the layers, for this many features and classes."""
        self.linear = nn.Linear(num_features, num_classes)

    def forward(self, features: Tensor) -> Tensor:
        """Turn features of shape (B, `num_features`) into logits, with a row for each image."""
        return self.linear(features)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The batch's mean loss, as a scalar, from its logits and its labels of shape (B,)."""
        raise NotImplementedError

    def weighted_loss(self, logits: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
        """The mean of the images' losses, each weighted by its true class.

            loss = Σ w[y_i]·loss_i / Σ w[y_i]

        `class_weights` is w, of shape (C,) and on the labels' device. If the batch's weights are
        all 0, so is the loss. Your own `loss` is called once for each image, and once for the
        batch, to check that it is their mean. Override this method if it is not, or to save time.

        Examples:
            Only the second image counts, and its logits are equal, so the loss is ln 2.

            >>> import torch
            >>> from fl_lightning.models import CrossEntropy
            >>> logits, labels = torch.tensor([[0.0, 9.0], [0.0, 0.0]]), torch.tensor([0, 1])
            >>> CrossEntropy().weighted_loss(logits, labels, torch.tensor([0.0, 3.0]))
            tensor(0.6931)
        """
        # A subclass that rewrites `loss` has no use for its parent's shortcut.
        is_ours = self.loss.__module__.startswith("fl_lightning.")
        losses = (self._image_losses if is_ours else self._one_by_one)(logits, labels)
        weights = class_weights[labels].to(torch.promote_types(losses.dtype, torch.float32))
        total = weights.sum()
        return (weights * losses).sum() / torch.where(total > 0, total, 1)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Turn logits into class probabilities of shape (B, C), whose rows add up to 1."""
        return logits.softmax(1)

    def target_mass(self, counts: Tensor) -> Tensor:
        """The sum of the training targets for each class, over images with these counts of labels.

        Both have shape (C,), and with one-hot targets they are the same. `LogitAdjustment` and
        related methods take a client's class shares from it.
        """
        return counts

    def _image_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What `loss` is the mean of, with shape (B,)."""
        raise NotImplementedError

    def _one_by_one(self, logits: Tensor, labels: Tensor) -> Tensor:
        pairs = zip(logits.split(1), labels.split(1), strict=True)
        losses = torch.stack([self.loss(*pair).reshape(()) for pair in pairs])
        whole = self.loss(logits, labels).detach().float()
        # A loss that is not finite is for the check of divergence to report.
        require(
            not whole.isfinite() or torch.isclose(losses.float().mean(), whole, *TOLERANCES),
            f"class weights need a loss for each image, but {type(self).__name__}.loss is not the "
            "mean of those: write its weighted_loss, or use data.sampling=balanced instead",
        )
        return losses


class CrossEntropy(Head):
    """Plain classification, which ignores the order of the classes.

        loss = −log p_y,  with  p = softmax(z)

    z is an image's C logits, and y its label. Features of shape (B, `num_features`) give logits of
    shape (B, C).

    Examples:
        Equal logits for five classes have the loss ln 5.

        >>> import torch
        >>> from fl_lightning.models import CrossEntropy
        >>> CrossEntropy().loss(torch.zeros(1, 5), torch.tensor([2]))
        tensor(1.6094)
    """

    ordinal = False

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels)

    def _image_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="none")


class Focal(Head):
    """Cross-entropy that counts an image the less, the better it is classified already.

        loss = −(1 − p_y)^γ · log p_y,  with  p = softmax(z)

    z is an image's C logits, and y its label. It ignores the order of the classes. Features of
    shape (B, `num_features`) give logits of shape (B, C).

    Source: Lin et al., 2017, with a softmax in place of their sigmoids. For their factor α, give
    the model class weights.

    Args:
        gamma: The exponent γ. At 0 the loss is plain cross-entropy.

    Examples:
        At p = ½, the loss is a quarter of ln 2.

        >>> import torch
        >>> from fl_lightning.models import Focal
        >>> Focal(gamma=2).loss(torch.zeros(1, 2), torch.tensor([0]))
        tensor(0.1733)
    """

    ordinal = False

    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        require(0 <= gamma < math.inf, f"gamma must be at least 0 and finite, not {gamma}")
        self.gamma = gamma

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self._image_losses(logits, labels).mean()

    def _image_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        losses = functional.cross_entropy(logits, labels, reduction="none")
        # With γ below 1, the power's slope is infinite where the model is sure.
        missing = (-torch.expm1(-losses)).clamp(min=LEAST_PROBABILITY)
        return missing**self.gamma * losses


class OrdinalEncoding(Head):
    """Predicts a grade by asking, for each threshold between grades, whether it lies above.

    The logit `g_i` stands for "the grade is above i", for i from 0 to C − 2. The loss is the binary
    cross-entropy of these answers, averaged over thresholds and images. With the sigmoid σ, the
    probabilities of the grades are

        p_0     = 1 − σ(g_0)
        p_i     = σ(g_(i−1)) − σ(g_i)
        p_(C−1) = σ(g_(C−2))

    A negative difference is set to 0, and the rest are scaled to add up to 1. Features of shape (B,
    `num_features`) give logits of shape (B, C − 1), and probabilities of shape (B, C).

    Source: as used by Corbetta et al., 2025.

    Examples:
        A grade that is probably above 0, and probably not above 1, is probably 1.

        >>> import torch
        >>> from fl_lightning.models import OrdinalEncoding
        >>> above = torch.tensor([[0.9, 0.2]])
        >>> OrdinalEncoding().probabilities(above.logit())
        tensor([[0.1000, 0.7000, 0.2000]])
    """

    def build(self, num_features: int, num_classes: int) -> None:
        super().build(num_features, num_classes - 1)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, _above(logits, labels))

    def probabilities(self, logits: Tensor) -> Tensor:
        above = logits.sigmoid()
        mass = functional.pad(above, (1, 0), value=1) - functional.pad(above, (0, 1), value=0)
        return functional.normalize(mass.clamp(min=0), p=1, dim=1)

    def _image_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        above = _above(logits, labels)
        return functional.binary_cross_entropy_with_logits(logits, above, reduction="none").mean(1)


def _above(logits: Tensor, labels: Tensor) -> Tensor:
    return (labels[:, None] > torch.arange(logits.shape[1], device=logits.device)).to(logits.dtype)


class _Thresholds(CLM):
    def _apply_link_function(self, distances: Tensor) -> Tensor:
        """dlordinal's sigmoid selects by masks, and for each the host would wait for the GPU."""
        if self.link_function != "logit":
            return super()._apply_link_function(distances)
        positive = distances > 0
        tail = torch.where(positive, -distances, distances).exp()
        return torch.where(positive, 1 / (1 + tail), tail / (1 + tail))


class CumulativeLink(Head):
    """Places each image on one scale of severity, which learnt thresholds divide into grades.

        P(y ≤ i) = F(b_i − s)

    s is the image's score, a linear function of its features, and y its grade. The C − 1 thresholds
    `b_i` are learnt, and stay in order. F is a cumulative distribution function. The differences of
    these values are the grades' probabilities, and the loss is their cross-entropy.

    Features of shape (B, `num_features`) give logits of shape (B, C), which are the logarithms of
    those probabilities.

    Source: Vargas et al., 2020, through dlordinal's `CLM`.

    Args:
        link: Chooses F: the sigmoid for `logit`, the standard normal distribution for `probit`, and
            1 − exp(−exp(x)) for `cloglog`.
        min_distance: The least gap between two thresholds.

    Examples:
        A higher score means a higher grade.

        >>> import torch
        >>> from fl_lightning.models import CumulativeLink
        >>> head = CumulativeLink(link="probit", min_distance=1)
        >>> head.build(num_features=1, num_classes=3)
        >>> head.linear.weight.data = torch.ones(1, 1)
        >>> head(torch.tensor([[-3.0], [0.0], [3.0]])).argmax(1)
        tensor([0, 1, 2])
    """

    def __init__(
        self, link: Literal["logit", "probit", "cloglog"] = "logit", min_distance: float = 0.0
    ) -> None:
        super().__init__()
        require(link in LINKS, f"link must be one of {', '.join(LINKS)}, not {link}")
        require_at_least(0, min_distance=min_distance)
        self.link = link
        self.min_distance = min_distance

    def build(self, num_features: int, num_classes: int) -> None:
        self.thresholds = _Thresholds(num_classes, self.link, self.min_distance)
        # Its check of values cannot be exported, and would hide a divergence behind another error.
        self.thresholds.dist_ = torch.distributions.Normal(0, 1, validate_args=False)
        super().build(num_features, 1)
        # The thresholds start at 0, 1, 2…, so a score near 0 would all but rule out high grades.
        nn.init.constant_(self.linear.bias, (num_classes - 2) * (1 + self.min_distance) / 2)

    def forward(self, features: Tensor) -> Tensor:
        # In float32 the differences between thresholds soon round to 0, and so do the gradients.
        probabilities = self.thresholds(self.linear(features).double())
        return (probabilities.clamp(min=0) + LEAST_PROBABILITY).log().float()

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels)

    def _image_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels, reduction="none")


class WeightedKappa(Head):
    """Trains directly for Cohen's weighted kappa, under which distant errors cost more.

        loss = 1 − κ = Σ w[r, c]·O[r, c] / Σ w[r, c]·E[r, c]

    `O[r, c]` is the predicted probability of class c, summed over the batch's images of true class
    r. `E[r, c]` is what chance would give: the total of row r times that of column c, divided by
    the size of the batch. The cost `w[r, c]` is `(r − c)²` or `|r − c|`. Features of shape (B,
    `num_features`) give logits of shape (B, C).

    A batch of one class has a loss of 1 whatever the model predicts, and so teaches nothing. The
    head therefore does not suit a client that holds one class only, and its validation loss depends
    on how the images are batched.

    Source: de la Torre et al., 2018. It has the values of dlordinal's `WKLoss`.

    Args:
        weights: Whether an error costs the square of its distance in grades, or that distance.

    Examples:
        Confident and correct predictions have the loss 0, and uniform ones 1.

        >>> import torch
        >>> from fl_lightning.models import WeightedKappa
        >>> head, labels = WeightedKappa(), torch.tensor([0, 1, 2])
        >>> [round(head.loss(z, labels).item(), 3) for z in (20 * torch.eye(3), torch.zeros(3, 3))]
        [0.0, 1.0]
    """

    def __init__(self, weights: Literal["quadratic", "linear"] = "quadratic") -> None:
        super().__init__()
        require(
            weights in ("quadratic", "linear"),
            f"weights must be quadratic or linear, not {weights}",
        )
        self.weights = weights

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        # dlordinal's WKLoss has the same values, but makes the host wait for the GPU.
        grades = torch.arange(logits.shape[1], device=logits.device)
        power = 2 if self.weights == "quadratic" else 1
        costs = (grades - grades[:, None]).abs() ** power / (len(grades) - 1) ** power
        with torch.autocast(logits.device.type, enabled=False):
            # Stored runs have the rounding of both steps in their bits.
            predicted = logits.float().log_softmax(1).softmax(1)
            true = (labels[:, None] == grades).float()
            by_chance = predicted.sum(0)[:, None] @ true.sum(0)[None]
            observed = (costs * (predicted.T @ true)).sum()
            return observed / ((costs * by_chance / len(labels)).sum() + LEAST_DISAGREEMENT)

    def _image_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        raise InputError(
            "class weights need a loss for each image, but WeightedKappa's is of a whole batch: "
            "choose another model.head, or use data.sampling=balanced instead"
        )
