"""The options of training, as the contract runs them on CPUs and on GPUs. Several share a run."""

from functools import partial
from pathlib import Path

import pytest
import torch
from hub_models import save_timm, save_transformer
from method_cases import made
from modules import Busy, Noise, seeded
from support import fit, tiny_data, tiny_model
from torch.optim import lr_scheduler
from torch.utils.data import TensorDataset
from torchmetrics import AUROC
from torchvision.transforms import v2

from fl_lightning import Client
from fl_lightning.callbacks import CLIMB, MOON, FedFed, FedProx
from fl_lightning.data import LongTail, Natural, ScannerShift
from fl_lightning.models import Focal, Timm, Transformers

CLIPPED = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 2}


def own_module():
    callbacks = [Noise(), *made("FedLC+MOON+FedSAM")]
    model = seeded(Busy, dropout=0.2)
    return {"model": model, "callbacks": callbacks, "monitor": "val_loss", **CLIPPED}


def recipe():
    model = tiny_model(
        lr_scheduler=partial(lr_scheduler.CosineAnnealingLR, T_max=3),
        warmup_rounds=1,
        head_lr=0.01,
        class_weights="balanced",
        metrics={"auroc": AUROC("multiclass", num_classes=5)},
    )
    steps = {"local_steps": 3, "keep_optimizer_state": True, "gradient_clip_algorithm": "value"}
    return {"model": model, "monitor": "val/auroc", **steps, **CLIPPED}


def own_data():
    noise = torch.Generator().manual_seed(0)
    sites = {
        name: TensorDataset(torch.rand(size, 1, 12, 12, generator=noise), torch.arange(size) % 5)
        for name, size in zip("abcd", (20, 30, 40, 25), strict=True)
    }
    data = tiny_data(
        source=sites,
        partition=Natural(),
        augmentation=v2.RandomRotation(10),
        sampling="balanced",
        shift=ScannerShift(0.5),
    )
    return {"model": tiny_model(head=Focal()), "data": data}


def scanners():
    return {"data": tiny_data(shift=ScannerShift())}


def as_their_authors():
    """CLIMB's period spans the resume, and FedFed finds tiny, skewed and other clients."""
    callbacks = [
        MOON(projection_size=None, batch_statistics=True),
        CLIMB(lr=1.0, period=3, measure_before=True),
        FedFed(rounds=2, warm_up=True, adaptive_weights=True),
        FedProx(adaptive=True, mu_step=0.5),
    ]
    data = tiny_data(partition=LongTail(10, 0.3, num_clients=5, seed=9))
    return {"model": tiny_model(projection_size=6), "data": data, "callbacks": callbacks}


def warm_start():
    pytest.importorskip("peft")
    fit("first", tiny_model(norm="group"), seed=1, rounds=1)
    settings = {"norm": "group", "lora_rank": 2, "freeze": ["head.linear.bias"]}
    return {"model": tiny_model(init_from="first", **settings), "logger": True}


def timm():
    pytest.importorskip("timm")
    if not Path("tm").exists():
        save_timm()
    return {"model": Client(Timm("tm"), freeze=["backbone.layers.bn1."])}


def transformers():
    pytest.importorskip("transformers")
    if not Path("hf").exists():
        save_transformer()
    return {"model": Client(Transformers("hf"), lora_rank=2)}


def compiled():
    return {"callbacks": made("FedProx"), "compile": True}


OPTIONS = [own_module, recipe, own_data, warm_start, timm, transformers, scanners, as_their_authors]
OPTIONS += [compiled]
