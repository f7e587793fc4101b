"""Using a checkpoint: scoring it on a split, and predicting new images."""

import tempfile
from copy import copy
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from jsonargparse import ArgumentError, ArgumentParser

from fl_lightning.client import Client
from fl_lightning.configurable import class_path
from fl_lightning.console import say
from fl_lightning.data.augmentation import Augmentation
from fl_lightning.data.cache import open_cache
from fl_lightning.data.delimited import read_rows
from fl_lightning.data.finding import files_under, is_image
from fl_lightning.data.images import FileImages
from fl_lightning.data.module import FederatedData, prepare
from fl_lightning.data.samples import Feed, Samples
from fl_lightning.data.sources.table import find_images
from fl_lightning.errors import InputError, first_line, require
from fl_lightning.evaluation import evaluate
from fl_lightning.runtime.checkpoints import Checkpoint, load_checkpoint
from fl_lightning.runtime.weights import load_state, make_resident
from fl_lightning.runtime.workers import Workers
from fl_lightning.tracking.tables import Table, prediction_table

Section = TypeVar("Section")


def load_model_checkpoint(path: Path) -> Checkpoint:
    """`path` may also be a run folder."""
    checkpoint = load_checkpoint(path / "best.ckpt" if path.is_dir() else path)
    stage = checkpoint["stage"]
    require(stage == "main", f"{path} belongs to the {stage} stage, and holds no classifier")
    return checkpoint


def score(
    checkpoint: Checkpoint,
    model: Client | None,
    data: FederatedData | None,
    split: str,
    workers: Workers,
) -> dict[str, Any]:
    data = copy(data or _rebuild(FederatedData, checkpoint, "data"))
    channels, height, width = checkpoint["image_shape"]
    data.channels, data.image_size = channels, (height, width)
    prepared = prepare(data, checkpoint["config"]["seed_everything"])
    require(
        prepared.classes == checkpoint["classes"],
        f"the data has the classes {prepared.classes}, but the checkpoint {checkpoint['classes']}: "
        "set data.source.classes",
    )
    if prepared.sha256 != checkpoint["data_sha256"]:
        say("\n".join(["This is not the data, or the split, of the run:", *prepared.summary()]))
    samples = prepared.samples(split, workers.device)
    require(len(samples), f"the data has no {split} images")
    return evaluate(_trained(checkpoint, model, workers), samples, workers).report()


def predict(
    checkpoint: Checkpoint,
    model: Client | None,
    images: Path,
    image_column: str,
    root: Path | None,
    workers: Workers,
) -> Table:
    names, files = _list_images(images, image_column, root)
    model = _trained(checkpoint, model, workers)
    classes, (channels, height, width) = checkpoint["classes"], checkpoint["image_shape"]
    with tempfile.TemporaryDirectory(prefix="fl-lightning-") as folder:
        cache = open_cache(FileImages(files), Path(folder), (height, width), channels)
        unknown = np.zeros(len(files), dtype=np.int64)
        batch_size = checkpoint["config"]["data"]["batch_size"]
        feed = Feed(cache, unknown, len(classes), batch_size, Augmentation(), workers.device)
        evaluation = evaluate(model, Samples(feed, np.arange(len(files))), workers)
    return prediction_table(evaluation, names, classes, labelled=False)


def _list_images(images: Path, column: str, root: Path | None) -> tuple[list[str], list[Path]]:
    require(images.exists(), f"images: there is no file or folder {images}")
    if images.is_dir():
        files = list(filter(is_image, files_under(images)))
        require(files, f"there are no images under {images}")
        return [file.relative_to(images).as_posix() for file in files], files
    if is_image(images):
        return [images.name], [images]
    rows = read_rows(images, [column])
    files = find_images(images, rows, column, root or images.parent, [])
    return [row.cells[column] for row in rows], files


def _trained(checkpoint: Checkpoint, model: Client | None, workers: Workers) -> Client:
    if model is None:
        model = _rebuild(Client, checkpoint, "model")
    # A subclass may compute something else from the same weights, and no config describes it.
    require(
        type(model) is not Client or checkpoint["model_class"] == class_path(Client),
        f"the checkpoint's model is a {checkpoint['model_class']}: pass one as model=, in Python",
    )
    model.build(tuple(checkpoint["image_shape"]), len(checkpoint["classes"]), 0, pretrained=False)
    state = checkpoint["state_dict"]
    load_state(model, {name: state[name] for name in state if not name.startswith("additions.")})
    make_resident(model, workers.device)
    return model


def _rebuild(cls: type[Section], checkpoint: Checkpoint, section: str) -> Section:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(cls, section, fail_untyped=False)
    try:
        return parser.instantiate(parser.parse_object({section: checkpoint["config"][section]}))[
            section
        ]
    except (ArgumentError, TypeError, ValueError) as error:
        raise InputError(
            f"cannot rebuild the checkpoint's {section} ({first_line(error)}): pass it yourself"
        ) from error
