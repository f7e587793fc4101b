"""The copy of a run in Weights & Biases. No fault of W&B's may stop training."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from fl_lightning._base.console import say
from fl_lightning._base.files import write_text
from fl_lightning.errors import InputError, RunError, first_line, require, require_at_least
from fl_lightning.runtime import signals, slurm
from fl_lightning.tracking.history import History, Row, to_json
from fl_lightning.tracking.wandb_process import (
    SettingError,
    WandBProcess,
    client_for,
    drop_early,
    environment,
)
from fl_lightning.tracking.wandb_records import loss, records, retire

MODES = ("online", "offline", "disabled")
DEFAULT_PROJECT = "fl-lightning"
START_SECONDS = 30
FINISH_SECONDS = 120
# On top of W&B's own time limits, which it may overrun.
SPARE_SECONDS = 30
# SLURM kills a job 30 seconds after its signal, by default.
SIGNALLED_SECONDS = 15
PATH_KEY = re.compile(r"(^|_)(path|dir|folder|file|root)s?$|^held_out_site$")
PATH_VALUE = re.compile(r"[/\\]|^~|\.[A-Za-z]\w{0,10}$")


@dataclass
class WandB:
    """Where and how a run is logged to Weights & Biases.

    W&B gets the run's settings with paths hidden, each round's metrics, and the final scores and
    plots. The run folder holds all of that too. If W&B fails, training goes on.

    Args:
        mode: By default W&B's own setting, from $WANDB_MODE, `wandb offline` or `wandb disabled`,
            or else online. Without a key, online becomes offline.
        project: By default W&B's own setting, such as $WANDB_PROJECT, or else fl-lightning.
        entity: The team or user.
        group: Runs of one group are shown together.
        name: By default $WANDB_NAME, or else the run folder's name.
        tags: Labels to filter by.
        max_clients: Per-client figures are sent for this many clients; metrics.jsonl has all.
        labels: Values to group runs by. `sweep` puts the study's axes here.

    Examples:
        >>> from fl_lightning import FederatedTrainer, WandB
        >>> trainer = FederatedTrainer(wandb=WandB(mode="offline", project="knees", tags=["pilot"]))
        >>> trainer.wandb.mode
        'offline'
    """

    mode: Literal["online", "offline", "disabled"] | None = None
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    tags: list[str] = field(default_factory=list)
    max_clients: int = 100
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.mode in (None, *MODES), f"wandb.mode must be one of {MODES}, not {self.mode}")
        require_at_least(0, max_clients=self.max_clients)
        require(
            re.fullmatch(r"[^/\\#?%:]{0,128}", str(self.project)),
            f"wandb.project is {self.project!r}, but W&B takes at most 128 characters and none of "
            "/ \\ # ? % :. A team's name goes in wandb.entity",
        )
        require(
            "/" not in str(self.entity),
            f"wandb.entity is {self.entity!r}, but must be a team or user alone, without a /",
        )
        require(not isinstance(self.tags, str), f"wandb.tags must be a list: [{self.tags!r}]")
        for tag in self.tags or ():
            require(
                isinstance(tag, str) and 1 <= len(tag) <= 64,
                f"wandb.tags has {tag!r}, but W&B takes only text of 1 to 64 characters",
            )


def label_key(axis: str) -> str:
    """W&B reads a dot in a config's key as a level."""
    return axis.replace(".", "_")


def without_paths(value: Any, key: str = "") -> Any:
    """A config with everything hidden that could name a file or a folder."""
    if key == "class_path":
        return value
    # The entries of Datasets are by site, and their arguments may list patients.
    if key in ("train", "val", "test") and isinstance(value, Mapping):
        return "(hidden)"
    if isinstance(value, Mapping):
        return {
            f"(hidden {at})" if PATH_VALUE.search(str(name)) else name: without_paths(
                item, str(name)
            )
            for at, (name, item) in enumerate(value.items())
        }
    if isinstance(value, list):
        return [without_paths(item, key) for item in value]
    if not isinstance(value, str) or key == "monitor":
        return value
    # Weights from a file have been made absolute, so a relative name is a public one.
    if key == "weights" and not Path(value).is_absolute():
        return value
    return "(hidden)" if PATH_KEY.search(key) or PATH_VALUE.search(value) else value


def shared_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """As W&B and other loggers get it. A logger's settings may hold a key."""
    trainer = {key: one for key, one in config.get("trainer", {}).items() if key != "logger"}
    return without_paths({**config, "trainer": trainer} if trainer else config)


def is_sent(key: str, max_clients: int) -> bool:
    client = re.match(r"client/(\d+)/", key)
    return not client or int(client[1]) < max_clients


class WandBRun:
    """Sends each committed row, and first those that W&B still lacks."""

    def __init__(self, settings: WandB, folder: Path, run_id: str, config: Mapping[str, Any]):
        self._settings, self._folder, self._id = settings, folder, run_id
        self._config = shared_config(config)
        self._variables = {
            "WANDB_INIT_TIMEOUT": str(START_SECONDS),
            "WANDB_FINISH_TIMEOUT": str(FINISH_SECONDS),
        } | environment()
        self._mode: str | None = settings.mode or self._variables.get("WANDB_MODE")
        self._process: WandBProcess | None = None
        self._defaults: dict[str, Any] = {}
        self._record: Path | None = None
        self._replaced: list[Path] = []
        self._restarted = False
        self._histories: dict[str, History] = {}
        self._flushed_file = folder / "wandb" / "flushed.json"
        self._sent: dict[str, int] = {}
        self._summary: tuple[Any, ...] = ()

    @property
    def enabled(self) -> bool:
        return self._mode != "disabled"

    def start(self) -> None:
        # A copied folder has brought along the records of the run that it was copied from.
        retire(set(records(self._folder)) - set(records(self._folder, self._id)))
        self._attempt(self._read_settings, opened=False)
        self._attempt(lambda: None)
        drop_early()

    def follow(self, stage: str, history: History) -> None:
        """Send what the stage has committed so far."""
        self._histories[stage] = history
        self._attempt(lambda: self._catch_up(stage))

    def log(self, stage: str, row: Row) -> None:
        self._attempt(lambda: self._send(stage, json.loads(to_json(row))))

    def summarise(self, summary: Mapping[str, Any], plots: Mapping[str, bytes], round: int) -> None:
        """They are sent with `finish`, so that a restart of W&B cannot lose them."""
        self._summary = (dict(summary), dict(plots), round)

    def finish(self, failed: bool) -> None:
        try:
            if self._record:
                preempted = failed and _will_be_requeued()
                self._attempt(lambda: self._finish(failed, preempted))
        finally:
            self._close()

    @property
    def _to_upload(self) -> str:
        folders = f"{shlex.quote(str(self._folder / 'wandb'))}/*run-*"
        return f"To upload the run: wandb sync {folders} --include-online"

    def _call(self, name: str, *arguments: Any, **limit: float) -> Any:
        if self._process is None:
            mode = {"WANDB_MODE": self._mode} if self._mode else {}
            self._process = client_for(self._variables | mode)
        return self._process.call(name, *arguments, **limit)

    def _close(self) -> None:
        if self._process:
            self._process.close()
        self._process = self._record = None

    def _attempt(self, action: Callable[[], None], opened: bool = True) -> None:
        while self.enabled:
            try:
                if opened and not self._record:
                    self._open()
                return action()
            except (RunError, OSError) as error:
                self._fall_back(error)

    def _fall_back(self, error: Exception) -> None:
        """SLURM's SIGTERM ends W&B's helper too, so an open run gets a second chance."""
        if self._record and not (self._restarted or isinstance(error, TimeoutError)):
            self._restarted, outcome = True, "it is started again"
        elif self._mode == "online":
            self._mode, outcome = "offline", f"training goes on offline. {self._to_upload}"
        else:
            self._mode, outcome = "disabled", "training goes on without it"
        self._close()
        say(f"W&B failed ({first_line(error)}), so {outcome}")

    def _read_settings(self) -> None:
        try:
            self._defaults = self._call("settings")
        except SettingError as error:
            self._close()
            raise InputError(f"W&B refuses one of its WANDB_ variables: {error}") from error
        mode = self._defaults["mode"]
        self._mode = {"dryrun": "offline", "run": "online", "shared": "online"}.get(mode, mode)
        if self._mode == "offline":
            say(f"W&B runs offline. {self._to_upload}")
        elif not self.enabled:
            self._close()

    def _open(self) -> None:
        if self._mode == "online" and not self._call("has_key"):
            self._mode = "offline"
            say(f"W&B has no key, so it runs offline. {self._to_upload}")
        settings, defaults = self._settings, self._defaults
        arguments = {
            "id": self._id,
            "mode": self._mode,
            # Offline, this has the record appended when it is uploaded.
            "resume": "allow",
            "dir": self._folder,
            "project": settings.project or defaults["project"] or DEFAULT_PROJECT,
            "entity": settings.entity,
            "group": settings.group,
            "name": settings.name or defaults["run_name"] or self._folder.name,
            "tags": settings.tags or None,
            "config": self._config,
        }
        earlier = records(self._folder, self._id)
        opened = self._call("open", arguments, seconds=defaults["init_timeout"] + SPARE_SECONDS)
        online = self._mode == "online"
        self._sent = _rounds_held(opened) if online else self._flushed()
        # Uploaded after a record that holds all that W&B lacks, they would overwrite its rows.
        self._replaced = earlier if online or not self._sent else []
        self._record = Path(opened["record"])
        for stage in self._histories:
            self._catch_up(stage)

    def _finish(self, failed: bool, preempted: bool) -> None:
        assert self._record
        if self._summary:
            self._call("summarise", *self._summary)
        seconds = (self._defaults["finish_timeout"] or FINISH_SECONDS) + SPARE_SECONDS
        limit = SIGNALLED_SECONDS if signals.received else seconds
        in_time = self._call("finish", failed, preempted, seconds=limit)
        write_text(self._flushed_file, json.dumps({self._id: self._sent}))
        retire(self._replaced)
        if self._mode != "online":
            return
        if reason := loss(self._record) or (not in_time and "it took too long"):
            say(f"W&B did not get all of the run ({reason}). {self._to_upload}")
        else:
            retire([self._record])

    def _catch_up(self, stage: str) -> None:
        if stage != "main":
            self._call("add_stage", stage)
        for row in islice(self._histories[stage].rows(), self._sent.get(stage, 0), None):
            self._send(stage, row)

    def _send(self, stage: str, row: Row) -> None:
        if row["round"] <= self._sent.get(stage, 0):
            return
        prefix = "" if stage == "main" else f"{stage}/"
        self._call("log", {prefix + key: row[key] for key in row if self._wanted(key, row[key])})
        self._sent[stage] = row["round"]

    def _wanted(self, key: str, value: Any) -> bool:
        return value is not None and is_sent(key, self._settings.max_clients)

    def _flushed(self) -> dict[str, int]:
        """By stage, the last round in a record that was closed in good order."""
        with suppress(OSError, ValueError, KeyError):
            return json.loads(self._flushed_file.read_text())[self._id]
        return {}


def _rounds_held(opened: Mapping[str, Any]) -> dict[str, int]:
    """By stage, the last round that the service has, unless it has too few rows to have all."""
    rounds = {key.rpartition("/")[0] or "main": last for key, last in opened["rounds"].items()}
    return rounds if opened["rows"] >= sum(rounds.values()) else {}


def _will_be_requeued() -> bool:
    with suppress(RunError):
        return bool(signals.received and slurm.job_to_requeue(signals.received[0]))
    return False
