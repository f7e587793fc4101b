"""How far each of a study's runs is, read from its folder."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_lightning._base.formats import PROGRESS, read_record, read_results, read_stored
from fl_lightning._base.hashing import text_hash
from fl_lightning.errors import InputError, listing
from fl_lightning.experiment.helper_files import source_in
from fl_lightning.experiment.named_files import hash_named_files
from fl_lightning.experiment.settings import changed_inputs, edited_code
from fl_lightning.runtime.locks import is_held
from fl_lightning.study.plan import EXTERNAL, Plan, PlannedRun

STATES = ("done", "running", "queued", "pending", "failed", "stale")
ATTEMPT = "attempt.json"
CLAIM = ".claim"


@dataclass(frozen=True)
class Status:
    """`outdated` is whether what the folder holds came from other code or data than today's."""

    state: str
    detail: str = ""
    outdated: bool = False


def statuses(plan: Plan, queue: Mapping[str, Status]) -> dict[str, Status]:
    """By run id. `queue` has the runs that SLURM knows of."""
    return {run.id: status_of(run, plan.folder_of(run), queue.get(run.id)) for run in plan.runs}


def status_of(run: PlannedRun, folder: Path, queued: Status | None = None) -> Status:
    is_trained = (folder / "results.json").exists()
    unscored = unscored_cohorts(run, folder) if is_trained else []
    finished = is_trained and not unscored
    if not finished and is_running(folder):
        return Status("running", _progress(run, folder))
    if not finished and queued:
        return queued
    try:
        change = _change(run, folder)
        if is_trained:
            read_results(folder)
    except InputError as error:
        return Status("failed", str(error), outdated=True)
    attempt = {} if finished else _attempt(folder)
    if attempt.get("error"):
        return Status("failed", attempt["error"], outdated=bool(change))
    if change:
        return Status("stale", change, outdated=True)
    if finished:
        return Status("done")
    if unscored:
        return Status("pending", f"trained, and to be scored on {listing(unscored)}")
    if attempt:
        return Status("pending", f"interrupted {_progress(run, folder)}; see {attempt.get('log')}")
    return Status("pending")


def unscored_cohorts(run: PlannedRun, folder: Path) -> list[str]:
    """Those without scores, or with scores from other settings or images."""

    def is_scored(name: str) -> bool:
        with suppress(InputError):
            stored = read_stored(folder / EXTERNAL / name / "results.json")
            is_same_data = run.external_sha256.get(name) in (None, stored.get("data_sha256"))
            return is_same_data and stored.get("asked") == run.external[name]
        return False

    return [name for name in run.external if not is_scored(name)]


def is_running(folder: Path) -> bool:
    return is_held(folder / CLAIM) or is_held(folder / ".lock")


def change_since(record: Mapping[str, Any], run: PlannedRun) -> str:
    """What is different now from when the run with this `run.json` began."""
    # Results may be looked at where the code is not.
    sources = {name: source_in(file) for name, file in run.code_files.items()}
    code = {name: text_hash(source) for name, source in sources.items() if source}
    edited = [name for name in edited_code(code, record["code"]) if name in code]
    if edited and not run.config["trainer"]["allow_code_change"]:
        return f"the code of {listing(edited)} has changed"
    if files := changed_inputs(hash_named_files(run.config), record.get("inputs", {})):
        return f"{listing(files)} has changed"
    if (rounds := record["config"]["trainer"]["rounds"]) != run.config["trainer"]["rounds"]:
        return f"it was continued to {rounds} rounds"
    if run.data_sha256 not in (None, record["data_sha256"]):
        return "the images or their labels have changed"
    return ""


def _change(run: PlannedRun, folder: Path) -> str:
    if not any(any(folder.glob(pattern)) for pattern in PROGRESS):
        return ""
    return change_since(read_record(folder), run)


def _attempt(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((folder / ATTEMPT).read_text())
    return {}


def _progress(run: PlannedRun, folder: Path) -> str:
    with suppress(OSError), (folder / "metrics.jsonl").open("rb") as file:
        return f"after round {sum(1 for _ in file)} of {run.config['trainer']['rounds']}"
    return "before its first round"
