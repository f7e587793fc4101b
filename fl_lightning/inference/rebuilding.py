"""The model of a checkpoint, with proof that it is the one that was trained."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from lightning.pytorch import LightningModule

from fl_lightning._base.building import edits_kept
from fl_lightning._base.configurable import class_path
from fl_lightning._base.console import say
from fl_lightning._base.formats import advising
from fl_lightning.client import Client
from fl_lightning.errors import require
from fl_lightning.evaluation.probe import NORMALISATION, Probe, agree, probe
from fl_lightning.experiment.identity import is_shipped_model
from fl_lightning.experiment.traces import process_kept, traced
from fl_lightning.federation.checkpoints import Checkpoint
from fl_lightning.federation.global_model import make_resident
from fl_lightning.federation.lightning.refusals import require_a_module
from fl_lightning.federation.lightning.saving import load_for_use
from fl_lightning.hooks.wrapped import as_client
from fl_lightning.inference.checkpoint import rebuild


@contextmanager
def trained_model(
    checkpoint: Checkpoint,
    given: LightningModule | None,
    allow_code_change: bool,
    callbacks: Sequence[object] = (),
) -> Iterator[Client]:
    """`given`, or else the config's model, with the checkpoint's weights and on the CPU."""
    with process_kept():
        own = rebuild(Client, checkpoint, "model") if given is None else given
        require_a_module(own)
        # Its config may be that of a plain Client.
        require(
            type(own) is not Client or checkpoint["model_class"] == class_path(Client),
            f"the checkpoint's model is a {checkpoint['model_class']}: "
            "pass one as model=, in Python",
        )
        with traced(own, callbacks) as trace:
            model = as_client(own)
            with edits_kept(model):
                _build(model, checkpoint)
            with trace.training():
                _load(model, checkpoint)
                if not allow_code_change:
                    _require_the_trained_one(model, checkpoint)
                yield model


def load_into(model: Client, checkpoint: Checkpoint, is_checked: bool) -> None:
    with edits_kept(model):
        _build(model, checkpoint)
    _load(model, checkpoint)
    if not is_checked:
        _require_the_trained_one(model, checkpoint)


def is_proven(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint tells its model from any other."""
    return "probe" in checkpoint or (
        is_shipped_model(checkpoint["config"]) and checkpoint["model_class"] == class_path(Client)
    )


def _require_the_trained_one(model: Client, checkpoint: Checkpoint) -> None:
    if not is_proven(checkpoint):
        say("The checkpoint has no record of its layers: make sure that the model is as it was")
        return
    expected = checkpoint.get("probe") or _of_the_config(checkpoint)
    require(
        agree(probe(model, checkpoint["preprocessing"]["shape"], like=expected), expected),
        "this is not the model that was trained: from the checkpoint's weights, it computes "
        "something else. Give the settings that its class needs, or the model itself as model= in "
        "Python. To use it all the same, set trainer.allow_code_change=true",
    )
    if any(getattr(model, name).tolist() != expected[name].tolist() for name in NORMALISATION):
        say("model.mean and model.std are not those that the model was trained with")


def _of_the_config(checkpoint: Checkpoint) -> Probe:
    model = rebuild(Client, checkpoint, "model")
    _build(model, checkpoint)
    _load(model, checkpoint)
    return probe(model, checkpoint["preprocessing"]["shape"])


def _build(model: Client, checkpoint: Checkpoint) -> None:
    shape = tuple(checkpoint["preprocessing"]["shape"])
    # A layer may draw values that are no part of its state, such as a fixed projection.
    seed = checkpoint["config"]["seed_everything"]
    model.build(shape, len(checkpoint["classes"]), seed, pretrained=False)


def _load(model: Client, checkpoint: Checkpoint) -> None:
    with advising("If a script put the model together, pass it as model=, in Python"):
        load_for_use(model, checkpoint)
    model.rule = checkpoint.get("prediction", "mode")
    make_resident(model, torch.device("cpu"))
