from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """The trainer's settings that local training follows."""

    local_steps: int | None = None
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str = "norm"
    keeps_optimizer: bool = False
    centralized: bool = False
    monitor: str = "train/loss"
    # The first revision called a module's `training_step` alone, and its counters stayed at 0.
    calls_hooks: bool = True
    compiles: bool = False
