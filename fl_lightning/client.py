"""The model that every client trains."""

from collections.abc import Callable
from dataclasses import fields, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics import Metric

from fl_lightning._base.configurable import attributes_of
from fl_lightning._base.files import absolute
from fl_lightning._base.members import CONSTRUCTED, members
from fl_lightning._base.transfer import to_device
from fl_lightning.data.decoding import Shape
from fl_lightning.data.module import FederatedData
from fl_lightning.data.samples import Batch
from fl_lightning.errors import require
from fl_lightning.models.backbones import Backbone, SmallNet
from fl_lightning.models.heads import Head
from fl_lightning.models.network import RULES
from fl_lightning.models.optimizers import OptimizerFactory
from fl_lightning.models.options import Options
from fl_lightning.models.schedules import SchedulerFactory, WarmUp
from fl_lightning.models.scored import Scored
from fl_lightning.models.soft_labels import Binomial

SETUP_HOOKS = ("prepare_data", "setup", "configure_model")
OPTIONS = tuple(field.name for field in fields(Options))


class Client(Scored):
    """The model that every client trains: a backbone that gives features, and a head.

        logits = head(backbone((images − mean) / std))

    Images have shape (B, channels, height, width) for a batch of B, with values in [0, 1]. The
    features have shape (B, `num_features`). The logits have shape (B, C) for C classes, or (B, C −
    1) under `OrdinalEncoding`. The defaults are `SmallNet` and `Binomial`.

    It is a LightningModule whose layers are created by `build`, once the data is known.
    `FederatedTrainer.fit` calls that for you, and keeps any built layers that you have changed,
    such as by loading weights into them.

    Args:
        backbone: SmallNet, ConvNet, LeNet, ResNet, or any module that maps images to features.
        head: Binomial, CrossEntropy, OrdinalEncoding, Beta, Triangular, Exponential,
            CumulativeLink, WeightedKappa, or your own class.
        optimizer: Each client gets a new one in each round.
        prediction: Predict the most probable class, or the median one. auto takes whichever is
            better on validation, by the score that selects the round.
        mean: Subtracted from pixels in [0, 1]. One number, or one per channel.
        std: Divides the pixels after that.
        lr_scheduler: Any of PyTorch's, such as CosineAnnealingLR. It is stepped once a round.
        warmup_rounds: The rate rises evenly over this many rounds, before the scheduler starts.
        head_lr: The head's learning rate. By default the optimiser's.
        class_weights: Weigh each image's loss by its class: one number for each class, or balanced
            for the inverse of the classes' shares among the client's own training images.
        init_from: A run folder or checkpoint, whose weights training starts from.
        freeze: Parameters whose names start with one of these, such as backbone., do not train.
        lora_rank: Freeze the backbone, and train adapters of this rank in it. Needs peft.
        norm: group puts GroupNorm in the place of the backbone's BatchNorm.
        metrics: Further TorchMetrics by name, which are logged as val/NAME and tested.
        projection_size: Put a perceptron with one hidden layer after the backbone. The head
            then gets this many features.

    Examples:
        >>> from functools import partial
        >>> import torch
        >>> from fl_lightning import Client
        >>> from fl_lightning.models import OrdinalEncoding
        >>> model = Client(head=OrdinalEncoding(), optimizer=partial(torch.optim.SGD, lr=0.1))
        >>> model.build((1, 32, 32), num_classes=5, seed=0)
        >>> logits = model(torch.rand(8, 1, 32, 32))
        >>> logits.shape, model.head.probabilities(logits).shape
        (torch.Size([8, 4]), torch.Size([8, 5]))
    """

    def __init__(
        self,
        backbone: Backbone | nn.Module | None = None,
        head: Head | None = None,
        optimizer: OptimizerFactory = torch.optim.Adam,
        prediction: Literal["mode", "median", "auto"] = "mode",
        mean: float | list[float] = 0.5,
        std: float | list[float] = 0.5,
        *,
        lr_scheduler: SchedulerFactory | None = None,
        warmup_rounds: int = 0,
        head_lr: float | None = None,
        class_weights: Literal["balanced"] | list[float] | None = None,
        init_from: str | Path | None = None,
        freeze: list[str] | None = None,
        lora_rank: int | None = None,
        norm: Literal["group"] | None = None,
        metrics: dict[str, Metric] | None = None,
        projection_size: int | None = None,
    ) -> None:
        super().__init__()
        self.backbone = SmallNet() if backbone is None else backbone
        self.head = Binomial() if head is None else head
        self.additions = nn.ModuleDict()
        self.optimizer = optimizer
        self.prediction = prediction
        self.mean = mean
        self.std = std
        self._options = Options(
            lr_scheduler,
            warmup_rounds,
            head_lr,
            class_weights,
            init_from,
            freeze,
            lora_rank,
            norm,
            metrics,
            projection_size,
        )

    def __setattr__(self, name: str, value: Any) -> None:
        """A setting that is changed later takes effect, and is checked, as in the constructor."""
        if name == "prediction":
            require(value in (*RULES, "auto"), f"{name} must be mode, median or auto, not {value}")
        is_free = name in OPTIONS and CONSTRUCTED in vars(self) and name not in members(self)
        if is_free and (type(self) is Client or not isinstance(value, Tensor | nn.Module)):
            name, value = "_options", replace(self._options, **{name: value})
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name in OPTIONS and CONSTRUCTED in vars(self) and name not in members(self):
            value = getattr(self._options, name)
            # A subclass may yet want to register a buffer under this name.
            if value is not None or type(self) is Client:
                return value
        return super().__getattr__(name)

    def build(self, shape: Shape, num_classes: int, seed: int, pretrained: bool = True) -> None:
        """Create the layers of the head, and of the backbone if it is a `Backbone`.

        Args:
            shape: The images' channels, height and width.
            num_classes: The number of classes.
            seed: Decides the new layers' random weights.
            pretrained: Whether to load pretrained weights and `init_from`, if there are any.
        """
        super().build(shape, num_classes, seed, pretrained)
        if self._trainer is None:
            run_setup_hooks(self)

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: str | Path | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **settings: Any,
    ) -> Self:
        """The model of a run folder's best round, or of a checkpoint, built and with its weights.

        Args:
            checkpoint_path: Written by a run, or by Lightning's own `Trainer`.
            map_location: The device to put the model on. By default the CPU.
            hparams_file: As in Lightning, for a checkpoint that was made without a `FederatedData`.
            strict: The same.
            weights_only: The same. No other checkpoint runs code.
            **settings: Arguments of the constructor, in place of the stored ones.
        """
        if not _loading().is_ours(checkpoint_path):
            load = super().load_from_checkpoint
            return load(
                checkpoint_path, map_location, hparams_file, strict, weights_only, **settings
            )
        require(
            not hparams_file and strict is not False,
            "this checkpoint is loaded whole, with its own settings: leave out hparams_file and "
            "strict. To take the weights that fit another model, use Client(init_from=...)",
        )
        return _loading().load_client(cls, absolute(checkpoint_path), settings).to(map_location)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Under Lightning's own `Trainer`, add what `load_from_checkpoint` needs."""
        if isinstance(data := getattr(self._trainer, "datamodule", None), FederatedData):
            _loading().add_header(checkpoint, self, data)

    def setup(self, stage: str) -> None:
        """Under Lightning's own `Trainer`, build the layers for its `FederatedData`."""
        data = getattr(self._trainer, "datamodule", None)
        if isinstance(data, FederatedData):
            if not self.num_features:
                self.build(data.image_shape, data.num_classes, data.seed)
                self.train()
            self._weigh_classes(data.class_counts)
        elif self._trainer is not None:
            require(self.num_features, "call Client.build, or give the Trainer a FederatedData")
            require(
                self._options.class_weights != "balanced",
                "class_weights=balanced needs a FederatedData: give a number for each class",
            )
            self._weigh_classes(np.ones(len(self._options.class_weights or ())))

    def training_step(
        self, batch: Batch, batch_idx: int, adjust: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Compute the loss of one batch.

        Args:
            batch: Images of shape (B, channels, height, width), and labels of shape (B,).
            batch_idx: The batch's position in the epoch.
            adjust: Changes the logits that the loss sees. It is passed only if a method has the
                hook `adjust_logits`.

        Returns:
            The scalar `loss`, with the `features` and the unadjusted `logits` for penalties.
        """
        images, labels = batch
        features = self.features(images)
        logits = self.head(features).float()
        seen = adjust(logits) if adjust else logits
        if self._options.class_weights is None:
            loss = self.head.loss(seen, labels)
        else:
            loss = self.head.weighted_loss(seen, labels, self._class_weights)
        return {"loss": loss, "features": features, "logits": logits}

    def configure_optimizers(self) -> Any:
        """A new optimiser over the parameters that are not frozen.

        With `lr_scheduler` or `warmup_rounds`, it is a dict of `optimizer` and `lr_scheduler`.
        """
        options = self._options
        optimizer = self.optimizer(self._parameter_groups())
        scheduler = options.lr_scheduler(optimizer) if options.lr_scheduler else None
        plateau = isinstance(scheduler, ReduceLROnPlateau)
        monitor = getattr(scheduler, "monitor", getattr(self._trainer, "monitor", "val/loss"))
        if options.warmup_rounds:
            scheduler = WarmUp(optimizer, options.warmup_rounds, scheduler)
        if scheduler is None:
            return optimizer
        # Lightning steps it after so many epochs, and counts them from round to round.
        schedule = {"scheduler": scheduler, "frequency": getattr(self._trainer, "local_epochs", 1)}
        if plateau:
            schedule |= {"monitor": monitor, "reduce_on_plateau": True}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    @property
    def rule(self) -> str:
        """How `decide` predicts: "mode" or "median". Setting it matters only under "auto"."""
        return self._validated_rule if self.prediction == "auto" else self.prediction

    @rule.setter
    def rule(self, rule: str) -> None:
        self._validated_rule = rule

    def decide(self, probabilities: Tensor) -> Tensor:
        """Turn class probabilities of shape (B, C) into predicted classes of shape (B,).

        The mode is the most probable class. The median is the lowest class at which the cumulative
        probability reaches ½, and has the least expected error in grades.

        Examples:
            >>> import torch
            >>> from fl_lightning import Client
            >>> probabilities = torch.tensor([[0.4, 0.3, 0.3]])
            >>> Client(prediction="mode").decide(probabilities)
            tensor([0])
            >>> Client(prediction="median").decide(probabilities)
            tensor([1])
        """
        if self.rule == "mode":
            return probabilities.argmax(1)
        return (probabilities.cumsum(1)[:, :-1] < 0.5).sum(1)

    def _parameter_groups(self) -> list[Any]:
        trained = {name: one for name, one in self.named_parameters() if one.requires_grad}
        if self._options.head_lr is None:
            return list(trained.values())
        head = [trained.pop(name) for name in list(trained) if name.startswith("head.")]
        # Either may be empty while it is frozen. A scheduler's list of two rates then still fits.
        return [{"params": list(trained.values())}, {"params": head, "lr": self._options.head_lr}]

    def _weigh_classes(self, counts: NDArray) -> None:
        """For training on images with these counts of labels."""
        if (weights := self._options.class_weights) is None:
            return
        values = 1 / np.maximum(counts, 1) if weights == "balanced" else np.array(weights)
        require(
            len(values) == len(counts),
            f"model.class_weights has {len(values)} numbers, but there are {len(counts)} classes",
        )
        tensor = to_device(values.astype(np.float32), self.pixel_mean.device)
        self.register_buffer("_class_weights", tensor, persistent=False)

    def _try_class_weights(self, num_classes: int) -> None:
        """A head whose loss is no mean over images refuses them."""
        if self._options.class_weights is not None:
            self._weigh_classes(np.arange(1, num_classes + 1))
            labels = torch.arange(num_classes + 1, device=self.pixel_mean.device) % num_classes
            features = torch.randn(len(labels), self.num_features, device=labels.device)
            with torch.no_grad():
                self.head.weighted_loss(self.head(features), labels, self._class_weights)


def run_setup_hooks(module: LightningModule) -> None:
    """They may create layers, which scoring a checkpoint needs too. So the stage is always fit."""
    module.prepare_data()
    module.setup("fit")
    module.configure_model()


def _loading() -> Any:
    """Reading a config takes the parser, which itself needs this class."""
    return import_module("fl_lightning.inference.loading")


def settings_of(model: Client) -> dict[str, Any]:
    """The present value of each argument of `Client`."""
    return attributes_of(model, Client) | vars(model._options)
