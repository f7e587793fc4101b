"""Backbones, which turn images into features, and heads, which turn features into grades.

In shapes and formulas, B is the size of a batch, and C the number of classes, which are counted
from 0. Layers exist only after `build`, which `Client` calls once the data is known.
"""

from fl_lightning.models.backbones import Backbone, ConvNet, LeNet, ResNet, SmallNet
from fl_lightning.models.heads import (
    CrossEntropy,
    CumulativeLink,
    Focal,
    Head,
    OrdinalEncoding,
    WeightedKappa,
)
from fl_lightning.models.hub import Timm, Transformers
from fl_lightning.models.soft_labels import Beta, Binomial, Exponential, Triangular

__all__ = [
    "Backbone",
    "Beta",
    "Binomial",
    "ConvNet",
    "CrossEntropy",
    "CumulativeLink",
    "Exponential",
    "Focal",
    "Head",
    "LeNet",
    "OrdinalEncoding",
    "ResNet",
    "SmallNet",
    "Timm",
    "Transformers",
    "Triangular",
    "WeightedKappa",
]
