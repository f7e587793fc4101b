"""Inspecting and speeding up whichever optimiser the user has chosen."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from fl_lightning._base.configurable import class_path, describe
from fl_lightning.errors import InputError, first_line

OptimizerFactory = Callable[[Iterable], Optimizer]


def trial_optimizer(factory: OptimizerFactory, groups: int = 1) -> Optimizer:
    """An optimiser to inspect, which a class, a partial and a lambda can all give."""
    parameters = [nn.Parameter(torch.zeros(1, 1)) for _ in range(groups)]
    try:
        return factory(parameters if groups == 1 else [{"params": [one]} for one in parameters])
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"model.optimizer: {first_line(error)}") from error


def describe_optimizer(factory: OptimizerFactory) -> dict[str, Any]:
    optimizer = trial_optimizer(factory)
    accepted = inspect.signature(type(optimizer)).parameters
    settings = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    return {"class_path": class_path(type(optimizer)), "init_args": describe(settings)}


def fuse(optimizer: Optimizer) -> Optimizer:
    """Switch a new optimiser to its fused kernel, unless the user has chosen an implementation."""
    groups = optimizer.param_groups
    choices = ("foreach", "differentiable", "dampening", "capturable")
    if type(optimizer) not in (SGD, Adam, AdamW) or any(
        group["fused"] is False or any(group.get(choice) for choice in choices) for group in groups
    ):
        return optimizer
    for group in groups:
        group["fused"] = True
        if group.get("momentum"):
            # Fused SGD leaves these uninitialised if the loss scaler skips the first step.
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    # Lets the loss scaler skip a step on the device, without asking the host.
    vars(optimizer)["_step_supports_amp_scaling"] = True
    return optimizer
