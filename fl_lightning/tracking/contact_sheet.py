"""Training images as the model gets them. They go to the run folder and nowhere else."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from numpy.typing import NDArray
from torch import Tensor

from fl_lightning._base.seeding import generator
from fl_lightning.data.prepared import PreparedData
from fl_lightning.tracking.figures import name_ticks, saved_figure

PER_CLASS = 8
MAX_CLASSES = 20
MAX_SITES = 10
CPU = torch.device("cpu")

Row = tuple[str, Tensor]


def draw_contact_sheet(path: Path, data: PreparedData) -> None:
    panels = panels_of(data)
    _, height, width = data.cache.shape
    row_height = float(np.clip(height / width, 0.3, 2))
    size = 1 + PER_CLASS * len(panels), 0.6 + row_height * max(map(len, panels.values()))
    with saved_figure(path, *size) as figure:
        for position, (title, rows) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), position, title=title, xticks=[], anchor="N")
            _draw_rows(axes, [images for _, images in rows], height / width)
            name_ticks(axes.yaxis, [name for name, _ in rows])


def panels_of(data: PreparedData) -> dict[str, list[Row]]:
    """A row for each class, spread over its clients. If it changes anything, augmented too."""
    samples, rng = data.samples("train", CPU), generator("contact sheet")
    by_client = np.argsort(data.layout.owners[data.rows("train")], kind="stable")
    labels = samples.labels[by_client]
    plain = [
        (data.classes[label], _images(data, _spread(by_client[labels == label])))
        for label in np.unique(labels)[:MAX_CLASSES].tolist()
    ]
    panels = {"Training images": plain}
    augmented = [(name, data.augmentation(images.clone(), rng)) for name, images in plain]
    if not all(torch.equal(one[1], other[1]) for one, other in zip(plain, augmented, strict=True)):
        panels["The same, augmented"] = augmented
    if (sites := data.shifted) and sites.strength:
        some = _spread(np.argsort(samples.labels, kind="stable"))
        rows = [("as read", _images(replace(data, shifted=None), some))]
        for number, name in enumerate(sites.names[:MAX_SITES]):
            all_here = replace(sites, of_image=np.full_like(sites.of_image, number))
            rows.append((name, _images(replace(data, shifted=all_here), some)))
        panels["A few, through each site's scanner"] = rows
    return panels


def _spread(positions: NDArray) -> NDArray:
    return positions[np.unique(np.linspace(0, len(positions) - 1, PER_CLASS).round().astype(int))]


def _images(data: PreparedData, positions: NDArray) -> Tensor:
    return next(data.samples("train", CPU).subset(positions).batches(PER_CLASS))[0]


def _draw_rows(axes: Axes, rows: list[Tensor], aspect: float) -> None:
    for row, images in enumerate(rows):
        for column, image in enumerate(images.permute(0, 2, 3, 1).clamp(0, 1).numpy()):
            extent = (column + 0.02, column + 0.98, row + 0.48, row - 0.48)
            axes.imshow(image, cmap="gray", vmin=0, vmax=1, extent=extent)
    axes.set(xlim=(0, PER_CLASS), ylim=(len(rows) - 0.5, -0.5), aspect=aspect, frame_on=False)
