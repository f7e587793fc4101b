"""The `fl-lightning` command. It does what it can before Lightning's slow import."""

import sys

from fl_lightning import NOT_ON_WINDOWS

if sys.platform == "win32":
    sys.exit(f"error: {NOT_ON_WINDOWS}")

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from fl_lightning import __version__
from fl_lightning._base.console import set_up_console
from fl_lightning.cli import import_engine
from fl_lightning.errors import InputError, RunError, suggestion
from fl_lightning.experiment.presets import presets, studies
from fl_lightning.runtime.cluster import is_alone_on_its_node, is_follower
from fl_lightning.runtime.ending import conclude
from fl_lightning.runtime.forking import warm_up
from fl_lightning.runtime.signals import raise_on_signals, received
from fl_lightning.tracking.wandb_process import started_early

COMMANDS = {
    "fit": "Train, select on validation and test; the same command again resumes",
    "validate": "Score a checkpoint on the validation split",
    "test": "Score a checkpoint on the test split",
    "predict": "Grade a folder or table of new images with a checkpoint",
    "export": "Write a checkpoint's model in forms that need nothing of this project",
    "partition": "Show what is read and how it is dealt to clients, without training",
    "sweep": "Run what is missing of a study, here or as a SLURM array",
    "report": "Make a study's tables, figures and comparisons",
    "dashboard": "Build a study's W&B workspace, and upload its offline runs",
}
STUDY_COMMANDS = {
    "sweep": "fl_lightning.study.sweep",
    "report": "fl_lightning.report.command",
    "dashboard": "fl_lightning.study.dashboard",
}


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_usage())
        return
    if arguments[0] == "--version":
        print(f"fl-lightning {__version__}")
        return
    raise_on_signals(conclude)
    set_up_console()
    try:
        try:
            with _within_locale():
                _run(arguments)
        except (KeyboardInterrupt, Exception):
            if not received:
                raise
            sys.exit(conclude(received[0]))
    except (InputError, RunError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


@contextmanager
def _within_locale() -> Iterator[None]:
    """Paths must fit the locale, and so must configs, since the parser tries each as a path."""
    try:
        yield
    except UnicodeEncodeError as error:
        if sys.getfilesystemencoding() == "utf-8":
            raise
        raise InputError(
            f"the locale's encoding, {sys.getfilesystemencoding()}, lacks the letter "
            f"{error.object[error.start]!r}: set PYTHONUTF8=1, or use a UTF-8 locale"
        ) from error


def _run(arguments: list[str]) -> None:
    command = arguments[0]
    if command not in COMMANDS:
        raise InputError(
            f"unknown command {command!r}{suggestion(command, COMMANDS)}: "
            f"choose from {', '.join(COMMANDS)}"
        )
    # The user's own classes may lie in the current folder. Last, so that they shadow nothing.
    sys.path.append(str(Path.cwd()))
    if command in STUDY_COMMANDS:
        import_module(STUDY_COMMANDS[command]).main(arguments[1:])
        return
    trains = command == "fit" and not _has(arguments, " --print_config ", "help ", " -h ")
    if trains and is_alone_on_its_node() and not _has(arguments, " --trainer.devices 1 "):
        warm_up()
    logs = trains and not is_follower() and not _has(arguments, " --trainer.wandb.mode disabled ")
    with started_early(logs):
        import_engine()
        from fl_lightning.cli.commands import FederatedCLI

        FederatedCLI(arguments)


def _has(arguments: list[str], *signs: str) -> bool:
    """A guess, since the parser needs Lightning. A wrong one costs only time."""
    line = f" {' '.join(arguments).replace('=', ' ')} "
    return any(sign in line for sign in signs)


def _usage() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return (
        "usage: fl-lightning COMMAND [--config FILE_OR_PRESET]... [--SECTION.KEY=VALUE]...\n\n"
        "Federated learning for ordinal and class-imbalanced image classification.\n\n"
        f"commands:\n{commands}\n\npresets:\n{_wrapped(presets())}\n\n"
        f"studies:\n{_wrapped(studies())}\n\n"
        "`fl-lightning fit` runs the built-in example. `fl-lightning COMMAND --help` lists the\n"
        "options, and `--print_config` prints them as YAML."
    )


def _wrapped(names: Iterable[str]) -> str:
    return textwrap.fill(
        ", ".join(names), 90, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
    )


if __name__ == "__main__":
    main()
