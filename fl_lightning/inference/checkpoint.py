"""From a checkpoint back to its model and its data settings."""

import textwrap
from pathlib import Path
from typing import Any, TypeVar, cast

from jsonargparse import ArgumentError

from fl_lightning._base.spelling import id_key
from fl_lightning.errors import InputError, listing, require
from fl_lightning.experiment.describing import client_class
from fl_lightning.experiment.metric_config import with_importable_metrics
from fl_lightning.experiment.parser import TextParser
from fl_lightning.federation.checkpoints import Checkpoint, load_checkpoint
from fl_lightning.federation.soundness import selected_checkpoint
from fl_lightning.models.schedules import needs_python
from fl_lightning.tracking.folder import personal_checkpoint

Section = TypeVar("Section")


def load_model_checkpoint(path: Path, client: str | int | None = None) -> Checkpoint:
    """`path` may also be a run folder. The result also says in which `folder` it lies."""
    file = path / "best.ckpt" if path.is_dir() else path
    is_selected = file.name == "best.ckpt" and file.exists() and file.with_name("run.json").exists()
    checkpoint = selected_checkpoint(file.parent) if is_selected else load_checkpoint(file)
    stage = checkpoint["stage"]
    require(stage == "main", f"{path} belongs to the {stage} stage, and holds no classifier")
    if not checkpoint["personal_only"]:
        require(client is None, f"{path} holds one model, so there is no client to choose")
        return _usable(checkpoint, file)
    clients = {id_key(name): number for name, number in checkpoint["clients"].items()}
    require(
        client is not None and id_key(str(client)) in clients,
        f"{path} has a model for each client, and no global one: "
        f"set client to one of {listing([*checkpoint['clients']], 20)}",
    )
    own = personal_checkpoint(file.parent, clients[id_key(str(client))])
    require(own.exists(), f"{own} is missing. It is written when the run finishes")
    return _usable(load_checkpoint(own), own)


def _usable(checkpoint: Checkpoint, file: Path) -> Checkpoint:
    config = with_importable_metrics(checkpoint["config"])
    return checkpoint | {"folder": file.parent, "config": without_python_scheduler(config)}


def without_python_scheduler(config: dict[str, Any]) -> dict[str, Any]:
    """A trained model has no use for one that the parser could not make."""
    model = config["model"]
    settings = model.get("init_args", model)
    if not (isinstance(entry := settings.get("lr_scheduler"), dict) and needs_python(entry)):
        return config
    settings = settings | {"lr_scheduler": None}
    return config | {"model": model | {"init_args": settings} if "init_args" in model else settings}


def eval_batch_size(checkpoint: Checkpoint) -> int:
    data = checkpoint["config"]["data"]
    return data.get("eval_batch_size") or data["batch_size"]


def rebuild(cls: type[Section], checkpoint: Checkpoint, section: str) -> Section:
    settings = checkpoint["config"][section]
    if "class_path" in settings:
        cls, settings = cast(Any, client_class(settings["class_path"])), settings["init_args"]
    parser = TextParser(exit_on_error=False)
    parser.add_class_arguments(cls, section, fail_untyped=False)
    try:
        return parser.instantiate(parser.parse_object({section: settings}))[section]
    except (ArgumentError, TypeError, ValueError) as error:
        cause = textwrap.shorten(str(error), 200)
        raise InputError(
            f"cannot rebuild the checkpoint's {section} ({cause}): pass it yourself"
        ) from error
