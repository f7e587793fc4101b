"""Finding a table's header, and the rows under it."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_high

from fl_lightning._base.limits import MAX_TABLE_BYTES, require_file_within
from fl_lightning._base.spelling import id_key
from fl_lightning.data.decoding import SUFFIXES
from fl_lightning.data.tables.delimited import SPACE, delimited_readings
from fl_lightning.data.tables.reading import Reading
from fl_lightning.data.tables.workbook import workbook_readings
from fl_lightning.errors import InputError, listing, require

HEADER_SEARCH_ROWS = 50
ZIP, COMPOUND_FILE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")


@dataclass(frozen=True, slots=True)
class Row:
    """`number` is the one that a spreadsheet shows beside it."""

    number: int
    cells: dict[str, str]


@dataclass(frozen=True)
class Table:
    """`columns` are those that its rows have."""

    rows: list[Row]
    columns: list[str]
    notes: list[str]


class MissingColumnError(InputError):
    """Lets a source add which of its settings may help."""

    def __init__(self, message: str, missing: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing = missing


@dataclass(frozen=True)
class _Header:
    """Names that the user gave have the `number` 0."""

    reading: Reading
    number: int
    names: list[str]
    missing: list[str]


Notices = Callable[[str, list[str]], bool]
"""From a column's name and first cells, whether to read it although nobody has asked for it."""


def read_rows(
    path: Path,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
) -> list[Row]:
    return read_table(path, columns, optional, sheet, encoding).rows


def read_table(
    path: Path,
    columns: Sequence[str],
    optional: Sequence[str] = (),
    sheet: str | None = None,
    encoding: str | None = None,
    names: Sequence[str] | None = None,
    notices: Notices | None = None,
) -> Table:
    """The named columns of each row that is not empty, as stripped text.

    The header is the first row that has all of `columns`, whatever their case or padding, unless
    `names` stands in for it. The `optional` columns may be missing. Noticed ones decide nothing,
    so their names may repeat.
    """
    require_file_within(path, MAX_TABLE_BYTES)
    start = b""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4)
    require(
        start != COMPOUND_FILE,
        f"{path} is an old .xls workbook, or has a password: save it as .xlsx or CSV",
    )
    with ExitStack() as stack:
        if start == ZIP:
            require(encoding is None, f"{path} is a workbook, which needs no encoding: unset it")
            readings = stack.enter_context(workbook_readings(path, sheet))
        else:
            readings = delimited_readings(path, encoding)
        if names is None:
            header = _choose_header(path, readings, columns)
        else:
            header = _given_header(path, readings, columns, names)
        positions = _positions(path, header, [*columns, *optional], notices)
        rows = _rows_under(path, header, positions)
    require(rows, f"{path} has no rows under its header")
    return Table(rows, list(positions), [*filter(None, [header.reading.note])])


def _choose_header(path: Path, readings: list[Reading], columns: Sequence[str]) -> _Header:
    headers = [header for reading in readings if (header := _likeliest(reading, columns))]
    require(headers, f"{path} is empty")
    _require_one_sheet(path, [header.reading for header in headers if not header.missing])
    # Spaces separate only as a last resort, since they also stand in titles and names.
    others = [header for header in headers if header.reading.separator != SPACE]
    if any(len(header.names) > 1 or not header.missing for header in others):
        headers = others
    best = min(headers, key=lambda header: (len(header.missing), -len(header.names), header.number))
    if best.missing:
        raise MissingColumnError(
            f"{path} has no column {listing([*map(repr, best.missing)])}; "
            f"its header seems to be: {listing([name[:40] for name in best.names], 40)}",
            best.missing,
        )
    return best


def _given_header(
    path: Path, readings: list[Reading], columns: Sequence[str], names: Sequence[str]
) -> _Header:
    missing = [repr(name) for name in columns if _key(name) not in map(_key, names)]
    require(
        not missing, f"data.source.columns has no {listing(missing)}, only {listing(names, 40)}"
    )
    widths = {reading: [*map(len, _first_rows(reading))] for reading in readings}
    filled = [reading for reading in readings if widths[reading]]
    require(filled, f"{path} is empty")
    _require_one_sheet(path, filled)
    # Of separators that do equally well the first is taken, and spaces come last.
    reading = min(
        filled, key=lambda one: (len(names) not in widths[one], median_high(widths[one]) == 1)
    )
    found = min(widths[reading]) if reading.separator == SPACE else max(widths[reading])
    require(
        found <= len(names) <= max(widths[reading]),
        f"{path} has {found} columns, but data.source.columns names {len(names)}: name each",
    )
    return _Header(reading, 0, list(names), [])


def _require_one_sheet(path: Path, readings: list[Reading]) -> None:
    sheets = [repr(reading.sheet) for reading in readings if reading.sheet]
    require(
        len(sheets) < 2,
        f"{path} has these columns in the sheets {listing(sheets)}. Set sheet to one of them",
    )


def _first_rows(reading: Reading, after: int = 0) -> list[list[str]]:
    rows = []
    # What is wrong further down is reported when the rows are read.
    with suppress(InputError):
        for record in islice(reading.records(), after, after + HEADER_SEARCH_ROWS):
            if cells := _tidied(record):
                rows.append(cells)
    return rows


def _likeliest(reading: Reading, columns: Sequence[str]) -> _Header | None:
    found = []
    try:
        for number, record in enumerate(islice(reading.records(), HEADER_SEARCH_ROWS), 1):
            if names := _tidied(record):
                keys = set(map(_key, names))
                missing = [name for name in columns if _key(name) not in keys]
                found.append(_Header(reading, number, names, missing))
                if not missing:
                    break
    except InputError:
        # Under the wrong separator, quotes need not make sense.
        if reading.sheet:
            raise
    return min(found, key=lambda header: (len(header.missing), -len(header.names)), default=None)


def _positions(
    path: Path, header: _Header, columns: Sequence[str], notices: Notices | None
) -> dict[str, int]:
    keys = [_key(name) for name in header.names]
    for name in columns:
        require(keys.count(_key(name)) < 2, f"{path} has more than one column named {name!r}")
    positions = {name: keys.index(_key(name)) for name in columns if _key(name) in keys}
    if notices:
        first, asked = _first_rows(header.reading, header.number), set(positions.values())
        for at, name in enumerate(header.names):
            if name and at not in asked and notices(name, [r[at] for r in first if at < len(r)]):
                positions.setdefault(name, at)
    return positions


def _rows_under(path: Path, header: _Header, positions: dict[str, int]) -> list[Row]:
    keys, separator = [_key(name) for name in header.names], header.reading.separator
    rows: list[Row] = []
    width = len(keys)
    for number, record in enumerate(header.reading.records(), 1):
        if number == header.number:
            width = len(record)
        if number <= header.number or not (cells := _tidied(record)) or cells == header.names:
            continue
        if not (header.number or rows) and [*map(_key, cells)] == keys:
            continue
        # A file's name may hold spaces, and its extension shows where it ends.
        if separator == SPACE and (surplus := len(cells) - width) > 0:
            name, rest = cells[: surplus + 1], cells[surplus + 1 :]
            cells = [SPACE.join(name), *rest] if name[-1].lower().endswith(SUFFIXES) else cells
        if separator and len(cells) > width:
            raise InputError(
                f"{path}, row {number}: more cells than the header has. "
                f"Put quotes around values that hold {separator!r}"
            )
        # What stands beside the table is a remark.
        if any(cells[: len(keys)]):
            cells += [""] * (len(keys) - len(cells))
            rows.append(Row(number, {name: cells[at] for name, at in positions.items()}))
    return rows


def _tidied(record: list[str]) -> list[str]:
    cells = [(cell if cell.isascii() else INVISIBLE.sub("", cell)).strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _key(name: str) -> str:
    return id_key(name.replace("_", " "))
