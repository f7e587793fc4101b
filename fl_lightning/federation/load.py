"""Estimating what a run asks of a GPU, from a forward pass on shapes alone."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from fl_lightning.federation.run import Run
from fl_lightning.hooks.callback import implementing
from fl_lightning.runtime.sharing import Load

TRIAL_IMAGES = 2
# A backward pass has about twice the operators and the work of its forward pass.
PASSES = 3
# In copies of the weights: those and their gradient, Adam's two, the global model, the update on
# its way into a sum of 64 bits, and some to spare. Then for each method's teachers and controls.
COPIES, COPIES_PER_METHOD = 16, 4
# In copies of a batch's activations: their gradients, the larger batches of methods and of scoring,
# and the allocator's waste.
ACTIVATIONS = 8


class _Outputs(TorchDispatchMode):
    """Counts the operators that would launch a kernel, and the bytes that they write."""

    operators = written = 0

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(first, Tensor) and not getattr(func, "is_view", False):
            self.operators += 1
            self.written += first.nbytes
        return result


def load_of(run: Run, cohort: int) -> Load | None:
    """None where it cannot be told."""
    data, methods = run.data, run.callbacks
    if not (counted := _forward_pass(run)):
        return None
    outputs, flops = counted
    scale = data.batch_size / TRIAL_IMAGES
    weights = sum(one.nbytes for one in (*run.model.parameters(), *run.model.buffers()))
    trained = sum(one.numel() for one in run.model.parameters() if one.requires_grad)
    copies = COPIES + COPIES_PER_METHOD * len(methods)
    # Every worker then holds each client's update, or may hold each image's gradient.
    copies += 3 * cohort * bool(implementing(methods, "aggregate"))
    copies += 2 * data.batch_size * bool(implementing(methods, "on_before_step"))
    # Unless told otherwise, images go to the card only if they take a small part of what is free.
    images = data.cache.pixels.nbytes if data.on_device else 0
    sizes = data.class_counts("train").sum(1)
    steps = float(np.ceil(sizes[sizes > 0] / data.batch_size).mean()) * run.local_epochs
    return Load(
        operators=PASSES * outputs.operators,
        flops=PASSES * flops * scale,
        moved=PASSES * (2 * outputs.written * scale + weights),
        steps=(run.recipe.local_steps or 0) * run.recipe.accumulate_grad_batches or steps,
        summed=8 * trained,
        memory=copies * weights + ACTIVATIONS * outputs.written * scale + images,
    )


def _forward_pass(run: Run) -> tuple[_Outputs, int] | None:
    """On a copy, since a run with a given number of workers makes no such pass.

    On the host, layers would take the ways that suit a CPU.
    """
    try:
        hollow = {id(one): nn.Parameter(one.to("meta"), False) for one in run.model.parameters()}
        model = deepcopy(run.model, hollow).to("meta").eval()
        images = torch.zeros(TRIAL_IMAGES, *run.data.cache.shape, device="meta")
        with torch.no_grad(), FlopCounterMode(display=False) as flops, _Outputs() as outputs:
            model(images)
    except Exception:
        # A model that cannot be copied, or that looks at values, trains all the same.
        return None
    return outputs, flops.get_total_flops()
