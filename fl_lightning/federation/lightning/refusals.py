"""What users write for Lightning, and a federation cannot run."""

import dis
import inspect
from collections.abc import Iterator, Sequence
from itertools import pairwise
from types import CodeType
from typing import Any

from lightning.pytorch import Callback as LightningCallback
from lightning.pytorch import LightningModule, callbacks

from fl_lightning.client import SETUP_HOOKS, Client
from fl_lightning.data.module import FederatedData
from fl_lightning.errors import InputError, require
from fl_lightning.federation.lightning.carried import THAWING
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.hooks.wrapped import overrides

LOADERS = [f"{split}_dataloader" for split in ("train", "val", "test")]
TRANSFERS = ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
INSTEAD_OF_HOOK = {
    **dict.fromkeys(LOADERS, "give your Dataset to FederatedData as its source"),
    **dict.fromkeys(TRANSFERS, "augment through data.augmentation, and normalise in forward"),
    "training_epoch_end": "use on_train_epoch_end",
    "validation_epoch_end": "use on_validation_epoch_end",
    "test_epoch_end": "use on_test_epoch_end",
    "training_step_end": "do its work in training_step",
    "validation_step_end": "do its work in validation_step",
    "configure_sharded_model": "use configure_model",
}
INSTEAD_OF_CALLBACK = {
    callbacks.EarlyStopping: "use fl_lightning.callbacks.EarlyStopping, which follows the monitor",
    callbacks.Checkpoint: "a run keeps last.ckpt, and best.ckpt by trainer.monitor",
    callbacks.LearningRateMonitor: "a scheduled rate is logged as train/lr",
    callbacks.GradientAccumulationScheduler: "set trainer.accumulate_grad_batches",
    callbacks.BaseFinetuning: "set model.freeze, and go on from that run with model.init_from",
    callbacks.StochasticWeightAveraging: "FedSoup averages the models of several rounds",
    callbacks.WeightAveraging: "FedSoup averages the models of several rounds",
    callbacks.ProgressBar: "a run shows its own progress",
}
APPLIED_BY = {
    **dict.fromkeys(("lr_scheduler", "warmup_rounds", "head_lr"), "configure_optimizers"),
    "class_weights": "training_step",
}
TRAINING_HOOKS = ("on_train_", "on_validation_", "training_step", "validation_step")
THAWS = ("unfreeze", "requires_grad_")


def require_a_module(model: object) -> None:
    if isinstance(model, LightningModule):
        return
    is_older = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(model).__mro__)
    raise InputError(
        f"{type(model).__name__} comes from pytorch_lightning: import lightning.pytorch instead"
        if is_older
        else f"the model must be a LightningModule, not {type(model).__name__}. "
        "Pass a network as Client(backbone=...)"
    )


def require_runnable(module: Any, data: FederatedData) -> None:
    """What can be told before the model is built."""
    name = type(module).__name__
    for hook, instead in INSTEAD_OF_HOOK.items():
        require(not overrides(module, hook), f"{name}.{hook} would never be called: {instead}")
    for hook in (*LOADERS, *TRANSFERS, "prepare_data", "setup"):
        require(
            getattr(type(data), hook) is getattr(FederatedData, hook),
            f"{type(data).__name__}.{hook} would never be called: "
            f"{INSTEAD_OF_HOOK.get(hook, 'write a Source')}",
        )
    for hook in () if isinstance(module, Client) else ("training_step", "configure_optimizers"):
        require(overrides(module, hook), f"{name} has no {hook}")
    require(
        module.automatic_optimization,
        f"{name} optimises by hand, but the methods take part in each step: return the loss from "
        "training_step, and change gradients in on_before_optimizer_step or optimizer_step",
    )
    if isinstance(module, Client):
        _require_settings_used(module)
    for hook, code in _hooks_of(module):
        require(
            hook not in SETUP_HOOKS or not _trainer_attributes(code),
            f"{name}.{hook} runs before there is a trainer: read self.trainer in on_fit_start",
        )


def with_own_callbacks(module: Any, given: Sequence[LightningCallback]) -> list[LightningCallback]:
    """As in Lightning, those of `configure_callbacks` replace the trainer's of the same class."""
    own = module.configure_callbacks() or []
    own = list(own) if isinstance(own, Sequence) else [own]
    found = [one for one in given if type(one) not in map(type, own)] + own
    for callback in found:
        name = type(callback).__name__
        require(
            isinstance(callback, LightningCallback),
            f"configure_callbacks gives {name}: list a federated method in trainer.callbacks",
        )
        ready_made = [
            cls
            for cls in type(callback).__mro__
            if cls.__module__.startswith("lightning.")
            and cls not in (LightningCallback, callbacks.LambdaCallback)
        ]
        instead = [INSTEAD_OF_CALLBACK[cls] for cls in ready_made if cls in INSTEAD_OF_CALLBACK]
        require(
            not ready_made,
            f"{name} needs Lightning's own Trainer: {next(iter(instead), 'leave it out')}",
        )
    names = [type(callback).__name__ for callback in found]
    require(len(set(names)) == len(names), f"two Lightning callbacks have one class name: {names}")
    return found


def require_served(trainer: StandInTrainer) -> None:
    """Reads the hooks' code, so that a run does not fail in a late round."""
    module = trainer.lightning_module
    is_frozen = not all(parameter.requires_grad for parameter in module.parameters())
    for owner in (module, *trainer.callbacks):
        for hook, code in _hooks_of(owner):
            place = f"{type(owner).__name__}.{hook}"
            for attribute in _trainer_attributes(code):
                require(
                    hasattr(trainer, attribute),
                    f"{place} uses trainer.{attribute}, which a federation does not have: a hook "
                    "of fl_lightning.hooks.Callback sees the clients' data and the rounds",
                )
            if is_frozen and hook.startswith(TRAINING_HOOKS):
                require(not _thaws(code), f"{place} unfreezes parameters, but {THAWING}")


def notes_on(module: Any) -> list[str]:
    name, notes = type(module).__name__, []
    if overrides(module, "predict_step"):
        notes.append(f"predict and export use {name}.forward, and not its predict_step")
    return notes


def _require_settings_used(model: Client) -> None:
    """An override that neither calls ours nor reads a setting would drop it in silence."""
    used = {
        name
        for cls in type(model).__mro__[: type(model).__mro__.index(Client)]
        for key, member in vars(cls).items()
        if inspect.isfunction(member) and key != "__init__"
        for name in inspect.unwrap(member).__code__.co_names
    }
    for setting, hook in APPLIED_BY.items():
        require(
            not (getattr(model._options, setting) and overrides(model, hook))
            or used & {hook, setting},
            f"{type(model).__name__}.{hook} replaces the one that applies model.{setting}: call "
            f"super().{hook} in it, or leave the setting out",
        )


def _hooks_of(owner: object) -> Iterator[tuple[str, CodeType]]:
    base = LightningModule if isinstance(owner, LightningModule) else LightningCallback
    for hook in dir(base):
        is_called = "predict" not in hook and not hook.startswith("_")
        if is_called and inspect.isfunction(getattr(base, hook)) and overrides(owner, hook):
            function = inspect.unwrap(getattr(owner, hook))
            if code := getattr(function, "__code__", None):
                yield hook, code


def _trainer_attributes(code: CodeType) -> list[str]:
    return [
        second.argval
        for first, second in pairwise(dis.get_instructions(code))
        if first.argval == "trainer"
        and first.opname != "LOAD_CONST"
        and second.opname in ("LOAD_ATTR", "LOAD_METHOD")
    ]


def _thaws(code: CodeType) -> bool:
    """`unfreeze()`, `requires_grad_()`, `requires_grad_(True)` or `requires_grad = True`."""
    steps = [step.argval for step in dis.get_instructions(code)]
    return any(
        (name in THAWS and (after is True or (after == 0 and after is not False)))
        or (name == "requires_grad" and before is True)
        for before, name, after in zip(steps, steps[2:], steps[3:], strict=False)
    )
