"""A command's `--help`, without the types and the lists of every subclass that the parser knows."""

import shutil
from argparse import SUPPRESS, Action
from collections.abc import Iterable
from typing import Any

from jsonargparse import DefaultHelpFormatter

from fl_lightning.experiment.methods import shipped
from fl_lightning.experiment.settings import SECTIONS, short_name

WIDEST = 100
HELP_COLUMN = 34
WHOLE_SECTIONS = (*SECTIONS, "trainer.wandb")
USAGE = {
    "validate": "--ckpt_path RUN [OPTION]...",
    "test": "--ckpt_path RUN [OPTION]...",
    "predict": "--ckpt_path RUN --images FOLDER_OR_TABLE [OPTION]...",
    "export": "--ckpt_path RUN [OPTION]...",
}
# A command takes these so that a run's whole config can be passed to it, but has no use for them.
IDLE = {
    "validate": ("trainer.", "seed_everything"),
    "test": ("trainer.", "seed_everything"),
    "predict": ("trainer.", "seed_everything", "data."),
    "export": ("trainer.", "seed_everything", "data."),
}
OF_USE = [
    f"trainer.{name}"
    for name in ("run_dir", "accelerator", "threads", "precision", "deterministic", "tf32")
] + ["trainer.target_sensitivity", "trainer.fast_convolutions", "trainer.keep_freed_memory"]
EPILOG = (
    "A class has options of its own, as in --model.head=Beta --model.head.eta=0.5. To list them, "
    "name it after .help, as in --model.head.help=Beta or --trainer.callbacks.help=FedProx. "
    "--model=my.Class names any LightningModule. --trainer, --model and --data each take a file "
    "with that section alone."
)


class ShortHelp(DefaultHelpFormatter):
    def __init__(self, prog: str) -> None:
        width = min(shutil.get_terminal_size((WIDEST, 0)).columns, WIDEST)
        super().__init__(prog, max_help_position=HELP_COLUMN, width=width)
        self._command = prog.split()[-1]

    def add_usage(self, usage: str | None, actions: Iterable[Action], *_: Any, **__: Any) -> None:
        options = USAGE.get(self._command, "[--config FILE_OR_PRESET]... [--SECTION.KEY=VALUE]...")
        super().add_usage(f"fl-lightning {self._command} {options}", [], [])

    def add_argument(self, action: Action) -> None:
        idle = action.dest.startswith(IDLE.get(self._command, ())) and action.dest not in OF_USE
        if not (idle or action.dest.endswith(".help") or action.dest in WHOLE_SECTIONS):
            super().add_argument(action)

    def _format_action_invocation(self, action: Action) -> str:
        return ", ".join(name for name in action.option_strings if not {":", "+"} & set(name))

    def _get_help_string(self, action: Action) -> str:
        parts = [action.help or ""]
        if action.dest == "config":
            parts = ["A YAML file or a preset. What comes later overrides it."]
        elif action.option_strings == ["--print_config"]:
            parts = ["Print all settings as YAML, and end."]
        elif action.dest == "trainer.callbacks":
            names = ", ".join(sorted(shipped.__all__))
            parts += [f"Add one with --trainer.callbacks+=NAME: {names}, or an import path."]
        elif str(action.metavar).startswith("{") and "true" not in str(action.metavar):
            parts += [f"One of {str(action.metavar).strip('{}').replace(',', ', ')}."]
        if action.required:
            parts += ["Required."]
        elif action.default not in (None, SUPPRESS):
            parts += [f"Default: {_as_typed(action.default)}"]
        return " ".join(parts).strip()


def _as_typed(default: Any) -> str:
    if isinstance(default, bool):
        return str(default).lower()
    path = default.get("class_path") if hasattr(default, "get") else None
    return short_name(path) if path else str(default)
