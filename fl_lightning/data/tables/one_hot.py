"""Labels that have a column for each class."""

from collections.abc import Mapping, Sequence

from fl_lightning.data.labels import IN_ORDER, NUMBER
from fl_lightning.errors import listing

YES, NO = {"1", "true", "yes", "x"}, {"0", "false", "no", ""}


def one_hot_label(cells: Mapping[str, str], columns: Sequence[str]) -> tuple[str | None, str]:
    """The column that holds the 1, and the fault if there is none or several."""
    keys = {name: _key(cells[name]) for name in columns}
    if unclear := [name for name, key in keys.items() if key not in YES and key not in NO]:
        return None, f"{unclear[0]} is {cells[unclear[0]]!r}, not 0 or 1"
    marked = [name for name, key in keys.items() if key in YES]
    if len(marked) == 1:
        return marked[0], ""
    if marked:
        return None, f"several of data.source.label_columns are 1: {listing(marked)}"
    return "", "none of data.source.label_columns is 1"


def one_hot_classes(labels: Sequence[str], columns: Sequence[str], notes: list[str]) -> list[str]:
    """As with numbers, they run from the lowest that occurs to the highest."""
    present = set(labels)
    used = [at for at, name in enumerate(columns) if name in present]
    classes = list(columns[used[0] : used[-1] + 1] if used else columns)
    if empty := [name for name in columns if name not in classes]:
        notes.append(
            f"No image has {listing(empty)} as its only label, so that is no class. If the column "
            "marks something else, take it out of data.source.label_columns"
        )
    if len(classes) > 2:
        notes.append(
            "The classes count as grades, in the order of data.source.label_columns. If that is "
            f"wrong, {IN_ORDER} or, if they have no order, set model.head=CrossEntropy and "
            "trainer.monitor=val/balanced_accuracy"
        )
    return classes


def _key(cell: str) -> str:
    return f"{float(cell.replace(',', '.')):g}" if NUMBER.fullmatch(cell) else cell.lower()
