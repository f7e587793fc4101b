"""From a study's cells to its runs, through the parser of `fit`."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from fl_lightning._base.clinical import OVERALL, is_at_threshold
from fl_lightning._base.configurable import class_path
from fl_lightning._base.console import say, with_progress
from fl_lightning._base.files import absolute
from fl_lightning._base.scores import is_part_of
from fl_lightning.cli.commands import ADDRESSED, ParsedFit
from fl_lightning.client import Client
from fl_lightning.errors import InputError, listing, require, suggestion
from fl_lightning.experiment.describing import describe_run
from fl_lightning.experiment.helper_files import helper_files
from fl_lightning.experiment.identity import settings_hash
from fl_lightning.experiment.metric_config import beyond_config
from fl_lightning.experiment.settings import Config, callback_names
from fl_lightning.experiment.user_code import user_classes
from fl_lightning.federation.selection import require_known
from fl_lightning.hooks import Callback
from fl_lightning.models.user_metrics import named_metrics
from fl_lightning.study.grid import Cell, shown
from fl_lightning.study.plan import PlannedRun
from fl_lightning.tracking.wandb_run import label_key, without_paths
from fl_lightning.trainer import FederatedTrainer

ID_LENGTH = 12


def resolve(cells: list[Cell], study: str, folder: Path) -> list[PlannedRun]:
    # A run keeps its folder when its labels are renamed.
    names = {path.name[-ID_LENGTH:]: path.name for path in folder.glob("*-" + "?" * ID_LENGTH)}
    runs, notes = [], []
    for cell in with_progress(cells, len(cells), f"Checking {len(cells)} configurations"):
        try:
            parsed = ParsedFit(cell.options)
            config = describe_run(*parsed.parts, seed=0)
            _require_scorable(*parsed.parts[:2])
        except InputError as error:
            raise InputError(f"{shown(cell.labels) or study}: {error}") from error
        notes += parsed.order_notes
        trainer, model, data = parsed.parts
        classes = user_classes(model, data, trainer.callbacks)
        files = {class_path(cls): file for cls in classes if (file := inspect.getsourcefile(cls))}
        files |= helper_files(classes)
        written = _with_paths_as_written(config, parsed.config["fit"].as_dict())
        public = without_paths({label_key(axis): text for axis, text in cell.labels.items()})
        for seed in cell.seeds:
            run_id = settings_hash(written | {"seed_everything": seed})[:ID_LENGTH]
            name = names.setdefault(run_id, f"{_slug(public, seed)}-{run_id}")
            own = _labelled(config, study, public, seed)
            runs.append(PlannedRun(run_id, name, cell.labels, own, cell.slurm, files))
    for note in dict.fromkeys(notes):
        say(note)
    _require_addressed_callbacks(cells, runs)
    _require_one_kind_of_kernels(runs)
    return runs


def _require_scorable(trainer: FederatedTrainer, model: object) -> None:
    """As far as it shows without the data. The rehearsal checks the rest."""
    metrics = (named_metrics(model._options.metrics) or {}) if isinstance(model, Client) else {}
    lost = [*beyond_config(metrics)]
    require(not lost, f"model.metrics: the settings of {listing(lost)} do not build it again")
    name = trainer.monitor.partition("/")[2]
    # Other modules, and Lightning's callbacks, may log scores of their own.
    if type(model) is Client and all(isinstance(one, Callback) for one in trainer.callbacks):
        # Which thresholds there are shows only with the data.
        is_possible = is_part_of(name, metrics) or is_at_threshold(name)
        require_known(trainer.monitor, [*metrics, *OVERALL, *[name] * is_possible])


def _with_paths_as_written(config: Config, parsed: Mapping[str, Any]) -> Config:
    """So that ids stay the same when a project with relative paths moves."""
    as_written = {str(absolute(text)): os.path.normpath(text) for text in _texts(parsed)}

    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(item) for key, item in value.items()}
        if isinstance(value, list):
            return [restored(item) for item in value]
        return as_written.get(value, value) if isinstance(value, str) else value

    return restored(config)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)
    elif isinstance(value, str | Path):
        yield str(value)
    elif hasattr(value, "as_dict"):
        yield from _texts(value.as_dict())


def _slug(labels: Mapping[str, str], seed: int) -> str:
    words = [re.sub(r"[^A-Za-z0-9.]+", "_", label).strip("_.") for label in labels.values()]
    return "-".join(filter(None, ["-".join(filter(None, words))[:80], f"seed{seed}"]))


def _labelled(config: Config, study: str, labels: dict[str, str], seed: int) -> Config:
    own = deepcopy(config)
    own["seed_everything"] = seed
    own["trainer"]["run_dir"] = None
    wandb = own["trainer"]["wandb"]
    wandb["group"] = wandb["group"] or study
    wandb["name"] = wandb["name"] or _slug(labels, seed)
    wandb["labels"] |= labels
    return own


def _require_addressed_callbacks(cells: list[Cell], runs: list[PlannedRun]) -> None:
    present = callback_names(run.config for run in runs)
    for option in dict.fromkeys(option for cell in cells for option in cell.options):
        if found := ADDRESSED.fullmatch(option):
            require(
                found[1] in present,
                f"trainer.callbacks.{found[1]}.{found[2]}: no run has the callback {found[1]}"
                f"{suggestion(found[1], present)}. Add it with config or trainer.callbacks+",
            )


def _require_one_kind_of_kernels(runs: list[PlannedRun]) -> None:
    """Otherwise one label would be given the other's result."""
    first: dict[str, PlannedRun] = {}
    for run in runs:
        other = first.setdefault(run.id, run)
        require(
            other.config["trainer"]["deterministic"] == run.config["trainer"]["deterministic"],
            f"{other.title} and {run.title} would share a folder, because trainer.deterministic "
            "unset and false name one run: compare true with false instead",
        )
