"""The images that a table lists: their files, and what is wrong with their rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fl_lightning._base.console import say
from fl_lightning.data.catalog import SPLITS
from fl_lightning.data.locating import find_files
from fl_lightning.data.tables.rows import Row

Problems = dict[int, list[str]]
"""By the row's number."""


@dataclass(slots=True)
class Listed:
    """A row.

    Attributes:
        label: None if the row's cells contradict each other.
        table: The table's name, where a source has several.
        name: What the catalog calls the image.
    """

    row: Row
    image: str
    label: str | None
    split: str
    table: str = ""
    group: str = ""
    site: str = ""
    name: str = ""
    file: Path | None = None
    faults: list[str] = field(default_factory=list)

    @property
    def place(self) -> str:
        return f"{self.table} row {self.row.number}".lstrip()


def unique_names(listed: Sequence[Listed]) -> None:
    """A name that is in several splits gets a prefix in all but the last."""
    last = {one.image: split for split in SPLITS for one in listed if one.split == split}
    for one in listed:
        one.name = one.image if last.get(one.image) == one.split else f"{one.split}:{one.image}"


def locate(listed: Sequence[Listed], root: Path, by_split: bool = False) -> list[str]:
    """Give each row its file or a fault. Returns notes."""
    splits = [one.split if by_split else "" for one in listed]
    found, notes = find_files([one.image for one in listed], root, splits)
    for one, file in zip(listed, found, strict=True):
        if isinstance(file, Path):
            one.file = file
        else:
            one.faults.append(file)
    return notes


def mark_repeats(listed: Sequence[Listed], ranks: Mapping[str, int]) -> None:
    """Of rows that agree the first stands. Where they do not, none can be trusted."""
    first_of: dict[Path, Listed] = {}
    for row in listed:
        if row.file is None or (first := first_of.setdefault(row.file, row)) is row:
            continue
        same = ranks.get(first.label or "") == ranks.get(row.label or "")
        for one, other in [(row, first)] if same else [(row, first), (first, row)]:
            place = f"row {other.row.number}" if one.table == other.table else other.place
            label = "" if same else f", with the label {other.label!r}"
            one.faults.append(f"{one.image!r} is also in {place}{label}")


def problems_of(listed: Iterable[Listed]) -> list[str]:
    return [f"{one.place}: {fault}" for one in listed for fault in one.faults]


def find_images(rows: list[Row], column: str, root: Path, problems: Problems) -> dict[int, Path]:
    """The file of each row that has one, by the row's number. The others join `problems`."""
    listed = [Listed(row, row.cells[column], "", "") for row in rows]
    for note in locate(listed, root):
        say(note)
    for one in listed:
        if one.faults:
            problems.setdefault(one.row.number, []).extend(one.faults)
    return {one.row.number: one.file for one in listed if one.file}


def described(problems: Problems) -> list[str]:
    return [f"row {number}: {fault}" for number in sorted(problems) for fault in problems[number]]
