"""Taking every run as far as its first step, which also fetches its data and weights."""

import tempfile
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path

import torch

from fl_lightning._base.console import with_progress
from fl_lightning._base.formats import PROGRESS
from fl_lightning.cli.commands import ParsedFit
from fl_lightning.client import Client
from fl_lightning.data.module import DECIDE_THE_IMAGES, FederatedData
from fl_lightning.data.prepared import PreparedData
from fl_lightning.errors import InputError
from fl_lightning.experiment.plain_yaml import as_yaml
from fl_lightning.experiment.presets import ConfigText
from fl_lightning.experiment.settings import Config, experiment_settings
from fl_lightning.federation.run import Run
from fl_lightning.federation.start import build_layers
from fl_lightning.runtime.workers import Workers
from fl_lightning.study.external import cohort_hashes
from fl_lightning.study.plan import PlannedRun
from fl_lightning.tracking.locating import Request
from fl_lightning.trainer import FederatedTrainer

# Callbacks' set-up costs a model, and refuses nothing because of these.
NO_MATTER_TO_SET_UP = ("data.partition.alpha", "data.partition.p", "data.partition.decay")


def parse(config: Config) -> ParsedFit:
    return ParsedFit(["--config", ConfigText(as_yaml(config))])


def parts_of(run: PlannedRun, config: Config) -> tuple[FederatedTrainer, Client, FederatedData]:
    """`config` is the run's, with whatever the caller has to change in it."""
    trainer, model, data = parse(config).parts
    trainer._request = Request(from_config=True, revision=run.revision)
    return trainer, model, data


def build_for_trial(run: Run, real_folder: Path) -> None:
    """A run that has begun no longer needs the files that its first weights came from."""
    has_begun = any(any(real_folder.glob(pattern)) for pattern in PROGRESS)
    build_layers(run.model, run.data.cache.shape, len(run.data.classes), run.seed, has_begun)


def rehearse(runs: list[PlannedRun], starting: Iterable[PlannedRun], folder: Path) -> None:
    """Note the data of all `runs`, and set up the models and methods of those `starting`."""
    to_set_up = {run.id for run in starting}
    images: dict[str, PreparedData] = {}
    dealt: dict[str, tuple[str, str]] = {}
    cohorts: dict[str, dict[str, str]] = {}
    done: set[str] = set()
    for planned in with_progress(runs, len(runs), f"Checking {len(runs)} runs against their data"):
        settings = experiment_settings(planned.config).items()
        source = repr([planned.config["data"].get(key) for key in DECIDE_THE_IMAGES])
        deal = repr((planned.config["data"], planned.seed))
        kind = repr([item for item in settings if item[0] not in NO_MATTER_TO_SET_UP])
        set_up = planned.id in to_set_up and kind not in done
        if set_up or deal not in dealt:
            try:
                data = images[source] = _rehearse(planned, images.get(source), set_up, folder)
            except InputError as error:
                raise InputError(f"{planned.title}: {error}") from error
            dealt[deal] = data.sha256, str(data.cache.path)
            done |= {kind} if set_up else set()
        planned.data_sha256, planned.cache = dealt[deal]
        if source not in cohorts:
            cohorts[source] = cohort_hashes(planned, images[source])
        planned.external_sha256 = cohorts[source]


def _rehearse(
    planned: PlannedRun, like: PreparedData | None, set_up: bool, study_folder: Path
) -> PreparedData:
    config = deepcopy(planned.config)
    if not set_up:
        # Only its data matters, and a run that is done may have settings that W&B refuses.
        del config["trainer"]["wandb"]
    trainer, model, data = parts_of(planned, config)
    with tempfile.TemporaryDirectory(prefix="fl-lightning-") as scratch:
        trainer.run_dir = Path(scratch)
        run = trainer._plan(model, data, planned.seed, like)
        if set_up:
            build_for_trial(run, study_folder / planned.name)
            # A login node has no GPU.
            run.set_up(Workers(torch.device("cpu"), "32-true"))
    return run.data
