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
from fl_lightning.data.sampling import Sampling
from fl_lightning.data.shift import Sites
from fl_lightning.data.splitting import Layout, members_by_client
from fl_lightning.errors import require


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
    """The images, with the settings that turn them into batches.

    Attributes:
        natural: Whether the clients are the source's sites.
        shifted: The sites, under a shift.
        is_thinned: Most images are left out, for a short trial.
    """

    catalog: Catalog
    layout: Layout
    cache: ImageCache
    batch_size: int
    augmentation: Augmentation
    natural: bool
    on_device: bool | None
    revision: int
    sampling: Sampling = "shuffled"
    shifted: Sites | None = None
    eval_batch_size: int | None = None
    keep_features: bool = True
    is_thinned: bool = False

    def __post_init__(self) -> None:
        require(len(self.rows("train")), "the partition leaves no images to train on")

    @property
    def classes(self) -> list[str]:
        return list(self.catalog.classes)

    @property
    def labels(self) -> NDArray:
        return np.asarray(self.catalog.labels)

    @property
    def problems(self) -> list[str]:
        return self.catalog.problems + self.layout.problems

    @property
    def blank(self) -> list[str]:
        """The names of the images that have one colour throughout."""
        names, places = self.catalog.names, self.catalog.places
        return [names[row] + (f" ({places[row]})" if places else "") for row in self.cache.blank]

    @property
    def sites_are_clients(self) -> bool:
        """Whether a site that has a client's name is that client."""
        return self.shifted.are_clients if self.shifted else self.natural

    def sites(self, split: str) -> list[str]:
        """The site of each image, or nothing if none has one."""
        if shifted := self.shifted:
            return [shifted.names[site] for site in shifted.of_image[self.rows(split)].tolist()]
        known = self.catalog.sites
        sites = [known[row] for row in self.rows(split).tolist()] if known else []
        return sites if any(sites) else []

    def rows(self, split: str) -> NDArray:
        in_use = (self.layout.owners != NOBODY) | (split == "test")
        return np.flatnonzero((self.layout.splits == split) & in_use)

    def samples(self, split: str, device: torch.device) -> Samples:
        return Samples(self._feed(self.labels, device), self.rows(split))

    def outside_test(self, device: torch.device) -> Samples:
        """Those that no client holds too, so that neither seed nor partition changes the list."""
        rows = np.flatnonzero(self.layout.splits != "test")
        if self.is_thinned:
            rows = rows[self.layout.owners[rows] != NOBODY]
        return Samples(self._feed(self.labels, device), rows)

    def for_training(self, device: torch.device, pooled: bool) -> TrainingData:
        # A copy, since callbacks may relabel.
        feed = self._feed(self.labels.copy(), device)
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
        """Covers what was read and how it was dealt and shifted, but not where the files lie."""
        digest = hashlib.sha256(f"{self.cache.sha256} {self.classes}".encode())
        splits = self.layout.splits
        for column in (self.labels, self.layout.owners, splits == "val", splits == "test"):
            digest.update(column.astype("<i8").tobytes())
        if (shifted := self.shifted) and shifted.strength:
            digest.update(ascii((shifted.strength, shifted.seed, shifted.names)).encode())
            digest.update(shifted.of_image.astype("<i8").tobytes())
        return digest.hexdigest()

    @cached_property
    def images_sha256(self) -> str:
        """Covers the pixels, labels and classes, however they are split and dealt."""
        digest = hashlib.sha256(f"{self.cache.sha256} {self.classes}".encode())
        digest.update(self.labels.astype("<i8").tobytes())
        return digest.hexdigest()

    def _feed(self, labels: NDArray, device: torch.device) -> Feed:
        held = self.cache.fits_on(device) if self.on_device is None else self.on_device
        classes = len(self.classes)
        return Feed(
            self.cache,
            labels,
            classes,
            self.batch_size,
            self.augmentation,
            device,
            held,
            self.sampling,
            self.shifted,
            self.eval_batch_size,
        )
