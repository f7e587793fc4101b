"""Sets of cached images, served in batches on the training device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_lightning._base.transfer import to_device
from fl_lightning.data.augmentation import Augmentation
from fl_lightning.data.cache import ImageCache
from fl_lightning.data.read_ahead import read_ahead
from fl_lightning.data.sampling import Sampling, balanced_order
from fl_lightning.data.scanning import scanned
from fl_lightning.data.shift import Sites

VALUES_AT_A_TIME = 2**20

Batch = tuple[Tensor, Tensor]
"""Images of shape (N, C, H, W) with values in [0, 1], and their labels."""


@dataclass(frozen=True)
class Feed:
    """What all the sample sets of a run have in common."""

    cache: ImageCache
    labels: NDArray
    num_classes: int
    batch_size: int
    augmentation: Augmentation
    device: torch.device
    on_device: bool = False
    sampling: Sampling = "shuffled"
    shifted: Sites | None = None
    eval_batch_size: int | None = None


class Samples:
    """Labelled images, served in batches on the training device.

    Hooks are given these, and do not build them. A batch is a pair: float images of shape
    (N, C, H, W) with values in [0, 1], and labels of shape (N,). `len` gives the number of images,
    and positions count from 0 within the set.

    Examples:
        A callback that looks at the validation images of the lowest grade:

        >>> import numpy as np
        >>> from fl_lightning.hooks import Callback, Samples
        >>> def mean_brightness(samples: Samples) -> float:
        ...     total = sum(images.mean((1, 2, 3)).sum() for images, _ in samples.batches())
        ...     return float(total) / len(samples)
        >>> class Brightness(Callback):
        ...     def setup(self, setup):
        ...         lowest = setup.validation.subset(np.flatnonzero(setup.validation.labels == 0))
        ...         setup.note(f"The lowest grade's brightness is {mean_brightness(lowest):.2f}")
    """

    def __init__(self, feed: Feed, rows: NDArray) -> None:
        self._feed = feed
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def labels(self) -> NDArray:
        """Each image's class, as a rank from 0. Of shape (len(self),)."""
        return self._feed.labels[self._rows]

    @property
    def num_classes(self) -> int:
        """Of the whole data set, including those that these images lack."""
        return self._feed.num_classes

    @property
    def class_counts(self) -> NDArray:
        """The number of images in each class. Of shape (num_classes,)."""
        return np.bincount(self.labels, minlength=self.num_classes)

    @property
    def batch_size(self) -> int:
        """The run's `data.batch_size`."""
        return self._feed.batch_size

    @property
    def eval_batch_size(self) -> int:
        """The run's `data.eval_batch_size`, or else its `data.batch_size`."""
        return self._feed.eval_batch_size or self.batch_size

    @property
    def sampling(self) -> Sampling:
        """The run's `data.sampling`. `labels` and `class_counts` do not depend on it."""
        return self._feed.sampling

    def subset(self, positions: Sequence[int] | NDArray | slice) -> "Samples":
        """The images at these positions, in that order. No pixels are copied."""
        if not isinstance(positions, slice):
            positions = np.asarray(positions, dtype=np.int64)
        return Samples(self._feed, self._rows[positions])

    def batches(self, batch_size: int | None = None) -> Iterator[Batch]:
        """Every sample once, in order, without augmentation."""
        size = batch_size or self.batch_size
        yield from self._loaded([self._rows[at : at + size] for at in range(0, len(self), size)])

    def num_batches(self, batch_size: int | None = None) -> int:
        """How many batches `training_batches` yields."""
        return len(self._cuts(batch_size or self.batch_size)) + 1 if len(self) else 0

    def training_batches(
        self, rng: np.random.Generator, batch_size: int | None = None
    ) -> Iterator[Batch]:
        """One epoch, shuffled and augmented: every sample once, unless `sampling` is balanced."""
        if not len(self):
            return
        size = batch_size or self.batch_size
        if self.sampling == "balanced":
            order = self._rows[balanced_order(self.labels, rng)]
        else:
            order = rng.permutation(self._rows)
        batches = np.split(order, self._cuts(size))
        # Small batches are cheaper together, but a user's own augmentation may mix a batch.
        together = 1
        if type(self._feed.augmentation) is Augmentation:
            together = max(1, VALUES_AT_A_TIME // (size * math.prod(self._feed.cache.shape)))
        groups = [batches[at : at + together] for at in range(0, len(batches), together)]
        loaded = self._loaded([np.concatenate(some) for some in groups])
        for some, (images, labels) in zip(groups, loaded, strict=True):
            images = self._feed.augmentation(images, rng)
            images = images.contiguous(memory_format=torch.channels_last)
            sizes = [len(rows) for rows in some]
            yield from zip(images.split(sizes), labels.split(sizes), strict=True)

    def _cuts(self, size: int) -> range:
        """A last sample on its own has no batch statistics, so it joins the batch before it."""
        return range(size, len(self) - (size > 1), size)

    def _loaded(self, batches: list[NDArray]) -> Iterator[Batch]:
        feed = self._feed
        if feed.device.type != "cuda" or feed.on_device or len(batches) < 2:
            return map(self._load, batches)
        return map(self._load, batches, read_ahead(feed.cache.pixels, batches))

    def _load(self, rows: NDArray, pinned: Tensor | None = None) -> Batch:
        feed = self._feed
        if pinned is not None:
            pixels = pinned.to(feed.device, non_blocking=True)
        elif feed.on_device:
            held = feed.cache.held_on(feed.device)
            pixels = held.index_select(0, to_device(rows, feed.device))
            pixels = pixels.view(torch.uint16) if pixels.itemsize == 2 else pixels
        else:
            pixels = to_device(feed.cache.pixels[rows], feed.device)
        white, sites = feed.cache.preprocessing.white, feed.shifted
        if sites and sites.strength:
            scanners = [sites.scanners[site] for site in sites.of_image[rows].tolist()]
            images = scanned(pixels, white, scanners, feed.cache.image_ids[rows], sites.seed)
        else:
            images = pixels.float().div_(white)
        return images.permute(0, 3, 1, 2), to_device(feed.labels[rows], feed.device)


def relabel(samples: Samples, labels: NDArray) -> None:
    """In every set of this run that holds these samples."""
    samples._feed.labels[samples._rows] = labels


@dataclass(frozen=True)
class ClientData:
    """The images of one client. Hooks never see the test images.

    Attributes:
        train: What it trains on. Never empty.
        validation: What it keeps for validation. May be empty.

    Examples:
        A callback that counts the clients without the highest grade:

        >>> from fl_lightning.hooks import Callback, ClientData
        >>> def lacks_highest_grade(client: ClientData) -> bool:
        ...     return client.train.class_counts[-1] == 0
        >>> class Gaps(Callback):
        ...     def setup(self, setup):
        ...         count = sum(map(lacks_highest_grade, setup.clients.values()))
        ...         setup.note(f"{count} clients lack the highest grade")
    """

    train: Samples
    validation: Samples
