"""Labelled images from elsewhere, read as a trained model needs them."""

import hashlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch

from fl_lightning._base.configurable import parameters_of
from fl_lightning.data.augmentation import Augmentation
from fl_lightning.data.cache import ImageCache, open_cache
from fl_lightning.data.catalog import Catalog, without_unreadable
from fl_lightning.data.decoding import Preprocessing
from fl_lightning.data.hints.groups import RISK
from fl_lightning.data.images import as_images
from fl_lightning.data.labels import NOT_LISTED, NUMBER, Classes
from fl_lightning.data.problems import in_brief
from fl_lightning.data.samples import Feed, Samples
from fl_lightning.data.sources.folder import ImageFolder
from fl_lightning.data.sources.table import ImageTable
from fl_lightning.data.survey import ImageSettings
from fl_lightning.errors import InputError, listing, require
from fl_lightning.inference.image_notes import image_notes

NOT_THE_SOURCES = ("images", "classes", "skip_bad")


@dataclass(frozen=True)
class Cohort:
    """A table or a folder, with the arguments of `FederatedTrainer.test` for reading it."""

    LISTS: ClassVar = ("classes", "columns", "label_columns", "ignore_labels")

    images: Path
    image_column: str = "image"
    label_column: str = "label"
    group_column: str | None = None
    client_column: str | None = None
    classes: Classes | None = None
    root: Path | None = None
    sheet: str | None = None
    encoding: str | None = None
    columns: list[str] | None = None
    label_columns: Classes | None = None
    group_pattern: str | None = None
    ignore_labels: Classes | None = None
    skip_bad: bool = False

    def chosen(self) -> dict[str, Any]:
        """The settings that are not at their defaults."""
        values = asdict(self)
        return {
            one.name: values[one.name] for one in fields(self) if values[one.name] != one.default
        }

    def source(self, classes: list[str]) -> ImageFolder | ImageTable:
        """`classes` are the model's."""
        require(self.images.exists(), f"images: there is no file or folder {self.images}")
        labels = self.classes or self.label_columns or [*classes]
        require(
            len(labels) == len(classes),
            f"{'classes' if self.classes else 'label_columns'} must give the cohort's label for "
            f"each of the model's {listing(classes, 20)}",
        )
        names = [*map(str, labels)]
        require(
            names == classes or {*names} != {*classes} or all(map(NUMBER.fullmatch, names)),
            f"classes would score the images of {listing(names)} as {listing(classes)}, so leave "
            "it out. The positive class is set in training, by the order of the classes",
        )
        given = {name: one for name, one in self.chosen().items() if name not in NOT_THE_SOURCES}
        if not self.images.is_dir():
            return ImageTable(self.images, labels, split_column="", **given)
        unused = [name for name in given if name not in parameters_of(ImageFolder)]
        require(not unused, f"{listing(unused)} is for a table, but {self.images} is a folder")
        return ImageFolder(self.images, labels, **given)

    def read(self, classes: list[str], preprocessing: Preprocessing, cache_dir: Path) -> "Decoded":
        try:
            source = self.source(classes)
            catalog = source.read()
            key = hashlib.sha256(ascii((self.chosen(), preprocessing)).encode()).hexdigest()
            images = as_images(catalog.images)
            cache = open_cache(images, cache_dir, ImageSettings(), preprocessing, key)
            files = [
                Path(one)
                for at, one in enumerate(cast(Any, catalog.images))
                if at not in cache.unreadable
            ]
            catalog = without_unreadable(catalog, cache.unreadable, cache.path)
            require(
                self.skip_bad or not catalog.problems,
                f"{self.images} has {in_brief(catalog.problems)}"
                + ". To score the others, set skip_bad=true" * (not _has_unknown(catalog.problems)),
            )
        except InputError as error:
            remedy = (
                f". The model's classes are {listing(classes, 20)}: give the cohort's label for "
                "each in classes, and list any others in ignore_labels"
            ) * _has_unknown([str(error)])
            raise InputError(_in_its_terms(str(error)) + remedy) from error
        return Decoded(source, catalog, cache, files, classes)


@dataclass(frozen=True)
class Decoded:
    """`classes` are the model's."""

    source: ImageFolder | ImageTable
    catalog: Catalog
    cache: ImageCache
    files: list[Path]
    classes: list[str]

    def notes(self) -> list[str]:
        catalog = self.catalog
        notes = [note.replace(RISK, "the intervals will be too narrow") for note in catalog.notes]
        if list(catalog.classes) != self.classes:
            pairs = zip(catalog.classes, self.classes, strict=True)
            notes.append(f"Its labels are read as: {listing([*map(' -> '.join, pairs)], 20)}")
        doubts = [*image_notes(self.cache, catalog.names, self.files)]
        copies = [" = ".join(catalog.names[row] for row in one) for one in self.cache.identical]
        if copies:
            doubts.append(f"Images with the same pixels all count: {listing(copies, 5, '; ')}")
        notes += [f"Warning: {doubt}" for doubt in doubts]
        if catalog.problems:
            notes.append(f"Left out for {in_brief(catalog.problems)}")
        return [*map(_in_its_terms, notes)]

    @property
    def sha256(self) -> str:
        catalog = self.catalog
        columns = np.asarray(catalog.labels).tolist(), catalog.names, catalog.groups, catalog.sites
        return hashlib.sha256(ascii((self.cache.sha256, columns)).encode()).hexdigest()

    def samples(self, batch_size: int, device: torch.device) -> Samples:
        labels, count = np.asarray(self.catalog.labels), len(self.catalog.classes)
        feed = Feed(self.cache, labels, count, batch_size, Augmentation(), device)
        return Samples(feed, np.arange(len(labels)))


def _has_unknown(problems: list[str]) -> bool:
    return any(NOT_LISTED in problem for problem in problems)


def _in_its_terms(message: str) -> str:
    """A source names its settings as `fit` has them."""
    return message.replace("data.source.path", "images").replace("data.source.", "")
