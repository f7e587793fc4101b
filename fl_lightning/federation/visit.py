"""The local loop: one client's training on the worker's resident module."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from fl_lightning._base.running_mean import RunningMean
from fl_lightning._base.seeding import generator, reseed, streams
from fl_lightning.data.samples import ClientData
from fl_lightning.errors import require
from fl_lightning.federation.compatibility import name_of
from fl_lightning.federation.context import StageContext
from fl_lightning.federation.step import GradientStep, new_loss_scaler
from fl_lightning.hooks import Callback, Local, Phase
from fl_lightning.hooks.callback import implementing
from fl_lightning.models.network import freshly_evaluating
from fl_lightning.models.optimizers import fuse

OPTIMIZER_STATE = "optimizer"


class Visit(Local):
    """A client's turn on this worker. Nothing in it depends on the turns before.

    Args:
        purpose: Tells apart the random draws of several visits to a client in one round.
        throw_away: Whether saved state is to be dropped.
    """

    def __init__(
        self,
        context: StageContext,
        round: int,
        client: int,
        data: ClientData,
        purpose: str,
        throw_away: bool = False,
    ) -> None:
        self.client, self.round, self.module = client, round, context.module
        self.train, self.validation = data.train, data.validation
        self.global_weights = context.global_model.named
        self.phases = [Phase(context.stage.local_epochs)]
        self.update = {}
        self.report = {}
        self.saved: list[str] = []
        self._context = context
        self._throw_away = throw_away
        self._key = (context.seed, context.stage.name, round, client, purpose)
        self._streams = streams(*self._key)
        self._logged: dict[str, RunningMean] = defaultdict(RunningMean)
        self._scaler = new_loss_scaler(context.workers)
        context.workers.check_alive()
        context.global_model.reset_module()
        freshly_evaluating(self.module)
        reseed(*self._key)

    def rng(self, purpose: str) -> np.random.Generator:
        return self._streams(purpose)

    def log(self, name: str, value: Tensor | float, count: int = 1) -> None:
        self._logged[name].add(value, count)

    def load_state(self, owner: Callback) -> Any:
        return self._context.states.load(name_of(owner), self.client)

    def save_state(self, owner: Callback, state: Any) -> None:
        self._save(name_of(owner), state)

    def autocast(self) -> AbstractContextManager[Any]:
        return self._context.workers.fabric.autocast()

    def fit(self, phases: Iterable[Phase]) -> None:
        with self._log_captured(lambda *_: None):
            self._run(phases, (), self.rng("fit"), lambda *_: None)

    def run(self) -> None:
        """The client's training, from `on_client_start` to its last step."""
        callbacks = self._context.stage.callbacks
        for callback in implementing(callbacks, "on_client_start"):
            callback.on_client_start(self)
        # Whatever those hooks drew, every method gets the same batches and dropout masks.
        reseed(*self._key, "steps")
        with self._log_captured(self.log):
            self._run(self.phases, callbacks, generator(*self._key, "batches"), self.log)

    def means(self) -> dict[str, float]:
        return {name: float(mean) for name, mean in self._logged.items()}

    def _run(
        self,
        phases: Iterable[Phase],
        callbacks: Sequence[Callback],
        rng: np.random.Generator,
        log: Callable[[str, Tensor, int], None],
    ) -> None:
        context = self._context
        self.module.train()
        for phase in phases:
            require(
                context.global_model.freeze(tuple(phase.frozen)), f"{phase} leaves nothing to train"
            )
            with self._optimizer() as optimizer:
                step = GradientStep(
                    self, callbacks, optimizer, context.workers, self._scaler, self._logs_muted
                )
                for _ in range(phase.epochs):
                    batches = self.train.training_batches(rng, context.stage.batch_size)
                    for index, batch in enumerate(batches):
                        context.workers.check_alive()
                        log("loss", *step.take(batch, index))
        context.global_model.freeze(())
        self.module.eval()

    @contextmanager
    def _optimizer(self) -> Iterator[Optimizer]:
        optimizer = self.module.configure_optimizers()
        require(
            isinstance(optimizer, Optimizer),
            f"{type(self.module).__name__}.configure_optimizers must return one optimiser",
        )
        fuse(optimizer)
        keep = (
            self._context.recipe.keeps_optimizer and len(self.phases) == 1 and not self._throw_away
        )
        if keep and (state := self._context.states.load(OPTIMIZER_STATE, self.client)):
            optimizer.load_state_dict(state)
        yield optimizer
        if keep:
            self._save(OPTIMIZER_STATE, optimizer.state_dict())

    @contextmanager
    def _log_captured(self, log: Callable[[str, Tensor], None]) -> Iterator[None]:
        """`self.log` in a `training_step` has no Trainer to go to."""
        vars(self.module)["log"] = lambda name, value, *_, **__: log(name, value)
        try:
            yield
        finally:
            vars(self.module).pop("log", None)

    @contextmanager
    def _logs_muted(self) -> Iterator[None]:
        logged, self._logged = self._logged, defaultdict(RunningMean)
        yield
        self._logged = logged

    def _save(self, owner: str, state: Any) -> None:
        if not self._throw_away:
            self._context.states.save(owner, self.client, self.round, state)
            self.saved.append(owner)
