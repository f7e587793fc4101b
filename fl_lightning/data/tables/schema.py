"""What the columns of an `ImageTable` mean."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fl_lightning._base.spelling import id_key
from fl_lightning.data import first_release
from fl_lightning.data.catalog import SPLIT_SPELLINGS
from fl_lightning.data.labels import Classes
from fl_lightning.data.split_names import split_in
from fl_lightning.data.tables.listed import Listed
from fl_lightning.data.tables.one_hot import one_hot_label
from fl_lightning.data.tables.rows import MissingColumnError, Notices, Row, Table, read_table
from fl_lightning.errors import InputError, listing, require

SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?]|#+)")
ROUNDED_ID = re.compile(r"\d[.,]\d+[eE]\+\d+")
IN_BRACES = re.compile(r"\{([^{}]+)\}")
OTHER_LAYOUTS = (
    "For a table without a header, set data.source.columns. For a column for each class, set "
    "data.source.label_columns"
)


@dataclass
class Part:
    """One of a source's tables.

    Attributes:
        split: That of all its rows, or "" for the main table.
        title: Its name in messages, if there are several.
        columns: Those that were read.
    """

    path: Path
    root: Path
    split: str
    title: str = ""
    columns: list[str] = field(default_factory=list)
    listed: list[Listed] = field(default_factory=list)

    def setting(self, name: str) -> str:
        return f"data.source.{self.split}_{name}" if self.split else f"data.source.{name}"

    def path_of(self, one: Listed) -> str:
        return str(one.file).removeprefix(f"{self.root}{os.sep}").replace(os.sep, "/")


@dataclass(frozen=True)
class Schema:
    """The settings of `ImageTable` that have these names."""

    image_column: str
    label_column: str
    label_columns: Classes | None
    group_column: str | None
    client_column: str | None
    split_column: str | None
    test_values: Classes | None
    val_values: Classes | None
    columns: list[str] | None
    sheet: str | None
    encoding: str | None

    @cached_property
    def split_name(self) -> str:
        """Ignoring a table's own split would train on its test images."""
        return "split" if self.split_column is None else self.split_column

    def read(
        self,
        part: Part,
        needed: Sequence[str] = (),
        optional: Sequence[str] = (),
        notices: Notices | None = None,
    ) -> list[str]:
        """Fill `part` with its rows, which also get those further columns. Returns notes."""
        table = self._table(part, needed, optional, notices)
        part.columns = table.columns
        part.listed = [self._listed(row, part) for row in table.rows]
        if not part.split and self._split_by_value:
            cells = {row.cells[self.split_name] for row in table.rows}
            absent = sorted(self._split_by_value.keys() - set(map(id_key, cells)))
            require(
                not absent,
                f"data.source.test_values or val_values names {listing(absent)}, but the column "
                f"{self.split_name!r} holds {listing(sorted(cells), 12)}",
            )
        return table.notes

    def _table(
        self, part: Part, needed: Sequence[str], optional: Sequence[str], notices: Notices | None
    ) -> Table:
        images = IN_BRACES.findall(self.image_column) or [self.image_column]
        named = [*images, *(self._one_hot or [self.label_column]), self.group_column, *needed]
        # A table of test images often names no sites.
        others = [self.client_column]
        if not part.split:
            is_needed = self.split_column or self._split_by_value
            named += [self.client_column, self.split_name if is_needed else None]
            others = [self.split_name]
        columns, optional = ([one for one in some if one] for some in (named, [*others, *optional]))
        try:
            return read_table(
                part.path, columns, optional, self.sheet, self.encoding, self.columns, notices
            )
        except MissingColumnError as error:
            lacks_labels = not self._one_hot and self.label_column in error.missing
            raise InputError(f"{error}{f'. {OTHER_LAYOUTS}' * lacks_labels}") from error

    def _listed(self, row: Row, part: Part) -> Listed:
        cells, faults = row.cells, []
        image = cells.get(self.image_column)
        if image is None:
            image = IN_BRACES.sub(lambda column: cells[column[1]], self.image_column)
        said = part.split or cells.get(self.split_name, "train")
        if not (split := part.split or self._split(said)):
            faults.append(
                f"the split {said!r} is not train, val or test, nor in data.source.test_values"
            )
        label: str | None
        if self._one_hot:
            label, fault = one_hot_label(cells, self._one_hot)
            faults += [fault] * bool(fault)
        else:
            label = cells[self.label_column]
        faults += self._faults(cells, split)
        group, site = (cells.get(one or "", "") for one in (self.group_column, self.client_column))
        return Listed(row, image, label, split, part.title, group, site, faults=faults)

    def _split(self, cell: str) -> str:
        if not self._split_by_value and first_release.applies():
            return SPLIT_SPELLINGS.get(cell.lower(), "")
        if not self._split_by_value:
            return SPLIT_SPELLINGS.get(cell.lower()) or split_in(cell) or ""
        return self._split_by_value.get(id_key(cell)) or split_in(cell) or "train" * bool(cell)

    def _faults(self, cells: dict[str, str], split: str) -> Iterator[str]:
        label = None if self._one_hot else self.label_column
        for name in filter(None, (label, self.group_column, self.client_column)):
            if (cell := cells.get(name)) is None:
                continue
            if not cell and not (name == self.client_column and split == "test"):
                yield f"{name} is empty"
            elif SPREADSHEET_ERROR.fullmatch(cell):
                yield f"{name} holds the spreadsheet's error {cell}"
            elif name != label and ROUNDED_ID.fullmatch(cell):
                yield f"{name} is {cell}, an id that a spreadsheet has rounded: format it as text"

    @cached_property
    def _one_hot(self) -> list[str]:
        return [str(name) for name in self.label_columns or ()]

    @cached_property
    def _split_by_value(self) -> dict[str, str]:
        val, test = (
            {id_key(str(value)) for value in values or ()}
            for values in (self.val_values, self.test_values)
        )
        both = listing(sorted(val & test))
        require(not val & test, f"data.source.val_values and test_values both name {both}")
        return dict.fromkeys(val, "val") | dict.fromkeys(test, "test")
