"""Libraries that only some settings need."""

from importlib import import_module
from typing import Any

from fl_lightning.errors import InputError, first_line


def import_extra(name: str, needed_by: str) -> Any:
    """`name` is both the module and the extra that installs it."""
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"{needed_by} needs {name} ({first_line(error)}): pip install 'fl-lightning[{name}]'"
        ) from error
