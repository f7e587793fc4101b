"""The work that every contender is given, and how each reports on it."""

import argparse
import json
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

HELD_OUT = {"cifar": 1000, "phantom": 64}
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
RESULT = "RESULT "


@dataclass(frozen=True)
class Work:
    """Client k holds the images from k·`images` on. Only the last round is timed.

    The rounds before it warm up. On a CPU a ResNet's are too long, and train for no epoch.
    """

    data: str = "cifar"
    clients: int = 50
    images: int = 200
    cohort: int = 50
    batch_size: int = 32
    augmented: bool = False
    rounds: int = 2
    network: str = "ConvNet"
    epochs: int = 1

    @property
    def is_paper(self) -> bool:
        return self.data == "phantom"

    @property
    def is_niid(self) -> bool:
        return self.network == "LeNet"

    @property
    def sgd(self) -> dict[str, float]:
        return {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-5} if self.is_niid else {"lr": 0.1}

    @property
    def mean_and_std(self) -> tuple[Any, Any]:
        return IMAGENET if self.is_paper else (0.0, 1.0) if self.is_niid else (0.5, 0.5)

    def initial_weights(self, folder: Path) -> Path:
        return folder / f"{self.network}-initial.pt"

    def warms_up_on(self, device: str) -> bool:
        return device == "cuda" or not self.is_paper


WORKS = {
    "thesis": Work(augmented=True),
    "thesis-plain": Work(),
    "cross-device": Work(clients=1000, images=20, cohort=100),
    "niid": Work("cifar", 10, 500, 10, 64, augmented=True, network="LeNet", epochs=10),
    "paper": Work("phantom", 5, 320, 5, 16, augmented=True, network="ResNet"),
    "paper-short": Work("phantom", 4, 96, 4, 16, network="ResNet"),
    "10 clients": Work(clients=10, images=20, cohort=10),
    "100 clients": Work(clients=100, images=20, cohort=100),
    "1,000 clients": Work(clients=1000, images=20, cohort=1000),
    "10 clients, 200 images": Work(clients=10, cohort=10),
    "10 clients, 2,000 images": Work(clients=10, images=2000, cohort=10),
}


def options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=WORKS.__getitem__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--channels_last", action="store_true")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--method")
    parser.add_argument("--off", help="A switch of the trainer.")
    parser.add_argument("--probe", action="store_true", help="Freeze the backbone.")
    parser.add_argument("--clients", type=int, help="For a rehearsal. All take part.")
    parser.add_argument("--images", type=int, help="For a rehearsal.")
    given = parser.parse_args(arguments)
    changes = {name: getattr(given, name) for name in ("rounds", "clients", "images")}
    changes["cohort"] = given.clients
    given.work = replace(given.work, **{name: value for name, value in changes.items() if value})
    return given


def client_data(folder: Path, work: Work, client: int) -> tuple[np.ndarray, np.ndarray]:
    return _arrays(folder, work, slice(client * work.images, (client + 1) * work.images))


def held_out(folder: Path, work: Work) -> tuple[np.ndarray, np.ndarray]:
    return _arrays(folder, work, slice(-HELD_OUT[work.data], None))


def _arrays(folder: Path, work: Work, rows: slice) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (np.load(folder / f"{work.data}-{kind}.npy", "r") for kind in "xy")
    return np.array(images[rows]), np.array(labels[rows])


class Clock:
    def __init__(self) -> None:
        self.round_ends: list[float] = []

    def round_ended(self) -> None:
        torch = sys.modules["torch"]
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.round_ends.append(time.time())

    def report(self, loss: float, evaluation: float, **more: object) -> None:
        result = {"round_ends": self.round_ends, "loss": loss, "evaluation": evaluation} | more
        print(RESULT + json.dumps(result), flush=True)
