"""The `validate` and `test` commands."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback as LightningCallback
from lightning.pytorch.loggers.logger import DummyLogger

from fl_lightning._base.calibration import Calibration
from fl_lightning._base.clinical import is_clinical
from fl_lightning._base.console import say
from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning.client import Client
from fl_lightning.data.catalog import Catalog, Source
from fl_lightning.data.decoding import Preprocessing
from fl_lightning.data.module import FederatedData, prepare
from fl_lightning.data.prepared import PreparedData
from fl_lightning.data.samples import Samples
from fl_lightning.data.sources.table import ImageTable
from fl_lightning.errors import listing, require
from fl_lightning.evaluation.clinic import UNCALIBRATED, Clinic
from fl_lightning.evaluation.scoring import (
    Evaluation,
    evaluate,
    rows_by_value,
    scorer_of,
    worst_site,
)
from fl_lightning.experiment.describing import describe_data
from fl_lightning.federation.checkpoints import Checkpoint
from fl_lightning.federation.global_model import make_resident
from fl_lightning.federation.lightning.evaluating import OwnEvaluation
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.federation.recipe import Recipe
from fl_lightning.federation.soundness import require_scores_as_logged
from fl_lightning.hooks import Stage
from fl_lightning.inference.checkpoint import eval_batch_size, rebuild
from fl_lightning.inference.cohort import Cohort, Decoded
from fl_lightning.inference.listeners import listeners, listening
from fl_lightning.inference.score_files import Listed, ScoreFiles
from fl_lightning.inference.unseen import with_unseen_split
from fl_lightning.runtime.workers import Workers
from fl_lightning.tracking.history import History
from fl_lightning.tracking.tables import group_lines, one_class_warning, score_lines, site_lines

MOST_VALUES = 100


@dataclass(frozen=True)
class Scoring:
    """A checkpoint's model, and what is asked of it.

    Attributes:
        by: Columns of the table, for whose values it is scored as well.
    """

    checkpoint: Checkpoint
    model: Client
    workers: Workers
    callbacks: Sequence[LightningCallback]
    calibration: Calibration | None
    by: Sequence[str] = ()
    files: ScoreFiles | None = None

    def of_split(self, data: FederatedData | None, split: str, is_checked: bool) -> dict[str, Any]:
        """Unless `is_checked`, the model must first show the validation loss of its run."""
        data = data or rebuild(FederatedData, self.checkpoint, "data")
        prepared = self._prepared(data, split, is_checked)
        samples = prepared.samples(split, self.workers.device)
        require(len(samples), f"the data has no {split} images")
        rows, sites = prepared.rows(split).tolist(), prepared.sites(split)
        listed = self._listed(data.source, prepared.catalog, rows, sites)
        return self._score(samples, listed, split, {"data_sha256": prepared.sha256})

    def of_cohort(self, cohort: Cohort, cache_dir: Path | None = None) -> dict[str, Any]:
        """Without a `cache_dir`, no decoded image is left behind."""
        checkpoint = self.checkpoint
        preprocessing = Preprocessing.restore(checkpoint["preprocessing"])
        with tempfile.TemporaryDirectory(prefix="fl-lightning-") as scratch:
            decoded = cohort.read(checkpoint["classes"], preprocessing, cache_dir or Path(scratch))
            catalog, rows = decoded.catalog, range(decoded.cache.count)
            listed = self._listed(decoded.source, catalog, rows, catalog.sites)
            notes = decoded.notes() + _notes_on_seen(decoded, checkpoint)
            say("\n".join([f"Scoring {len(rows):,} images of {cohort.images}", *notes]))
            make_resident(self.model, self.workers.device)
            batch_size = eval_batch_size(checkpoint)
            chosen = cohort.chosen().items()
            settings = {key: str(one) if isinstance(one, Path) else one for key, one in chosen}
            about: dict[str, Any] = {
                "cohort": settings,
                "data_sha256": decoded.sha256,
                "notes": notes,
            }
            about["problems"] = len(catalog.problems)
            return self._score(
                decoded.samples(batch_size, self.workers.device), listed, "test", about
            )

    def _prepared(self, data: FederatedData, split: str, is_checked: bool) -> PreparedData:
        checkpoint, workers, settings = self.checkpoint, self.workers, describe_data(data)
        prepared = prepare(
            data,
            checkpoint["config"]["seed_everything"],
            preprocessing=Preprocessing.restore(checkpoint["preprocessing"]),
            revision=checkpoint.get("revision", FIRST_REVISION),
        )
        require(
            prepared.classes == checkpoint["classes"],
            f"the data has the classes {prepared.classes}, but the checkpoint "
            f"{checkpoint['classes']}: set data.source.classes",
        )
        make_resident(self.model, workers.device)
        if prepared.sha256 != checkpoint["data_sha256"]:
            return with_unseen_split(prepared, settings, checkpoint, split)
        if not is_checked:
            validation = prepared.samples("val", workers.device)
            history = History(checkpoint["folder"])
            require_scores_as_logged(self.model, validation, workers, history, checkpoint["round"])
        return prepared

    def _listed(
        self, source: Source, catalog: Catalog, rows: Sequence[int], sites: Sequence[str]
    ) -> Listed:
        names = [catalog.names[row] for row in rows]
        groups = [catalog.groups[row] for row in rows] if catalog.groups else []
        return Listed(names, groups, sites, _columns(source, self.by, names) if self.by else {})

    def _score(
        self, samples: Samples, listed: Listed, split: str, about: dict[str, Any]
    ) -> dict[str, Any]:
        checkpoint, evaluation = self.checkpoint, self._evaluate(samples, split)
        report, users = evaluation.report(), evaluation.scorer.higher_is_better()
        users |= {k: one for k, one in checkpoint.get("higher_is_better", {}).items() if k in users}
        if by_site := evaluation.by_site(listed.sites):
            report |= {"by_site": by_site, "worst_site": worst_site(by_site, users)}
        if listed.columns:
            report["by_column"] = {
                column: {one: evaluation.report(rows) for one, rows in rows_by_value(cells).items()}
                for column, cells in listed.columns.items()
            }
        self._announce(report, split)
        if self.files:
            known = {key: checkpoint[key] for key in ("round", "classes")}
            known |= {"ordered": checkpoint.get("ordered", True), "prediction": self.model.rule}
            self.files.write(
                evaluation, report, listed, known | about | {"higher_is_better": users}
            )
        return _with_nulls(report)

    def _evaluate(self, samples: Samples, split: str) -> Evaluation:
        checkpoint, model, workers = self.checkpoint, self.model, self.workers
        evaluation = evaluate(model, samples, workers, scorer=scorer_of(model, samples.num_classes))
        epochs = checkpoint["config"]["trainer"]["local_epochs"]
        stage = Stage("main", model, checkpoint["round"], (), epochs)
        heard = listeners(checkpoint, model, self.callbacks)
        trainer = StandInTrainer(stage, Recipe(), checkpoint["folder"], workers.precision, heard)
        trainer.global_step = checkpoint.get("global_step", 0)
        trainer.loggers = [DummyLogger()]
        kind, command = ("test", "test") if split == "test" else ("validation", "validate")
        with listening(trainer, checkpoint, command):
            own = OwnEvaluation(kind, model, trainer, samples, workers)
            evaluation = own.added_to(evaluation, checkpoint["round"])
        clinic = Clinic(checkpoint["classes"], checkpoint.get("ordered", True))
        return clinic.added_to(evaluation, self.calibration)

    def _announce(self, report: dict[str, Any], split: str) -> None:
        checkpoint = self.checkpoint
        ordered, name = checkpoint.get("ordered", True), "Test" if split == "test" else "Validation"
        say(f"{name} scores of round {checkpoint['round']}:\n{score_lines(report, ordered)}")
        if lacking := [one for one in checkpoint.get("higher_is_better", ()) if one not in report]:
            say(f"Not scored here, unlike in the run: {listing(lacking)}. Pass its model as model=")
        if not self.calibration:
            say(f"There are no calibrated or referral scores: {UNCALIBRATED}")
        if "by_site" in report:
            say(site_lines(report["by_site"], report["worst_site"], ordered))
        for column, groups in report.get("by_column", {}).items():
            say(group_lines(column, groups, ordered))
        if warning := one_class_warning(report, checkpoint["classes"]):
            say(warning)


def _with_nulls(report: dict[str, Any]) -> dict[str, Any]:
    """As `fit` returns them. Clinical scores are often undefined, and NaN equals nothing."""

    def converted(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _with_nulls(value)
        return None if is_clinical(name) and math.isnan(value) else value

    return {name: converted(name, value) for name, value in report.items()}


def _columns(source: Source, by: Sequence[str], names: list[str]) -> dict[str, list[str]]:
    require(
        isinstance(source, ImageTable), "by names columns, so the images must come from a table"
    )
    assert isinstance(source, ImageTable)
    columns = {name: [cells[one] for one in names] for name, cells in source._cells(by).items()}
    for name, cells in columns.items():
        require(
            len(set(cells)) <= MOST_VALUES,
            f"by: {name} has {len(set(cells)):,} values, and the limit is {MOST_VALUES}. Add a "
            "column that puts them in bands",
        )
    return columns


def _notes_on_seen(cohort: Decoded, checkpoint: Checkpoint) -> list[str]:
    if "images" not in checkpoint:
        return [
            "The checkpoint has no record of its training images, so these are taken to be others"
        ]
    earlier = np.concatenate([checkpoint["images"][split].numpy() for split in ("train", "val")])
    names = cohort.catalog.names
    seen = [names[row] for row in np.flatnonzero(np.isin(cohort.cache.image_ids, earlier)).tolist()]
    return [
        f"Warning: the run trained or validated on {len(seen):,} of these images, so this is no "
        f"external validation: {listing(seen, 3)}"
    ] * bool(seen)
