"""The `predict` command."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fl_lightning._base.calibration import Calibration
from fl_lightning._base.console import say
from fl_lightning.client import Client
from fl_lightning.data.augmentation import Augmentation
from fl_lightning.data.cache import open_cache
from fl_lightning.data.decoding import Preprocessing, is_image
from fl_lightning.data.finding import files_under
from fl_lightning.data.images import FileImages
from fl_lightning.data.problems import in_brief, unreadable
from fl_lightning.data.samples import Feed, Samples
from fl_lightning.data.survey import ImageSettings
from fl_lightning.data.tables.listed import Problems, described, find_images
from fl_lightning.data.tables.rows import read_table
from fl_lightning.errors import require
from fl_lightning.evaluation.scoring import evaluate
from fl_lightning.federation.checkpoints import Checkpoint
from fl_lightning.federation.global_model import make_resident
from fl_lightning.inference.checkpoint import eval_batch_size
from fl_lightning.inference.image_notes import image_notes
from fl_lightning.runtime.hardware import Hardware
from fl_lightning.runtime.workers import Workers
from fl_lightning.tracking.tables import Table, prediction_table, write_csv


@dataclass(frozen=True)
class NewImages:
    """A folder, a table or one image. The other fields say how to read a table."""

    path: Path
    column: str
    root: Path | None
    sheet: str | None
    encoding: str | None
    columns: list[str] | None


def predict_images(
    checkpoint: Checkpoint,
    model: Client,
    images: NewImages,
    output: Path | None,
    overwrite: bool,
    skip_bad: bool,
    hardware: Hardware,
    calibration: Calibration | None,
) -> Table:
    require(
        overwrite or output is None or not output.exists(),
        f"{output} exists: choose another output, or set overwrite=true",
    )
    found, problems = _list_images(images)
    with hardware.applied():
        worker = hardware.one_worker()
        make_resident(model, worker.device)
        table = _grade(checkpoint, model, found, problems, skip_bad, worker, calibration)
    if output:
        write_csv(output, table)
        say(f"Predictions for {len(table):,} images are in {output}")
    return table


def _list_images(new: NewImages) -> tuple[list[tuple[str, str, Path]], list[str]]:
    """Each image's place in a table, name and file, and the problems of those without a file."""
    images, column = new.path, new.column
    require(images.exists(), f"images: there is no file or folder {images}")
    if images.is_dir():
        files = list(filter(is_image, files_under(images)))
        require(files, f"there are no images under {images}")
        return [("", file.relative_to(images).as_posix(), file) for file in files], []
    if is_image(images):
        return [("", images.name, images)], []
    rows = read_table(images, [column], (), new.sheet, new.encoding, new.columns).rows
    problems: Problems = {}
    found = find_images(rows, column, new.root or images.parent, problems)
    return [
        (f"row {row.number}", row.cells[column], found[row.number])
        for row in rows
        if row.number in found
    ], described(problems)


def _grade(
    checkpoint: Checkpoint,
    model: Client,
    images: list[tuple[str, str, Path]],
    problems: list[str],
    skip_bad: bool,
    workers: Workers,
    calibration: Calibration | None,
) -> Table:
    classes, preprocessing = (
        checkpoint["classes"],
        Preprocessing.restore(checkpoint["preprocessing"]),
    )
    with tempfile.TemporaryDirectory(prefix="fl-lightning-") as folder:
        files = FileImages([file for _, _, file in images])
        cache = open_cache(files, Path(folder), ImageSettings(), preprocessing)
        problems = problems + [
            unreadable(*images[at][:2], fault) for at, fault in cache.unreadable.items()
        ]
        if problems:
            require(
                skip_bad and cache.count,
                f"the images have {in_brief(problems)}"
                + ". To grade the others, set skip_bad=true" * bool(cache.count),
            )
            say(f"Left out for {in_brief(problems)}")
        read = [image for at, image in enumerate(images) if at not in cache.unreadable]
        names = [name for _, name, _ in read]
        for note in image_notes(cache, names, [file for *_, file in read]):
            say(note)
        unknown = np.zeros(cache.count, dtype=np.int64)
        batch_size = eval_batch_size(checkpoint)
        feed = Feed(cache, unknown, len(classes), batch_size, Augmentation(), workers.device)
        evaluation = evaluate(model, Samples(feed, np.arange(cache.count)), workers)
    columns = calibration.columns(evaluation.probabilities, classes) if calibration else {}
    return prediction_table(evaluation, names, classes, columns, labelled=False)
