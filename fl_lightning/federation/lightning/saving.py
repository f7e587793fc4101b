"""The model's part of a checkpoint, such that Lightning's `load_from_checkpoint` reads it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import lightning
from lightning.pytorch import Callback as LightningCallback
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from fl_lightning._base.configurable import describe, is_described
from fl_lightning._base.storage import require_storable
from fl_lightning.client import Client
from fl_lightning.errors import InputError
from fl_lightning.federation.global_model import load_state
from fl_lightning.federation.lightning.carried import Carried
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.hooks.wrapped import Wrapped, overrides, unwrapped


def model_entries(model: nn.Module, trainer: StandInTrainer) -> dict[str, Any]:
    own = unwrapped(model)
    entries: dict[str, Any] = {"state_dict": dict(own.state_dict())}
    if isinstance(model, Wrapped):
        entries |= {"additions": dict(model.additions.state_dict()), **_for_lightning(own, trainer)}
    entries["global_step"] = trainer.global_step
    if trainer.carried.state:
        entries["carried"] = trainer.carried.state
    if listeners := _listeners(trainer):
        entries["listeners"] = listeners
    trainer.call("on_save_checkpoint", entries)
    require_storable(entries, f"a checkpoint of {type(own).__name__}")
    return apply_to_collection(entries, Tensor, Tensor.cpu)


def restore_model(model: nn.Module, trainer: StandInTrainer, checkpoint: dict[str, Any]) -> None:
    trainer.carried.restore(checkpoint.get("carried", {}))
    trainer.global_step = checkpoint.get("global_step", 0)
    trainer.call("on_load_checkpoint", checkpoint)
    load_state(unwrapped(model), checkpoint["state_dict"])
    if isinstance(model, Wrapped):
        load_state(model.additions, checkpoint["additions"])


def load_for_use(model: Client, checkpoint: Mapping[str, Any]) -> None:
    """Without what the methods had added to it."""
    own, state = unwrapped(model), checkpoint["state_dict"]
    Carried(own, (), has_hooks=True).adopt(checkpoint.get("carried", {}))
    if overrides(own, "on_load_checkpoint"):
        own.on_load_checkpoint(checkpoint)
    added = () if isinstance(model, Wrapped) else "additions."
    load_state(own, {key: state[key] for key in state if not key.startswith(added)})


def _listeners(trainer: StandInTrainer) -> dict[str, Any]:
    """The callbacks with a hook in validation or testing, and how to build those that tell."""
    hooks = [one for one in dir(LightningCallback) if one.startswith(("on_validation", "on_test"))]
    return {
        type(one).__name__: describe(one) if is_described(one) else None
        for one in trainer.callbacks
        if any(overrides(one, hook) for hook in hooks)
    }


def _for_lightning(own: Any, trainer: StandInTrainer) -> dict[str, Any]:
    entries: dict[str, Any] = {
        "pytorch-lightning_version": lightning.__version__,
        "epoch": trainer.current_epoch,
    }
    # Others, such as whole layers, have to be given to `load_from_checkpoint` again.
    plain = {}
    for name, value in own.hparams.items():
        with suppress(InputError):
            require_storable(value, name)
            plain[name] = value
    if holder := getattr(own, "_hparams_name", None):
        entries[own.CHECKPOINT_HYPER_PARAMS_NAME] = holder
    return entries | {own.CHECKPOINT_HYPER_PARAMS_KEY: plain}
