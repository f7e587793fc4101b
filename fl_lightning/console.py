"""Messages to the person who is watching."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def say(text: str) -> None:
    print(text, flush=True)


def shorten_warnings() -> None:
    def one_line(message: Warning | str, *_: Any, **__: Any) -> str:
        return f"warning: {message}\n"

    warnings.formatwarning = one_line


def terminal() -> Console:
    """A console that shows users' text as it is, brackets included."""
    return Console(markup=False, highlight=False, emoji=False)


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    console = terminal()
    if console.is_terminal:
        return track(items, description, total, console=console, transient=True)
    say(description)
    return items
