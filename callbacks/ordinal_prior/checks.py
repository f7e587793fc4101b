"""What the refit needs of the model and of the clients' images."""

import numpy as np
from torch import nn

from fl_lightning.errors import require
from fl_lightning.hooks import Setup
from fl_lightning.models import Head

MOST_FEATURES = 4096


def require_refittable(setup: Setup) -> None:
    head, width = setup.module.head, setup.module.num_features
    require(
        width,
        "OrdinalPrior fits the head, so the module's forward must end in an nn.Linear: "
        "add one, or set refit=false",
    )
    require(
        type(head).forward is Head.forward
        and isinstance(head.linear, nn.Linear)
        and head.linear.out_features == setup.num_classes,
        f"OrdinalPrior fits a linear layer with a logit for each class, which "
        f"{type(head).__name__} is not: choose another model.head, or set refit=false",
    )
    require(
        head.linear.bias is not None,
        "OrdinalPrior needs a bias in the last layer, for the prior: add one, or set refit=false",
    )
    require(
        not any(name.startswith("head.linear.") for name in setup.module.frozen_state()),
        "OrdinalPrior fits the head, and this one is frozen: let it train, or set refit=false",
    )
    require(
        width <= MOST_FEATURES,
        f"OrdinalPrior fits the head from a square matrix over at most {MOST_FEATURES:,} "
        f"features, and the backbone gives {width:,}: pool them, or set refit=false",
    )


def note_withheld_grades(setup: Setup, min_images: int) -> None:
    most = np.max([data.train.class_counts for data in setup.clients.values()], axis=0)
    withheld = np.flatnonzero((most > 0) & (most < min_images)).tolist()
    effect = "refit gets none" if setup.ordered else "refit gets none and rules them out"
    if (most >= min_images).sum() < 2:
        effect = "refit never has two classes, and the averaged head predicts"
    if withheld:
        setup.note(
            f"No client has {min_images} images of the classes at positions {withheld}, "
            f"so OrdinalPrior's {effect}. With min_images=1, clients send even a single "
            "image's features"
        )
