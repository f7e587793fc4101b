"""Writes the images and the initial weights that all contenders read.

python benchmarks/speed/prepare.py FOLDER CIFAR
"""

import sys
from pathlib import Path

import numpy as np
import torch
from with_ours import model_of
from work import HELD_OUT, WORKS, Work

from fl_lightning import FederatedData
from fl_lightning.data import CIFAR10, IID, Catalog, ImageFolder, Phantom, Source
from fl_lightning.data.module import prepare


class Noise(Source):
    """In the shape of CIFAR-10, for timings where that is not at hand."""

    def __init__(self, train_size: int) -> None:
        self.train_size = train_size

    def read(self) -> Catalog:
        splits = ["train"] * self.train_size + ["test"] * HELD_OUT["cifar"]
        images = np.random.default_rng(0).integers(0, 256, (len(splits), 32, 32, 3), np.uint8)
        return Catalog(images, np.arange(len(splits)) % 10, range(10), splits=splits)


def generated(work: Work, side: int = 128) -> Source:
    count = work.clients * work.images
    return Phantom(8, count, HELD_OUT["phantom"], side) if work.is_paper else Noise(count)


def write_inputs(folder: Path, work: Work, source: Source) -> None:
    data = prepare(FederatedData(source, IID(1), val_fraction=0), 0)
    rng = np.random.default_rng(0)
    train, test = (rng.permutation(data.rows(split)) for split in ("train", "test"))
    rows = np.concatenate([train[:20_000], test[: HELD_OUT[work.data]]])
    np.save(folder / f"{work.data}-x.npy", data.cache.pixels[rows].squeeze())
    np.save(folder / f"{work.data}-y.npy", data.labels[rows])
    write_weights(folder, work, data.cache.shape, len(data.classes))


def write_weights(folder: Path, work: Work, shape: tuple[int, int, int], classes: int) -> None:
    model = model_of(work)
    model.build(shape, classes, seed=0)
    own = [tensor for key, tensor in model.state_dict().items() if "criterion" not in key]
    torch.save(own, work.initial_weights(folder))


if __name__ == "__main__":
    folder, cifar = map(Path, sys.argv[1:])
    real = ImageFolder(cifar) if (cifar / "train").is_dir() else CIFAR10(cifar)
    write_inputs(folder, WORKS["thesis"], real)
    write_weights(folder, WORKS["niid"], (3, 32, 32), 10)
    write_inputs(folder, WORKS["paper"], generated(WORKS["paper"]))
