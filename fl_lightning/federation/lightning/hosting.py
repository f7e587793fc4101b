"""The hooks that run once in a fit, on every worker."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch.optim.lr_scheduler import CosineAnnealingLR

from fl_lightning._base.seeding import reseed
from fl_lightning.client import Client
from fl_lightning.data.prepared import TrainingData
from fl_lightning.errors import require
from fl_lightning.federation.context import StageContext
from fl_lightning.federation.lightning.refusals import notes_on, require_served
from fl_lightning.federation.lightning.schedule import monitored
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.federation.visit import Visit
from fl_lightning.hooks.wrapped import Wrapped


@contextmanager
def hosted(trainer: StandInTrainer, seed: int) -> Iterator[None]:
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


def rehearse(
    context: StageContext, data: TrainingData, keys: Sequence[str], mode: str
) -> list[str]:
    """Refuse an optimiser or a schedule that would fail later. Returns notes for the user.

    Args:
        keys: Those that validation will give a round's row.
        mode: Whether the trainer's monitor is best at its min or its max.
    """
    trainer, model = context.trainer, context.module
    client = min(data.clients, key=lambda one: len(data.clients[one].train))
    schedule = Visit(context, 1, client, data.clients[client], "rehearsal", True).schedule()
    notes = notes_on(trainer.lightning_module)
    for config in schedule.configs:
        scheduler = getattr(config.scheduler, "after", None) or config.scheduler
        if config.reduce_on_plateau and "train" not in str(config.monitor):
            key = monitored(config, dict.fromkeys([*keys, "train/loss"]))
            require(
                key != trainer.monitor or getattr(scheduler, "mode", mode) == mode,
                f"{key} is best at its {mode}, so the scheduler needs mode={mode}",
            )
        if type(scheduler) is CosineAnnealingLR and config.interval == "epoch":
            length = (scheduler.T_max + getattr(config.scheduler, "steps", 0)) * config.frequency
            if length + config.frequency < trainer.max_epochs:
                notes.append(
                    f"The learning rate rises again after round {length // trainer.local_epochs}, "
                    "when the cosine has ended. Raise the scheduler's T_max with the rounds"
                )
    schedule.go_to(context.stage.rounds + 1)
    if isinstance(model, Wrapped) and model._evaluating:
        count = len(model._evaluating)
        notes.append(f"{count} of the model's layers are in eval mode, and stay so in training")
    if isinstance(model, Client):
        model._try_class_weights(data.validation.num_classes)
    return notes
