"""Scoring a finished run on the study's external cohorts."""

import math
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from fl_lightning._base.console import say
from fl_lightning._base.files import absolute, default_cache_dir, write_text
from fl_lightning._base.formats import read_stored
from fl_lightning.data.prepared import PreparedData
from fl_lightning.errors import InputError, require, suggestion
from fl_lightning.evaluation.scoring import mean_report, worst_site
from fl_lightning.federation.soundness import selected_checkpoint
from fl_lightning.inference.checkpoint import load_model_checkpoint
from fl_lightning.inference.cohort import Cohort
from fl_lightning.inference.score_files import ScoreFiles
from fl_lightning.study.file import as_text
from fl_lightning.study.plan import EXTERNAL, PlannedRun
from fl_lightning.study.status import unscored_cohorts
from fl_lightning.tracking.history import to_json
from fl_lightning.trainer import FederatedTrainer

COMMON = (
    "format_version",
    "round",
    "classes",
    "ordered",
    "cohort",
    "data_sha256",
    "notes",
    "problems",
)


def cohort_hashes(run: PlannedRun, data: PreparedData) -> dict[str, str]:
    """Reads and decodes the cohorts, so that a bad one is refused before anything trains."""
    hashes = {}
    for name, settings in run.external.items():
        try:
            decoded = _cohort(settings).read(data.classes, data.cache.preprocessing, _cache(run))
        except InputError as error:
            raise InputError(f"external.{name}: {error}") from error
        hashes[name] = decoded.sha256
        for note in decoded.notes():
            say(f"external.{name}: {note}")
    return hashes


def score_cohorts(trainer: FederatedTrainer, run: PlannedRun, folder: Path) -> None:
    for name in unscored_cohorts(run, folder):
        say(f"External cohort {name}")
        cohort, target = _cohort(run.external[name]), folder / EXTERNAL / name
        # Without a global model, the scores are the mean of the clients' own, as in the run's test.
        owners = {} if read_stored(folder / "results.json")["global_model"] else _clients(folder)
        outputs = {one: target / f"client{number}" for one, number in owners.items()}
        for client, output in (outputs or {None: target}).items():
            checkpoint, files = load_model_checkpoint(folder, client), ScoreFiles(output, True, 0)
            with trainer._scoring(checkpoint, None, (), files) as scoring:
                scoring.of_cohort(cohort, _cache(run))
        each = [read_stored(output / "results.json") for output in outputs.values() or [target]]
        results = (_mean_results(each) if owners else each[0]) | {"asked": run.external[name]}
        write_text(target / "results.json", to_json(results, 2) + "\n")


def _mean_results(each: list[dict[str, Any]]) -> dict[str, Any]:
    def mean(reports: Iterable[dict[str, Any]]) -> dict[str, Any]:
        return mean_report(
            [{k: math.nan if v is None else v for k, v in one.items()} for one in reports]
        )

    results = {key: each[0][key] for key in COMMON} | {"test": mean(one["test"] for one in each)}
    if sites := each[0].get("test_by_site"):
        by_site = {site: mean(one["test_by_site"][site] for one in each) for site in sites}
        results |= {"test_by_site": by_site, "test_worst_site": worst_site(by_site)}
    return results


def _cohort(settings: dict[str, Any]) -> Cohort:
    known, given = [field.name for field in fields(Cohort)], dict[str, Any]()
    for key, value in settings.items():
        require(key in known, f"unknown key {key}{suggestion(key, known)}")
        if key == "skip_bad":
            require(isinstance(value, bool), f"skip_bad must be true or false, not {value}")
        elif key in Cohort.LISTS:
            require(isinstance(value, list), f"{key} must be a list, not {value}")
            value = [*map(as_text, value)]
        else:
            value = absolute(value) if key in ("images", "root") else as_text(value)
        given[key] = value
    return Cohort(**given)


def _clients(folder: Path) -> dict[str | None, int]:
    return selected_checkpoint(folder)["clients"]


def _cache(run: PlannedRun) -> Path:
    own = run.config["data"]["cache_dir"]
    return absolute(own) if own else default_cache_dir()
