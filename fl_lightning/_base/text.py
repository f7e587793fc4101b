"""Reading text that people saved, in whichever encoding their program chose."""

import codecs
import math
import re
from pathlib import Path

from charset_normalizer import from_bytes

from fl_lightning._base.files import read_bytes
from fl_lightning.errors import InputError, require

# Any even number of bytes passes for UTF-16, so without a byte-order mark it is offered only for a
# file that starts with zero bytes, as Latin letters have in it.
WIDE = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
OTHERS = ["utf_8", "utf_16", "cp1252"]
MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# Characters whose UTF-8 bytes do not stand together by chance in cp1252, as those of `É’` do.
SURELY_UTF_8 = re.compile(
    r"[\xa0-\xff\u2010-\u2122\ufeff]|(?<![A-Z])[\u0100-\u017f]|[^\0-\x7f\ufffd]{2}"
)


def read_text(path: Path, encoding: str | None = None) -> str:
    """In `encoding`, or else in UTF-8, UTF-16, UTF-32 or Windows' cp1252."""
    return text_and_encoding(path, encoding)[0]


def text_and_encoding(path: Path, encoding: str | None) -> tuple[str, str]:
    raw = read_bytes(path)
    told = None if encoding is None else (_as_told(path, raw, encoding), encoding)
    text, used = told or _as_found(path, raw)
    require("\0" not in text, f"{path} is not a text file, since it holds zero bytes")
    return text.removeprefix("\ufeff"), used


def _as_told(path: Path, raw: bytes, encoding: str) -> str:
    require(
        not raw.startswith(MARKS) or encoding.lower().startswith("u"),
        f"{path} is marked as UTF-8 or UTF-16, but encoding is {encoding}: unset that",
    )
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(f"{_place(path, error)} is not {encoding}") from error
    except (LookupError, ValueError) as error:
        raise InputError(
            f"{encoding!r} is no known encoding: name one such as utf-8, cp1250 or shift_jis"
        ) from error


def _as_found(path: Path, raw: bytes) -> tuple[str, str]:
    readings = from_bytes(
        raw,
        cp_isolation=WIDE if b"\0" in raw[:4] else OTHERS,
        # A short table of accented names is less like prose than the default allows.
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    # For the same reason, cp1252 can rank above sound UTF-8.
    best = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if best is None or best.encoding == "cp1252":
        _refuse_damaged_utf_8(path, raw)
    if best is None:
        raise InputError(
            f"{path} is not a text file in UTF-8, UTF-16 or cp1252: save it as UTF-8 or, for a "
            "table, set its encoding"
        )
    return str(best), best.encoding


def _refuse_damaged_utf_8(path: Path, raw: bytes) -> None:
    """Read as cp1252 for the sake of one stray byte, `Malmö` would become `MalmÃ¶`."""
    try:
        raw.decode()
    except UnicodeDecodeError as error:
        text = raw.decode(errors="replace")
        require(
            len(SURELY_UTF_8.findall(text)) < text.count("\ufffd"),
            f"{_place(path, error)} is not UTF-8, as the rest of the file is: retype or delete it",
        )


def _place(path: Path, error: UnicodeDecodeError) -> str:
    before = error.object[: error.start]
    line = 1 + max(before.count(b"\n"), before.count(b"\r"))
    return f"{path}, line {line}: the byte 0x{error.object[error.start]:02X}"
