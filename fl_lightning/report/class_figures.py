"""Who holds which classes, and which are mistaken for which."""

from collections.abc import Iterator
from functools import cache

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D, IdentityTransform
from numpy.typing import NDArray
from rich.cells import cell_len

from fl_lightning.report.canvas import (
    MAX_PANELS,
    Canvas,
    Picture,
    cut_note,
    set_title,
    wrapped,
)
from fl_lightning.report.layout import Layout, Setting, joined
from fl_lightning.tracking.figures import bubble_legend, name_ticks
from fl_lightning.tracking.fonts import families_for

MAX_GRIDS = 10
LARGEST_BUBBLE = 0.4
SMALLEST_LEGIBLE_CELL = 0.17


def partition_figure(layout: Layout) -> Iterator[Picture]:
    """Like figure 1 of Corbetta et al. (2025)."""
    found, holders = {}, {}
    for block in layout.blocks:
        runs = [run for setting in layout.in_block(block) for run in setting.done.values()]
        if runs and (counts := (run := min(runs, key=lambda run: run.seed)).partition()).size:
            title = joined(block, f"seed {run.seed}")
            found[title], holders[title] = (counts, run.results["classes"]), run.client_names()
    if not found:
        return
    count = min(len(found), MAX_PANELS)
    clients, classes = np.max([counts.shape for counts, _ in found.values()], axis=0)
    width, height = (2.2, 2.0) if clients <= 12 else (6.0, 1.6)
    longest = max(cell_len(name[:10]) for _, names in found.values() for name in names)
    slanted = max(cell_len(name[:24]) for names in holders.values() for name in names)
    gaps = 0.45 + 0.07 * longest, 0.95 + 0.045 * slanted * (slanted > 4)
    margin = max(0.05 * slanted - gaps[0], 0)
    across = min(count, 5 if clients <= 12 else 1)
    canvas = Canvas(count, across, (width, height), gaps, margin=margin, top=0.3)
    largest = max(counts.max() for counts, _ in found.values())
    diameter = 72 * min(max(min(width / clients, height / classes), 0.05), LARGEST_BUBBLE)
    for axes, (title, (counts, names)) in zip(canvas.panels, found.items(), strict=False):
        client, label = np.nonzero(counts)
        areas = np.maximum(diameter**2 * counts[client, label] / largest, 0.5)
        axes.scatter(client, label, areas, color="#0072b2", alpha=0.75, linewidths=0)
        axes.set(xlim=(-0.6, len(counts) - 0.4), ylim=(-0.6, len(names) - 0.4))
        axes.set(xlabel="Client", ylabel="Class")
        name_ticks(axes.xaxis, holders[title])
        name_ticks(axes.yaxis, [name[:10] for name in names])
        set_title(axes, title)
    bubble_legend(canvas.figure, largest, diameter, "#0072b2", 0.75, loc="upper center", ncols=3)
    caption = "Images by client and class. A bubble's area stands for their number."
    yield canvas.picture("partitions", caption + cut_note(count, len(found)))


def confusion_figures(layout: Layout) -> Iterator[Picture]:
    """Like figures 3, 5 and 6 of Corbetta et al. (2025).

    A grid is one image, which draws far faster than panels.
    """
    blocks = [b for b in layout.blocks if any(setting.done for setting in layout.in_block(b))]
    for number, block in enumerate(blocks[:MAX_GRIDS], 1):
        settings = layout.in_block(block)
        rows = list(dict.fromkeys(map(layout.row_of, settings)))
        columns = list(dict.fromkeys(map(layout.column_of, settings)))
        classes = next(run.results["classes"] for s in settings for run in s.done.values())
        step = len(classes) + 1
        mosaic = np.full((step * len(rows) - 1, step * len(columns) - 1), np.nan)
        side = min(max(0.23 * step, 1.5), 2.4, 15 / max(len(rows), len(columns)))
        room = 0.06 * max(cell_len(name[:10]) for name in classes)
        canvas = Canvas(
            1, 1, (side * len(columns), side * len(rows)), (0.5 + room, 0.85 + room), ["", ""]
        )
        (axes,) = canvas.panels
        for setting in settings:
            top = step * rows.index(layout.row_of(setting))
            left = step * columns.index(layout.column_of(setting))
            shares = _row_shares(setting, classes)
            mosaic[top : top + step - 1, left : left + step - 1] = shares
            if not setting.done:
                axes.text(left + step / 2 - 1, top + step / 2 - 1, "missing", ha="center")
        axes.imshow(mosaic, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        if side / step > SMALLEST_LEGIBLE_CELL:
            _annotate(axes, mosaic, names := [name[:10] for name in classes])
            canvas.outlined = "".join(names)
        for at, column in enumerate(columns):
            x = (step * at + (step - 1) / 2) / mosaic.shape[1]
            axes.text(
                x, 1.01, wrapped(column, 22), ha="center", va="bottom", transform=axes.transAxes
            )
        for at, row in enumerate(rows):
            y = 1 - (step * at + (step - 1) / 2) / mosaic.shape[0]
            axes.text(1.005, y, row[:24], rotation=270, va="center", transform=axes.transAxes)
        axes.spines[:].set_visible(False)
        axes.set(xticks=[], yticks=[])
        axes.set(xlabel="Predicted class", ylabel="True class")
        canvas.figure.suptitle(block, fontsize=10)
        caption = joined(block, "Test images of all seeds, in percent of the true class.", by=". ")
        yield canvas.picture(f"confusion-{number}", caption + cut_note(MAX_GRIDS, len(blocks)))


def _annotate(axes: Axes, mosaic: NDArray, classes: list[str]) -> None:
    """Percentages and class names as outlines: thousands of text objects would take seconds."""
    marks: list[tuple[Path, tuple[float, float], str]] = [
        (_outline(f"{100 * share:.0f}"), (column, row), "white" if share > 0.55 else "black")
        for (row, column), share in np.ndenumerate(mosaic)
        if share >= 0.05
    ]
    height, width = mosaic.shape
    for position, name in enumerate(classes):
        centred = _outline(name)
        flush = _moved(centred, -_right_edge(centred) - 3, 0)
        turned = flush.transformed(Affine2D().rotate_deg(90))
        below = turned if len(name) > 2 else _moved(centred, 0, -6)
        marks += [(flush, (-0.5, at), "black") for at in range(position, height, len(classes) + 1)]
        marks += [
            (below, (at, height - 0.5), "black") for at in range(position, width, len(classes) + 1)
        ]
    paths, places, colours = zip(*marks, strict=True)
    outlines = PathCollection(
        paths,
        [1],
        offsets=places,
        offset_transform=axes.transData,
        facecolors=colours,
        linewidths=0,
    )
    outlines.set(transform=IdentityTransform(), clip_on=False, snap=False)
    axes.add_collection(outlines, autolim=False)


@cache
def _outline(text: str) -> Path:
    """Centred on the origin, in points."""
    font = FontProperties(family=families_for(text))
    path = TextPath((0, 0), text.replace("$", r"\$").strip() or "-", size=6.5, prop=font)
    return _moved(path, -_right_edge(path) / 2, -2.3)


def _moved(path: Path, right: float, up: float) -> Path:
    return path.transformed(Affine2D().translate(right, up))


def _right_edge(path: Path) -> float:
    return np.asarray(path.vertices)[:, 0].max(initial=0)


def _row_shares(setting: Setting, classes: list[str]) -> NDArray | float:
    matrices = [
        run.results["test"]["confusion_matrix"]
        for run in setting.done.values()
        if run.results["classes"] == classes
    ]
    if not matrices:
        return np.nan
    total = np.sum(matrices, axis=0)
    return total / np.maximum(total.sum(1, keepdims=True), 1)
