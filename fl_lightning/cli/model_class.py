"""The user's LightningModule in options and configs. The parser takes its settings as `model.*`."""

import re
import textwrap
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule

from fl_lightning.errors import require
from fl_lightning.experiment.describing import client_class
from fl_lightning.experiment.masks import unmasked
from fl_lightning.experiment.plain_yaml import as_yaml, load_yaml

IMPORT_PATH = re.compile(r"(\w+\.)*_*[A-Z]\w*")
SECTION = re.compile(r"^model:.*\n((?: .*\n|\n)*)", re.MULTILINE)


def without_model_class(options: list[str]) -> tuple[type[LightningModule] | None, list[str]]:
    """The class that was named last, and the options with its `init_args` directly under model."""
    paths: list[str] = []
    kept = []
    for previous, option in zip(["", *options], options, strict=False):
        key, _, masked = option.partition("=")
        if previous in ("--config", "-c"):
            kept.append(_flattened(option, paths))
        elif key == "--model.class_path" or (key == "--model" and _is_path(unmasked(masked))):
            paths.append(unmasked(masked))
        else:
            kept.append(re.sub(r"^--model\.init_args\.", "--model.", option))
    return client_class(str(paths[-1])) if paths else None, kept


def with_model_class(config: str, path: str) -> str:
    """The reverse, for a config as text, which may have comments."""
    heading = f"model:\n  class_path: {path}\n  init_args:\n"
    return SECTION.sub(lambda found: heading + textwrap.indent(found[1], "  "), config)


def _is_path(value: Any) -> bool:
    return (
        isinstance(value, str) and bool(IMPORT_PATH.fullmatch(value)) and not Path(value).exists()
    )


def _flattened(config: str, paths: list[str]) -> str:
    content = load_yaml(config)
    section = content.get("model")
    if _is_path(section):
        section = {"class_path": section}
    if not isinstance(section, dict) or not section.keys() & {"class_path", "init_args"}:
        return config
    if "class_path" in section:
        paths.append(section.pop("class_path"))
    arguments = section.pop("init_args", None) or {}
    require(isinstance(arguments, dict), f"model.init_args must hold settings, not {arguments}")
    twice = sorted(arguments.keys() & section.keys())
    require(not twice, f"model gives {twice} both under init_args and beside it")
    del content["model"]
    return as_yaml(content | ({"model": section | arguments} if section or arguments else {}))
