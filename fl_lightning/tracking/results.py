"""The end of a run: its results, predictions and figures."""

import io
import platform
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from fl_lightning import __version__
from fl_lightning.console import say
from fl_lightning.data.prepared import PreparedData
from fl_lightning.evaluation import Evaluation, mean_scores
from fl_lightning.scores import SCORES
from fl_lightning.tracking.figures import plot_confusion, plot_curves, plot_partition
from fl_lightning.tracking.folder import RunFolder
from fl_lightning.tracking.history import History
from fl_lightning.tracking.mirror import Mirror
from fl_lightning.tracking.tables import prediction_table, score_lines, write_csv

PACKAGES = ("torch", "torchvision", "lightning", "torchmetrics", "dlordinal", "numpy")
COSTS = ("bytes_up", "bytes_down", "train_seconds", "aggregate_seconds", "round_seconds")
PLOTS = ("curves.png", "confusion.png", "partition.png")


@dataclass(frozen=True)
class Outcome:
    rounds: int
    stopped_early: bool
    best_round: int
    monitor: str
    weights_sha256: str
    test: Evaluation
    personal: dict[int, dict[str, dict[str, float]]]
    histories: list[History]
    notes: list[str]
    device: str
    workers: int


def publish(
    outcome: Outcome, data: PreparedData, folder: RunFolder, mirror: Mirror | None
) -> dict[str, Any]:
    results = _results(outcome, data)
    _write_predictions(outcome.test, data, folder)
    plot_curves(folder.path / "curves.png", outcome.histories[-1].rows(), outcome.best_round)
    plot_confusion(folder.path / "confusion.png", outcome.test.confusion(), data.classes)
    if mirror and mirror.enabled:
        mirror.summarise(_summary(results), _plots(data, folder), outcome.rounds)
    # Last, because it marks the run as complete.
    folder.write_results(results)
    announce(results, folder)
    return folder.read_results() or {}


def announce(results: dict[str, Any], folder: RunFolder) -> None:
    if results["stopped_early"]:
        say(f"Stopped early, after round {results['rounds']}")
    say(f"Test scores of round {results['best_round']}:\n{score_lines(results['test'])}")
    if "personal" in results:
        say(f"Mean test scores of the personal models:\n{score_lines(results['personal']['test'])}")
    say(f"Results and plots ({', '.join(PLOTS)}) are in {folder.path}")


def _results(outcome: Outcome, data: PreparedData) -> dict[str, Any]:
    best_row = next(
        (r for r in outcome.histories[-1].rows() if r["round"] == outcome.best_round), {}
    )
    results: dict[str, Any] = {
        "rounds": outcome.rounds,
        "stopped_early": outcome.stopped_early,
        "best_round": outcome.best_round,
        "monitor": outcome.monitor,
        "weights_sha256": outcome.weights_sha256,
        "classes": data.classes,
        "val": {key[4:]: value for key, value in best_row.items() if key.startswith("val/")},
        "test": outcome.test.report(),
    }
    sites = [data.catalog.sites[row] for row in data.rows("test") if data.catalog.sites]
    if any(sites):
        results["test_by_site"] = outcome.test.by_site(sites)
    if personal := outcome.personal:
        results["personal"] = {
            split: mean_scores([scores[split] for scores in personal.values() if split in scores])
            for split in ("val", "test")
        } | {"clients": personal}
    results["totals"] = dict.fromkeys(COSTS, 0)
    for row in (row for history in outcome.histories for row in history.rows()):
        for key in COSTS:
            results["totals"][key] += row[key]
    versions = {"fl-lightning": __version__, "python": platform.python_version()}
    return results | {
        "notes": outcome.notes,
        "data_sha256": data.sha256,
        "versions": versions | {package: version(package) for package in PACKAGES},
        "device": outcome.device,
        "workers": outcome.workers,
    }


def _write_predictions(test: Evaluation, data: PreparedData, folder: RunFolder) -> None:
    catalog, rows = data.catalog, data.rows("test")
    table = prediction_table(
        test, (catalog.names[row] for row in rows), data.classes, labelled=True
    )
    for name, column in (("client", catalog.sites), ("group", catalog.groups)):
        if column and any(column[row] for row in rows):
            for entry, row in zip(table, rows, strict=True):
                entry[name] = column[row]
    write_csv(folder.path / "predictions.csv", table)


def _summary(results: dict[str, Any]) -> dict[str, Any]:
    groups = {"test": results["test"], "best/val": results["val"]}
    if "personal" in results:
        groups["test/personal"] = results["personal"]["test"]
    summary = {key: results[key] for key in ("rounds", "best_round", "weights_sha256")}
    summary |= {f"total/{key}": value for key, value in results["totals"].items()}
    for prefix, scores in groups.items():
        summary |= {f"{prefix}/{name}": scores[name] for name in SCORES if name in scores}
    recalls = enumerate(results["test"]["per_class_recall"])
    return summary | {f"test/recall/{label}": recall for label, recall in recalls}


def _plots(data: PreparedData, folder: RunFolder) -> dict[str, bytes]:
    """A client column may hold patients' ids, so this partition plot numbers its clients."""
    counts, numbered = data.class_counts("train", "val"), io.BytesIO()
    plot_partition(numbered, counts, [str(client) for client in range(len(counts))], data.classes)
    return {
        "plots/curves": (folder.path / "curves.png").read_bytes(),
        "plots/confusion": (folder.path / "confusion.png").read_bytes(),
        "plots/partition": numbered.getvalue(),
    }
