"""The weights that a run starts from, which the methods' `setup` sees on every resume too."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy

from torch import Tensor

from fl_lightning._base.building import built_members, edits_kept
from fl_lightning._base.console import say
from fl_lightning._base.fingerprint import fingerprint
from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning.client import Client
from fl_lightning.data.decoding import Shape
from fl_lightning.errors import InputError, RunError
from fl_lightning.experiment.describing import with_input
from fl_lightning.experiment.identity import Experiment
from fl_lightning.federation.checkpoints import Checkpoint, save_checkpoint
from fl_lightning.federation.global_model import load_state, make_resident
from fl_lightning.federation.soundness import sound_start
from fl_lightning.hooks import Callback
from fl_lightning.hooks.callback import implementing
from fl_lightning.models.backbones import Backbone, ResNet
from fl_lightning.models.hub import HubBackbone
from fl_lightning.runtime.workers import Workers
from fl_lightning.tracking.folder import RunFolder

PRETRAINED = "the pretrained weights"


def build(
    model: Client, experiment: Experiment, shape: Shape, num_classes: int, is_resuming: bool
) -> Experiment:
    """Build the model, and add to `experiment` what only that shows."""
    model._sets_frozen_apart = experiment.revision != FIRST_REVISION or _has_partial_training(model)
    resting = model._users_modes()
    if model._options.init_from and built_members(model) != built_members(model, unchanged=True):
        say("The built layers that you have changed stay as they are, in spite of model.init_from")
    # The first revision built over whatever the user had changed.
    is_as_it_began = is_resuming and experiment.revision == FIRST_REVISION
    with nullcontext() if is_as_it_began else edits_kept(model):
        seed = experiment.config["seed_everything"]
        if build_layers(model, shape, num_classes, seed, is_resuming) and _loads_weights(model):
            weights = fingerprint(model.backbone).weights
            experiment = with_input(experiment, PRETRAINED, weights)
    # Layers that the user had changed are only now back in their places.
    model._keep_users_modes(resting)
    model._freeze_by_settings()
    # A factory may treat some parameters apart, which the optimiser's defaults do not show.
    with suppress(Exception):
        optimizer = model.optimizer([one for one in model.parameters() if one.requires_grad])
        groups = [
            {key: one for key, one in group.items() if one != optimizer.defaults.get(key)}
            | {"params": [tuple(one.shape) for one in group["params"]]}
            for group in optimizer.param_groups
        ]
        experiment = with_input(experiment, "the optimiser's parameter groups", groups)
    return experiment


def build_layers(
    model: Client, shape: Shape, num_classes: int, seed: int, is_resuming: bool
) -> bool:
    """Says whether it loaded the weights that the model names, which a run's folder also has."""
    # Their files are compared by hash, so nothing is gained by fetching or reading them again.
    is_known = model._options.init_from or isinstance(model.backbone, HubBackbone)
    if not (is_resuming and is_known):
        try:
            model.build(shape, num_classes, seed, pretrained=True)
        except (InputError, RunError, OSError):
            if not is_resuming:
                raise
        else:
            return True
    model.build(shape, num_classes, seed, pretrained=False)
    return False


class Start:
    """Kept in the run folder if a method looks at it, and the seed alone does not give it."""

    def __init__(self, model: Client, folder: RunFolder, callbacks: Sequence[Callback]) -> None:
        self._model, self._folder = model, folder
        self._is_seen = bool(implementing(callbacks, "setup"))
        self._file = folder.path / "start.ckpt"
        self._new: Checkpoint | None = None

    def agree(self, experiment: Experiment, allow_code_change: bool, workers: Workers) -> None:
        """Give every worker's model the run's first weights. This writes nothing."""
        make_resident(self._model, workers.device)
        workers.on_main(lambda: self._recall(experiment, allow_code_change))
        state = self._model.state_dict().values()
        workers.copy_from_main([one for one in state if isinstance(one, Tensor)])

    def keep(self) -> None:
        if self._new:
            save_checkpoint(self._new, self._file)
            self._new = None
        elif not self._folder.begun():
            self._file.unlink(missing_ok=True)

    def _recall(self, experiment: Experiment, allow_code_change: bool) -> None:
        self._folder.check(experiment, allow_code_change)
        if not self._folder.begun():
            if self._is_seen and (experiment.weights or PRETRAINED in experiment.inputs):
                state = {
                    name: one.cpu().clone() if isinstance(one, Tensor) else deepcopy(one)
                    for name, one in self._model.state_dict().items()
                }
                self._new = {"stage": "start", "state_dict": state}
        elif self._file.exists():
            load_state(self._model, sound_start(self._file))


def _has_partial_training(model: Client) -> bool:
    """A study of the first revision may have gained runs with these settings."""
    return bool(model._options.freeze or model._options.lora_rank)


def _loads_weights(model: Client) -> bool:
    backbone = model.backbone
    if model._options.init_from:
        return True
    if isinstance(backbone, HubBackbone):
        return backbone.pretrained
    is_able = (
        isinstance(backbone, Backbone)
        and type(backbone).load_pretrained is not Backbone.load_pretrained
    )
    return is_able and (not isinstance(backbone, ResNet) or bool(backbone.weights))
