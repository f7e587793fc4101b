from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Reading:
    """One way to take a file as rows of cells: by a separator, or one of its sheets."""

    records: Callable[[], Iterator[list[str]]]
    separator: str = ""
    sheet: str = ""
    note: str = ""
