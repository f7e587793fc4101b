"""Forest plots: a row for each site, cohort or subgroup, and a panel for each main score."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from rich.cells import cell_len

from fl_lightning.report.canvas import (
    Canvas,
    Picture,
    cut_note,
    print_style,
    set_title,
    shortened,
    wrapped,
)
from fl_lightning.report.clinical_tables import over_seeds, span
from fl_lightning.report.findings import Findings, Part
from fl_lightning.report.layout import Layout, Setting, in_even_groups, joined
from fl_lightning.report.score_tables import with_direction

MAX_FIGURES = 6
MAX_SERIES = 5
PAGE_HEIGHT = 9.0


def forest_figures(
    layout: Layout, findings: Findings, name: str, parts: list[Part]
) -> Iterator[Picture]:
    """What would not fit on a printed page goes on in the next figure."""
    grades: Sequence[str | None] = findings.choice.referral or [None]
    pages = []
    for title, settings in layout.groups(MAX_SERIES, lambda setting: setting.done):
        rows = [part for part in parts if any(findings.of(one, part) for one in settings)]
        most = int(PAGE_HEIGHT / _row_height(settings))
        for some in in_even_groups(rows, most) if len(rows) > 1 else ():
            pages += [(title, settings, some, grade) for grade in grades]
    drawn = []
    for title, settings, rows, grade in pages[:MAX_FIGURES]:
        scores = findings.choice.at_a_glance(grade)
        canvas = _forest(layout, findings, settings, rows, scores)
        corner: Any = {"ha": "right", "va": "bottom", "transform": canvas.panels[0].transAxes}
        canvas.panels[0].text(-0.05, 1.01, wrapped(title, 24), style="italic", **corner)
        drawn.append((title, canvas, dict(zip(scores, canvas.panels, strict=True))))
    _share_scales([panels for _, _, panels in drawn])
    for number, (title, canvas, _) in enumerate(drawn, 1):
        note = "n counts images. Dotted lines mark the scores of the whole test set."
        caption = joined(title, f"{over_seeds(findings)} {note}", by=". ")
        yield canvas.picture(f"{name}-{number}", caption + cut_note(MAX_FIGURES, len(pages)))


def _share_scales(figures: list[dict[str, Axes]]) -> None:
    """So that a score can be compared from one figure to the next."""
    for panels in figures:
        for score, axes in panels.items():
            alike = [own[score] for own in figures if score in own]
            ends = [end for one in alike for end in one.dataLim.intervalx if np.isfinite(end)]
            low, high = min(ends, default=0), max(ends, default=1)
            room = max(0.07 * (high - low), 0.008)
            axes.set_xlim(low - room, high + room)


def _row_height(settings: list[Setting]) -> float:
    return 0.12 + 0.085 * len(settings)


def _forest(
    layout: Layout, findings: Findings, settings: list[Setting], rows: list[Part], scores: list[str]
) -> Canvas:
    labels = [_label(findings, settings, part) for part in rows]
    names = [shortened(layout.column_of(setting), 40) for setting in settings]
    panel = 1.4 if len(scores) > 2 else 2.4, _row_height(settings) * len(rows)
    margin = max(0.072 * max(map(cell_len, labels)), 1.5)
    canvas = Canvas(len(scores), len(scores), panel, (0.35, 0.75), names, margin)
    handles = {}
    for axes, score in zip(canvas.panels, scores, strict=True):
        for at, setting in enumerate(settings):
            shift = 0.8 * ((at + 0.5) / len(settings) - 0.5)
            handles[setting] = _series(axes, findings, setting, rows, score, shift, print_style(at))
        for row, part in enumerate(rows):
            found = filter(None, (findings.of(setting, part) for setting in settings))
            if not any(one.scores[score].count for one in found):
                place: Any = {"ha": "center", "va": "center", "color": "#555555"}
                axes.text(0.5, row, "n/a", transform=axes.get_yaxis_transform(), **place)
        for row in range(0, len(rows), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#f0f0f0", linewidth=0, zorder=0)
        for row in range(1, len(rows)):
            if rows[row].cohort != rows[row - 1].cohort:
                axes.axhline(row - 0.5, color="black", linewidth=0.6)
        axes.set(ylim=(len(rows) - 0.5, -0.5), yticks=[])
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=(1, 2, 5, 10)))
        axes.spines["left"].set_visible(False)
        set_title(axes, with_direction(score), width=21)
    first = canvas.panels[0]
    first.set_yticks(range(len(rows)), labels)
    first.tick_params(axis="y", length=0)
    for label, part in zip(first.get_yticklabels(), rows, strict=True):
        label.set_fontweight("bold" if part.is_whole else "normal")
    canvas.figure.legend(handles.values(), names, **canvas.legend_style)
    return canvas


def _label(findings: Findings, settings: list[Setting], part: Part) -> str:
    found = filter(None, (findings.of(setting, part) for setting in settings))
    title = f"External: {part.title}" if part.cohort and part.is_whole else part.title
    return f"{shortened(title, 34)} (n = {span([n for one in found for n in one.images()])})"


def _series(
    axes: Axes,
    findings: Findings,
    setting: Setting,
    rows: list[Part],
    score: str,
    shift: float,
    style: dict[str, Any],
) -> Any:
    found = (findings.of(setting, part) for part in rows)
    stats = [one and one.scores[score] for one in found]
    mean, low, high = np.array([(s.mean, s.low, s.high) if s else [np.nan] * 3 for s in stats]).T
    heights, has_interval = np.arange(len(rows)) + shift, np.isfinite(low)
    ends = low[has_interval], high[has_interval]
    axes.hlines(heights[has_interval], *ends, color=style["color"], linewidth=1)
    if (whole := findings.of(setting, Part())) and whole.scores[score].count:
        axes.axvline(whole.scores[score].mean, color=style["color"], linestyle=":", linewidth=0.6)
    return axes.plot(mean, heights, style["marker"], markersize=4, color=style["color"])[0]
