"""What a source knows about its images before any of them is decoded."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.configurable import Configurable
from fl_lightning._base.limits import MAX_CLASSES, MAX_IMAGES
from fl_lightning.data.images import Images
from fl_lightning.data.problems import in_brief, require_despite, unreadable
from fl_lightning.errors import require

COLUMNS = ("names", "splits", "groups", "sites", "places")
SPLITS = ("train", "val", "test")
SPLIT_SPELLINGS = {split: split for split in SPLITS} | {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


@dataclass
class Catalog:
    """Labelled images, as a `Source` lists them.

    `images`, `labels` and the columns that are given have one entry per image. Files are decoded
    later, when the cache is built.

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
        places: Where the source lists the images, such as "row 7"; by default their names.
        problems: What is wrong with the entries that were left out. Unless `data.skip_bad` is
            set, these stop the run.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import Catalog
        >>> images = np.zeros((3, 32, 32), np.uint8)
        >>> catalog = Catalog(images, [0, 1, 1], ["mild", "severe"], groups=["ann", "ann", "bo"])
        >>> catalog.names, catalog.splits
        (['0', '1', '2'], ['train', 'train', 'train'])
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
    places: Sequence[str] = ()
    problems: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.labels = np.asarray(self.labels, dtype=np.int64)
        self.classes = [str(name) for name in self.classes]
        count = len(self.labels)
        besides = f", and {in_brief(self.problems)}" if self.problems else ""
        require_despite(self.problems, count, f"the source has no usable images{besides}")
        require(
            count <= MAX_IMAGES, f"the source's {count:,} images exceed the limit of {MAX_IMAGES:,}"
        )
        require_despite(
            self.problems,
            len(self.classes) > 1,
            f"the source has only the class {self.classes}{besides}",
        )
        require(len(self.classes) <= MAX_CLASSES, f"the classes exceed the limit of {MAX_CLASSES}")
        require(
            self.labels.min() >= 0 and self.labels.max() < len(self.classes),
            f"the source's labels must be from 0 to {len(self.classes) - 1}",
        )
        require(
            len(self.images) == count, f"the source has {len(self.images)} images, {count} labels"
        )
        for name in COLUMNS:
            column = [str(value) for value in getattr(self, name)]
            require(len(column) in (0, count), f"the source has {len(column)} {name}, not {count}")
            setattr(self, name, column)
        self.names = self.names or [str(position) for position in range(count)]
        self.splits = self.splits or ["train"] * count
        require(set(self.splits) <= set(SPLITS), f"the source's splits must be among {SPLITS}")

    def place(self, image: int) -> str:
        return (self.places or self.names)[image]


def without_unreadable(catalog: Catalog, faults: Mapping[int, str], cache: Path) -> Catalog:
    """The catalog of a cache. The pixels now live there, and need not travel to the workers."""
    kept = [image for image in range(len(catalog.labels)) if image not in faults]
    columns: dict[str, Any] = {
        name: [column[image] for image in kept]
        for name in ("labels", *COLUMNS)
        if len(column := getattr(catalog, name))
    }
    problems = [
        unreadable(catalog.places[image] if catalog.places else "", catalog.names[image], fault)
        for image, fault in faults.items()
    ]
    return replace(
        catalog, images=[cache] * len(kept), problems=catalog.problems + problems, **columns
    )


class Source(Configurable, ABC):
    """Where labelled images come from.

    To write your own, subclass it and return a `Catalog` from `read`. The constructor's arguments
    are stored with the run, and with type annotations they are options under `data.source`. Leave
    the reading to `read`, since a source is also built merely to check a config.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import Catalog, Source
        >>> class Greys(Source):
        ...     def __init__(self, count: int = 100) -> None:
        ...         self.count = count
        ...     def read(self) -> Catalog:
        ...         labels = np.arange(self.count) % 2
        ...         images = np.ones((self.count, 8, 8)) * 200 * labels[:, None, None]
        ...         return Catalog(images.astype(np.uint8), labels, ["dark", "bright"])
        >>> Greys(count=4).read().labels.tolist()
        [0, 1, 0, 1]
    """

    @abstractmethod
    def read(self) -> Catalog:
        """List the images, in an order that does not change between calls."""
