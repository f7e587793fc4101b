"""Linear discriminant analysis, from sums that clients can add up."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fl_lightning.hooks import Local

from .order import filled_in, likeliest_strength, smoothed

FLOOR = 1e-8


@dataclass
class FeatureSums:
    """Of the features f of some images, in float64.

    Attributes:
        counts: The images of each class.
        sums: Σ f for each class.
        products: Σ f·fᵀ over all classes.
    """

    counts: Tensor
    sums: Tensor
    products: Tensor

    @classmethod
    def zeros(cls, num_classes: int, width: int, device: torch.device) -> Self:
        shapes = (num_classes,), (num_classes, width), (width, width)
        return cls(*(torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes))

    def add_images(self, features: Tensor, labels: Tensor) -> None:
        features = features.double()
        # A product, since CUDA's index_add_ sums in no fixed order.
        members = (labels == torch.arange(len(self.counts), device=labels.device)[:, None]).double()
        self.counts += members.sum(1)
        self.sums.addmm_(members, features)
        self.products.addmm_(features.T, features)

    def add(self, other: Self) -> None:
        for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            ours += theirs.to(ours.device)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values())


class Discriminant(NamedTuple):
    weight: Tensor
    bias: Tensor
    smoothing: float


@torch.no_grad()
def sum_features(local: Local, min_images: int) -> FeatureSums:
    """Over the client's training images, of the classes of which it has at least `min_images`."""
    module, train = local.module, local.train
    shared = train.subset(np.flatnonzero(train.class_counts[train.labels] >= min_images))
    total = FeatureSums.zeros(train.num_classes, module.num_features, module.pixel_std.device)
    for images, labels in shared.batches():
        with local.autocast():
            features = module.features(images)
        total.add_images(features, labels)
    return total


def fit_discriminant(
    total: FeatureSums,
    prior: Tensor,
    shrinkage: float,
    ordered: bool,
    smoothing: float | None = 0,
    revision: int = 2,
) -> Discriminant | None:
    """The head under which the logits are the classes' log-posteriors, given `prior`.

    A class without images is placed between its neighbours if the classes are `ordered`, and else
    ruled out. A `smoothing` of None is estimated. Returns None if there is nothing to tell apart:
    one class, or constant features.
    """
    held, shares = total.counts > 0, total.counts / total.counts.sum()
    means = total.sums / total.counts.clamp(min=1)[:, None]
    second_moment = total.products / total.counts.sum()
    variance = (second_moment.diagonal() - (shares @ means).square()).mean()
    if held.sum() < 2 or variance <= FLOOR * second_moment.diagonal().mean():
        return None
    covariance = second_moment - (means.T * shares) @ means
    covariance.diagonal().add_(shrinkage * variance)
    if smoothing is None:
        smoothing = likeliest_strength(means, total.counts, covariance)
    if ordered:
        means = smoothed(means, total.counts, smoothing) if smoothing else filled_in(means, held)
    known = (prior > 0) & (held | ordered)
    centre = means[known].mean(0)
    offsets = (means - centre) * known[:, None]
    # The solver that checks its result would raise its own error for a run that has diverged.
    weight = torch.linalg.solve_ex(covariance, offsets.T).result.T
    bias = prior.clamp(min=FLOOR).log() - (weight * (centre + offsets / 2)).sum(1)
    # The known classes' weights average to none, so their best logit is at least their mean bias.
    # The first revision's fixed level beats them all on an image that is far from each of them.
    level = bias[known].mean() if revision > 1 else 0
    return Discriminant(weight, bias.where(known, level + np.log(FLOOR)), smoothing)
