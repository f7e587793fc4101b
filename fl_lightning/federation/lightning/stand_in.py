"""What a module and its Lightning callbacks get as their `trainer`."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torchmetrics.metric
from lightning.pytorch import Callback as LightningCallback
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.plugins import Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn
from torch.optim import Optimizer

from fl_lightning.federation.lightning.carried import Carried
from fl_lightning.federation.lightning.logs import Logs
from fl_lightning.federation.recipe import Recipe
from fl_lightning.hooks import Stage
from fl_lightning.hooks.wrapped import overrides, unwrapped
from fl_lightning.runtime.switches import attribute_set

ROW_GROUPS = ("train/", "val/", "personal/")
# Stands before what the module logs under the name of a shipped score.
OWN = "val/own_"


class StandInTrainer:
    """Each client is as if alone on one device. The public names are those of Lightning's Trainer.

    Attributes:
        client: The client that is training, or None.
        round: The round's number, from 1.
        past: The training and validation scores of each finished round.
    """

    is_global_zero, global_rank, local_rank, node_rank = True, 0, 0, 0
    world_size = num_devices = num_nodes = check_val_every_n_epoch = 1
    fast_dev_run = predicting = False
    max_steps = -1
    progress_bar_callback = None

    def __init__(
        self,
        stage: Stage,
        recipe: Recipe,
        folder: Path,
        precision: str,
        callbacks: Sequence[LightningCallback] = (),
    ) -> None:
        self.lightning_module: Any = unwrapped(stage.module)
        self.model = self.lightning_module
        self.callbacks, self.recipe = list(callbacks), recipe
        self.local_epochs, self.max_epochs = stage.local_epochs, stage.rounds * stage.local_epochs
        self.monitor, self.precision = recipe.monitor, precision
        self.log_dir = self.default_root_dir = str(folder)
        self.accumulate_grad_batches = recipe.accumulate_grad_batches
        self.gradient_clip_val = recipe.gradient_clip_val
        by_value = recipe.gradient_clip_algorithm == "value"
        self.gradient_clip_algorithm = GradClipAlgorithmType.VALUE if by_value else None
        self.precision_plugin = Precision()
        self.strategy = _Strategy(self)
        self.loggers: list[Any] = []
        self.optimizers: list[Optimizer] = []
        self.lr_scheduler_configs: list[LRSchedulerConfig] = []
        self.client: int | None = None
        self.round = self.current_epoch = self.global_step = 0
        self.num_training_batches = self.estimated_stepping_batches = 0
        self.num_val_batches: list[int] = []
        self.training = self.validating = self.testing = self.sanity_checking = False
        self.is_last_batch = self.should_stop = False
        self.past: list[dict[str, float]] = []
        self.logs = Logs()
        self._heard = cache(self._listeners)
        has_hooks = recipe.calls_hooks and bool(callbacks or own_hooks(self.lightning_module))
        self.carried = Carried(self.lightning_module, self.callbacks, has_hooks)

    @property
    def logger(self) -> Any:
        return next(iter(self.loggers), None)

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        """The last round's scores, and over them what has been logged since."""
        row = {key: torch.tensor(one) for key, one in (self.past or [{}])[-1].items()}
        return {key.partition("/")[2]: one for key, one in row.items()} | row | self.logs.latest

    logged_metrics = callback_metrics

    def has(self, *hooks: str) -> bool:
        return any(map(self._heard, hooks))

    def call(self, hook: str, *arguments: Any) -> Any:
        """On the callbacks, then on the module. Returns what the last one gave."""
        result = None
        for listener in self._heard(hook):
            result = listener(*arguments)
        return result

    def call_callbacks(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self, self.lightning_module, *arguments)

    def end_round(self, round: int) -> None:
        """The counters for what follows the clients' training."""
        self.client, self.round, self.current_epoch = None, round, round * self.local_epochs - 1

    def remember(self, row: Mapping[str, Any]) -> None:
        """A row that was read from its file has null for NaN."""
        scores = {
            key: float("nan") if value is None else value
            for key, value in row.items()
            if key.startswith(ROW_GROUPS) and not isinstance(value, list | dict | str)
        }
        own = {key.replace(OWN, "val/"): scores[key] for key in scores if key.startswith(OWN)}
        self.past.append(scores | own)

    @contextmanager
    def attached(self) -> Iterator[None]:
        modules = list(self.lightning_module.modules())
        held = [value for callback in self.callbacks for value in vars(callback).values()]
        with ExitStack() as undo:
            for module in modules + held:
                if isinstance(module, LightningModule) or module is self.lightning_module:
                    undo.enter_context(self._attached_to(module))
                # Workers train different clients, so a metric would wait for the others for ever.
                elif isinstance(module, torchmetrics.Metric):
                    undo.enter_context(attribute_set(module, "distributed_available_fn", bool))
            undo.enter_context(
                attribute_set(torchmetrics.metric, "jit_distributed_available", bool)
            )
            yield

    @contextmanager
    def logging_to(self, logs: Logs) -> Iterator[Logs]:
        with attribute_set(self, "logs", logs):
            yield logs

    @contextmanager
    def _attached_to(self, module: nn.Module) -> Iterator[None]:
        # Unlike a method, a function takes nothing along into a copy of the module.
        vars(module).update(
            _trainer=self if self.recipe.calls_hooks else None,
            log=lambda *given, **named: self.logs.add(*given, **named),
        )
        try:
            yield
        finally:
            vars(module)["_trainer"] = None
            vars(module).pop("log", None)

    def _listeners(self, hook: str) -> list[Callable[..., Any]]:
        if not self.recipe.calls_hooks:
            return []
        module = self.lightning_module
        found: list[Callable[..., Any]] = [
            partial(getattr(callback, hook), self, module)
            for callback in self.callbacks
            if overrides(callback, hook)
        ]
        return [*found, getattr(module, hook)] if overrides(module, hook) else found


class _Strategy(SimpleNamespace):
    """What the methods of LightningModule and LightningOptimizer ask of a strategy."""

    optimizer_step: Callable[..., Any]

    def __init__(self, trainer: StandInTrainer) -> None:
        self._trainer = trainer

    @property
    def _lightning_optimizers(self) -> list[LightningOptimizer]:
        optimizers = [LightningOptimizer(one) for one in self._trainer.optimizers]
        for optimizer in optimizers:
            vars(optimizer)["_strategy"] = self
        return optimizers

    def all_gather(self, tensor: Tensor, **_: Any) -> Tensor:
        return tensor


def own_hooks(module: nn.Module) -> list[str]:
    names = (name for name in dir(LightningModule) if name.startswith("on_") or "_step" in name)
    return [name for name in names if overrides(module, name)]


def with_index(step: Callable[..., Any]) -> Callable[[Any, int], Any]:
    """A step may leave out `batch_idx`."""
    try:
        inspect.signature(step).bind(None, 0)
    except TypeError:
        return lambda batch, _: step(batch)
    return step
