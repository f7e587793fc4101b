"""Federated learning for ordinal and class-imbalanced image classification."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fl_lightning.errors import InputError, RunError

if TYPE_CHECKING:
    from fl_lightning.client import Client
    from fl_lightning.data.module import FederatedData
    from fl_lightning.report.notebook import report_study
    from fl_lightning.study.notebook import run_study
    from fl_lightning.tracking.history import read_history
    from fl_lightning.tracking.wandb_run import WandB
    from fl_lightning.trainer import FederatedTrainer

__version__ = "0.1.0"
__all__ = [
    "Client",
    "FederatedData",
    "FederatedTrainer",
    "InputError",
    "RunError",
    "WandB",
    "read_history",
    "report_study",
    "run_study",
]

# Workers need POSIX signals and locks.
NOT_ON_WINDOWS = "fl-lightning does not train on Windows itself: install it under WSL 2"

# Importing Lightning takes seconds, which `--help` and `--version` should not wait for.
_HOMES = {
    "Client": "client",
    "FederatedData": "data.module",
    "FederatedTrainer": "trainer",
    "WandB": "tracking.wandb_run",
    "read_history": "tracking.history",
    "report_study": "report.notebook",
    "run_study": "study.notebook",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in ("FederatedTrainer", "run_study") and sys.platform == "win32":
        raise InputError(NOT_ON_WINDOWS)
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
