"""Messages to the person who is watching."""

import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from io import TextIOWrapper
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")

LOG_SECONDS = 30


def say(text: str) -> None:
    print(text, flush=True)


def set_up_console() -> None:
    """For our own processes: warnings of one line, and users' text in UTF-8 under any locale."""

    def one_line(message: Warning | str, *_: Any, **__: Any) -> str:
        return f"warning: {message}\n"

    warnings.formatwarning = one_line
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")


def terminal() -> Console:
    """A console that shows users' text as it is, brackets included."""
    return Console(markup=False, highlight=False, emoji=False)


def with_progress(
    items: Iterable[Item], total: int, description: str, announce: bool = True
) -> Iterator[Item]:
    """A bar on a terminal. A log gets a line now and then, and one at the start if `announce`."""
    console = terminal()
    if console.is_terminal:
        yield from track(items, description, total, console=console, transient=True)
        return
    if announce:
        say(description)
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > LOG_SECONDS:
            say(f"{description}: {done / total:.0%}")
            last = time.monotonic()
        yield item
