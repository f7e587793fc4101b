"""A set of samples as the loaders that Lightning's own `Trainer` takes."""

from collections.abc import Iterator
from itertools import islice
from typing import Self

import torch
from torch import Tensor, distributed

from fl_lightning._base.seeding import generator
from fl_lightning.data.samples import Batch, Samples
from fl_lightning.errors import require


class TrainingLoader:
    """Epoch e has the batches of round e + 1 in a centralised run with one local epoch.

    Args:
        repeats: Every epoch is the first, as `overfit_batches` needs.
    """

    def __init__(self, samples: Samples, seed: int, repeats: bool = False) -> None:
        self._samples, self._seed, self._repeats = samples, seed, repeats
        self._epoch, self._served = 0, 0
        self._resumes_at = (0, 0)

    def __len__(self) -> int:
        return self._samples.num_batches()

    def __iter__(self) -> Iterator[Batch]:
        """Lightning may ask for the iterator before it sets the epoch, so this starts lazily."""
        _require_one_process()
        if self._served:
            self.set_epoch(self._epoch + 1)
        (epoch, done), self._resumes_at = self._resumes_at, (0, 0)
        self._served = done if epoch == self._epoch else 0
        round = 1 if self._repeats else self._epoch + 1
        rng = generator(self._seed, "main", round, 0, "train", "batches")
        for images, labels in islice(self._samples.training_batches(rng), self._served, None):
            self._served += 1
            yield _channels_first(images), labels

    @property
    def sampler(self) -> Self:
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Without this, each pass is the next epoch."""
        self._epoch, self._served = epoch, 0

    def state_dict(self) -> dict[str, int]:
        """Lets Lightning resume in the middle of an epoch."""
        return {"epoch": self._epoch, "served": self._served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.set_epoch(state["epoch"])
        self._resumes_at = state["epoch"], state["served"]


class OrderedLoader:
    """Every sample once, in order, without augmentation."""

    def __init__(self, samples: Samples, labelled: bool = True) -> None:
        self._samples, self._labelled = samples, labelled

    def __len__(self) -> int:
        return len(range(0, len(self._samples), self._samples.eval_batch_size))

    def __iter__(self) -> Iterator[Batch | Tensor]:
        _require_one_process()
        for images, labels in self._samples.batches(self._samples.eval_batch_size):
            yield (_channels_first(images), labels) if self._labelled else _channels_first(images)


def _require_one_process() -> None:
    require(
        not (distributed.is_available() and distributed.is_initialized())
        or distributed.get_world_size() == 1,
        "FederatedData would give each of a Trainer's processes the same batches: set devices=1 "
        "and num_nodes=1, or use FederatedTrainer",
    )


def _channels_first(images: Tensor) -> Tensor:
    """`contiguous` would leave grey images the strides that make a convolution channels-last."""
    return images.clone(memory_format=torch.contiguous_format)
