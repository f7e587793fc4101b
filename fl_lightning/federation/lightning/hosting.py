"""Fitting a user's module into a run: the hooks around the fit, its validation, and a rehearsal."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

from fl_lightning._base.seeding import reseed
from fl_lightning.client import Client
from fl_lightning.data.prepared import TrainingData
from fl_lightning.errors import require
from fl_lightning.federation.compilable import choose_parts
from fl_lightning.federation.context import StageContext
from fl_lightning.federation.lightning.evaluating import OwnEvaluation
from fl_lightning.federation.lightning.refusals import notes_on, require_served
from fl_lightning.federation.lightning.schedule import Schedule, monitored
from fl_lightning.federation.lightning.stand_in import OWN, StandInTrainer
from fl_lightning.federation.personal import is_personal_only, map_personal_models
from fl_lightning.federation.selection import OwnScores
from fl_lightning.federation.visit import Visit
from fl_lightning.hooks.wrapped import Wrapped, overrides
from fl_lightning.runtime.switches import attribute_set


@contextmanager
def hosted(trainer: StandInTrainer, seed: int) -> Iterator[None]:
    if trainer.recipe.calls_hooks:
        require_served(trainer)
    with trainer.attached():
        try:
            reseed(seed, "fit")
            trainer.call_callbacks("setup", "fit")
            trainer.call("on_fit_start")
            yield
            trainer.call("on_fit_end")
            trainer.call("teardown", "fit")
        except BaseException as error:
            trainer.call_callbacks("on_exception", error)
            raise


def own_validation(context: StageContext, data: TrainingData) -> tuple[OwnScores, list[str]]:
    """What gives the module's own validation scores of a round, and their keys."""
    model, trainer, workers = context.module, context.trainer, context.workers
    whole = OwnEvaluation("validation", model, trainer, data.validation, workers)

    def of_a_client(visit: Visit) -> dict[str, float]:
        own = OwnEvaluation("validation", model, trainer, visit.validation, workers)
        return own.alone(visit.round)

    def mean_over_clients(round: int, _: Mapping[str, float]) -> dict[str, float]:
        logged = map_personal_models(context, data, round, of_a_client).values()
        keys = dict.fromkeys(key for own in logged for key in own)
        return {key: float(np.mean([own[key] for own in logged if key in own])) for key in keys}

    def with_optimizer(round: int, scores: Mapping[str, float]) -> dict[str, float]:
        with attribute_set(trainer, "global_step", trainer.global_step):
            _schedule(context, data, round + 1)
        is_personal = is_personal_only(context.stage.callbacks)
        return (mean_over_clients if is_personal else whole)(round, scores)

    if not whole.is_wanted:
        return whole, []
    _schedule(context, data, 1)
    trainer.client = None
    return with_optimizer, whole.names()


def _schedule(context: StageContext, data: TrainingData, round: int) -> Schedule:
    """The largest client's, for hooks that ask for the optimiser outside training."""
    client = max(data.clients, key=lambda one: len(data.clients[one].train))
    # The round before may not have its scores yet, so no client must go on from this.
    aside = replace(context, replays=dict(context.replays))
    return Visit(aside, round, client, data.clients[client], "rehearsal", True).schedule()


def rehearse(
    context: StageContext, data: TrainingData, keys: Sequence[str], mode: str
) -> list[str]:
    """Refuse an optimiser or a schedule that would fail later. Returns notes for the user.

    Args:
        keys: Those that validation will give a round's row.
        mode: Whether the trainer's monitor is best at its min or its max.
    """
    trainer, model = context.trainer, context.module
    schedule = _schedule(context, data, 1)
    notes = notes_on(trainer.lightning_module)
    notes += [
        f"The model's own {key.replace(OWN, 'val/')} is logged as {key}, beside the shipped score"
        for key in keys
        if key.startswith(OWN) and key != trainer.monitor
    ]
    if not trainer.recipe.calls_hooks:
        notes.append(
            "This run began before a model's Lightning hooks and counters were served, and goes "
            f"on without those of {type(model).__name__}. To have them, run in another folder"
        )
    is_own = overrides(trainer.lightning_module, "configure_optimizers")
    for config in schedule.configs:
        scheduler = getattr(config.scheduler, "after", None) or config.scheduler
        if config.reduce_on_plateau and "train" not in str(config.monitor):
            key = monitored(config, dict.fromkeys([*keys, "train/loss"]))
            require(
                is_own or key != trainer.monitor or getattr(scheduler, "mode", mode) == mode,
                f"{key} is best at its {mode}, so the scheduler needs mode={mode}",
            )
        if type(scheduler) is CosineAnnealingLR and config.interval == "epoch":
            length = (scheduler.T_max + getattr(config.scheduler, "steps", 0)) * config.frequency
            if length + config.frequency < trainer.max_epochs:
                notes.append(
                    f"The learning rate rises again after round {length // trainer.local_epochs}, "
                    "when the cosine has ended. Raise the scheduler's T_max with the rounds"
                )
            elif length > trainer.max_epochs + config.frequency:
                notes.append(
                    f"The run ends before its cosine, which lasts {length // trainer.local_epochs} "
                    "rounds, so the learning rate falls only part of the way. Unless you will "
                    "raise the rounds later, lower the scheduler's T_max with them"
                )
    schedule.go_to(context.stage.rounds + 1)
    for config in schedule.configs:
        scheduler = getattr(config.scheduler, "after", None) or config.scheduler
        if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch < scheduler.total_steps - 1:
            notes.append(
                f"The run takes only {scheduler.last_epoch} of OneCycleLR's "
                f"{scheduler.total_steps} steps"
            )
    if isinstance(model, Wrapped) and model._evaluating:
        count = len(model._evaluating)
        notes.append(f"{count} of the model's layers are in eval mode, and stay so in training")
    if isinstance(model, Client):
        model._try_class_weights(data.validation.num_classes)
    if trainer.recipe.compiles:
        notes += choose_parts(context, data)
    return notes
