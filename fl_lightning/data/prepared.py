"""A data set that has been read, decoded and dealt to clients."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from fl_lightning.data.augmentation import Augmentation
from fl_lightning.data.cache import ImageCache
from fl_lightning.data.catalog import Catalog
from fl_lightning.data.partitions import NOBODY
from fl_lightning.data.samples import ClientData, Feed, Samples
from fl_lightning.data.splitting import Layout, members_by_client
from fl_lightning.errors import listing, require


@dataclass(frozen=True)
class TrainingData:
    """All that training and its hooks may see, which leaves out the test split.

    Attributes:
        clients: The clients that have something to train on, by id.
        validation: Every client's validation samples together.
        validation_owners: The client of each of those.
    """

    clients: dict[int, ClientData]
    validation: Samples
    validation_owners: NDArray


@dataclass(frozen=True)
class PreparedData:
    catalog: Catalog
    layout: Layout
    cache: ImageCache
    batch_size: int
    augmentation: Augmentation

    def __post_init__(self) -> None:
        require(len(self.rows("train")), "the partition leaves no images to train on")

    @property
    def classes(self) -> list[str]:
        return list(self.catalog.classes)

    @property
    def labels(self) -> NDArray:
        return np.asarray(self.catalog.labels)

    def rows(self, split: str) -> NDArray:
        in_use = (self.layout.owners != NOBODY) | (split == "test")
        return np.flatnonzero((self.layout.splits == split) & in_use)

    def samples(self, split: str, device: torch.device) -> Samples:
        return Samples(self._feed(device), self.rows(split))

    def for_training(self, device: torch.device, pooled: bool) -> TrainingData:
        feed = self._feed(device)
        owners = np.minimum(self.layout.owners, 0) if pooled else self.layout.owners
        clients = {}
        for client, rows in enumerate(members_by_client(owners, len(self.layout.client_names))):
            held_out = self.layout.splits[rows] == "val"
            if not held_out.all():
                train, validation = Samples(feed, rows[~held_out]), Samples(feed, rows[held_out])
                clients[client] = ClientData(train, validation)
        rows = self.rows("val")
        return TrainingData(clients, Samples(feed, rows), owners[rows])

    def class_counts(self, *splits: str) -> NDArray:
        """Images by client and class."""
        rows = np.concatenate([self.rows(split) for split in splits])
        counts = np.zeros((len(self.layout.client_names), len(self.classes)), dtype=np.int64)
        np.add.at(counts, (self.layout.owners[rows], self.labels[rows]), 1)
        return counts

    @cached_property
    def sha256(self) -> str:
        """Covers what was read and how it was dealt, but not where the files lie."""
        digest = hashlib.sha256(f"{self.cache.sha256} {self.classes}".encode())
        splits = self.layout.splits
        for column in (self.labels, self.layout.owners, splits == "val", splits == "test"):
            digest.update(column.astype("<i8").tobytes())
        return digest.hexdigest()

    def summary(self) -> list[str]:
        """What was read, and everything that was decided or left out on the way."""
        channels, height, width = self.cache.shape
        train, val, test = (len(self.rows(split)) for split in ("train", "val", "test"))
        names = np.array(self.layout.client_names)
        mapping = [
            name if name == str(rank) else f"{name} -> {rank}"
            for rank, name in enumerate(self.classes)
        ]
        lines = [
            f"Images: {train:,} training, {val:,} validation, {test:,} test; "
            f"{height}x{width} {'grey' if channels == 1 else 'colour'}; clients: {len(names)}",
            f"Classes{'' if self.catalog.ordered else ' (in no order)'}: {listing(mapping, 20)}",
            *self.catalog.notes,
            *self.layout.notes,
        ]
        if self.cache.original_sizes > 1 or self.cache.commonest_size != (height, width):
            original = "x".join(map(str, self.cache.commonest_size))
            lines.append(f"Images are resized; their commonest size is {original}")
        trains = self.class_counts("train").any(1)
        if not trains.all():
            lines.append(
                f"Left out, with nothing to train on: clients {listing([*names[~trains]])}"
            )
        if not val:
            lines.append("There are no validation images, so the last round is selected")
        elif (without := trains & ~self.class_counts("val").any(1)).any():
            lines.append(f"Without validation images: clients {listing([*names[without]])}")
        for split, name in (("train", "training"), ("val", "validation"), ("test", "test")):
            present = set(self.labels[self.rows(split)].tolist())
            absent = [label for rank, label in enumerate(self.classes) if rank not in present]
            if present and absent:
                lines.append(f"Absent from the {name} images: classes {listing(absent)}")
        return lines

    def _feed(self, device: torch.device) -> Feed:
        return Feed(
            self.cache, self.labels, len(self.classes), self.batch_size, self.augmentation, device
        )
