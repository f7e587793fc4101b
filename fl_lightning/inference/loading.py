"""`Client.load_from_checkpoint`, for a run's checkpoints and for those of Lightning's Trainer."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fl_lightning._base.configurable import class_path, given_arguments
from fl_lightning._base.files import absolute
from fl_lightning._base.storage import load_tensors
from fl_lightning.client import Client
from fl_lightning.data.module import FederatedData
from fl_lightning.errors import InputError, require
from fl_lightning.experiment.describing import describe_model
from fl_lightning.experiment.traces import process_kept
from fl_lightning.inference.checkpoint import (
    load_model_checkpoint,
    rebuild,
    without_python_scheduler,
)
from fl_lightning.inference.rebuilding import load_into

HEADER = "fl_lightning"


def add_header(checkpoint: dict[str, Any], model: Client, data: FederatedData) -> None:
    """To a checkpoint of Lightning's, what it takes to build the model again."""
    checkpoint[HEADER] = {
        "model_class": class_path(type(model)),
        "config": without_python_scheduler(
            {"model": describe_model(model), "seed_everything": data.seed}
        ),
        "classes": data.classes,
        "preprocessing": {"shape": data.image_shape},
    }


def is_ours(path: object) -> bool:
    """Whether it names a run, a run's checkpoint, or one with our header."""
    if not isinstance(path, str | Path):
        return False
    with suppress(InputError):
        return absolute(path).is_dir() or not {HEADER, "stage"}.isdisjoint(
            load_tensors(absolute(path))
        )
    return False


def load_client(cls: type[Client], path: Path, settings: dict[str, Any]) -> Client:
    checkpoint = load_tensors(path) if path.is_file() else {}
    is_lightnings = HEADER in checkpoint
    checkpoint = checkpoint[HEADER] | checkpoint if is_lightnings else load_model_checkpoint(path)
    stored = None
    with suppress(*[InputError] * bool(settings)):
        stored = rebuild(Client, checkpoint, "model")
    require(
        stored is None or isinstance(stored, Client),
        f"{path} holds a {checkpoint['model_class']}: call that class's load_from_checkpoint",
    )
    if stored is None or settings or not isinstance(stored, cls):
        stored = cls(**(given_arguments(stored) if stored else {}) | settings)
    # Outside a command's trace, so that the model's next fit starts from these weights.
    with process_kept():
        load_into(stored, checkpoint, is_checked=is_lightnings)
    return stored.train()
