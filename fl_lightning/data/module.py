"""The data settings of a run."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from lightning.pytorch import LightningDataModule

from fl_lightning.data.augmentation import Augmentation
from fl_lightning.data.cache import open_cache
from fl_lightning.data.catalog import Source
from fl_lightning.data.images import as_images
from fl_lightning.data.partitions import BernoulliDirichlet, Natural, Partition
from fl_lightning.data.prepared import PreparedData
from fl_lightning.data.sources.phantom import Phantom
from fl_lightning.data.splitting import lay_out
from fl_lightning.errors import require, require_at_least
from fl_lightning.files import absolute, default_cache_dir


class FederatedData(LightningDataModule):
    """The images, and how they are dealt to clients.

    Args:
        source: Phantom, CSAWM, CIFAR10, MedMNIST, ImageFolder, ImageTable, or your own class.
        partition: IID, Dirichlet, BernoulliDirichlet, LabelSubset, MinorityClasses, Natural, or
            your own class.
        augmentation: Applied to training batches.
        batch_size: Images per step.
        val_fraction: The share of each client that is kept for validation. By default the
            source's own validation split, or else 0.2.
        test_fraction: The share held out for testing, where the source has no test split.
        test_seed: Draws that split, which stays the same across the seeds of runs.
        image_size: A side, or [height, width]. By default the commonest size, shrunk to 640
            pixels if it is longer.
        channels: 1 for grey or 3 for colour. By default grey if every image is.
        cache_dir: Where decoded images are kept. By default ~/.cache/fl-lightning.
    """

    def __init__(
        self,
        source: Source | None = None,
        partition: Partition | Natural | None = None,
        augmentation: Augmentation | None = None,
        batch_size: int = 32,
        val_fraction: float | None = None,
        test_fraction: float = 0.2,
        test_seed: int = 0,
        image_size: int | tuple[int, int] | None = None,
        channels: Literal[1, 3] | None = None,
        cache_dir: str | Path | None = None,
    ) -> None:
        super().__init__()
        require_at_least(1, batch_size=batch_size)
        require(
            val_fraction is None or 0 <= val_fraction < 1,
            f"val_fraction must be at least 0 and below 1, not {val_fraction}",
        )
        require(
            0 < test_fraction < 1, f"test_fraction must be between 0 and 1, not {test_fraction}"
        )
        require(channels in (None, 1, 3), f"channels must be 1 or 3, not {channels}")
        size = (image_size, image_size) if isinstance(image_size, int) else image_size
        require(
            size is None or (len(size) == 2 and min(size) >= 1),
            f"image_size must be a positive side, or [height, width], not {image_size}",
        )
        self.source = source or Phantom()
        self.partition = partition or BernoulliDirichlet()
        self.augmentation = augmentation or Augmentation()
        self.batch_size = batch_size
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.test_seed = test_seed
        self.image_size = None if size is None else (size[0], size[1])
        self.channels = channels
        self.cache_dir = None if cache_dir is None else absolute(cache_dir)


def prepare(data: FederatedData, seed: int, like: PreparedData | None = None) -> PreparedData:
    """Read the source, deal it to clients, and decode it unless the cache has it.

    `like` has the same images, dealt in any way, and spares reading them again.
    """
    catalog = like.catalog if like else data.source.read()
    layout = lay_out(
        catalog, data.partition, data.val_fraction, data.test_fraction, seed, data.test_seed
    )
    if like:
        cache = like.cache
    else:
        folder = data.cache_dir or default_cache_dir()
        cache = open_cache(as_images(catalog.images), folder, data.image_size, data.channels)
        # The pixels now live in the cache, and need not travel to the workers.
        catalog = replace(catalog, images=[cache.path] * cache.count)
    return PreparedData(catalog, layout, cache, data.batch_size, data.augmentation)
