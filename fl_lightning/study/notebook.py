"""The `sweep` command as a function."""

import json
import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from fl_lightning._base.files import absolute
from fl_lightning._base.formats import read_results, read_stored
from fl_lightning._base.scores import score_names
from fl_lightning.errors import require
from fl_lightning.runtime.forking import warm_up
from fl_lightning.study.arguments import as_terms
from fl_lightning.study.file import as_list, options_of
from fl_lightning.study.plan import EXTERNAL, PlannedRun
from fl_lightning.study.sweep import Sweep, parse_options, plan_for


def run_study(
    study: str | Path,
    settings: Mapping[str, Any] | None = None,
    *,
    folder: str | Path | None = None,
    only: Mapping[str, Any] | None = None,
    retry: bool = False,
    jobs: int | None = None,
) -> list[dict[str, Any]]:
    """Run what is missing of a study on this machine, as `fl-lightning sweep` does.

    Each run has a process of its own. A bad setting raises `InputError` before any run starts. If
    runs fail, the others go on, and `RunError` is raised at the end.

    Args:
        study: A study's file, name or folder.
        settings: Options of `fit` for every run, written as in a study's file.
        folder: By default `runs/` and the study's name.
        only: Run these alone: a label, or a list of labels, for each axis or for `seed`.
        retry: Also resume the runs that have failed.
        jobs: Runs at a time. By default one for each device, or several small ones on a GPU.

    Returns:
        A dict for each run, with its labels, `seed`, `status` and `run/folder`. A finished run also
        has its scores, such as `val/amae`, `test/amae` and `external/NAME/amae`.
        `pandas.DataFrame` takes the list.

    Examples:
        >>> from pathlib import Path
        >>> from fl_lightning import run_study
        >>> _ = Path("pilot.yaml").write_text("axes: {model.optimizer.lr: [0.01]}")
        >>> small = {"trainer.rounds": 1, "data.source.train_size": 200, "data.source.side": 16}
        >>> runs = run_study("pilot.yaml", small)
        >>> runs[0]["model.optimizer.lr"], runs[0]["status"]
        ('0.01', 'done')
    """
    if "lightning" not in sys.modules:
        warm_up()
    # Imported here, the engine leaves this program's garbage collector as it is.
    import_module("fl_lightning.cli.commands")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    options = parse_options([f"--jobs={jobs}"] * (jobs is not None) + ["--", str(study)])
    options.folder, options.only = folder and absolute(folder), as_terms(only, "only")
    plan = plan_for(options, _overrides(settings or {}))
    require(
        not any('"__main__.' in json.dumps(run.config, default=str) for run in plan.runs),
        "a study's runs cannot import a class of this script or notebook: keep it in a module",
    )
    sweep = Sweep(plan, options, also_failed=retry)
    sweep.act({})
    return [_row(run, sweep) for _, run in sweep.chosen()]


def _overrides(settings: Mapping[str, Any]) -> list[str]:
    require(isinstance(settings, Mapping), 'settings must be a dict, as {"trainer.rounds": 5} is')
    plain = json.loads(json.dumps(dict(settings), default=_as_plain))
    configs = [f"--config={name}" for name in as_list(plain.pop("config", None))]
    return configs + [option for key in plain for option in options_of(key, plain[key])]


def _as_plain(value: Any) -> Any:
    require(
        isinstance(value, Path) or hasattr(value, "tolist"),
        f"settings cannot hold a {type(value).__name__}: name its class, as a study's file does",
    )
    return str(value) if isinstance(value, Path) else value.tolist()


def _row(run: PlannedRun, sweep: Sweep) -> dict[str, Any]:
    folder, state = sweep.plan.folder_of(run), sweep.status[run.id].state
    row: dict[str, Any] = {**run.labels, "seed": run.seed, "status": state, "run/folder": folder}
    results = read_results(folder) if state == "done" else {}
    for split in ("val", "test"):
        scores = results.get(split, {})
        row |= {f"{split}/{name}": scores[name] for name in score_names(scores)}
    for cohort in run.external if results else ():
        scores = read_stored(folder / EXTERNAL / cohort / "results.json")["test"]
        row |= {f"{EXTERNAL}/{cohort}/{name}": scores[name] for name in score_names(scores)}
    return row
