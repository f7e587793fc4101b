"""A plain LightningModule as a `Client`, which is all that the engine and the methods know."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from fl_lightning._base.seeding import reseed
from fl_lightning.client import Client, run_setup_hooks
from fl_lightning.data.decoding import Shape
from fl_lightning.data.samples import Batch
from fl_lightning.errors import InputError, first_line, require
from fl_lightning.models.freezing import frozen_in_eval_mode
from fl_lightning.models.heads import CrossEntropy

Call = tuple[nn.Module, Any, Any]
"""A layer, its input and its output."""


class Wrapped(Client):
    """The linear layer that gives the module's logits is the head, and the rest is the backbone.

    Both hold the module's own tensors. Without such a layer, the head is empty and `num_features`
    is 0.

    Attributes:
        module: The user's.
        outlet: The layer whose output is the logits.
    """

    module: LightningModule
    outlet: nn.Module
    _channels_last = False

    def __init__(self, module: LightningModule) -> None:
        super().__init__(nn.Identity(), CrossEntropy())
        # As a registered child, it would give each tensor a second name.
        vars(self).update(module=module, outlet=module, _evaluating=[])

    def build(self, shape: Shape, num_classes: int, seed: int, pretrained: bool = True) -> None:
        module = self.module.cpu().float()
        reseed(seed, "module")
        run_setup_hooks(module)
        self._evaluating = [layer for layer in module.modules() if not layer.training]
        resting = frozen_in_eval_mode(nn.ModuleList([module]))
        module.eval()
        outlet, self.num_features = _outlet(module, shape, num_classes)
        # Its layers stay in eval mode, and whatever `forward` counts is counted on the copy.
        training = copy.copy(module)
        training.training = True
        with suppress(InputError):
            # It may score with other layers than it trains, such as their moving average.
            if (trained := _outlet(training, shape, num_classes)[0]) not in (outlet, training):
                outlet, self.num_features = trained, 0
        vars(self)["outlet"] = outlet
        self.head = CrossEntropy()
        self.head.linear = outlet if self.num_features else nn.Identity()  # type: ignore[assignment]
        self.backbone = _without(module, outlet if self.num_features else None)
        self._kept_in_eval.clear()
        self._keep_in_eval(resting)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        return self.module(contiguous(images))

    def features(self, images: Tensor) -> Tensor:
        with _watched([self.outlet]) as calls:
            logits = self(images)
        return calls[-1][1] if self.num_features else logits

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Training calls the module's directly. This shows a method that it is not `Client`'s."""
        return self.module.training_step(*args, **kwargs)

    def configure_optimizers(self) -> Any:
        return self.module.configure_optimizers()

    def train(self, mode: bool = True) -> Self:
        """As in Lightning, a layer that was handed over in eval mode stays in it."""
        self.training = mode
        self.additions.train(mode)
        self.module.train(mode)
        for layer in self._evaluating:
            layer.training = False
        return self

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self.module.to(*args, **kwargs)
        return super().to(*args, **kwargs)


def as_client(model: LightningModule) -> Client:
    return model if isinstance(model, Client) else Wrapped(model)


def unwrapped(model: nn.Module) -> Any:
    return model.module if isinstance(model, Wrapped) else model


def overrides(owner: object, hook: str) -> bool:
    """Whether the user has written this method, which Lightning's classes or ours may have too."""
    if hook in vars(owner):
        return callable(vars(owner)[hook])
    home = next((cls for cls in type(owner).__mro__ if hook in vars(cls)), None)
    is_given = home is None or home.__module__.startswith(
        ("lightning.pytorch.core.", "lightning.pytorch.callbacks.callback", "fl_lightning.models.")
    )
    return not is_given and home is not Client and callable(getattr(owner, hook))


def laid_out(model: nn.Module, batch: Batch) -> Batch:
    """With images in the memory format that the model needs."""
    return batch if getattr(model, "_channels_last", True) else (contiguous(batch[0]), batch[1])


def contiguous(images: Tensor) -> Tensor:
    # Grey images pass for contiguous with either layout's strides, which convolutions go by.
    return images.clone(memory_format=torch.contiguous_format)


def _outlet(module: nn.Module, shape: Shape, num_classes: int) -> tuple[nn.Module, int]:
    """The layer that gives the logits, and the number of its features if it is linear."""
    logits, calls = _tried(module, shape, num_classes)
    giving = [(layer, given) for layer, given, output in calls if _are_alike(output, logits)]
    linear = [one for one, given in giving if type(one) is nn.Linear and given.dim() == 2]
    return (linear[-1], linear[-1].in_features) if linear else (giving[0][0], 0)


@torch.no_grad()
def _tried(module: nn.Module, shape: Shape, num_classes: int) -> tuple[Tensor, list[Call]]:
    name = f"{type(module).__name__}.forward"
    require(overrides(module, "forward"), f"{name} is missing: it must turn images into logits")
    layers = [one for one in module.modules() if not isinstance(one, torch.jit.ScriptModule)]
    with _watched(layers) as calls:
        try:
            logits = module(torch.rand(2, *shape, dtype=torch.float32))
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise InputError(
                f"{name} cannot take images of shape {shape} ({first_line(error)}): "
                "check data.image_size and data.channels"
            ) from error
    found = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
    require(
        found == (2, num_classes),
        f"{name} must give a logit for each of the {num_classes} classes, but for 2 images it "
        f"gives {found}",
    )
    require(
        (logits < 0).any() or not torch.allclose(logits.sum(1), logits.new_ones(2)),
        f"{name} gives probabilities: return the logits, without the softmax",
    )
    return logits, calls


@contextmanager
def _watched(layers: list[nn.Module]) -> Iterator[list[Call]]:
    calls: list[Call] = []

    def note(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        # A later layer may work in place.
        is_row = isinstance(output, Tensor) and output.dim() == 2
        calls.append((layer, next(iter(arguments), None), output.clone() if is_row else None))

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        yield calls


def _are_alike(output: Tensor | None, logits: Tensor) -> bool:
    """Up to a `log_softmax`, with which many modules end."""
    return (
        output is not None
        and output.shape == logits.shape
        and any(
            torch.allclose(one, logits, equal_nan=True) for one in (output, output.log_softmax(1))
        )
    )


def _without(module: nn.Module, layer: nn.Module | None) -> nn.Module:
    """A holder of the same tensors under the same names, but for those of `layer`."""
    holder = nn.Module()
    for register in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(holder)[register] = vars(module)[register]
    for name, child in module._modules.items():
        if child is not None and child is not layer:
            holds_it = any(one is layer for one in child.modules())
            holder._modules[name] = _without(child, layer) if holds_it else child
    return holder
