"""Writes the images and the initial weights that all contenders read.

python benchmarks/speed/prepare.py FOLDER CIFAR
"""

import sys
from pathlib import Path

import numpy as np
import torch
from with_ours import model_of
from work import HELD_OUT, WORKS

from fl_lightning import FederatedData
from fl_lightning.data import CIFAR10, IID, ImageFolder, Phantom
from fl_lightning.data.module import prepare

if __name__ == "__main__":
    folder, cifar = map(Path, sys.argv[1:])
    sources = {
        "thesis": ImageFolder(cifar) if (cifar / "train").is_dir() else CIFAR10(cifar),
        "paper": Phantom(8, 1600, HELD_OUT["phantom"], side=128),
    }
    for name, source in sources.items():
        work = WORKS[name]
        data = prepare(FederatedData(source, IID(1), val_fraction=0), 0)
        rng = np.random.default_rng(0)
        train, test = (rng.permutation(data.rows(split)) for split in ("train", "test"))
        rows = np.concatenate([train[:20_000], test[: HELD_OUT[work.data]]])
        np.save(folder / f"{work.data}-x.npy", data.cache.pixels[rows].squeeze())
        np.save(folder / f"{work.data}-y.npy", data.labels[rows])
        model = model_of(work)
        model.build(data.cache.shape, len(data.classes), seed=0)
        own = [tensor for key, tensor in model.state_dict().items() if "criterion" not in key]
        torch.save(own, folder / f"{work.data}-initial.pt")
