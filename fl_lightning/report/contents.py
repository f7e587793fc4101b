"""Deciding what a report holds."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from fl_lightning._base.scores import SCORES
from fl_lightning.report import score_tables
from fl_lightning.report.averages import averages_table, axes_of_folds
from fl_lightning.report.bootstrap import Bootstrap
from fl_lightning.report.canvas import Picture
from fl_lightning.report.comparisons import comparison_tables, pair_up
from fl_lightning.report.drawing import draw_all
from fl_lightning.report.fairness import fairness_warnings
from fl_lightning.report.images import changed_images
from fl_lightning.report.layout import Layout, gather, without
from fl_lightning.report.metric_choice import chosen_metrics, own_scores
from fl_lightning.report.records import Record, Records
from fl_lightning.report.table import Row, Table, plain_metric
from fl_lightning.report.time_tables import time_tables
from fl_lightning.report.tuning import tune
from fl_lightning.study.grid import shown
from fl_lightning.study.report_settings import ReportSettings

DEFAULT_RESAMPLES = 1000
MAX_RUNS_RESAMPLED = 400


@dataclass(frozen=True)
class Report:
    """`tables` are by chapter, and `headline` those of them that the terminal shows."""

    name: str
    summary: str
    warnings: list[str]
    tables: dict[str, list[Table]]
    headline: list[Table]
    pictures: dict[str, list[Picture]]
    runs: list[dict[str, Any]]


def compile_report(records: Records, resamples: int | None, figures: bool) -> Report:
    folds = axes_of_folds(records)
    roles = ReportSettings.of(records.report, records.axes, folds)
    metrics = chosen_metrics(roles.metrics, records.runs)
    scored = {split: [*SCORES, *own_scores(records.runs, split)] for split in ("val", "test")}
    settings, tuning = gather(records.runs, records.axes), []
    if roles.tune:
        settings, table = tune(settings, roles.tune, metrics[0])
        tuning = [table]
    layout = Layout(settings, without(records.axes, roles.tune), roles)
    pairs = [pair_up(settings, baseline) for baseline in roles.baseline]
    warnings = records.warnings + changed_images(records.runs)
    warnings += fairness_warnings(layout, chain(*pairs))
    if resamples is None:
        resamples = DEFAULT_RESAMPLES
        if sum(len(setting.done) for setting in settings) > MAX_RUNS_RESAMPLED:
            resamples = 0
            warnings.append(
                f"With over {MAX_RUNS_RESAMPLED} runs, the bootstrap is left out for speed: "
                f"ask for it with --resamples={DEFAULT_RESAMPLES}"
            )
    bootstrap = Bootstrap(metrics[0], resamples)
    differences = [
        comparison_tables(own, baseline, number, bootstrap)
        for number, (baseline, own) in enumerate(zip(roles.baseline, pairs, strict=True), 1)
    ]
    scores = [score_tables.metric_table(layout, metric) for metric in metrics]
    averages = averages_table(layout, folds, metrics)
    chapters = {
        "Tuning": tuning,
        "Scores": [
            averages,
            *scores,
            score_tables.centralised_table(layout, metrics),
            score_tables.all_metrics_table(layout, metrics),
            score_tables.personal_table(layout, plain_metric(metrics[0])),
        ],
        "Differences": [table for tables in differences for table in tables],
        "Sites": [score_tables.site_table(layout, plain_metric(metrics[0]))],
        "Classes": [score_tables.recall_table(layout)],
        "Learning": [],
        "Time": time_tables(layout),
        "Missing runs": [_missing_table(records.runs)],
    }
    headline = [*tuning, scores[0], averages, *chapters["Sites"], *(d[0] for d in differences)]
    done = sum(bool(run.results) for run in records.runs)
    return Report(
        name=records.name,
        summary=f"{done:,} of {len(records.runs):,} runs have finished",
        warnings=warnings,
        tables={title: [t for t in tables if t.sections] for title, tables in chapters.items()},
        headline=[table for table in headline if table.sections],
        pictures=draw_all(layout, metrics) if figures and done else {},
        runs=[_run_row(run, records, scored) for run in records.runs],
    )


def _missing_table(runs: list[Record]) -> Table:
    seeds: dict[str, list[str]] = {}
    for run in runs:
        if not run.results:
            seeds.setdefault(shown(run.labels), []).append(str(run.seed))
    rows: list[Row] = [[title, ", ".join(own)] for title, own in seeds.items()]
    return Table("missing", "Runs that have not finished", ["", "Seeds"], [("", rows)])


def _run_row(run: Record, records: Records, scored: dict[str, list[str]]) -> dict[str, Any]:
    results = run.results
    row: dict[str, Any] = {axis: run.labels.get(axis, "") for axis in records.axes}
    row |= {"seed": run.seed, "run/folder": run.folder.name}
    row |= {f"run/{key}": results.get(key) for key in ("rounds", "best_round", "weights_sha256")}
    row["run/seconds"] = run.score("seconds") if results else None
    for split, names in scored.items():
        row |= {f"{split}/{name}": results.get(split, {}).get(name) for name in names}
    return row
