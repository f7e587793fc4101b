"""The copy of a run in the user's Lightning loggers."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from numbers import Real
from pathlib import Path
from typing import Any, Self
from weakref import finalize

from jsonargparse import ArgumentError, Namespace
from lightning.fabric import Fabric
from lightning.fabric.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from fl_lightning._base.files import writing
from fl_lightning.errors import InputError, first_line
from fl_lightning.experiment.logger_config import PlannedLogger, loggers_in
from fl_lightning.experiment.parser import TextParser
from fl_lightning.tracking.history import History, Row
from fl_lightning.tracking.results import summary_of
from fl_lightning.tracking.wandb_run import is_sent, shared_config

SUMMARY = "the summary"

# By a logger's id, the last round that it has of each run and stage. It may serve several fits.
_sent: dict[int, dict[tuple[str, str], int]] = {}


class RunLoggers:
    """Sends each committed row, and first those that a logger lacks.

    Only the main worker calls `build`. From then until the block ends, they are `fabric.loggers`.
    """

    def __init__(self, given: Any, fabric: Fabric, folder: Path, config: Mapping[str, Any]) -> None:
        self._given, self._fabric, self._folder, self._config = given, fabric, folder, config
        self._id = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        # One logger's failure must not cost the others their rows.
        with writing(self._folder), ExitStack() as ending:
            ending.callback(self._fabric.loggers.clear)
            for logger in self._fabric.loggers:
                ending.callback(logger.finalize, "failed" if error else "success")

    def build(self) -> None:
        """A logger writes nothing until it is used, so this may come before the run's checks."""
        with _starting():
            for one in loggers_in(self._given):
                logger = _built(one, self._folder) if isinstance(one, PlannedLogger) else one
                self._fabric.loggers.append(logger)

    def start(self, run_id: str) -> None:
        self._id = run_id
        with _starting():
            for logger in self._fabric.loggers:
                # Fabric's CSVLogger takes none.
                with suppress(NotImplementedError):
                    logger.log_hyperparams(shared_config(self._config))
                # Most loggers make their folder only now.
                logger.save()

    def follow(self, stage: str, history: History) -> None:
        """Send what the stage has committed so far."""
        for logger in self._fabric.loggers:
            for row in history.rows():
                if self._is_new(logger, stage, row["round"]):
                    logger.log_metrics(self._numbers(stage, row), step=row["round"])
        self._save()

    def log(self, stage: str, row: Row) -> None:
        if self._fabric.loggers:
            self._fabric.log_dict(self._numbers(stage, row), step=row["round"])
            for logger in self._fabric.loggers:
                _sent_to(logger)[self._id, stage] = row["round"]
            self._save()

    def summarise(self, results: dict[str, Any]) -> None:
        for logger in self._fabric.loggers:
            if self._is_new(logger, SUMMARY, results["rounds"]):
                summary = self._numbers("main", summary_of(results))
                logger.log_metrics(summary, step=results["rounds"])

    def _is_new(self, logger: Logger, stage: str, round: int) -> bool:
        sent = _sent_to(logger)
        last = sent.get((self._id, stage), 0)
        sent[self._id, stage] = max(last, round)
        return round > last

    def _numbers(self, stage: str, row: Row) -> dict[str, Any]:
        prefix = "" if stage == "main" else f"{stage}/"
        max_clients = self._config["trainer"]["wandb"]["max_clients"]
        return {
            prefix + key: value
            for key, value in row.items()
            if isinstance(value, Real) and math.isfinite(value) and is_sent(key, max_clients)
        }

    def _save(self) -> None:
        with writing(self._folder):
            for logger in self._fabric.loggers:
                logger.save()


def stand_ins(given: Any) -> list[Logger]:
    """For the other workers, so that a module can use `self.logger` on any."""
    return [DummyLogger() for _ in loggers_in(given)]


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ImportError, OSError, TypeError, ValueError) as error:
        raise InputError(f"trainer.logger cannot start: {first_line(error)}") from error


def _built(planned: PlannedLogger, folder: Path) -> Logger:
    parser = TextParser(exit_on_error=False)
    parser.add_class_arguments(planned.cls, "own", fail_untyped=False, instantiate=False)
    parsed = parser.instantiate(parser.parse_object({"own": planned.entry(folder)["init_args"]}))
    return planned.cls(**vars(parsed.get("own", Namespace())), **planned.dict_kwargs)


def _sent_to(logger: Logger) -> dict[tuple[str, str], int]:
    if id(logger) not in _sent:
        finalize(logger, _sent.pop, id(logger), None)
    return _sent.setdefault(id(logger), {})
