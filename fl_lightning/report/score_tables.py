"""The tables of test scores, laid out as the two publications' are."""

import math
from collections.abc import Iterable, Sequence

from fl_lightning._base.scores import WORST_SITE
from fl_lightning.report.layout import Layout, Setting, joined
from fl_lightning.report.published import published
from fl_lightning.report.records import AT_SITE
from fl_lightning.report.table import (
    Row,
    Stat,
    Table,
    file_name_of,
    lower_is_better,
    title_of,
)

OVER_SEEDS = "Mean ± standard deviation over seeds."
AS_PUBLISHED = (
    "A published figure is that of the same method and kind of partition, under the publication's "
    "own settings. It does not follow a setting that you vary."
)
MAX_SITES = 50

Source = tuple[Setting | None, str]
"""The setting and the metric that a cell shows."""
Sections = list[tuple[str, list[tuple[str, list[Source]]]]]


def with_direction(metric: str) -> str:
    return title_of(metric) + {True: " ↓", False: " ↑", None: ""}[lower_is_better(metric)]


def metric_table(layout: Layout, metric: str) -> Table:
    """Like tables 5 to 8 of Corbetta et al. (2025)."""

    def sources(block: str, row: str) -> list[Source]:
        return [(layout.at(block, row, column), metric) for column in layout.columns]

    if layout.roles.rows:
        corner = layout.roles.rows
        sections = [(b, [(row, sources(b, row)) for row in layout.rows]) for b in layout.blocks]
    else:
        corner, sections = "", [("", [(block, sources(block, "")) for block in layout.blocks])]
    title = f"Test {with_direction(metric)}"
    return _table(
        file_name_of(metric), title, [corner, *layout.columns], sections, best_within=layout
    )


def all_metrics_table(layout: Layout, metrics: Sequence[str]) -> Table:
    """Like table 1 of Corbetta et al. (2025)."""
    return _by_metric("scores", "Test scores", layout, layout.settings, metrics)


def centralised_table(layout: Layout, metrics: Sequence[str]) -> Table:
    """Like table 2 of Corbetta et al. (2025)."""
    pooled = [setting for setting in layout.settings if setting.centralised]
    blocks = {layout.block_of(setting) for setting in pooled}
    federated = [s for s in layout.settings if layout.block_of(s) in blocks and not s.centralised]
    beside = [s for s in federated if s.runs[0].method == "FedAvg"] or federated
    return _by_metric("centralised", "The centralised baseline", layout, pooled + beside, metrics)


def recall_table(layout: Layout) -> Table:
    """Like tables 5.1 to 5.3 of Durán González (2025)."""
    sections: Sections = []
    for block in layout.blocks:
        for row in layout.rows:
            settings = [layout.at(block, row, column) for column in layout.columns]
            classes = [
                [run.results["classes"] for run in s.done.values()] if s else [] for s in settings
            ]
            first: list[str] = next((names for of_setting in classes for names in of_setting), [])
            # A recall by position would mean another class in a run that has other classes.
            alike = [
                setting if all(names == first for names in own) else None
                for setting, own in zip(settings, classes, strict=True)
            ]
            lines: list[tuple[str, list[Source]]] = [
                (f"Class {name}", [(setting, f"recall/{label}") for setting in alike])
                for label, name in enumerate(first)
            ]
            for title, metric in (
                ("Balanced accuracy", "balanced_accuracy"),
                ("Seconds", "seconds"),
            ):
                lines.append((title, [(setting, metric) for setting in settings]))
            sections.append((joined(block, row), lines))
    table = _table("recall", "Test recall by class, and time", ["", *layout.columns], sections)
    table.notes.append("Seconds cover the rounds of all stages, with validation.")
    return table


def site_table(layout: Layout, metric: str) -> Table:
    sections: Sections = []
    for block in layout.blocks:
        for row in layout.rows:
            settings = [layout.at(block, row, column) for column in layout.columns]
            runs = [run for setting in settings if setting for run in setting.done.values()]
            sites = [*dict.fromkeys(s for run in runs for s in run.results.get("test_by_site", ()))]
            # With one site, the table would repeat the test score.
            if len(sites) > 1:
                metrics = [
                    (site, metric + AT_SITE + site) for site in sites if len(sites) <= MAX_SITES
                ]
                lines = [
                    (title, [(setting, name) for setting in settings])
                    for title, name in (*metrics, ("Worst site", WORST_SITE + metric))
                ]
                sections.append((joined(block, row), lines))
    table = _table(
        "sites", f"Test {with_direction(metric)} by site", ["", *layout.columns], sections
    )
    table.notes.append(
        "The worst site is found in each run. Where there is no global model, a site that is a "
        "client is scored by its own."
    )
    return table


def personal_table(layout: Layout, metric: str) -> Table:
    sections: dict[str, list[Row]] = {}
    for setting in layout.settings:
        if "personal" in setting.example.results:
            stats = [setting.stat(metric, f"personal/{split}") for split in ("val", "test")]
            title = joined(layout.column_of(setting), layout.row_of(setting))
            sections.setdefault(layout.block_of(setting), []).append([title, *stats])
    header = ["", "On their clients' validation images", "On the test set"]
    note = "Each run's mean over its clients. A client's validation images have its classes only."
    if any(not one.covers_personal for setting in layout.settings for one in setting.privacy):
        note += " Personal models that are made beside a private global model are not private."
    title = f"{with_direction(metric)} of the personal models"
    return Table("personal", title, header, list(sections.items()), [OVER_SEEDS, note])


def _by_metric(
    name: str, title: str, layout: Layout, settings: list[Setting], metrics: Sequence[str]
) -> Table:
    sections: dict[str, list[tuple[str, list[Source]]]] = {}
    for setting in settings:
        block, column = layout.block_of(setting), layout.column_of(setting)
        heading, row = (joined(block, column), layout.row_of(setting))
        if not layout.roles.rows:
            heading, row = block, column
        sections.setdefault(heading, []).append((row, [(setting, metric) for metric in metrics]))
    header = [layout.roles.rows or layout.roles.columns or "", *map(with_direction, metrics)]
    return _table(name, title, header, list(sections.items()))


def _table(
    name: str, title: str, header: list[str], sections: Sections, best_within: Layout | None = None
) -> Table:
    """A column for which anything was published gets a second one beside it."""
    every = [sources for _, lines in sections for _, sources in lines]
    theirs = [
        [found for source in column if (found := published(*source))]
        for column in zip(*every, strict=True)
    ]
    ours: dict[str, list[tuple[Stat, str]]] = {}

    def row(label: str, sources: list[Source]) -> Row:
        cells: Row = [label]
        for (setting, metric), beside in zip(sources, theirs, strict=True):
            cells.append(stat := setting.stat(metric) if setting else "")
            if best_within and setting and isinstance(stat, Stat) and not setting.centralised:
                ours.setdefault(best_within.block_of(setting), []).append((stat, metric))
            if beside:
                cells.append(one.stat if (one := published(setting, metric)) else "")
        return cells

    rows = [
        (heading, [row(label, sources) for label, sources in lines if any(s for s, _ in sources)])
        for heading, lines in sections
    ]
    for stats in ours.values():
        _mark_best(stats)
    titles = header[:1]
    for column, beside in zip(header[1:], theirs, strict=False):
        titles += [column, f"{column}, published"] if beside else [column]
    credits = dict.fromkeys(found.credit for column in theirs for found in column)
    notes = [OVER_SEEDS, *credits, *[AS_PUBLISHED] * bool(credits)]
    return Table(name, title, titles, rows, notes)


def _mark_best(stats: Iterable[tuple[Stat, str]]) -> None:
    ranked = [
        (stat.mean if lower_is_better(metric) else -stat.mean, stat)
        for stat, metric in stats
        if math.isfinite(stat.mean) and lower_is_better(metric) is not None
    ]
    lowest = min((value for value, _ in ranked), default=math.nan)
    for value, stat in ranked:
        stat.best = value == lowest and len(ranked) > 1
