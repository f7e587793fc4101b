"""Plain names for the axes that are settings' keys, as the page, the figures and a paper need."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from fl_lightning.report.table import Table

SECTIONS = ("data.", "model.", "trainer.")


def axis_titles(axes: Iterable[str]) -> dict[str, str]:
    """The fewest last words of a key that tell it from the other axes."""
    words = {axis: axis.split(".") if axis.startswith(SECTIONS) else [axis] for axis in axes}
    titles = {}
    for axis, own in words.items():
        others = [other for name, other in words.items() if name != axis]
        enough = (n for n in range(1, len(own)) if all(own[-n:] != one[-n:] for one in others))
        count = next(enough, len(own))
        titles[axis] = " ".join(own[-count:]).replace("_", " ") if len(own) > 1 else axis
    return titles


def for_print(table: Table, titles: Mapping[str, str]) -> Table:
    """The CSV and the terminal keep the keys, which programs and options need."""
    keys = sorted((axis for axis in titles if titles[axis] != axis), key=len, reverse=True)
    pattern = re.compile(rf"(?<![\w.=])({'|'.join(map(re.escape, keys))})(?!\w|\.\w)")

    def plain(text: str) -> str:
        return pattern.sub(lambda found: titles[found[0]], text) if keys else text

    corner, *columns = table.header
    printed = replace(
        table, sections=[], title=plain(table.title), notes=[*map(plain, table.notes)]
    )
    printed.header = [capitalised(titles.get(corner, corner)), *map(plain, columns)]
    printed.sections = [
        (plain(heading), [[plain(c) if isinstance(c, str) else c for c in row] for row in rows])
        for heading, rows in table.sections
    ]
    return printed


def capitalised(title: str) -> str:
    return title.capitalize() if title.islower() else title
