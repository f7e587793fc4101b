"""One run of a study, in this process, with a record of how it ended."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from fl_lightning._base.console import say
from fl_lightning._base.files import atomic_write, write_text, writing
from fl_lightning.cli import import_engine
from fl_lightning.errors import InputError, RunError, first_line
from fl_lightning.experiment.settings import experiment_settings
from fl_lightning.runtime import signals, slurm
from fl_lightning.runtime.cluster import is_follower
from fl_lightning.runtime.locks import BusyError, held
from fl_lightning.study.plan import PlannedRun
from fl_lightning.study.status import ATTEMPT, CLAIM

LOG = "log.txt"
KEPT_OF_STAGES = (".jsonl", ".png")
# These change a round's time and memory little, or in a way that needs no trial to work out.
SAME_KIND = (
    "trainer.rounds",
    "trainer.local_epochs",
    "model.head",
    "model.optimizer.",
    "data.partition.alpha",
    "data.partition.p",
    "data.partition.decay",
)


@dataclass(frozen=True)
class Task:
    """A run, and how to go about it.

    Attributes:
        workdir: Where the user's own classes lie.
        devices: The number of workers, if the run leaves that open.
        stage_cache: A folder on a local disk, to read the images from.
    """

    run: PlannedRun
    folder: Path
    workdir: str
    devices: int | None = None
    stage_cache: Path | None = None
    drop_resume_state: bool = False

    @property
    def kind(self) -> str:
        """Runs of one kind cost about the same in each round."""
        settings = experiment_settings(self.run.config).items()
        return repr([item for item in settings if not item[0].startswith(SAME_KIND)])

    def execute(self) -> None:
        if self.workdir not in sys.path:
            sys.path.append(self.workdir)
        is_first = not is_follower()
        with self._attempt() if is_first else nullcontext():
            import_engine()
            from fl_lightning.study.external import score_cohorts
            from fl_lightning.study.rehearsal import parts_of

            config = deepcopy(self.run.config)
            config["trainer"]["run_dir"] = str(self.folder)
            if self.devices and config["trainer"]["devices"] == "auto":
                config["trainer"]["devices"] = self.devices
            if self.stage_cache and self.run.cache and _staged(self.run.cache, self.stage_cache):
                config["data"]["cache_dir"] = str(self.stage_cache)
            trainer, model, data = parts_of(self.run, config)
            trainer.fit(model, data, self.run.seed)
            if is_first:
                score_cohorts(trainer, self.run, self.folder)
            if is_first and self.drop_resume_state:
                drop_resume_state(self.folder)

    def most_workers(self, limit: int) -> int:
        """As far as its settings show. `limit` is for a run that chooses for itself."""
        trainer = self.run.config["trainer"]
        if trainer["devices"] != "auto":
            return trainer["devices"]
        clients = self.run.config["data"]["partition"].get("init_args", {}).get("num_clients")
        cohort = 1 if trainer["centralized"] else trainer["clients_per_round"] or clients
        return self.devices or min(limit, cohort or limit)

    def record(self, error: str | None = None) -> None:
        job = slurm.own_job()
        log = f"the log of job {job}" if job and not (self.folder / LOG).exists() else LOG
        write_text(self.folder / ATTEMPT, json.dumps({"log": log, "error": error}) + "\n")

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """The run's own lock is taken only once the data is ready, which may take long."""
        with held(self.folder / CLAIM):
            self.record()
            try:
                yield
            except Exception as error:
                if isinstance(error, BusyError) or signals.received:
                    raise
                expected = isinstance(error, InputError | RunError)
                message = str(error) if expected else f"{type(error).__name__}: {first_line(error)}"
                # The error may be a full disk.
                with suppress(RunError):
                    self.record(" ".join(message.splitlines()))
                raise
            (self.folder / ATTEMPT).unlink()


def drop_resume_state(folder: Path) -> int:
    """Delete what only more rounds would need. Returns the bytes freed."""
    with held(folder / ".lock"), writing(folder):
        of_stages = [p for p in folder.glob("stages/**/*") if p.suffix not in KEPT_OF_STAGES]
        # last.ckpt goes first, so that a kill cannot leave it naming files that are gone.
        paths = [
            folder / "last.ckpt",
            folder / "start.ckpt",
            *folder.glob("clients/**/*"),
            *of_stages,
        ]
        freed = 0
        for file in filter(Path.is_file, paths):
            stat = file.stat()
            freed += stat.st_size if stat.st_nlink == 1 else 0
            file.unlink()
        shutil.rmtree(folder / "clients", ignore_errors=True)
    return freed


def set_aside(folder: Path) -> Path:
    """Make room for a run to start afresh, and lose nothing."""
    number = 1
    while (target := folder.parent / "replaced" / f"{folder.name}.{number}").exists():
        number += 1
    with held(folder / CLAIM), writing(target):
        target.parent.mkdir(exist_ok=True)
        folder.rename(target)
    return target


def _staged(cache: str, folder: Path) -> bool:
    pixels = Path(cache)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / pixels.with_suffix(".lock").name):
            # Readers look for the index, so it comes last.
            for source in (pixels, pixels.with_suffix(".json")):
                if not (target := folder / source.name).exists():
                    with source.open("rb") as original, atomic_write(target) as copy:
                        shutil.copyfileobj(original, copy, 2**24)
    except (OSError, RunError) as error:
        say(f"The cache is read where it is, since staging it failed: {first_line(error)}")
        return False
    say(f"The cache is staged in {folder}")
    return True
