"""LightningModules and callbacks as Lightning's users write them."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy


class Plain(L.LightningModule):
    def __init__(self, width: int = 4, lr: float = 0.05, dropout: float = 0.0):
        super().__init__()
        self.save_hyperparameters()
        self.conv, self.norm = nn.Conv2d(1, width, 3, stride=2), nn.BatchNorm2d(width)
        self.drop, self.out = nn.Dropout(dropout), nn.Linear(width * 25, 5)

    def forward(self, x):
        x = self.norm(self.conv(x)).relu()
        return F.log_softmax(self.out(self.drop(x.view(len(x), -1))), 1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.nll_loss(self(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.5)


class Busy(Plain):
    """Its training depends on counters, hooks, schedulers and attributes of its own."""

    def __init__(self, width: int = 4, lr: float = 0.05, dropout: float = 0.0):
        super().__init__(width, lr, dropout)
        self.accuracy, self.train_accuracy = MulticlassAccuracy(5), MulticlassAccuracy(5)
        self.seen, self.temperature, self.outputs = 0, 1.0, []

    def forward(self, x):
        return super().forward(x / self.temperature)

    def on_train_epoch_start(self):
        self.temperature *= 1.1
        if self.current_epoch == 1:
            self.conv.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.seen += 1
        logits = self(x)
        weight = 1 + self.current_epoch / 5 + self.global_step / 50 + self.seen / 100
        loss = F.nll_loss(logits, y) * weight
        self.train_accuracy(logits, y)
        self.log("train_acc", self.train_accuracy, on_step=False, on_epoch=True)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return {"loss": loss}

    def on_before_optimizer_step(self, optimizer):
        self.out.bias.grad *= 2

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.outputs.append(len(y))
        self.accuracy.update(logits, y)
        self.log_dict({"val_loss": F.nll_loss(logits, y), "val_acc": self.accuracy})

    def on_validation_epoch_end(self):
        self.log("val_count", float(sum(self.outputs)))
        self.log("val_rate", self.optimizers().param_groups[0]["lr"])
        self.outputs.clear()

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.nll_loss(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedulers = torch.optim.lr_scheduler
        by_step = {"scheduler": schedulers.ExponentialLR(optimizer, 0.98), "interval": "step"}
        plateau = schedulers.ReduceLROnPlateau(optimizer, "max", factor=0.7, patience=0)
        by_epoch = schedulers.StepLR(optimizer, 2, 0.5)
        return [optimizer], [by_step, by_epoch, {"scheduler": plateau, "monitor": "val_loss"}]


class Noise(L.Callback):
    def __init__(self, scale: float = 0.01):
        self.size, self.steps = scale, 0

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.steps += 1
        last = list(pl_module.parameters())[-1]
        if last.grad is not None:
            last.grad += self.size * self.steps * torch.randn_like(last)


class Tally(L.Callback):
    def __init__(self, step: int = 1):
        self.increment, self.total = step, 0

    def on_train_batch_end(self, *_):
        self.total += self.increment

    def on_test_epoch_end(self, trainer, pl_module):
        pl_module.log("tally", float(self.total + self.increment))


def seeded(cls, **settings):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return cls(**settings)
