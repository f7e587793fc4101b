"""Backbones, which turn images into features, and heads, which turn features into grades."""

from fl_lightning.models.backbones import Backbone, ConvNet, ResNet, SmallNet
from fl_lightning.models.heads import Binomial, CrossEntropy, Head, OrdinalEncoding

__all__ = [
    "Backbone",
    "Binomial",
    "ConvNet",
    "CrossEntropy",
    "Head",
    "OrdinalEncoding",
    "ResNet",
    "SmallNet",
]
