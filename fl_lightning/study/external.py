"""Scoring a finished run on the study's external cohorts."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from fl_lightning._base.console import say
from fl_lightning._base.files import absolute, default_cache_dir, write_text
from fl_lightning._base.formats import FORMAT_VERSION, read_stored
from fl_lightning.data.prepared import PreparedData
from fl_lightning.errors import InputError, require, suggestion
from fl_lightning.evaluation.scoring import mean_report
from fl_lightning.federation.soundness import selected_checkpoint
from fl_lightning.inference.checkpoint import load_model_checkpoint
from fl_lightning.inference.cohort import Cohort
from fl_lightning.inference.score_files import ScoreFiles
from fl_lightning.study.file import as_text
from fl_lightning.study.plan import EXTERNAL, PlannedRun
from fl_lightning.study.status import unscored_cohorts
from fl_lightning.tracking.history import to_json
from fl_lightning.trainer import FederatedTrainer


def cohort_hashes(run: PlannedRun, data: PreparedData) -> dict[str, str]:
    """Reads and decodes the cohorts, so that a bad one is refused before anything trains."""
    hashes = {}
    for name, settings in run.external.items():
        try:
            cohort = _cohort(settings)
            hashes[name] = cohort.read(data.classes, data.cache.preprocessing, _cache(run)).sha256
        except InputError as error:
            raise InputError(f"external.{name}: {error}") from error
    return hashes


def score_cohorts(trainer: FederatedTrainer, run: PlannedRun, folder: Path) -> None:
    for name in unscored_cohorts(run, folder):
        say(f"External cohort {name}")
        cohort, target = _cohort(run.external[name]), folder / EXTERNAL / name
        # Without a global model, the scores are the mean of the clients' own, as in the run's test.
        owners = {} if read_stored(folder / "results.json")["global_model"] else _clients(folder)
        outputs = {one: target / f"client{number}" for one, number in owners.items()}
        reports = []
        for client, output in (outputs or {None: target}).items():
            checkpoint, files = load_model_checkpoint(folder, client), ScoreFiles(output, True, 0)
            with trainer._scoring(checkpoint, None, (), files) as scoring:
                reports.append(scoring.of_cohort(cohort, _cache(run)))
        results = read_stored(output / "results.json")
        if owners:
            kept = ("round", "classes", "ordered", "cohort", "data_sha256", "notes", "problems")
            results = {key: results[key] for key in kept} | {"test": mean_report(reports)}
        results = {"format_version": FORMAT_VERSION} | results | {"asked": run.external[name]}
        write_text(target / "results.json", to_json(results, 2) + "\n")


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
