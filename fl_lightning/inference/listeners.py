"""The Lightning callbacks that hear of a checkpoint's validation or test."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pydoc import locate

from jsonargparse import ArgumentError
from lightning.pytorch import Callback as LightningCallback
from torch import nn

from fl_lightning._base.console import say
from fl_lightning.client import Client
from fl_lightning.errors import listing
from fl_lightning.experiment.parser import TextParser
from fl_lightning.federation.checkpoints import Checkpoint
from fl_lightning.federation.lightning.carried import Carried
from fl_lightning.federation.lightning.refusals import with_own_callbacks
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.hooks.wrapped import unwrapped


def listeners(
    checkpoint: Checkpoint, model: Client, given: Sequence[LightningCallback]
) -> list[LightningCallback]:
    """Those that are given, the module's own, and the rest of the run's."""
    found = with_own_callbacks(unwrapped(model), given)
    present, lacking = {type(one).__name__ for one in found}, []
    for name, entry in checkpoint.get("listeners", {}).items():
        if name in present:
            continue
        if again := entry and _built(entry):
            found.append(again)
        else:
            lacking.append(name)
    if lacking:
        say(f"Not called here, unlike in the run: {listing(lacking)}. List it in trainer.callbacks")
    order = [*checkpoint.get("listeners", ())]
    return sorted(found, key=lambda one: [*order, name := type(one).__name__].index(name))


@contextmanager
def listening(trainer: StandInTrainer, checkpoint: Checkpoint, stage: str) -> Iterator[None]:
    """The callbacks are as they were in the checkpoint's round."""
    with trainer.attached():
        trainer.call_callbacks("setup", stage)
        Carried(nn.Module(), trainer.callbacks, False).adopt(checkpoint.get("carried", {}))
        trainer.call_callbacks("on_load_checkpoint", checkpoint)
        yield
        trainer.call_callbacks("teardown", stage)


def _built(entry: dict[str, object]) -> LightningCallback | None:
    if locate(str(entry["class_path"])) is None:
        return None
    parser = TextParser(exit_on_error=False)
    parser.add_subclass_arguments(LightningCallback, "callback", fail_untyped=False)
    with suppress(ArgumentError, TypeError, ValueError):
        settings = parser.parse_object({"callback": entry})
        built: LightningCallback = parser.instantiate(settings).callback
        return built
    return None
