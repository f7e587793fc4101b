"""The `validate` and `test` commands."""

from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Callback as LightningCallback
from lightning.pytorch.loggers.logger import DummyLogger

from fl_lightning._base.console import say
from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning.client import Client
from fl_lightning.data.decoding import Preprocessing
from fl_lightning.data.module import FederatedData, prepare
from fl_lightning.errors import listing, require
from fl_lightning.evaluation.scoring import evaluate, scorer_of, worst_site
from fl_lightning.experiment.describing import describe_data
from fl_lightning.federation.checkpoints import Checkpoint
from fl_lightning.federation.global_model import make_resident
from fl_lightning.federation.lightning.evaluating import OwnEvaluation
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.federation.recipe import Recipe
from fl_lightning.federation.soundness import require_scores_as_logged
from fl_lightning.hooks import Stage
from fl_lightning.inference.checkpoint import rebuild
from fl_lightning.inference.listeners import listeners, listening
from fl_lightning.inference.unseen import with_unseen_split
from fl_lightning.runtime.hardware import Hardware
from fl_lightning.runtime.workers import Workers
from fl_lightning.tracking.history import History
from fl_lightning.tracking.tables import score_lines, site_lines


def score_split(
    checkpoint: Checkpoint,
    model: Client,
    data: FederatedData | None,
    split: str,
    hardware: Hardware,
    is_checked: bool,
    callbacks: Sequence[LightningCallback],
) -> dict[str, Any]:
    """Unless `is_checked`, the model must first show the validation loss that the run logged."""
    with hardware.applied():
        workers = hardware.one_worker()
        report = _report(checkpoint, model, data, split, workers, is_checked, callbacks)
    ordered = checkpoint.get("ordered", True)
    name = "Test" if split == "test" else "Validation"
    say(f"{name} scores of round {checkpoint['round']}:\n{score_lines(report, ordered)}")
    if lacking := [one for one in checkpoint.get("higher_is_better", ()) if one not in report]:
        say(f"Not scored here, unlike in the run: {listing(lacking)}. Pass its model as model=")
    if "by_site" in report:
        say(site_lines(report["by_site"], report["worst_site"], ordered))
    return report


def _report(
    checkpoint: Checkpoint,
    model: Client,
    data: FederatedData | None,
    split: str,
    workers: Workers,
    is_checked: bool,
    callbacks: Sequence[LightningCallback],
) -> dict[str, Any]:
    data = data or rebuild(FederatedData, checkpoint, "data")
    settings = describe_data(data)
    prepared = prepare(
        data,
        checkpoint["config"]["seed_everything"],
        preprocessing=Preprocessing.restore(checkpoint["preprocessing"]),
        revision=checkpoint.get("revision", FIRST_REVISION),
    )
    require(
        prepared.classes == checkpoint["classes"],
        f"the data has the classes {prepared.classes}, but the checkpoint {checkpoint['classes']}: "
        "set data.source.classes",
    )
    make_resident(model, workers.device)
    if prepared.sha256 != checkpoint["data_sha256"]:
        prepared = with_unseen_split(prepared, settings, checkpoint, split)
    elif not is_checked:
        validation, history = prepared.samples("val", workers.device), History(checkpoint["folder"])
        require_scores_as_logged(model, validation, workers, history, checkpoint["round"])
    samples = prepared.samples(split, workers.device)
    require(len(samples), f"the data has no {split} images")
    scorer = scorer_of(model, samples.num_classes)
    users = scorer.higher_is_better()
    users |= {
        name: one for name, one in checkpoint.get("higher_is_better", {}).items() if name in users
    }
    evaluation = evaluate(model, samples, workers, scorer=scorer)
    stage = Stage(
        "main", model, checkpoint["round"], (), checkpoint["config"]["trainer"]["local_epochs"]
    )
    callbacks = listeners(checkpoint, model, callbacks)
    trainer = StandInTrainer(stage, Recipe(), checkpoint["folder"], workers.precision, callbacks)
    trainer.global_step = checkpoint.get("global_step", 0)
    trainer.loggers = [DummyLogger()]
    with listening(trainer, checkpoint, "test" if split == "test" else "validate"):
        own = OwnEvaluation(
            "test" if split == "test" else "validation", model, trainer, samples, workers
        )
        evaluation = own.added_to(evaluation, checkpoint["round"])
    if by_site := evaluation.by_site(prepared.sites(split)):
        return evaluation.report() | {"by_site": by_site, "worst_site": worst_site(by_site, users)}
    return evaluation.report()
