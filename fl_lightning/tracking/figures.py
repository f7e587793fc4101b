"""The figures of a run folder. They hold counts and scores, never an image or a file's name."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

import matplotlib
import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray
from rich.cells import cell_len

from fl_lightning._base.console import say
from fl_lightning._base.files import atomic_write
from fl_lightning.tracking.fonts import NO_FONT, choose_fonts, has_boxes, without_glyph_warnings
from fl_lightning.tracking.history import Row

# Users' class names may hold dollar signs, which must not start a formula.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "savefig.dpi": 130}
CURVE_PANELS = {
    "Loss": {"train/loss": "training", "val/loss": "validation"},
    "Validation error (lower is better)": {
        "val/auoc": "A_UOC",
        "val/amae": "AMAE",
        "val/mae": "MAE",
    },
    "Validation agreement (higher is better)": {
        "val/balanced_accuracy": "balanced accuracy",
        "val/kendall_tau_b": "Kendall's τ-b",
        "val/quadratic_kappa": "quadratic κ",
    },
}
MAX_TICKS = 25
MAX_ANNOTATED = 12


def plot_partition(
    target: Path | BinaryIO, counts: NDArray, clients: Sequence[str], classes: Sequence[str]
) -> None:
    width = min(2.2 + 0.55 * len(clients), 13)
    height = min(1.6 + 0.42 * len(classes), 9)
    with saved_figure(target, width, height) as figure:
        axes = figure.subplots()
        client, label = np.nonzero(counts)
        held = counts[client, label]
        diameter = 72 * min((width - 1) / len(clients), (height - 1) / len(classes)) * 0.9
        areas = np.maximum(diameter**2 * held / held.max(), 1)
        axes.scatter(client, label, areas, color="#7fb2d9", linewidths=0)
        if len(clients) <= MAX_ANNOTATED and len(classes) <= MAX_ANNOTATED:
            for x, y, count in zip(client, label, held, strict=True):
                axes.text(float(x), float(y), str(count), ha="center", va="center", fontsize=7)
        else:
            bubble_legend(figure, held.max(), diameter, "#7fb2d9", 1, loc="outside right upper")
        axes.set(xlim=(-0.6, len(clients) - 0.4), ylim=(-0.6, len(classes) - 0.4))
        axes.set(xlabel="Client", ylabel="Class", title=f"Images held (largest: {held.max():,})")
        name_ticks(axes.xaxis, clients)
        name_ticks(axes.yaxis, classes)


def plot_curves(target: Path, rows: Iterable[Row], best_round: int) -> None:
    keys = ["round", *(key for panel in CURVE_PANELS.values() for key in panel)]
    table = np.array([[row.get(key) for key in keys] for row in rows], dtype=np.float64)
    series = dict(zip(keys, table.T, strict=True))
    panels = {
        title: defined
        for title, panel in CURVE_PANELS.items()
        if (defined := {key: name for key, name in panel.items() if np.isfinite(series[key]).any()})
    }
    with saved_figure(target, 3.7 * max(len(panels), 1), 3.1) as figure:
        for position, (title, panel) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), position)
            for key, name in panel.items():
                axes.plot(series["round"], series[key], "." * (len(table) <= 40) + "-", label=name)
            axes.axvline(best_round, color="grey", linestyle=":", label="selected round")
            axes.set(xlabel="Round", title=title)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
            axes.legend(frameon=False)


def plot_confusion(target: Path, confusion: NDArray, classes: Sequence[str]) -> None:
    side = min(2.4 + 0.35 * len(classes), 9)
    shares = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
    with saved_figure(target, side + 0.8, side) as figure:
        axes = figure.subplots()
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(image, label="Share of the true class", shrink=0.8)
        if len(classes) <= MAX_ANNOTATED:
            for (row, column), count in np.ndenumerate(confusion):
                colour = "white" if shares[row, column] > 0.55 else "black"
                axes.text(column, row, str(count), ha="center", va="center", color=colour)
        axes.set(xlabel="Predicted class", ylabel="True class", title="Test images")
        name_ticks(axes.xaxis, classes)
        name_ticks(axes.yaxis, classes)


@contextmanager
def saved_figure(target: Path | BinaryIO, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(STYLE), without_glyph_warnings():
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        if has_boxes(choose_fonts(figure)):
            _say_once(NO_FONT)
        if isinstance(target, Path):
            with atomic_write(target) as file:
                figure.savefig(file, format="png")
        else:
            figure.savefig(target, format="png")


@cache
def _say_once(text: str) -> None:
    say(text)


def bubble_legend(
    figure: Figure, largest: int, diameter: float, colour: str, alpha: float, **place: Any
) -> None:
    """`diameter` is that of the `largest` count's bubble, in points."""
    counts = sorted({max(round(largest / part), 1) for part in (16, 4, 1)})
    style: dict[str, Any] = {"color": colour, "alpha": alpha, "marker": "o", "linestyle": ""}
    bubbles = [
        Line2D([], [], markersize=diameter * (count / largest) ** 0.5, markeredgewidth=0, **style)
        for count in counts
    ]
    room = max(diameter / STYLE["font.size"], 1)
    sizes: dict[str, Any] = {"handlelength": room, "handletextpad": 0.2, "columnspacing": 1.5}
    sizes |= {"labelspacing": room * 0.7, "borderpad": room / 3}
    figure.legend(bubbles, [f"{count:,}" for count in counts], frameon=False, **sizes, **place)


def name_ticks(axis: Axis, names: Sequence[str]) -> None:
    positions = range(0, len(names), -(-len(names) // MAX_TICKS))
    shown = [names[at] if len(names[at]) <= 24 else names[at][:23] + "…" for at in positions]
    slanted = axis.axes.xaxis is axis and max(map(cell_len, shown)) > 4
    style: dict[str, Any] = {"rotation": 45, "ha": "right"} if slanted else {}
    axis.set_ticks(positions, shown, **style)
