"""ROC curves and reliability diagrams."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import NDArray

from fl_lightning._base.calibration import at_least
from fl_lightning._base.clinical import AT_LEAST, CALIBRATED, CALIBRATION_BINS, Cases
from fl_lightning._base.resampling import bins_of
from fl_lightning.report.canvas import (
    COLOURS,
    MAX_PANELS,
    Canvas,
    Picture,
    cut_note,
    print_style,
    set_title,
    shortened,
)
from fl_lightning.report.findings import Finding, Findings, Part
from fl_lightning.report.layout import Layout, Setting, joined
from fl_lightning.report.predictions import predictions_if_sound

ACROSS = 3
MAX_CURVES = 5
MAX_ROC_PANELS = 12
FALSE_POSITIVE_RATES = np.linspace(0, 1, 501)


def roc_figures(layout: Layout, findings: Findings, part: Part, ending: str) -> Iterator[Picture]:
    every = layout.groups(MAX_CURVES, lambda setting: findings.of(setting, part))
    panels = every[:MAX_ROC_PANELS]
    cases = {setting: _cases(setting, part) for _, settings in panels for setting in settings}
    # Two classes have one curve, even if they have no order.
    pairs = (one.classes[1] for own in cases.values() for one in own if len(one.classes) == 2)
    for number, grade in enumerate(findings.choice.referral or dict.fromkeys(pairs), 1):
        curves = {setting: _mean_roc(own, grade) for setting, own in cases.items()}
        if not any(map(len, curves.values())):
            continue
        what = f"grade ≥ {grade}" if findings.choice.referral else f"the class {grade}"
        side = 2.6 if len(panels) > 1 else 3.4
        canvas = Canvas(len(panels), min(len(panels), ACROSS), (side, side))
        for axes, (title, settings) in zip(canvas.panels, panels, strict=True):
            _square(axes, title, "1 - specificity", f"Sensitivity for {shortened(what, 30)}")
            handles, labels = [], []
            for at, setting in enumerate(settings):
                if len(curve := curves[setting]) and (found := findings.of(setting, part)):
                    style = print_style(at)
                    axes.plot([0, *FALSE_POSITIVE_RATES], [0, *curve], markevery=[], **style)
                    sensitivity, specificity, area = (
                        _mean(found, kind + AT_LEAST + grade)
                        for kind in ("sensitivity", "specificity", "auroc")
                    )
                    style["marker"] *= bool(np.isfinite(sensitivity + specificity))
                    handles += axes.plot(1 - specificity, sensitivity, mec="k", zorder=3, **style)
                    area = area if findings.choice.referral else _mean(found, "auroc")
                    labels.append(f"{shortened(layout.column_of(setting), 24)} ({area:.3f})")
            axes.legend(handles, labels, loc="lower right", fontsize=7.5, frameon=False)
        caption = (
            f"{part.title}: ROC curves for {what}, averaged over seeds, with their areas. A marker "
            "is the operating point that was chosen on validation, if the runs have one."
        )
        yield canvas.picture(f"roc{ending}-{number}", caption + cut_note(len(panels), len(every)))


def reliability_figures(
    layout: Layout, findings: Findings, part: Part, ending: str
) -> Iterator[Picture]:
    in_order = (setting for block in layout.blocks for setting in layout.in_block(block))
    every = {setting: found for setting in in_order if (found := findings.of(setting, part))}
    cases = {setting: own for setting in [*every][:MAX_PANELS] if (own := _cases(setting, part))}
    if not cases:
        return
    side = 2.0 if len(cases) > 1 else 3.4
    canvas = Canvas(len(cases), math.ceil(math.sqrt(len(cases))), (side, side))
    for axes, (setting, own) in zip(canvas.panels, cases.items(), strict=True):
        names = layout.column_of(setting), layout.row_of(setting), layout.block_of(setting)
        _square(axes, joined(*names), "Confidence", "Share that is right")
        before = [(one.probabilities, one.labels) for one in own]
        after = [
            (c.applied(one.probabilities), one.labels) for one in own if (c := one.calibration)
        ]
        error = _mean(every[setting], "ece"), _mean(every[setting], CALIBRATED + "ece")
        _reliability(axes, before, f"Before (ECE {error[0]:.3f})", COLOURS[5], is_open=True)
        if len(after) == len(before):
            _reliability(axes, after, f"After (ECE {error[1]:.3f})", COLOURS[0], is_open=False)
        axes.legend(fontsize=7.5, framealpha=0.6, borderaxespad=0.2, handletextpad=0)
    caption = (
        f"{part.title}: how often the most probable class is right, in {CALIBRATION_BINS} bins of "
        "its probability, before and after calibration. Seeds are pooled, and a larger marker has "
        "more images. Above the diagonal, a model is too modest."
    )
    shown = min(len(every), MAX_PANELS)
    yield canvas.picture(f"reliability{ending}", caption + cut_note(shown, len(every)))


def roc(scores: NDArray, positive: NDArray) -> NDArray:
    """The sensitivity at each of `FALSE_POSITIVE_RATES`."""
    _, ranks = np.unique(-scores, return_inverse=True)
    found, false = (np.r_[0, np.bincount(ranks, side).cumsum()] for side in (positive, ~positive))
    return np.interp(FALSE_POSITIVE_RATES, false / false[-1], found / found[-1])


def _mean_roc(cases: list[Cases], grade: str) -> NDArray:
    curves = []
    for one in (one for one in cases if grade in one.classes):
        positive = one.labels >= (rank := one.classes.index(grade))
        if positive.any() and not positive.all():
            curves.append(roc(at_least(one.probabilities)[:, rank], positive))
    return np.mean(curves, 0) if curves else np.empty(0)


def _reliability(
    axes: Axes, outputs: list[tuple[NDArray, NDArray]], label: str, colour: str, is_open: bool
) -> None:
    confidence = np.concatenate([probabilities.max(1) for probabilities, _ in outputs])
    right = np.concatenate([probabilities.argmax(1) == labels for probabilities, labels in outputs])
    _, bins, counts = np.unique(bins_of(confidence), return_inverse=True, return_counts=True)
    x, y = (np.bincount(bins, values) / counts for values in (confidence, right))
    axes.plot(x, y, "--" if is_open else "-", color=colour, linewidth=1)
    areas, face = 5 + 45 * counts / counts.max(), "white" if is_open else colour
    axes.scatter(x, y, areas, facecolors=face, edgecolors=colour, label=label, zorder=3)


def _cases(setting: Setting, part: Part) -> list[Cases]:
    """Those of each of its models."""
    tested = (run.test_sets().get(part.cohort) for run in setting.done.values())
    predicted = (predictions_if_sound(one) for one in tested if one)
    every = [model.cases for one in predicted if one for model in one.models]
    return [cases for cases in every if np.isfinite(cases.probabilities).all()]


def _mean(found: Finding, name: str) -> float:
    return found.scores[name].mean if name in found.scores else np.nan


def _square(axes: Axes, title: str, across: str, up: str) -> None:
    axes.plot([0, 1], [0, 1], color="#b5b5b5", linewidth=0.7)
    ticks = np.linspace(0, 1, 6)
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xticks=ticks, yticks=ticks)
    axes.set(xlabel=across, ylabel=up)
    set_title(axes, title, width=32)
