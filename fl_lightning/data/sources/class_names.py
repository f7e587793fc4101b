"""What the numbers that a torch Dataset gives as labels stand for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fl_lightning.data.labels import NUMBER, Classes, Ranking, rank_labels
from fl_lightning.data.sources.items import label_of


def rank_dataset_labels(
    labels: list[str], origins: Sequence[tuple[Any, int]], classes: Classes | None
) -> tuple[list[str], Ranking]:
    """The labels, by their names where they have any, and their ranking.

    torchvision numbers the folders of each Dataset alphabetically. Taken for grades, those numbers
    would put mild before none, and mean another class at a site that lacks one.

    Args:
        origins: For each label, the Dataset that holds it, and its index there.
    """
    datasets = {id(dataset): dataset for dataset, _ in origins}
    lists = {key: names for key, dataset in datasets.items() if (names := _names(dataset))}
    fits = (
        _goes_with(lists[id(dataset)], label, dataset, index)
        for label, (dataset, index) in zip(labels, origins, strict=True)
        if id(dataset) in lists
    )
    declared = None
    if lists and all(fits):
        first = next(iter(lists.values()))
        labels = [
            _named(label, lists.get(id(dataset), first))
            for label, (dataset, _) in zip(labels, origins, strict=True)
        ]
        if all(names == first for names in lists.values()) and not _are_numbers(first):
            declared = first
    if classes is None and declared:
        is_ordered = len(declared) <= 2 or declared != sorted(declared)
        return labels, replace(rank_labels(labels, [*declared]), ordered=is_ordered)
    if classes is not None and _are_numbers(labels):
        names = [str(name) for name in classes]
        if not _are_numbers(names):
            labels = [_named(label, names) for label in labels]
    return labels, rank_labels(labels, classes)


def _names(dataset: Any) -> list[str]:
    names: Any = getattr(dataset, "classes", None)
    if isinstance(names, list | tuple | np.ndarray) and all(isinstance(one, str) for one in names):
        return [str(name) for name in names]
    return []


def _goes_with(names: list[str], label: str, dataset: Any, index: int) -> bool:
    """A `target_transform`, or a subclass, may give numbers that are no positions in the names."""
    if not (label.isdecimal() and int(label) < len(names)):
        return False
    return not hasattr(dataset, "targets") or label == label_of(dataset.targets[index])


def _named(label: str, names: list[str]) -> str:
    return names[int(label)] if label.isdecimal() and int(label) < len(names) else label


def _are_numbers(labels: Sequence[str]) -> bool:
    return all(NUMBER.fullmatch(label) for label in set(labels))
