"""The shipped federated methods. Configs know them by their short names."""

from .early_stopping import EarlyStopping
from .fedavg import FedAvg

__all__ = ["EarlyStopping", "FedAvg"]
