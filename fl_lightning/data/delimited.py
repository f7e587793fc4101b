"""Reading CSV and TSV files as spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fl_lightning.errors import InputError, listing, require
from fl_lightning.files import read_text

SEPARATORS = ",;\t|"
HEADER_SEARCH_ROWS = 50


@dataclass(frozen=True)
class Row:
    line: int
    cells: dict[str, str]


def read_rows(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """The named columns of each row that is not empty, as stripped text.

    The header is the first row that has all of `columns`, whatever their case or padding.
    """
    require(
        path.suffix.lower() not in (".xlsx", ".xls", ".ods"),
        f"{path} is a workbook: save it as CSV",
    )
    text = read_text(path)
    separator, header_line, header = _find_header(path, text, columns)
    keys = [_key(name) for name in header]
    wanted = [*columns, *(name for name in optional if _key(name) in keys)]
    for name in wanted:
        require(keys.count(_key(name)) == 1, f"{path} has more than one column named {name!r}")
    positions = {name: keys.index(_key(name)) for name in wanted}
    rows = []
    try:
        for line, cells in _records(text, separator):
            if line <= header_line or not any(cells) or cells == header:
                continue
            require(
                not any(cells[len(header) :]),
                f"{path}, row {line}: more cells than the header has. "
                f"Put quotes around values that hold {separator!r}",
            )
            cells += [""] * (len(header) - len(cells))
            rows.append(Row(line, {name: cells[at] for name, at in positions.items()}))
    except csv.Error as error:
        raise InputError(f"{path} is not a readable table: {error}") from error
    require(rows, f"{path} has no rows under its header")
    return rows


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[str, int, list[str]]:
    declared = re.match(r'"?sep=(.)"?\s*$', text.partition("\n")[0], re.IGNORECASE)
    candidates: list[tuple[str, int, list[str]]] = []
    for separator in declared[1] if declared else SEPARATORS:
        with suppress(csv.Error):
            for line, cells in islice(_records(text, separator), HEADER_SEARCH_ROWS):
                candidates.append((separator, line, cells))
    require(candidates, f"{path} is empty")

    def missing(cells: list[str]) -> list[str]:
        return [name for name in columns if _key(name) not in map(_key, cells)]

    best = min(candidates, key=lambda row: (len(missing(row[2])), -len(row[2]), row[1]))
    require(
        not missing(best[2]),
        f"{path} has no column {listing([repr(name) for name in missing(best[2])])}; "
        f"its header seems to be: {listing(best[2], 12)}",
    )
    return best


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [cell.strip() for cell in cells]


def _key(name: str) -> str:
    return " ".join(name.replace("_", " ").split()).casefold()
