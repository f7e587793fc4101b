from dataclasses import dataclass
from typing import Any

from fl_lightning.federation.client_state import ClientStates
from fl_lightning.federation.global_model import GlobalModel
from fl_lightning.hooks import Stage
from fl_lightning.runtime.workers import Workers


@dataclass(frozen=True)
class Recipe:
    """The trainer's settings of local training."""

    local_steps: int | None = None
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str = "norm"
    keeps_optimizer: bool = False


@dataclass(frozen=True)
class StageContext:
    """What a worker brings to every client of a stage."""

    stage: Stage
    global_model: GlobalModel
    states: ClientStates
    workers: Workers
    seed: int
    recipe: Recipe

    @property
    def module(self) -> Any:
        return self.stage.module
