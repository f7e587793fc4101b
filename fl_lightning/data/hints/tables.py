"""The hints for an `ImageTable`."""

from collections.abc import Iterator

from fl_lightning.data.hints.groups import group_column_hints, group_name_hints, may_hold_groups
from fl_lightning.data.hints.splits import (
    RISK,
    may_hold_splits,
    namesakes,
    split_column_hints,
    splits_among,
)
from fl_lightning.data.tables.schema import Part, Schema
from fl_lightning.errors import InputError, listing

NAMES = {"val": "validation", "test": "test"}


def noticeable(column: str, first_cells: list[str]) -> bool:
    return may_hold_groups(column) or may_hold_splits(column, first_cells)


def table_hints(schema: Schema, parts: list[Part], group_pattern: str | None) -> Iterator[str]:
    """A setting that is given, even as "", has settled its matter."""
    main = parts[0]
    kept = [(one, part) for part in parts for one in part.listed if not one.faults]
    rows, paths = [one for one, _ in kept], [part.path_of(one) for one, part in kept]
    taken = (schema.label_column, schema.client_column, *(schema.label_columns or ()))
    columns = {
        name: [one.row.cells.get(name, "") for one in rows]
        for name in main.columns
        if name not in taken
    }
    if schema.group_column is None and group_pattern is None:
        kinds = [(one.label, one.site, one.split) for one in rows]
        yield from list(group_column_hints(columns)) or group_name_hints(paths, kinds)
    if schema.split_column == "":
        return
    present = {one.split for one in rows}
    if present == {"train"}:
        yield from list(split_column_hints(columns)) or _folder_hints(paths)
    for split in NAMES:
        if split not in present:
            yield from _table_beside(schema, main, split)


def _folder_hints(paths: list[str]) -> Iterator[str]:
    if splits := splits_among(paths):
        yield (
            f"The images' paths say {listing(splits)} but the table has no split, {RISK}: add a "
            "column named split, or put the test rows in a table at data.source.test_path"
        )


def _table_beside(schema: Schema, main: Part, split: str) -> Iterator[str]:
    for path in namesakes(main.path, split):
        other = Part(path, main.root, split)
        # One without labels, such as a competition's, could not be used.
        try:
            schema.read(other)
        except InputError:
            continue
        if any(not one.faults for one in other.listed):
            yield (
                f"{path} looks like the official {NAMES[split]} split, and is not read: to use "
                f"it, set {other.setting('path')}"
            )
            return
