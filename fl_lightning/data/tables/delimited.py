"""CSV and TSV files."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from fl_lightning._base.limits import MAX_IMAGES
from fl_lightning._base.text import text_and_encoding
from fl_lightning.data.tables.reading import Reading
from fl_lightning.errors import InputError, require

SPACE = " "
SEPARATORS = ",;\t|" + SPACE
# What makes Excel keep the zeros of an id.
QUOTED_FORMULA = re.compile(r'="(.*)"')


def delimited_readings(path: Path, encoding: str | None) -> list[Reading]:
    """One for each separator that the file may have. The header decides, so none is guessed."""
    text, used = text_and_encoding(path, encoding)
    text, note = text.rstrip("\x1a"), ""
    if encoding is None and used == "cp1252" and (odd := re.search(r"[^\0-\x7f]", text)):
        before = re.split(r"[,;\t|\r\n]", text[max(0, odd.start() - 20) : odd.start()])[-1]
        after = re.split(r"[,;\t|\r\n]", text[odd.start() : odd.start() + 20])[0]
        note = (
            f"{path.name} is not UTF-8, and was read as cp1252. If {before + after!r} looks "
            "wrong, set data.source.encoding, for example to cp1250"
        )
    lines = max(text.count("\n"), text.count("\r"))
    require(lines <= MAX_IMAGES, f"{path} has {lines:,} rows, and the limit is {MAX_IMAGES:,}")
    declared = re.match(r'"?sep=(.)"?[ \t,;]*[\r\n]', text, re.IGNORECASE)
    if declared:
        # The line stays, empty, so that the rows keep their numbers.
        text = text[declared.end() - 1 :]
    # Unlike a StringIO, which takes four bytes a character, this is never copied.
    raw = text.encode()
    return [
        Reading(partial(_records, path, raw, separator), separator, note=note)
        for separator in (declared[1] if declared else SEPARATORS)
    ]


def _records(path: Path, raw: bytes, separator: str) -> Iterator[list[str]]:
    if separator == SPACE:
        raw = raw.replace(b"\t", b" ")
    lines, again = (io.TextIOWrapper(io.BytesIO(raw), "utf-8", newline="") for _ in range(2))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    read = 0
    try:
        for cells in reader:
            own = list(islice(again, reader.line_num - read))
            # A stray quote would silently swallow the rows after it.
            if len(own) > 1:
                next(csv.reader(own, delimiter=separator, skipinitialspace=True, strict=True))
            read = reader.line_num
            yield [found[1] if (found := QUOTED_FORMULA.fullmatch(c)) else c for c in cells]
    except csv.Error as error:
        raise InputError(
            f"{path}, line {read + 1}: a quote is not closed, or a cell is too long ({error})"
        ) from error
