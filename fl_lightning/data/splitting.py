"""Deciding which client and which split each image belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fl_lightning.data.catalog import Catalog
from fl_lightning.data.partitions import NOBODY, Natural, Partition
from fl_lightning.errors import InputError, listing, require
from fl_lightning.seeding import generator

DEFAULT_VAL_FRACTION = 0.2


@dataclass(frozen=True)
class Layout:
    """Each image's split and client. Test images and images left out belong to `NOBODY`."""

    splits: NDArray
    owners: NDArray
    client_names: list[str]
    notes: list[str]


def lay_out(
    catalog: Catalog,
    partition: Partition | Natural,
    val_fraction: float | None,
    test_fraction: float,
    seed: int,
    test_seed: int,
) -> Layout:
    """Deal whole groups, each counted under its highest grade; a lone image is its own group."""
    notes = []
    groups = _Groups(catalog)
    splits = groups.common(catalog.splits, "splits").astype("U5")
    if "test" not in splits:
        only_one_of_its_class = np.bincount(groups.labels)[groups.labels] == 1
        candidates = np.flatnonzero((splits == "train") & ~only_one_of_its_class)
        rng = generator(test_seed, "test split")
        held_out = _stratified(groups.labels, candidates, test_fraction, rng)
        require(len(held_out), "the source has no test split, and too few images to make one")
        splits[held_out] = "test"
        notes.append(
            f"The source has no test split, so a stratified {test_fraction:.0%} is held out "
            f"(data.test_seed {test_seed})"
        )
    dealt = np.flatnonzero(splits != "test")
    require("train" in splits, "the source has no training images")

    owners = np.full(len(splits), NOBODY)
    if isinstance(partition, Natural):
        require(catalog.sites, "the Natural partition needs data.source.client_column")
        sites = groups.common(catalog.sites, "clients", among=dealt)[dealt].tolist()
        client_names = sorted(set(sites), key=lambda name: (not name.isdecimal(), name.zfill(32)))
        number_of = {name: number for number, name in enumerate(client_names)}
        owners[dealt] = [number_of[site] for site in sites]
    else:
        owners[dealt] = _deal(partition, groups.labels[dealt], catalog, seed)
        client_names = [str(number) for number in range(partition.num_clients)]
        if catalog.sites:
            notes.append("The client column does not make the clients: use data.partition=Natural")

    if val_fraction is not None and "val" in splits:
        splits[splits == "val"] = "train"
        notes.append("data.val_fraction is set, so the source's validation split is drawn afresh")
    if "val" not in splits:
        fraction = DEFAULT_VAL_FRACTION if val_fraction is None else val_fraction
        _draw_validation(groups.labels, splits, owners, len(client_names), fraction, seed)
    return Layout(splits[groups.of_image], owners[groups.of_image], client_names, notes)


def members_by_client(owners: NDArray, num_clients: int) -> list[NDArray]:
    """The positions that each client owns, in ascending order."""
    order = np.argsort(owners, kind="stable")
    return np.split(order, np.searchsorted(owners[order], np.arange(num_clients)))[1:]


class _Groups:
    def __init__(self, catalog: Catalog) -> None:
        self.names = catalog.groups
        self.of_image = np.arange(len(catalog.labels))
        if catalog.groups:
            self.of_image = np.unique(catalog.groups, return_inverse=True)[1]
        self.labels = np.zeros(self.of_image.max() + 1, dtype=np.int64)
        np.maximum.at(self.labels, self.of_image, catalog.labels)

    def common(self, column: Sequence[str], what: str, among: NDArray | None = None) -> NDArray:
        """Each group's value in a column of the images, which must agree within the group."""
        values = np.asarray(column)
        common = np.empty(len(self.labels), dtype=values.dtype)
        common[self.of_image] = values
        divided = common[self.of_image] != values
        if among is not None:
            divided &= np.isin(self.of_image, among)
        if divided.any():
            names = sorted({self.names[image] for image in np.flatnonzero(divided).tolist()})
            raise InputError(f"these groups have images in two {what}: {listing(names, 10)}")
        return common


def _deal(partition: Partition, labels: NDArray, catalog: Catalog, run_seed: int) -> NDArray:
    count = partition.num_clients
    require(
        count <= len(labels),
        f"data.partition.num_clients is {count}, but there are only {len(labels)} "
        f"{'groups' if catalog.groups else 'images'} to deal",
    )
    rng = np.random.RandomState(run_seed if partition.seed is None else partition.seed)
    owners = np.asarray(partition.assign(labels, len(catalog.classes), rng))
    require(
        owners.shape == labels.shape and np.isin(owners, range(NOBODY, count)).all(),
        f"{type(partition).__name__}.assign must give each sample a client from -1 to {count - 1}",
    )
    return owners


def _draw_validation(
    labels: NDArray, splits: NDArray, owners: NDArray, count: int, fraction: float, seed: int
) -> None:
    for client, members in enumerate(members_by_client(owners, count)):
        splits[_stratified(labels, members, fraction, generator(seed, "validation", client))] = (
            "val"
        )
    # A class so rare that validation took all of it gets one sample back to learn from.
    owned = np.flatnonzero(owners != NOBODY)
    for label in np.setdiff1d(labels[owned], labels[owned[splits[owned] == "train"]]):
        splits[owned[labels[owned] == label][0]] = "train"


def _stratified(
    labels: NDArray, members: NDArray, fraction: float, rng: np.random.Generator
) -> NDArray:
    """A share of `members`, never all, taken at even steps through their list sorted by class.

    Rounding class by class would give a client with few samples per class nothing at all.
    """
    count = min(round(fraction * len(members)), len(members) - 1)
    if count <= 0:
        return members[:0]
    shuffled = rng.permutation(members)
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    return by_class[(np.arange(count) * len(members) + rng.integers(len(members))) // count]
