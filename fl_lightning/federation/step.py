"""One batch of local training, with the methods' hooks and Lightning's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from fl_lightning._base.seeding import random_state, replaying
from fl_lightning.federation.context import StageContext
from fl_lightning.federation.forward import Forward, Outputs
from fl_lightning.federation.lightning.logs import Logs
from fl_lightning.hooks import Batch, Callback, Local, Step
from fl_lightning.hooks.callback import implementing
from fl_lightning.hooks.wrapped import laid_out
from fl_lightning.runtime.workers import Workers

# A client takes few steps, and PyTorch's own starting scale would spend the first on overflows.
INITIAL_LOSS_SCALE = 2.0**10
ZERO_GRAD_HOOKS = ("on_before_zero_grad", "optimizer_zero_grad")


class GradientStep:
    """Takes one optimiser's steps, each over the batches that have accumulated."""

    def __init__(
        self,
        local: Local,
        callbacks: Sequence[Callback],
        optimizer: Optimizer,
        context: StageContext,
        scaler: GradScaler | None,
    ) -> None:
        self._local, self._optimizer, self._scaler = local, optimizer, scaler
        self._workers, self._trainer = context.workers, context.trainer
        self._compiled = context.compiled
        self._on_batch = implementing(callbacks, "on_batch")
        self._penalising = implementing(callbacks, "penalty")
        self._before_step = implementing(callbacks, "on_before_step")
        adjusting = implementing(callbacks, "adjust_logits")
        self._forward = Forward(
            local, self._trainer.lightning_module, adjusting, bool(self._penalising)
        )
        # The batches since the last step, with the draws that each began from.
        self._window: list[tuple[Batch, int, list[Tensor]]] = []
        self._trainer.strategy.optimizer_step = self._step

    def prepared(self, batch: Batch) -> Batch:
        for callback in self._on_batch:
            batch = callback.on_batch(self._local, *batch)
        return laid_out(self._local.module, batch)

    def take(self, batch: Batch, index: int, is_stepping: bool) -> Outputs:
        """Returns what `training_step` did, which is nothing if it skipped the batch."""
        trainer, outputs = self._trainer, dict[str, Any]()

        def closure() -> Tensor | None:
            outputs.update(self._accumulate(batch, index))
            return outputs.get("loss")

        with self._compiled.in_use(outputs):
            if not is_stepping:
                closure()
            elif trainer.has("optimizer_step"):
                (optimizer,) = trainer.strategy._lightning_optimizers
                trainer.call("optimizer_step", trainer.current_epoch, index, optimizer, closure)
            else:
                self._step(self._optimizer, closure)
        return outputs

    def _accumulate(self, batch: Batch, index: int) -> Outputs:
        trainer, is_first = self._trainer, index % self._trainer.accumulate_grad_batches == 0
        draws = random_state(self._workers.device) if self._before_step else []
        if is_first:
            self._window.clear()
            # Old gradients are kept through the forward pass only for a hook to see.
            if not trainer.has(*ZERO_GRAD_HOOKS):
                self._clear_gradients()
        outputs, total = self._loss(batch, index)
        if is_first and trainer.has(*ZERO_GRAD_HOOKS):
            trainer.call("on_before_zero_grad", self._optimizer)
            trainer.lightning_module.optimizer_zero_grad(
                trainer.current_epoch, index, self._optimizer
            )
        if total is not None:
            self._window.append((batch, index, draws))
            self._backward_with_hooks(total)
        return outputs

    def _loss(self, batch: Batch, index: int) -> tuple[Outputs, Tensor | None]:
        """The outputs, and this batch's share of the step's loss with its penalties."""
        local = self._local
        with local.autocast(), _running_statistics(local.module, if_=len(batch[1]) == 1):
            if not (outputs := self._forward(batch, index)):
                return outputs, None
            step, total = Step(*batch, outputs), outputs["loss"]
            for callback in self._penalising:
                if (penalty := callback.penalty(local, step)) is not None:
                    total = total + penalty
        window = self._trainer.accumulate_grad_batches
        return outputs, total / window if window > 1 else total

    def _backward(self, total: Tensor) -> None:
        if self._trainer.has("backward"):
            self._trainer.call("backward", self._scaler.scale(total) if self._scaler else total)
        else:
            self._workers.fabric.backward(total)

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss, trainer = closure(), self._trainer
        if not self._window:
            return loss
        if self._before_step:
            self._scale_gradients(power=-1)
            earlier: list[Callable[[], None]] = []
            for callback in self._before_step:
                repeat = partial(self._repeat, tuple(earlier))
                earlier.append(partial(callback.on_before_step, self._local, repeat))
                earlier[-1]()
            self._scale_gradients(power=1)
        clips = trainer.gradient_clip_val or trainer.has("configure_gradient_clipping")
        if self._scaler and (clips or trainer.has("on_before_optimizer_step")):
            self._scaler.unscale_(optimizer)
        trainer.call("on_before_optimizer_step", optimizer)
        if clips:
            trainer.lightning_module.configure_gradient_clipping(
                optimizer, trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            )
        self._workers.fabric.strategy.precision.optimizer_step(optimizer)
        return loss

    def _repeat(self, earlier: Sequence[Callable[[], None]], other: Batch | None = None) -> Tensor:
        """The `closure` of `on_before_step`. It leaves the buffers and the logs as they are."""
        module, trainer = self._local.module, self._trainer
        buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
        self._clear_gradients()
        with trainer.logging_to(Logs()), trainer.carried.set_aside(), torch.enable_grad():
            totals = self._through_other(other) if other else self._through_window()
        for name, buffer in module.named_buffers():
            buffer.copy_(buffers[name])
        self._scale_gradients(power=-1)
        # The new gradients lack what the earlier hooks had added to the old ones.
        for hook in earlier:
            hook()
        return (
            torch.stack(totals).sum(0) if totals else torch.zeros((), device=self._workers.device)
        )

    def _through_window(self) -> list[Tensor]:
        totals = []
        for batch, index, draws in self._window:
            with replaying(draws, self._workers.device):
                if (total := self._loss(batch, index)[1]) is not None:
                    self._backward(total)
                    totals.append(total.detach())
        return totals

    def _through_other(self, batch: Batch) -> list[Tensor]:
        """As a step of its own, with the module's hooks, which may mask the gradients."""
        if (share := self._loss(self.prepared(batch), self._window[-1][1])[1]) is None:
            return []
        self._backward_with_hooks(total := share * self._trainer.accumulate_grad_batches)
        return [total.detach()]

    def _backward_with_hooks(self, total: Tensor) -> None:
        self._trainer.call("on_before_backward", total)
        self._backward(total)
        self._trainer.call("on_after_backward")

    def _scale_gradients(self, power: int) -> None:
        """Hooks see true gradients. The loss scale is a power of two, so undoing it is exact."""
        if self._scaler:
            scale = self._scaler.scale(torch.ones((), device=self._workers.device))
            gradients = [tensor.grad for tensor in self._parameters() if tensor.grad is not None]
            torch._foreach_mul_(gradients, scale**power)

    def _clear_gradients(self) -> None:
        for parameter in self._parameters():
            parameter.grad = None

    def _parameters(self) -> Iterator[Tensor]:
        return (tensor for group in self._optimizer.param_groups for tensor in group["params"])


def new_loss_scaler(workers: Workers) -> GradScaler | None:
    """Under 16-mixed, one that knows nothing of earlier clients. Fabric uses it from now on."""
    precision = workers.fabric.strategy.precision
    if precision.precision != "16-mixed":
        return None
    vars(precision)["scaler"] = scaler = GradScaler(workers.device.type, INITIAL_LOSS_SCALE)
    return scaler


@contextmanager
def _running_statistics(module: nn.Module, if_: bool) -> Iterator[None]:
    """A single sample may have no batch statistics, so normalise it as in evaluation."""
    layers = [
        layer
        for layer in (module.modules() if if_ else ())
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training
    ]
    for layer in layers:
        layer.eval()
    try:
        yield
    finally:
        for layer in layers:
            layer.train()
