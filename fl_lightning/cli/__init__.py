"""The commands that work on one run, and the parser of their options."""

import sys
from importlib import import_module


def import_engine() -> None:
    """Takes seconds, so a command calls it only once it needs Lightning."""
    if f"{__name__}.commands" not in sys.modules:
        import_module(f"{__name__}.preload")
