"""From the live objects of a run to its config and its identity."""

import inspect
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pydoc import ErrorDuringImport, locate
from typing import Any

from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule
from torch.optim import Optimizer

from fl_lightning._base.configurable import (
    apply_reassigned,
    arguments_of,
    attributes_of,
    class_path,
    construct_again,
    describe,
    given_arguments,
    parameters_of,
)
from fl_lightning._base.fingerprint import fingerprint
from fl_lightning._base.formats import REVISION
from fl_lightning._base.hashing import text_hash
from fl_lightning.client import Client, settings_of
from fl_lightning.data.module import FederatedData
from fl_lightning.errors import InputError, first_line, require
from fl_lightning.experiment.identity import Experiment
from fl_lightning.experiment.logger_config import describe_loggers
from fl_lightning.experiment.metric_config import (
    beyond_config,
    describe_metrics,
    own_metric_classes,
)
from fl_lightning.experiment.named_files import hash_named_files
from fl_lightning.experiment.objects import Inventory
from fl_lightning.experiment.settings import Config
from fl_lightning.experiment.user_code import hash_reached, hash_user_code, user_classes
from fl_lightning.models.optimizers import describe_optimizer, trial_optimizer
from fl_lightning.models.schedules import describe_scheduler, trial_scheduler


def identify(trainer: Any, model: LightningModule, data: FederatedData, seed: int) -> Experiment:
    """Before the data is read and the model is built, which may change the objects."""
    inventory = Inventory()
    inventory.add("model", model)
    for callback in trainer.callbacks:
        inventory.add(f"trainer.callbacks.{type(callback).__name__}", callback)
    inventory.add("data.augmentation", data.augmentation)
    # All that these two do shows in the data's hash.
    inventory.settle("data.source", data.source)
    inventory.settle("data.partition", data.partition)
    if isinstance(model, Client):
        _add_factories(inventory, model)
    else:
        modes = [name for name, layer in model.named_modules() if not layer.training]
        inventory.objects |= {"the modes of model": text_hash(str(modes))} if modes else {}
    config = describe_run(trainer, model, data, seed)
    code = hash_user_code(user_classes(model, data, trainer.callbacks))
    return Experiment(
        config,
        "",
        code | inventory.derived | hash_reached(inventory.code),
        inventory.objects,
        hash_named_files(config),
        REVISION,
        _flat(model) if isinstance(model, Client) and type(model) is not Client else None,
        tuple(inventory.assigned),
        lambda: hash_reached(inventory.code) | hash_named_files(config),
    )


def _add_factories(inventory: Inventory, model: Client) -> None:
    inventory.code.append(type(trial_optimizer(model.optimizer)))
    inventory.code += sorted(own_metric_classes(model._options.metrics), key=class_path)
    for name, metric in beyond_config(model._options.metrics).items():
        inventory.add_beyond_config(f"model.metrics.{name}", metric)
    if factory := model._options.lr_scheduler:
        scheduler, arguments = trial_scheduler(factory, _scheduled_optimizer(model))
        inventory.code.append(type(scheduler))
        inventory.add_beyond_config("the arguments of model.lr_scheduler", arguments)


def _plain_arguments(model: LightningModule) -> dict[str, Any]:
    """A plain module has its arguments from the command line, or as far as it has kept them."""
    names = parameters_of(type(model))
    saved = {name: value for name, value in model.hparams.items() if name in names}
    found = saved | arguments_of(model) if given_arguments(model) else arguments_of(model) | saved
    return {name: _as_factory(value) for name, value in found.items()}


def _as_factory(value: Any) -> Any:
    """In the form that the parser reads for an `OptimizerCallable` or the like."""
    if isinstance(value, partial) and isinstance(value.func, type):
        return {"class_path": class_path(value.func), "init_args": value.keywords}
    return value


def with_input(experiment: Experiment, name: str, value: object) -> Experiment:
    return replace(experiment, inputs=experiment.inputs | {name: fingerprint(value).whole})


def describe_run(trainer: Any, model: LightningModule, data: FederatedData, seed: int) -> Config:
    """The config that repeats the run."""
    ours = next(cls for cls in type(trainer).__mro__ if cls.__module__ == "fl_lightning.trainer")
    return {
        "seed_everything": seed,
        "trainer": describe(
            attributes_of(trainer, ours) | {"logger": describe_loggers(trainer.logger)}
        ),
        "model": describe_model(model),
        "data": describe_data(data),
    }


def describe_data(data: FederatedData) -> dict[str, Any]:
    construct_again(data, FederatedData)
    for part in (data.source, data.partition, data.shift):
        apply_reassigned(part)
    return describe(attributes_of(data, FederatedData))


def describe_model(model: LightningModule) -> dict[str, Any]:
    if not isinstance(model, Client):
        return {
            "class_path": class_path(type(model)),
            "init_args": describe(_plain_arguments(model)),
        }
    cls, flat = type(model), _flat(model)
    if cls is Client:
        return flat
    accepted, given = _accepted(cls), given_arguments(model)
    own = {
        name: _described(model, name, value)
        for name, value in arguments_of(model).items()
        if name in accepted or (name in given and name not in flat)
    }
    inherited = {name: flat[name] for name in inherited_settings(cls)}
    return {"class_path": class_path(cls), "init_args": own | inherited}


def client_class(path: str) -> type[LightningModule]:
    try:
        cls = Client if path == "Client" else locate(path)
    except ErrorDuringImport as error:
        raise InputError(
            f"model: cannot import {path} ({first_line(error.value or error)})"
        ) from error
    require(
        cls is not None,
        f"model: cannot import {path}: pass one as model=, in Python, or keep the class in a "
        "module of its own",
    )
    if not (isinstance(cls, type) and issubclass(cls, LightningModule)):
        raise InputError(
            f"model: {path} is no LightningModule of lightning.pytorch. A network without a head "
            "goes in model.backbone"
        )
    return cls


def inherited_settings(cls: type) -> list[str]:
    """The settings of `Client` that a subclass's constructor hands on as they come."""
    if not issubclass(cls, Client):
        return []
    parents = cls.__mro__[: cls.__mro__.index(Client)]
    named = {
        name
        for parent in parents
        if "__init__" in vars(parent)
        for name in inspect.signature(vars(parent)["__init__"]).parameters
    }
    return [name for name in _accepted(cls) if name in parameters_of(Client).keys() - named]


@cache
def _accepted(cls: type) -> list[str]:
    """The parser reads the source, and so leaves out what a subclass passes on by itself."""
    with suppress(Exception):
        return ArgumentParser().add_class_arguments(cls, fail_untyped=False)
    return list(parameters_of(cls))


def _described(model: Client, name: str, value: Any) -> Any:
    """A subclass may take a name in the place of a factory."""
    if name == "optimizer" and callable(value):
        return describe_optimizer(value)
    if name == "lr_scheduler" and callable(value):
        return describe_scheduler(value, _scheduled_optimizer(model))
    if name == "metrics" and value is not None and model._options.metrics:
        return describe_metrics(model._options.metrics)
    return describe(value)


def _flat(model: Client) -> dict[str, Any]:
    optimizer = describe_optimizer(model.optimizer)
    settings = settings_of(model) | {"optimizer": optimizer}
    settings["metrics"] = describe_metrics(settings["metrics"])
    if factory := model._options.lr_scheduler:
        settings["lr_scheduler"] = describe_scheduler(factory, _scheduled_optimizer(model))
    return describe(settings)


def _scheduled_optimizer(model: Client) -> Optimizer:
    return trial_optimizer(model.optimizer, groups=1 if model._options.head_lr is None else 2)
