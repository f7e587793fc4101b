"""What a source knows about its images before any of them is decoded."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fl_lightning.configurable import Configurable
from fl_lightning.data.images import Images
from fl_lightning.errors import require

SPLITS = ("train", "val", "test")
SPLIT_SPELLINGS = {split: split for split in SPLITS} | {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


@dataclass
class Catalog:
    """Labelled images. Every sequence but `classes` and `notes` has one entry per image.

    Attributes:
        images: Image files, or a uint8 array of shape (N, H, W) or (N, H, W, 3).
        labels: Positions in `classes`.
        classes: The classes' names, from the lowest grade to the highest.
        names: What tables call the images; by default their positions.
        splits: "train", "val" or "test"; by default all are for training.
        groups: Images of one group, such as a patient, stay in one client and one split.
        sites: The client that holds each image, for the `Natural` partition.
        ordered: False when `classes` is merely alphabetical.
        notes: What the user should be told about how the data was read.
    """

    images: Sequence[Path] | NDArray | Images
    labels: Sequence[int] | NDArray
    classes: Sequence[str]
    names: Sequence[str] = ()
    splits: Sequence[str] = ()
    groups: Sequence[str] = ()
    sites: Sequence[str] = ()
    ordered: bool = True
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.labels = np.asarray(self.labels, dtype=np.int64)
        self.classes = [str(name) for name in self.classes]
        count = len(self.labels)
        require(count, "the source has no images")
        require(len(self.classes) > 1, f"the source has only one class: {self.classes}")
        require(
            self.labels.min() >= 0 and self.labels.max() < len(self.classes),
            f"the source's labels must be from 0 to {len(self.classes) - 1}",
        )
        require(
            len(self.images) == count, f"the source has {len(self.images)} images, {count} labels"
        )
        for name in ("names", "splits", "groups", "sites"):
            column = [str(value) for value in getattr(self, name)]
            require(len(column) in (0, count), f"the source has {len(column)} {name}, not {count}")
            setattr(self, name, column)
        self.names = self.names or [str(position) for position in range(count)]
        self.splits = self.splits or ["train"] * count
        require(set(self.splits) <= set(SPLITS), f"the source's splits must be among {SPLITS}")


class Source(Configurable, ABC):
    """Where labelled images come from."""

    @abstractmethod
    def read(self) -> Catalog:
        """List the images, in an order that does not change between calls."""
