"""What `Callback.setup` is handed, and the stages that it can add."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import LightningModule
from numpy.typing import NDArray
from torch import nn

from fl_lightning._base.formats import REVISION
from fl_lightning._base.seeding import generator, reseed
from fl_lightning.client import Client
from fl_lightning.data.samples import ClientData, Samples, relabel
from fl_lightning.errors import require, require_at_least
from fl_lightning.hooks.callback import Callback, implementing

Added = TypeVar("Added", bound=nn.Module)


@dataclass(frozen=True)
class Stage:
    """A further federation on the same clients, which runs before the main one.

    It has its own module, rounds and checkpoint. A method adds it with `Setup.add_stage`, as FedFed
    does to train its autoencoder. By the main stage's first round, the module holds the stage's
    last global weights, after a resume too.

    Attributes:
        name: One word. The stage's files go to `stages/<name>` in the run folder.
        module: Has `training_step`, which returns the loss, and `configure_optimizers`.
        rounds: The number of the stage's rounds.
        callbacks: Only these act in the stage. Unless one of them has `weigh`, clients count
            equally.
        local_epochs: A client's passes over its images in each round.
        clients_per_round: How many clients train in a round. By default all.
        batch_size: Images per step. By default the run's.

    Examples:
        A stage that learns the images' mean brightness, with one step at each client:

        >>> import torch
        >>> from lightning.pytorch import LightningModule
        >>> from fl_lightning import Client, FederatedData, FederatedTrainer
        >>> from fl_lightning.data import Phantom
        >>> from fl_lightning.hooks import Callback, Stage
        >>> class Brightness(LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.level = torch.nn.Parameter(torch.zeros(1))
        ...     def training_step(self, batch, batch_idx):
        ...         return (batch[0] - self.level).square().mean()
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.5)
        >>> class Measure(Callback):
        ...     def setup(self, setup):
        ...         self.brightness = Brightness()
        ...         setup.add_stage(Stage("brightness", self.brightness, rounds=1, batch_size=64))
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> measure = Measure()
        >>> trainer = FederatedTrainer(rounds=1, devices=1, callbacks=[measure])
        >>> results = trainer.fit(Client(), data)
        >>> round(measure.brightness.level.item(), 2)
        0.35
    """

    name: str
    module: LightningModule
    rounds: int
    callbacks: Sequence[Callback] = ()
    local_epochs: int = 1
    clients_per_round: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        require(self.name.isidentifier(), f"a stage's name must be one word, not {self.name!r}")
        require_at_least(
            1,
            rounds=self.rounds,
            local_epochs=self.local_epochs,
            clients_per_round=self.clients_per_round,
            batch_size=self.batch_size,
        )


@dataclass
class Setup:
    """The run before its first round, as `Callback.setup` gets it.

    Attributes:
        module: The main stage's model, with its initial weights.
        clients: The data of all clients that have training images, by id.
        validation: All validation images together.
        num_classes: The number of classes.
        ordered: Whether the classes are known to run from lowest to highest.
        image_shape: The images' channels, height and width.
        rounds: How many rounds the main stage is to run.
        clients_per_round: How many clients train in each of them.
        callbacks: All callbacks of the main stage, this one included.
        folder: The run folder. It may not exist yet, so write to it from later hooks.
        device: The device that this worker trains on.
        seed: The run's seed.
        stages: The stages that `add_stage` has added so far.
        notes: The notes that `note` has added so far.
        local_epochs: The trainer's setting of this name.
        local_steps: The same.
        accumulate_grad_batches: The same.
        precision: The one in use, such as `32-true`.
        privacy: What `declare_privacy` has declared so far.
        revision: The one under which the run began, as in its `run.json`. A shipped method that has
            been corrected reads it, so that an older run goes on as it began.

    Examples:
        >>> from fl_lightning import Client, FederatedData, FederatedTrainer
        >>> from fl_lightning.data import Phantom
        >>> from fl_lightning.hooks import Callback
        >>> class Census(Callback):
        ...     def setup(self, setup):
        ...         sizes = [len(client.train) for client in setup.clients.values()]
        ...         setup.note(f"{len(sizes)} clients hold {sum(sizes)} training images")
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> trainer = FederatedTrainer(rounds=1, devices=1, callbacks=[Census()])
        >>> results = trainer.fit(Client(), data)
        >>> results["notes"]
        ['5 clients hold 160 training images']
    """

    module: Client
    clients: Mapping[int, ClientData]
    validation: Samples
    num_classes: int
    ordered: bool
    image_shape: tuple[int, int, int]
    rounds: int
    clients_per_round: int
    callbacks: Sequence[Callback]
    folder: Path
    device: torch.device
    seed: int
    stages: list[Stage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    local_epochs: int = 1
    local_steps: int | None = None
    accumulate_grad_batches: int = 1
    precision: str = "32-true"
    privacy: dict[str, Any] | None = None
    revision: int = REVISION
    _digest: Callable[[], str] = field(default=str, repr=False)

    def digest(self) -> str:
        """A hash of the run's settings, data, code and first weights, whatever its rounds.

        Runs with one seed draw the same numbers, so subtracting their models would cancel a
        private method's noise. Put this into the `purpose` of such draws, and into `state_dict`.
        """
        return self._digest()

    def steps_of(self, client: int) -> int:
        """The client's optimiser steps in a round, unless a method changes its phases or images."""
        batches = self.clients[client].train.num_batches()
        steps = self.local_steps or math.ceil(batches / self.accumulate_grad_batches)
        return steps * self.local_epochs

    def add_module(self, name: str, build: Callable[[], Added]) -> Added:
        """Add a module that is trained and averaged with the model, such as a projection.

        Args:
            name: Its key in `module.additions`.
            build: Creates it. Its random weights depend on the run's seed and `name` alone.

        Returns:
            The new module, on the training device.
        """
        require(name not in self.module.additions, f"two callbacks add a module named {name!r}")
        reseed(self.seed, "addition", name)
        self.module.additions[name] = added = build().to(self.device)
        return added

    def implementing(self, hook: str) -> list[Callback]:
        """The main stage's callbacks that override the hook of this name."""
        return implementing(self.callbacks, hook)

    def add_stage(self, stage: Stage) -> None:
        """Run `stage` before the main one, and after the stages that were added earlier."""
        taken = ["main", *(other.name for other in self.stages)]
        require(stage.name not in taken, f"there is already a stage named {stage.name!r}")
        self.stages.append(stage)

    def relabel(self, client: int, labels: NDArray) -> None:
        """Replace the labels of a client's training images, one for each, in all stages."""
        samples, labels = self.clients[client].train, np.asarray(labels)
        require(
            labels.shape == (len(samples),) and np.isin(labels, range(self.num_classes)).all(),
            f"client {client} needs {len(samples)} labels from 0 to {self.num_classes - 1}",
        )
        relabel(samples, labels)

    def stage_folder(self, name: str) -> Path:
        """The folder in which the stage of this name keeps its files."""
        return stage_folder(self.folder, name)

    def note(self, text: str) -> None:
        """Print a message once, before training, and keep it under `notes` in `results.json`."""
        self.notes.append(text)

    def declare_privacy(self, unit: str, delta: float, not_covered: Sequence[str]) -> None:
        """Say that training is differentially private, so that `results.json` gets `privacy`.

        In each round, log the ε that is spent so far as `privacy/epsilon`.

        Args:
            unit: What the guarantee hides the presence of, such as `client` or `image`.
            delta: The δ at which ε is given.
            not_covered: A phrase for each thing to which the guarantee does not extend.
        """
        require(
            not self.privacy,
            "two private methods cannot be combined: a run states one guarantee",
        )
        self.privacy = {"delta": delta, "unit": unit, "not_covered": list(not_covered)}

    def rng(self, purpose: str) -> np.random.Generator:
        """A new random generator that depends on the run's seed and `purpose` alone."""
        return generator(self.seed, "setup", purpose)


def stage_folder(run_folder: Path, name: str) -> Path:
    return run_folder if name == "main" else run_folder / "stages" / name
