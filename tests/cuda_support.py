"""Small runs on CUDA."""

import os
from functools import partial
from pathlib import Path

import pytest
from support import fit, tiny_data

from fl_lightning.data import Phantom

PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]
# Each is the trainer's settings. gloo has none, so that the tests hold it to being the default.
BACKENDS = [
    pytest.param({}, id="gloo"),
    pytest.param({"process_group_backend": "nccl"}, id="nccl", marks=pytest.mark.gpu(count=2)),
]

small_data = partial(tiny_data, source=Phantom(train_size=48, test_size=10, side=12))


def on_cuda(run_dir="run", model=None, data=None, **settings):
    return fit(run_dir, model, data or small_data(), **{"accelerator": "cuda"} | settings)


def driver_says(monkeypatch, *states):
    """Gives the pretend GPUs an nvidia-smi, which tells each one's mode and free mebibytes."""
    lines = "".join(f"GPU-0-{number}, {state}\n" for number, state in enumerate(states))
    Path("nvidia-smi").write_text(f"#!/bin/sh\nprintf '{lines}'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)


def as_options(settings):
    return [f"--trainer.{key}={value}" for key, value in settings.items()]
