"""`trainer.logger` as a run's config gives it."""

from dataclasses import dataclass, field
from pathlib import Path
from pydoc import locate
from typing import Any

from lightning.fabric import loggers as of_fabric
from lightning.fabric.loggers import Logger
from lightning.pytorch import loggers as of_pytorch

from fl_lightning._base.configurable import defaults_of, describe, parameters_of
from fl_lightning._base.files import absolute
from fl_lightning.errors import require

# The arguments that name a logger's folder. Left empty in a config, they mean the run folder.
FOLDERS = ("save_dir", "root_dir")
# Only these can be read back from an object. Others may hold keys, which belong in no config.
READABLE = {
    getattr(package, name): f"{package.__name__}.{name}"
    for package in (of_fabric, of_pytorch)
    for name in ("CSVLogger", "TensorBoardLogger")
}


@dataclass(frozen=True)
class PlannedLogger:
    """A logger from a config. Only a run's main worker builds it, once the folder is known."""

    class_path: str
    init_args: dict[str, Any] = field(default_factory=dict)
    dict_kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def cls(self) -> Any:
        return locate(self.class_path)

    def entry(self, run_folder: Path | None = None) -> dict[str, Any]:
        arguments = dict(self.init_args)
        for name in required_folders(self.cls):
            if not arguments.get(name):
                arguments[name] = str(run_folder or "")
        extra = {"dict_kwargs": self.dict_kwargs} if self.dict_kwargs else {}
        return {"class_path": self.class_path, "init_args": arguments, **extra}


def required_folders(cls: type) -> list[str]:
    """Lightning's loggers name the folder themselves, and hand it on to Fabric's."""
    names = [name for name in parameters_of(cls) if name in FOLDERS][:1]
    return [name for name in names if name not in defaults_of(cls)]


def full_logger_path(name: str) -> str:
    """Fabric has classes of the same names, which cannot log the config."""
    return f"{of_pytorch.__name__}.{name}" if name in of_pytorch.__all__ else name


def loggers_in(given: Any) -> list[Logger | PlannedLogger]:
    """As for Lightning's `Trainer`, True stands for a default logger, and False for none."""
    if given is True:
        return [PlannedLogger(full_logger_path("CSVLogger"))]
    if given is None or given is False:
        return []
    loggers = list(given) if isinstance(given, list | tuple) else [given]
    for one in loggers:
        require(
            isinstance(one, Logger | PlannedLogger),
            f'logger must be a Lightning logger such as CSVLogger("logs"), or a list, not {one!r}',
        )
        require(
            not issubclass(
                one.cls if isinstance(one, PlannedLogger) else type(one), of_pytorch.WandbLogger
            ),
            "a run logs to W&B by itself, and resumes there, so it takes no WandbLogger: "
            "set trainer.wandb.project and the like, or wandb=WandB(...) in Python",
        )
    return loggers


def describe_loggers(given: Any) -> Any:
    """Those that a config can build. They change nothing in a run, so any other is left out."""
    planned = (one if isinstance(one, PlannedLogger) else _read(one) for one in loggers_in(given))
    entries = [describe(one.entry()) for one in planned if one]
    return entries[0] if len(entries) == 1 else entries or None


def _read(logger: Logger) -> PlannedLogger | None:
    if (cls := type(logger)) not in READABLE:
        return None
    held = vars(logger)
    # The version is left open: a repeated run would otherwise overwrite this one's log.
    names = [name for name in parameters_of(cls) if f"_{name}" in held and name != "version"]
    arguments = {name: held[f"_{name}"] for name in names if name not in FOLDERS}
    (folder,), place = required_folders(cls), held["_root_dir"]
    arguments[folder] = place if "://" in place else str(absolute(place))
    return PlannedLogger(READABLE[cls], arguments)
