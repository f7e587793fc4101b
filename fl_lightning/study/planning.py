"""Finding the plan that a command's argument stands for. Imports Lightning only if it must."""

import hashlib
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fl_lightning import __version__
from fl_lightning._base.console import say
from fl_lightning._base.files import absolute
from fl_lightning._base.formats import REVISION
from fl_lightning.cli import import_engine
from fl_lightning.errors import InputError, listing, require
from fl_lightning.experiment.presets import with_configs_read
from fl_lightning.runtime.forking import warm_up
from fl_lightning.study.editions import EDITION
from fl_lightning.study.file import Study, find_study, read_study, require_settable
from fl_lightning.study.grid import expand
from fl_lightning.study.plan import PLAN, Plan, PlannedRun, default_study_folder


def is_stored(target: str) -> bool:
    path = Path(target).expanduser()
    return path.is_dir() or (path.suffix == ".json" and path.is_file())


def study_folder(target: str) -> Path:
    """A folder itself, or where `sweep` puts the study of that file or name."""
    if is_stored(target):
        return absolute(target)
    folder = default_study_folder(read_study(find_study(target)).name)
    require(
        (folder / PLAN).exists(),
        f"{target} has no runs in {folder}: sweep it first, or give the folder that it is in",
    )
    return folder


def plan_study(
    target: str, folder: Path | None, overrides: list[str], to_run: bool = False
) -> Plan:
    """The study of a file, under `overrides`, which are options of `fit`. Writes nothing.

    Args:
        to_run: Whether its runs are to start here. If planning has to import Lightning, their
            server then does so at the same time.
    """
    file = find_study(target)
    study, stored = read_study(file), None
    folder, workdir = folder or default_study_folder(study.name), str(Path.cwd())
    with suppress(InputError):
        stored = Plan.load(folder)
    edition = stored.edition if stored else EDITION
    if edition < EDITION and (earlier := read_study(file, edition)) != study:
        gained = sorted({_key(option) for option in _options(study) - _options(earlier)})
        study = earlier
        say(
            f"{folder} began before the shipped study set {listing(gained)}, so that "
            "is not set for you here. To get the study as it is now, choose another --folder"
        )
    last = with_configs_read(overrides)
    for option in last:
        require_settable(_key(option))
    cells = [replace(cell, options=cell.options + last) for cell in expand(study)]
    planned = [study.name, [*map(vars, cells)], *study.external.items()]
    inputs = json.dumps([__version__, REVISION, workdir, *planned], default=str)
    plan = Plan(folder, study.name, study.root.labels(), study.report, workdir, "", [], edition)
    revision = REVISION
    if stored:
        revision = min((run.revision for run in stored.runs), default=revision)
        if stored.fingerprint == _fingerprint(inputs, stored.runs):
            return replace(plan, fingerprint=stored.fingerprint, runs=stored.runs)
    if to_run:
        warm_up()
    import_engine()
    from fl_lightning.study.resolving import resolve

    resolved = resolve(cells, study.name, folder)
    runs = [replace(run, revision=revision, external=study.external) for run in resolved]
    return replace(plan, fingerprint=_fingerprint(inputs, runs), runs=runs)


def _options(study: Study) -> set[str]:
    return {option for cell in expand(study) for option in cell.options}


def _key(option: str) -> str:
    return option.removeprefix("--").partition("=")[0]


def _fingerprint(inputs: str, runs: list[PlannedRun]) -> str:
    """The user's classes are part of it, since they hold defaults."""
    digest = hashlib.sha256(inputs.encode())
    for file in sorted({file for run in runs for file in run.code_files.values()}):
        with suppress(OSError):
            digest.update(Path(file).read_bytes())
    return digest.hexdigest()
