"""Scoring a model, with the same bits on any number of workers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fl_lightning._base.calibration import Calibration
from fl_lightning._base.clinical import Cases, needs_calibration
from fl_lightning._base.resampling import estimates
from fl_lightning._base.scores import (
    SCORES,
    confusion_matrix,
    is_higher_better,
    per_class_recall,
    score_names,
)
from fl_lightning._base.spelling import in_natural_order
from fl_lightning.client import Client
from fl_lightning.data.samples import Samples
from fl_lightning.evaluation.clinical import clinical_scores
from fl_lightning.models.metric_inputs import Outputs
from fl_lightning.models.network import RULES, freshly_evaluating
from fl_lightning.models.scorer import Scorer
from fl_lightning.runtime.workers import Workers

# The scores that are cheap enough to compute for thousands of clients in every round.
CLIENT_SCORES = ("mae", "amae", "balanced_accuracy", "accuracy")

HigherIsBetter = Mapping[str, bool | None]
"""For each of the user's own scores. None where nothing says."""


@dataclass(frozen=True)
class Evaluation:
    """A model's outputs for some images.

    Attributes:
        logged: What the module's own step has logged, on all of these images.
        cases: The same outputs, if the clinical scores are wanted too.
    """

    labels: NDArray
    predictions: NDArray
    probabilities: NDArray
    loss: float
    scorer: Scorer
    logged: Mapping[str, float] = field(default_factory=dict)
    cases: Cases | None = None

    @property
    def calibration(self) -> Calibration | None:
        return self.cases.calibration if self.cases else None

    def confusion(self, rows: NDArray | slice = slice(None)) -> NDArray:
        num_classes = self.probabilities.shape[1]
        return confusion_matrix(self.predictions[rows], self.labels[rows], num_classes)

    def scores(self) -> dict[str, float]:
        return {"loss": self.loss, **self._scores(slice(None)), **self.logged}

    def report(self, rows: NDArray | None = None) -> dict[str, Any]:
        chosen = slice(None) if rows is None else rows
        confusion = self.confusion(chosen)
        return {
            **self._scores(chosen),
            **(self.logged if rows is None else {}),
            "per_class_recall": per_class_recall(confusion).tolist(),
            "confusion_matrix": confusion.tolist(),
        }

    def by_site(self, sites: Sequence[str]) -> dict[str, dict[str, Any]]:
        return {site: self.report(rows) for site, rows in rows_by_value(sites).items() if site}

    def _scores(self, rows: NDArray | slice) -> dict[str, float]:
        columns = self.probabilities, self.predictions, self.labels
        scores = self.scorer(Outputs(*(torch.from_numpy(one[rows].copy()) for one in columns)))
        if not self.cases:
            return scores
        # There may be thousands of sites or clients, and TorchMetrics takes ten times as long.
        is_whole = isinstance(rows, slice) and not self.scorer.of_clients
        cases = self.cases.subset(rows)
        clinical = clinical_scores(cases) if is_whole else estimates(cases, cases.names())
        return scores | {name: value for name, value in clinical.items() if name not in scores}


def rows_by_value(values: Sequence[str]) -> dict[str, NDArray]:
    rows: dict[str, list[int]] = {}
    for row, value in enumerate(values):
        rows.setdefault(value, []).append(row)
    return {value: np.array(rows[value]) for value in in_natural_order(rows)}


def scorer_of(module: Client, num_classes: int, of_clients: bool = False) -> Scorer:
    return Scorer(num_classes, module._options.metrics, of_clients)


@torch.no_grad()
def evaluate(
    module: Client,
    samples: Samples,
    workers: Workers,
    shared: bool = True,
    scorer: Scorer | None = None,
) -> Evaluation:
    """Score `samples`, which are not empty: on all workers together, or on this one alone.

    A batch's shape changes its logits, so workers are dealt whole batches of a fixed list. To
    score many small sets, pass one `scorer` for all, since setting it up takes a while.
    """
    freshly_evaluating(module)
    size, device = min(samples.eval_batch_size, len(samples)), workers.device
    starts = range(0, len(samples), size)
    own = starts[workers.rank :: workers.count] if shared else starts
    # Small results that outlive their batch would fragment the heap, by a batch's memory each.
    outputs = torch.empty(len(own), size, samples.num_classes, dtype=torch.float32, device=device)
    losses = torch.empty(len(own), dtype=torch.float32, device=device)
    positions = np.add.outer(np.array(own, np.int64), np.arange(size))
    batches = samples.subset(positions[positions < len(samples)]).batches(size)
    for slot, (images, labels) in enumerate(batches):
        workers.check_alive()
        with workers.fabric.autocast():
            logits = module(images).float()
        losses[slot] = module.head.loss(logits, labels) * len(labels)
        outputs[slot, : len(labels)] = module.head.probabilities(logits)
    parts = dict(zip(own, zip(outputs.cpu().numpy(), losses.tolist(), strict=True), strict=True))
    if shared:
        parts = workers.gather(parts)
    probabilities = np.concatenate([part for part, _ in parts.values()])[: len(samples)]
    predictions = module.decide(torch.from_numpy(probabilities)).numpy()
    mean_loss = sum(loss for _, loss in parts.values()) / len(samples)
    scorer = scorer or scorer_of(module, samples.num_classes)
    return Evaluation(samples.labels, predictions, probabilities, mean_loss, scorer)


def by_rule(module: Client, evaluation: Evaluation) -> dict[str, Evaluation]:
    """`evaluation` under each prediction rule that the module may still choose."""
    if module.prediction != "auto":
        return {module.rule: evaluation}
    before, found = module.rule, {}
    for rule in RULES:
        module.rule = rule
        predictions = module.decide(torch.from_numpy(evaluation.probabilities)).numpy()
        found[rule] = replace(evaluation, predictions=predictions)
    module.rule = before
    return found


def mean_scores(scores: list[dict[str, Any]]) -> dict[str, float]:
    """Each score's mean over the clients for which it is defined."""
    means = {}
    for name in dict.fromkeys(["loss", *SCORES, *(n for one in scores for n in score_names(one))]):
        defined = [one[name] for one in scores if np.isfinite(one.get(name, np.nan))]
        means[name] = float(np.mean(defined)) if defined else np.nan
    return means


def mean_on_the_same_images(scores: list[dict[str, Any]]) -> dict[str, float]:
    """A model without a cutoff is likely the worst, so a mean of the others would flatter."""
    return {
        name: np.nan if needs_calibration(name) and not _is_in_all(name, scores) else mean
        for name, mean in mean_scores(scores).items()
    }


def _is_in_all(name: str, scores: list[dict[str, Any]]) -> bool:
    return all(np.isfinite(one.get(name, np.nan)) for one in scores)


def mean_report(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """Of several models on the same images. Their confusion matrices add up."""
    confusion = np.sum([report["confusion_matrix"] for report in reports], axis=0)
    means = mean_on_the_same_images(reports)
    return {name: means[name] for name in score_names(means)} | {
        "images": int(confusion.sum()) // len(reports),
        "per_class_recall": per_class_recall(confusion).tolist(),
        "confusion_matrix": confusion.tolist(),
    }


def worst_site(
    by_site: dict[str, dict[str, Any]], users: HigherIsBetter | None = None
) -> dict[str, dict[str, Any]]:
    """For each score with a direction, the site where it is worst, of those that define it."""
    worst, scored = {}, next(iter(by_site.values()))
    directions = {name: is_higher_better(name) for name in score_names(scored)}
    for name, is_rising in {**directions, **(users or {})}.items():
        if is_rising is None or name not in scored:
            continue
        values = {s: own[name] for s, own in by_site.items() if np.isfinite(own.get(name, np.nan))}
        site = (min if is_rising else max)(values, key=values.__getitem__, default="")
        worst[name] = {"site": site or None, "value": values.get(site, np.nan)}
    return worst
