"""Excel workbooks, with each cell as the text that it shows."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fl_lightning._base.limits import MAX_TABLE_BYTES, MAX_WORKBOOK_CELLS, require_unpacked_within
from fl_lightning.data.split_names import split_in
from fl_lightning.data.tables.reading import Reading
from fl_lightning.errors import InputError, first_line, listing, require

EXCEL_ROWS = 2**20
MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)""")


@contextmanager
def workbook_readings(path: Path, sheet: str | None) -> Iterator[list[Reading]]:
    """The named sheet, or else all that are visible."""
    import openpyxl  # Slow to import, and seldom needed.

    require_unpacked_within(path, MAX_TABLE_BYTES)
    # Given a name, openpyxl goes by its extension. It warns of styles that it would not save.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        with _damage_reported(path):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        with closing(book):
            if sheet is None:
                chosen = [one for one in book.worksheets if one.sheet_state == "visible"]
            else:
                chosen = [one for one in book.worksheets if one.title.lower() == sheet.lower()]
                require(chosen, f"{path} has no sheet {sheet!r}, only {listing(book.sheetnames)}")
            yield [
                Reading(partial(_records, path, one), sheet=one.title, note=_unread(book, one))
                for one in chosen
            ]


def _unread(book: Any, sheet: Any) -> str:
    """A note on an official split in another sheet."""
    others = [repr(name) for name in book.sheetnames if split_in(name) in ("val", "test")]
    if not others or split_in(sheet.title) in ("val", "test"):
        return ""
    return (
        f"The sheet {listing(others)} looks like an official split, and is not read: to use it, "
        "save it as a table of its own, for data.source.test_path or val_path"
    )


@contextmanager
def _damage_reported(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    # openpyxl fails on damaged files with errors of many types.
    except Exception as error:
        raise InputError(
            f"{path} is no readable .xlsx workbook ({first_line(error)}): save it as .xlsx or CSV"
        ) from error


def _records(path: Path, sheet: Any) -> Iterator[list[str]]:
    with _damage_reported(path):
        # The size that a sheet declares is often wrong, and rows beyond it would be lost.
        sheet.reset_dimensions()
        merges, count = _merges(path, sheet), 0
        carried: dict[int, tuple[str, int]] = {}
        for number, row in enumerate(sheet.iter_rows(), 1):
            cells = ["" if cell.value is None else _shown(cell) for cell in row]
            carried = {column: entry for column, entry in carried.items() if entry[1] >= number}
            for column, last in merges.get(number, []):
                carried[column] = "".join(cells[column : column + 1]), last
            for column, (text, _) in carried.items():
                cells += [""] * (column + 1 - len(cells))
                cells[column] = text
            if (count := count + len(cells)) > MAX_WORKBOOK_CELLS or number > EXCEL_ROWS:
                raise InputError(
                    f"{path} spans more than the limit of {MAX_WORKBOOK_CELLS:,} cells in "
                    f"{EXCEL_ROWS:,} rows: delete what lies beside the table, or save it as CSV"
                )
            yield cells


def _merges(path: Path, sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row, the column and last row of merged cells. openpyxl streams a sheet without."""
    from openpyxl.utils import column_index_from_string

    merges: dict[int, list[tuple[int, int]]] = {}
    with zipfile.ZipFile(path) as archive, archive.open(sheet._worksheet_path) as xml:
        tail = b""
        while chunk := xml.read(2**20):
            whole, _, tail = (tail[-100:] + chunk).rpartition(b"<")
            for letters, first, last in MERGED.findall(whole):
                column = column_index_from_string(letters.decode()) - 1
                merges.setdefault(int(first), []).append((column, int(last)))
    return merges


def _shown(cell: Any) -> str:
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        text = f"{value:.15g}"
        return text.zfill(len(cell.number_format)) if not cell.number_format.strip("0") else text
    return str(value).removesuffix(" 00:00:00")
