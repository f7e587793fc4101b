"""The `fl-lightning` command. It does what it can before Lightning's slow import."""

import signal
import sys
import textwrap
import warnings
from multiprocessing import forkserver
from pathlib import Path
from types import FrameType
from typing import Any

from fl_lightning import __version__
from fl_lightning.errors import InputError, RunError, suggestion
from fl_lightning.presets import presets
from fl_lightning.runtime.cluster import find_placement, worker_context

COMMANDS = {
    "fit": "Train, select on validation and test; the same command again resumes",
    "validate": "Score a checkpoint on the validation split",
    "test": "Score a checkpoint on the test split",
    "predict": "Grade a folder or table of new images with a checkpoint",
    "partition": "Show how the images are dealt to clients, without training",
}


class _Terminated(KeyboardInterrupt):
    pass


def main() -> None:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_usage())
        return
    if arguments[0] == "--version":
        print(f"fl-lightning {__version__}")
        return
    signal.signal(signal.SIGTERM, _terminate)
    # A shell starts background jobs with SIGINT ignored, and `kill -INT` should still end a run.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.formatwarning = _one_line_warning
    try:
        _run(arguments)
    except (InputError, RunError) as error:
        print(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt as interruption:
        print("Interrupted. The same command resumes the run", file=sys.stderr)
        sys.exit(128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT))


def _run(arguments: list[str]) -> None:
    command = arguments[0]
    if command not in COMMANDS:
        raise InputError(
            f"unknown command {command!r}{suggestion(command, COMMANDS)}: "
            f"choose from {', '.join(COMMANDS)}"
        )
    if command == "fit" and _may_start_workers(arguments):
        # The workers' import of Lightning then runs beside ours, not after it.
        worker_context()
        # The server inherits this, and so prints no traceback on a Ctrl-C during that import.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        forkserver.ensure_running()
        signal.signal(signal.SIGINT, handler)
    # The user's own classes may lie in the current folder. Last, so that they shadow nothing.
    sys.path.append(str(Path.cwd()))
    from fl_lightning.cli import FederatedCLI

    FederatedCLI(arguments)


def _may_start_workers(arguments: list[str]) -> bool:
    line = f" {' '.join(arguments).replace('=', ' ')} "
    signs = (" --trainer.devices 1 ", " --print_config ", "help ", " -h ")
    return find_placement(None, None).alone and not any(sign in line for sign in signs)


def _usage() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    names = textwrap.fill(", ".join(presets()), 90, initial_indent="  ", subsequent_indent="  ")
    return (
        "usage: fl-lightning COMMAND [--config FILE_OR_PRESET]... [--SECTION.KEY=VALUE]...\n\n"
        "Federated learning for ordinal and class-imbalanced image classification.\n\n"
        f"commands:\n{commands}\n\npresets:\n{names}\n\n"
        "`fl-lightning fit` runs the built-in example. `fl-lightning COMMAND --help` lists the\n"
        "options, and `--print_config` prints them as YAML."
    )


def _terminate(number: int, frame: FrameType | None) -> None:
    raise _Terminated


def _one_line_warning(message: Warning | str, *_: Any, **__: Any) -> str:
    return f"warning: {message}\n"


if __name__ == "__main__":
    main()
