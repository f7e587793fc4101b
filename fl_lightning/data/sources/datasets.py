"""The user's own torch Datasets as a source."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray
from torch.utils.data import Dataset, IterableDataset

from fl_lightning._base.console import with_progress
from fl_lightning._base.limits import MAX_IMAGES
from fl_lightning.data.catalog import SPLITS, Catalog, Source
from fl_lightning.data.decoding import Header, Preprocessing, UnreadableError, Window
from fl_lightning.data.decoding.pixels import Scan, conform
from fl_lightning.data.entries import Entry, Written, is_written, stand_in
from fl_lightning.data.images import Images, Pass
from fl_lightning.data.labels import Classes
from fl_lightning.data.problems import unreadable
from fl_lightning.data.sources.class_names import rank_dataset_labels
from fl_lightning.data.sources.items import image_and_label, label_of, origin_of, pixels_of
from fl_lightning.errors import InputError, first_line, listing, require

# So that most random transforms are found before the whole set has been read.
ITEMS_READ_TWICE = 16
DEPTHS = {"uint8": "8-bit", "uint16": "16-bit", "float32": "floating-point"}

if TYPE_CHECKING:
    Given = Dataset[Any] | Sequence[Any] | Mapping[Any, Any] | str
else:
    Given = Written


class Datasets(Source):
    """Your own torch Datasets: one for each split, or one for each split and site.

    An item is `(image, label)` or a dict. The image is a tensor, a PIL image or a NumPy array, grey
    or in colour, of uint8, uint16, or floats in [0, 1]. The items are read once for each run, and
    training takes them from the cache. So a Dataset that has random transforms, or that normalises
    its images, is refused: use `Transforms`, and the model's `mean` and `std`.

    Args:
        train: A Dataset, or a dict or list with one for each site. A config names a Dataset's
            class, or a function that returns one, by `class_path` and `init_args`.
        val: The same for validation. By default a share of each client's images.
        test: The same for testing. By default a share of `train`.
        classes: The labels, from the lowest grade to the highest, or names for the labels 0, 1, 2…
        image_key: Where an item that is a dict has its image.
        label_key: Where it has its label.

    Examples:
        >>> import torch
        >>> from torch.utils.data import TensorDataset
        >>> from fl_lightning import FederatedData
        >>> from fl_lightning.data import Datasets, Natural
        >>> oslo = TensorDataset(torch.rand(30, 1, 8, 8), torch.arange(30) % 3)
        >>> rome = TensorDataset(torch.rand(20, 1, 8, 8), torch.arange(20) % 2)
        >>> source = Datasets({"Oslo": oslo, "Rome": rome}, classes=["none", "mild", "severe"])
        >>> data = FederatedData(source, Natural())
        >>> catalog = source.read()
        >>> catalog.names[-1], catalog.classes[catalog.labels[-1]]
        ('train/Rome/19', 'mild')
    """

    def __init__(
        self,
        train: Given,
        val: Given | None = None,
        test: Given | None = None,
        classes: Classes | None = None,
        image_key: str = "image",
        label_key: str = "label",
    ) -> None:
        require(train is not None, "data.source.train needs a Dataset")
        self.train = stand_in(self, "train", train, _entries("train", train))
        self.val = stand_in(self, "val", val, _entries("val", val))
        self.test = stand_in(self, "test", test, _entries("test", test))
        self.classes = classes
        self.image_key = image_key
        self.label_key = label_key
        strangers = [
            site for site in _by_site(self.val) if site and site not in _by_site(self.train)
        ]
        require(
            not strangers,
            f"data.source.val has the sites {listing(strangers)}, which data.source.train lacks",
        )

    def read(self) -> Catalog:
        parts = [
            _Part(split, site, _usable(split, entry.built()), self.image_key, self.label_key)
            for split in SPLITS
            for site, entry in _by_site(_entries(split, getattr(self, split))).items()
        ]
        items, problems = _read_all(parts)
        origins = [origin_of(item.part.dataset, item.position) for item in items]
        labels, ranking = rank_dataset_labels([item.label for item in items], origins, self.classes)
        kept, ranks = [], []
        for item, label in zip(items, labels, strict=True):
            if label in ranking.ranks:
                kept.append(item)
                ranks.append(ranking.ranks[label])
            else:
                problems.append(f"{item.name}: {ranking.refused[label]}")
        return Catalog(
            _ItemImages(kept),
            ranks,
            ranking.classes,
            [item.name for item in kept],
            [item.part.split for item in kept],
            sites=[item.part.site for item in kept] if any(part.site for part in parts) else (),
            ordered=ranking.ordered,
            notes=ranking.notes,
            problems=problems,
        )


@dataclass(frozen=True)
class _Part:
    """The Dataset of one split and site."""

    split: str
    site: str
    dataset: Any
    image_key: str
    label_key: str

    def name(self, index: int) -> str:
        return "/".join(filter(None, (self.split, self.site, str(index))))

    def read(self, index: int) -> tuple[NDArray, str]:
        try:
            item = self.dataset[index]
        # It is the user's code, and may raise anything.
        except Exception as error:
            raise UnreadableError(f"{type(error).__name__}: {first_line(error)}") from error
        try:
            image, label = image_and_label(item, self.image_key, self.label_key)
            return pixels_of(image), label_of(label)
        except InputError as error:
            raise InputError(
                f"cannot use the Dataset's item {self.name(index)}: {error}"
            ) from error


class _Item(NamedTuple):
    """What the first reading found. The pixels are not kept, since they may not fit in memory."""

    part: _Part
    position: int
    label: str
    header: Header
    digest: bytes

    @property
    def name(self) -> str:
        return self.part.name(self.position)

    def read_again(self) -> NDArray:
        """The cache would freeze one draw, and every epoch would get that."""
        try:
            pixels, label = self.part.read(self.position)
        except UnreadableError as error:
            raise InputError(
                f"cannot read the Dataset's item {self.name} again: {error}"
            ) from error
        require(
            (label, _digest(pixels)) == (self.label, self.digest),
            f"the Dataset's item {self.name} changes from one reading to the next: move its "
            "random transforms to data.augmentation, as Transforms",
        )
        return pixels


class _ItemImages(Images):
    def __init__(self, items: list[_Item]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def version(self) -> str:
        """Nothing but its pixels shows whether a Dataset has changed."""
        return hashlib.sha256(b"".join(item.digest for item in self._items)).hexdigest()

    def open(self, window: Window | None, as_first_release: bool) -> Pass:
        def decode(preprocessing: Preprocessing) -> Iterator[NDArray]:
            return (conform(Scan(item.read_again()), preprocessing) for item in self._items)

        return Pass([item.header for item in self._items], decode)


def _read_all(parts: list[_Part]) -> tuple[list[_Item], list[str]]:
    """The items that can be read, and what is wrong with the others."""
    total = sum(len(part.dataset) for part in parts)
    require(
        total <= MAX_IMAGES, f"the Datasets' {total:,} items exceed the limit of {MAX_IMAGES:,}"
    )
    places = ((part, index) for part in parts for index in range(len(part.dataset)))
    items, problems = [], []
    shared = cache(lambda header: header)
    for part, index in with_progress(places, total, f"Reading {total:,} items", announce=False):
        try:
            pixels, label = part.read(index)
        except UnreadableError as error:
            problems.append(unreadable("", part.name(index), str(error)))
            continue
        kind = f"array, {DEPTHS[pixels.dtype.name]} {'grey' if pixels.shape[2] == 1 else 'colour'}"
        items.append(_Item(part, index, label, shared(Scan(pixels).header(kind)), _digest(pixels)))
        if index < ITEMS_READ_TWICE:
            items[-1].read_again()
    return items, problems


def _digest(pixels: NDArray) -> bytes:
    return hashlib.sha256(f"{pixels.dtype}{pixels.shape}".encode() + pixels.tobytes()).digest()


def _entries(split: str, given: Any) -> Entry | dict[str, Entry] | None:
    if given is None:
        return None
    if isinstance(given, list | tuple) and all(
        isinstance(one, Dataset) or is_written(one) for one in given
    ):
        given = dict(enumerate(given))
    if not isinstance(given, Mapping) or is_written(given):
        return _entry(split, given)
    require(given, f"data.source.{split} is empty")
    return {str(site): _entry(f"{split}.{site}", one) for site, one in given.items()}


def _entry(setting: str, given: Any) -> Entry:
    if isinstance(given, Entry):
        return given
    require(
        is_written(given) or not isinstance(given, dict),
        f"data.source.{setting} needs a class_path: give a site's entry whole",
    )
    dataset = given if is_written(given) else _usable(setting, given)
    return Entry(f"data.source.{setting}", dataset, _length)


def _length(dataset: Any) -> dict[str, int]:
    return {"length": len(dataset)}


def _by_site(entries: Entry | dict[str, Entry] | None) -> dict[str, Entry]:
    return {"": entries} if isinstance(entries, Entry) else entries or {}


def _usable(setting: str, dataset: Any) -> Any:
    require(
        hasattr(dataset, "__len__")
        and hasattr(dataset, "__getitem__")
        and not isinstance(dataset, IterableDataset | dict),
        f"data.source.{setting} is a {type(dataset).__name__}: give a Dataset with __len__ and "
        "__getitem__, or the class_path of one",
    )
    require(len(dataset), f"data.source.{setting} is empty")
    return dataset
