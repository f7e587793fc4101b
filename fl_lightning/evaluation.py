"""Scoring a model, with the same bits on any number of workers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fl_lightning.client import Client
from fl_lightning.data.samples import Samples
from fl_lightning.runtime.workers import Workers
from fl_lightning.scores import SCORES, confusion_matrix, per_class_recall

# The scores that are cheap enough to compute for thousands of clients in every round.
CLIENT_SCORES = ("mae", "amae", "balanced_accuracy", "accuracy")


@dataclass(frozen=True)
class Evaluation:
    labels: NDArray
    predictions: NDArray
    probabilities: NDArray
    loss: float

    def confusion(self, rows: NDArray | slice = slice(None)) -> NDArray:
        num_classes = self.probabilities.shape[1]
        return confusion_matrix(self.predictions[rows], self.labels[rows], num_classes)

    def scores(self) -> dict[str, float]:
        confusion = self.confusion()
        return {"loss": self.loss} | {name: score(confusion) for name, score in SCORES.items()}

    def report(self, rows: NDArray | slice = slice(None)) -> dict[str, Any]:
        confusion = self.confusion(rows)
        return {name: score(confusion) for name, score in SCORES.items()} | {
            "per_class_recall": per_class_recall(confusion).tolist(),
            "confusion_matrix": confusion.tolist(),
        }

    def by_site(self, sites: list[str]) -> dict[str, dict[str, Any]]:
        column = np.array(sites)
        return {site: self.report(column == site) for site in sorted(set(sites)) if site}


@torch.no_grad()
def evaluate(module: Client, samples: Samples, workers: Workers, shared: bool = True) -> Evaluation:
    """Score `samples`, which are not empty: on all workers together, or on this one alone.

    A batch's shape changes its logits, so workers are dealt whole batches of a fixed list.
    """
    module.eval()
    starts = range(0, len(samples), samples.batch_size)
    outputs: dict[int, tuple[Tensor, Tensor]] = {}
    for start in starts[workers.rank :: workers.count] if shared else starts:
        workers.check_alive()
        ((images, labels),) = samples.subset(slice(start, start + samples.batch_size)).batches()
        with workers.fabric.autocast():
            logits = module(images).float()
        loss = module.head.loss(logits, labels) * len(labels)
        outputs[start] = module.head.probabilities(logits), loss
    parts = {start: (part.cpu().numpy(), loss.item()) for start, (part, loss) in outputs.items()}
    if shared:
        parts = workers.gather(parts)
    probabilities = np.concatenate([part for part, _ in parts.values()])
    predictions = module.decide(torch.from_numpy(probabilities)).numpy()
    mean_loss = sum(loss for _, loss in parts.values()) / len(samples)
    return Evaluation(samples.labels, predictions, probabilities, mean_loss)


def mean_scores(scores: list[dict[str, Any]]) -> dict[str, float]:
    """Each score's mean over the clients for which it is defined."""
    means = {}
    for name in ("loss", *SCORES):
        defined = [one[name] for one in scores if np.isfinite(one.get(name, np.nan))]
        means[name] = float(np.mean(defined)) if defined else np.nan
    return means
