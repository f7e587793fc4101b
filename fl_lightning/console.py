"""Messages to the person who is watching."""

from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")


def say(text: str) -> None:
    print(text, flush=True)


def terminal() -> Console:
    """A console that shows users' text as it is, brackets included."""
    return Console(markup=False, highlight=False, emoji=False)


def with_progress(items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    console = terminal()
    if console.is_terminal:
        return track(items, description, total, console=console, transient=True)
    say(description)
    return items
