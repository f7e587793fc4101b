"""The shipped federated methods. Configs know them by their short names."""

from .climb import CLIMB
from .cucb import CUCB
from .early_stopping import EarlyStopping
from .fedadam import FedAdam
from .fedala import FedALA
from .fedavg import FedAvg
from .fedfed import FedFed
from .fedprox import FedProx
from .local_only import LocalOnly
from .moon import MOON
from .trimmed_mean import TrimmedMean
from .unreliable import ClientDropout, LabelNoise, ScaledUpdates

__all__ = [
    "CLIMB",
    "CUCB",
    "MOON",
    "ClientDropout",
    "EarlyStopping",
    "FedALA",
    "FedAdam",
    "FedAvg",
    "FedFed",
    "FedProx",
    "LabelNoise",
    "LocalOnly",
    "ScaledUpdates",
    "TrimmedMean",
]
