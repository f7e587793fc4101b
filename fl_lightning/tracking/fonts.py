"""Finding system fonts for the characters that Matplotlib's own lacks, such as Chinese ones."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

NO_FONT = (
    "No installed font has all the characters of your names, so the figures show boxes for some. "
    "For Chinese, Japanese and Korean, install Noto Sans CJK"
)


def choose_fonts(figure: Figure) -> str:
    """Give each text the fonts that it needs. Returns all the text."""
    texts = figure.findobj(Text)
    for text in texts:
        if _foreign(text.get_text()):
            text.set_fontfamily(families_for(text.get_text()))
    return "".join(text.get_text() for text in texts)


def families_for(text: str) -> list[str]:
    return [*matplotlib.rcParams["font.family"], *fallbacks_for(text)]


def fallbacks_for(text: str) -> list[str]:
    return [*dict.fromkeys(filter(None, map(_family_with, _foreign(text))))]


def has_boxes(text: str) -> bool:
    return not all(map(_family_with, _foreign(text)))


@contextmanager
def without_glyph_warnings() -> Iterator[None]:
    """Matplotlib warns for each character, where `NO_FONT` says it once."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing|Matplotlib currently does not supp")
        yield


def _foreign(text: str) -> list[str]:
    if text.isascii():
        return []
    usual = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return [one for one in text if one.isprintable() and not usual.get_char_index(ord(one))]


@cache
def _family_with(character: str) -> str | None:
    for file in _system_fonts():
        # A font may be damaged, or hold bitmaps, which Matplotlib cannot draw.
        with suppress(OSError, RuntimeError):
            if (font := FT2Font(file)).get_char_index(ord(character)):
                return _registered(font.family_name, file)
    return None


@cache
def _registered(family: str, file: str) -> str:
    """Matplotlib's own list lacks the fonts that were installed after its first use."""
    font_manager.fontManager.addfont(file)
    return family


@cache
def _system_fonts() -> list[str]:
    """Those most like the usual font come first."""

    def oddness(file: str) -> tuple[bool, bool, str]:
        name = file.casefold()
        return any(word in name for word in ("bold", "italic", "light")), "sans" not in name, file

    return sorted(font_manager.findSystemFonts(), key=oddness)
