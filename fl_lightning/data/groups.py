"""Keeping the images of one group, such as a patient, together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fl_lightning.data.catalog import SPLITS, Catalog
from fl_lightning.errors import InputError


class Groups:
    """The groups of the `used` images.

    Attributes:
        first: Each group's first image.
        labels: Each group's highest grade.
    """

    def __init__(self, catalog: Catalog, used: NDArray) -> None:
        self._used, self._images = used, len(catalog.labels)
        self._of_image = np.arange(len(used))
        if catalog.groups:
            self._of_image = numbered([catalog.groups[image] for image in used.tolist()])
        self.first = used[np.unique(self._of_image, return_index=True)[1]]
        self.labels = np.zeros(len(self.first), dtype=np.int64)
        np.maximum.at(self.labels, self._of_image, np.asarray(catalog.labels)[used])

    def spread(self, values: NDArray, for_unused: object) -> NDArray:
        """From a value for each group to one for each image."""
        spread = np.full(self._images, for_unused, dtype=values.dtype)
        spread[self._used] = values[self._of_image]
        return spread


def numbered(names: Sequence[str]) -> NDArray:
    """Each name's place in their sorted set. NumPy would pad every name to the longest."""
    number_of = {name: number for number, name in enumerate(sorted(set(names)))}
    return np.array([number_of[name] for name in names], dtype=np.int64)


def require_several_groups(catalog: Catalog) -> None:
    if len(set(catalog.groups)) == 1:
        raise InputError(
            f"there is one group, {catalog.groups[0]!r}, for all {len(catalog.groups):,} images, "
            "and a group stays in one split: data.source.group_column or group_pattern must tell "
            "the patients apart"
        )


def find_leaks(catalog: Catalog, splits: NDArray, by_site: bool) -> dict[int, str]:
    """The images that would put a group in two splits or two clients, each with its problem.

    A group stays in the last of its splits, so that the test set is whole, and at its first site.
    """
    if not catalog.groups:
        return {}
    home_of: dict[str, int] = {}
    leaks = {}
    for split in reversed(SPLITS):
        for image in np.flatnonzero(splits == split).tolist():
            home = home_of.setdefault(catalog.groups[image], image)
            if splits[home] != split:
                fault = f"two splits: {split} here, and {splits[home]}"
            elif by_site and split != "test" and catalog.sites[home] != catalog.sites[image]:
                fault = f"two clients: {catalog.sites[image]} here, and {catalog.sites[home]}"
            else:
                continue
            group = f"the group {catalog.groups[image]!r}"
            leaks[image] = f"{catalog.place(image)}: {group} is in {fault} in {catalog.place(home)}"
    return leaks
