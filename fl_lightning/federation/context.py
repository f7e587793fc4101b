from dataclasses import dataclass, field
from typing import Any

from fl_lightning.federation.client_state import ClientStates
from fl_lightning.federation.compiled import CompiledParts
from fl_lightning.federation.global_model import GlobalModel
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.federation.recipe import Recipe
from fl_lightning.hooks import Stage
from fl_lightning.runtime.workers import Workers


@dataclass(frozen=True)
class StageContext:
    """What a worker brings to every client of a stage."""

    stage: Stage
    global_model: GlobalModel
    states: ClientStates
    workers: Workers
    seed: int
    trainer: StandInTrainer
    replays: dict[str, Any] = field(default_factory=dict)
    compiled: CompiledParts = field(default_factory=CompiledParts)

    @property
    def module(self) -> Any:
        return self.stage.module

    @property
    def recipe(self) -> Recipe:
        return self.trainer.recipe
