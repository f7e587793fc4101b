"""How a `Client` is scored by Lightning's own `Trainer`."""

from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from fl_lightning.data.samples import Batch
from fl_lightning.models.metric_inputs import Outputs
from fl_lightning.models.network import Network
from fl_lightning.models.scorer import SHIPPED, Scorer

COLUMNS = ("probabilities", "predictions", "labels")


class _Epoch(Metric):
    """Keeps an epoch's outputs, to score them at once as a federated run does."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self._scorer = scorer
        for name in COLUMNS:
            self.add_state(name, [], dist_reduce_fx="cat")

    def update(self, *columns: Tensor) -> None:
        for name, column in zip(COLUMNS, columns, strict=True):
            getattr(self, name).append(column.detach())

    def compute(self) -> dict[str, float]:
        return self._scorer(Outputs(*(dim_zero_cat(getattr(self, n)).cpu() for n in COLUMNS)))


class _EpochScore(Metric):
    """Lightning computes a logged Metric at the epoch's end, whatever hooks a subclass has."""

    def __init__(self, epoch: _Epoch, name: str) -> None:
        super().__init__(sync_on_compute=False)
        self.epoch, self._name = epoch, name

    def update(self) -> None:
        pass

    def compute(self) -> Tensor:
        return torch.tensor(self.epoch.compute()[self._name], device=self.device)


# By split and loader. On the module, they would become part of its state and of a run's identity.
_epochs: WeakKeyDictionary[Trainer, dict[tuple[str, int], dict[str, _EpochScore]]]
_epochs = WeakKeyDictionary()


class Scored(Network):
    """The steps with which Lightning's `Trainer` validates, tests and predicts."""

    if TYPE_CHECKING:

        def decide(self, probabilities: Tensor) -> Tensor: ...

    def validation_step(
        self, batch: Batch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """Under Lightning's `Trainer`, log `val/loss` and each score as `val/NAME`.

        `FederatedTrainer` computes these by itself, so there this logs nothing.

        Returns:
            The batch's `loss`, `logits`, `probabilities` and `predictions`.
        """
        return self._scoring_step("val", batch, batch_idx, dataloader_idx)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        """As `validation_step`, under `test/`."""
        return self._scoring_step("test", batch, batch_idx, dataloader_idx)

    def predict_step(
        self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """The `logits`, `probabilities` and `predictions` for images, with or without labels."""
        return self._predicted(batch if isinstance(batch, Tensor) else batch[0])

    def _predicted(self, images: Tensor) -> dict[str, Tensor]:
        logits = self(images).float()
        with torch.autocast(logits.device.type, enabled=False):
            probabilities = self.head.probabilities(logits)
        predictions = self.decide(probabilities)
        return {"logits": logits, "probabilities": probabilities, "predictions": predictions}

    def _scoring_step(
        self, split: str, batch: Batch, batch_idx: int, loader: int
    ) -> dict[str, Tensor]:
        images, labels = batch
        found = self._predicted(images)
        with torch.autocast(labels.device.type, enabled=False):
            loss = self.head.loss(found["logits"], labels)
        if isinstance(trainer := self._trainer, Trainer):
            self.log(f"{split}/loss", loss, batch_size=len(labels), sync_dist=True)
            epochs = _epochs.setdefault(trainer, {})
            if batch_idx == 0 or (split, loader) not in epochs:
                epochs[split, loader] = self._new_scores(found["probabilities"])
            scores = epochs[split, loader]
            scores["accuracy"].epoch.update(found["probabilities"], found["predictions"], labels)
            for name, score in scores.items():
                score.update()
                self.log(f"{split}/{name}", score, batch_size=len(labels), metric_attribute=name)
        return {"loss": loss, **found}

    def _new_scores(self, probabilities: Tensor) -> dict[str, _EpochScore]:
        scorer = Scorer(probabilities.shape[1], self._options.metrics)
        epoch, names = _Epoch(scorer), [*SHIPPED, *scorer.higher_is_better()]
        return {name: _EpochScore(epoch, name).to(probabilities.device) for name in names}
