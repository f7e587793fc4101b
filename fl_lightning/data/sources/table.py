from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from fl_lightning._base.files import absolute
from fl_lightning._base.spelling import unified
from fl_lightning.data.catalog import Catalog, Source
from fl_lightning.data.group_pattern import NO_GROUP, check_pattern, groups_by, spellings
from fl_lightning.data.hints.tables import noticeable, table_hints
from fl_lightning.data.labels import Classes, Ranking, label_hints, labels_to_ignore, rank_labels
from fl_lightning.data.problems import in_brief, require_despite
from fl_lightning.data.tables.listed import (
    Listed,
    locate,
    mark_repeats,
    problems_of,
    unique_names,
)
from fl_lightning.data.tables.one_hot import one_hot_classes
from fl_lightning.data.tables.schema import Part, Schema
from fl_lightning.errors import listing, require


class ImageTable(Source):
    r"""A CSV, TSV or .xlsx table with one row per image.

    The header is the first row that has the named columns, whatever their case, so titles may stand
    above it. Commas, semicolons, tabs, bars and spaces all serve as separators. An image may be
    named by its path under `root`, by its file's name, or by an id within that name. Rows that
    cannot be used are listed with their numbers, and stop the run unless `data.skip_bad` is set.

    Args:
        path: The table.
        classes: The labels, from the lowest grade to the highest. Numbers need none.
        image_column: The column of paths or ids, or several in braces: `{patient}/{scan}`.
        label_column: The column of labels.
        group_column: A column, such as the patient, whose images stay in one client and one split.
        client_column: The column of sites, for the Natural partition and for scores by site.
        split_column: The column that says train, val or test. By default "split", if there is
            one; "" for none.
        root: The folder that the images are under. By default the table's.
        sheet: A workbook's sheet. By default the one that has the columns.
        encoding: A text table's, such as cp1250. By default UTF-8, UTF-16 or cp1252 is recognised.
        columns: A name for each column of a table that has no header.
        label_columns: One-hot labels: a column for each class, from the lowest grade up.
        test_path: A second table, of the test images.
        test_root: The folder that its images are under. By default `root`, or else that table's.
        val_path: A table of the validation images.
        val_root: As `test_root`, for that table.
        group_pattern: A regular expression that finds the patient in an image's name or path, as
            `(\d+)_` does in `17_left.jpeg`. With `group_column`, it searches that column instead.
        ignore_labels: Labels whose rows are left out, such as -1 for ungradable.
        test_values: The values in `split_column` that mean test, such as a fold's number. Values
            that name no split then mean train.
        val_values: The same for validation.

    Examples:
        >>> from pathlib import Path
        >>> from tempfile import mkdtemp
        >>> from PIL import Image
        >>> from fl_lightning.data import ImageTable
        >>> table = Path(mkdtemp(), "labels.csv")
        >>> for name in ("a.png", "b.png"):
        ...     Image.new("L", (8, 8)).save(table.with_name(name))
        >>> _ = table.write_text("image;grade;patient\na.png;1;p7\nb;2;p7")
        >>> catalog = ImageTable(table, label_column="grade", group_column="patient").read()
        >>> catalog.classes, catalog.labels.tolist(), catalog.groups
        (['1', '2'], [0, 1], ['p7', 'p7'])
    """

    def __init__(
        self,
        path: str | Path,
        classes: Classes | None = None,
        image_column: str = "image",
        label_column: str = "label",
        group_column: str | None = None,
        client_column: str | None = None,
        split_column: str | None = None,
        root: str | Path | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        columns: list[str] | None = None,
        label_columns: Classes | None = None,
        test_path: str | Path | None = None,
        test_root: str | Path | None = None,
        val_path: str | Path | None = None,
        val_root: str | Path | None = None,
        group_pattern: str | None = None,
        ignore_labels: Classes | None = None,
        test_values: Classes | None = None,
        val_values: Classes | None = None,
    ) -> None:
        check_pattern(group_pattern)
        require(test_path or not test_root, "data.source.test_root needs test_path")
        require(val_path or not val_root, "data.source.val_root needs val_path")
        if label_columns is not None:
            require(
                label_column == "label", "set data.source.label_column or label_columns, not both"
            )
            require(
                len(label_columns) > 1,
                "data.source.label_columns needs a column for each class, or use label_column",
            )
        require(
            split_column != "" or not (test_values or val_values),
            "data.source.test_values and val_values need a split_column",
        )
        self.path = absolute(path)
        self.classes = classes
        self.image_column = image_column
        self.label_column = label_column
        self.group_column = group_column
        self.client_column = client_column
        self.split_column = split_column
        self.root = None if root is None else absolute(root)
        self.sheet = sheet
        self.encoding = encoding
        self.columns = columns
        self.label_columns = label_columns
        self.test_path = None if test_path is None else absolute(test_path)
        self.test_root = None if test_root is None else absolute(test_root)
        self.val_path = None if val_path is None else absolute(val_path)
        self.val_root = None if val_root is None else absolute(val_root)
        self.group_pattern = group_pattern
        self.ignore_labels = ignore_labels
        self.test_values = test_values
        self.val_values = val_values

    def read(self) -> Catalog:
        schema, parts = self._schema(), self._parts()
        notes: list[str] = []
        for part in parts:
            require(part.root.is_dir(), f"{part.setting('root')} is not a folder: {part.root}")
            notes += schema.read(part, notices=noticeable)
        unique_names([one for part in parts for one in part.listed])
        labels = [one.label for part in parts for one in part.listed if one.label is not None]
        ignored = labels_to_ignore(labels, self.ignore_labels, self.classes, notes)
        for part in parts:
            part.listed = [one for one in part.listed if one.label not in ignored]
            by_split = len(parts) > 1 or schema.split_name in part.columns
            notes += locate(part.listed, part.root, by_split)
        listed = [one for part in parts for one in part.listed]
        self._find_groups(parts, notes)
        ranking = self._rank(listed, notes)
        # An image that is in two tables stays in the test set.
        mark_repeats([one for part in parts[::-1] for one in part.listed], ranking.ranks)
        _require_own_images(parts)
        kept = [one for one in listed if not one.faults]

        def ids(name: str | None, cells: list[str]) -> list[str]:
            values, respelt = unified(cells if name else [])
            if respelt:
                notes.append(f"The column {name!r} is read with {listing(respelt)}")
            return values

        grouped_by = self.group_column or (self.group_pattern and self.image_column)
        groups = ids(grouped_by, [one.group for one in kept])
        sites = ids(self.client_column, [one.site for one in kept])
        return Catalog(
            [one.file for one in kept if one.file],
            [ranking.ranks[one.label] for one in kept if one.label],
            ranking.classes,
            [one.name for one in kept],
            [one.split for one in kept],
            groups=groups,
            sites=sites,
            ordered=ranking.ordered,
            notes=[*notes, *table_hints(schema, parts, self.group_pattern)],
            places=[one.place for one in kept],
            problems=problems_of(listed),
        )

    def _cells(self, columns: Sequence[str]) -> dict[str, dict[str, str]]:
        """By column, each image's cell under its name in the catalog. No image is looked for.

        Only the table that holds the test images must have the columns. The others' cells are
        empty where they lack one.
        """
        schema, parts = self._schema(), self._parts()
        tested = parts[-1] if self.test_path else parts[0]
        for part in parts:
            schema.read(part, *((columns, ()) if part is tested else ((), columns)))
        listed = [one for part in parts for one in part.listed]
        unique_names(listed)
        found: dict[str, dict[str, str]] = {column: {} for column in columns}
        for column in columns:
            values, _ = unified([one.row.cells.get(column, "") for one in listed])
            for one, value in zip(listed, values, strict=True):
                found[column].setdefault(one.name, value)
        return found

    def _schema(self) -> Schema:
        return Schema(**{field.name: getattr(self, field.name) for field in fields(Schema)})

    def _parts(self) -> list[Part]:
        given = {
            "": (self.path, self.root),
            "val": (self.val_path, self.val_root),
            "test": (self.test_path, self.test_root),
        }
        parts = [
            Part(absolute(path), absolute(root or self.root or absolute(path).parent), split)
            for split, (path, root) in given.items()
            if path
        ]
        are_namesakes = len({part.path.name for part in parts}) < len(parts)
        for part in parts:
            require(part.path.is_file(), f"{part.setting('path')} is not a file: {part.path}")
            if len(parts) > 1:
                part.title = "/".join(part.path.parts[-1 - are_namesakes :])
        require(
            len({part.path for part in parts}) == len(parts),
            "data.source.path, val_path and test_path must be different tables",
        )
        return parts

    def _find_groups(self, parts: list[Part], notes: list[str]) -> None:
        if not (pattern := self.group_pattern):
            return
        found = [(one, part) for part in parts for one in part.listed if not one.faults]
        texts: list[Sequence[str]] = [[one.group for one, _ in found]]
        if not self.group_column:
            paths = [part.path_of(one) for one, part in found]
            texts = spellings(pattern, [one.image for one, _ in found], paths)
        for (one, _), group in zip(found, groups_by(pattern, texts, notes), strict=True):
            one.group = group
            one.faults += [f"{NO_GROUP} in {one.image!r}"] * (not group)

    def _rank(self, listed: list[Listed], notes: list[str]) -> Ranking:
        # A row of totals, say, must not add grades.
        sound = [one.label for one in listed if one.label and not one.faults]
        classes = self.classes
        if self.label_columns and classes is None:
            ignored = {str(label).casefold() for label in self.ignore_labels or ()}
            columns = [str(one) for one in self.label_columns if str(one).casefold() not in ignored]
            classes = [*one_hot_classes(sound, columns, notes)]
        ranking = rank_labels(sound, classes)
        for one in listed:
            if refusal := ranking.refused.get(one.label or ""):
                one.faults.append(refusal)
        notes += [*ranking.notes, *label_hints(ranking, classes)]
        return ranking


def _require_own_images(parts: list[Part]) -> None:
    """Otherwise `skip_bad` would drop a whole split, or test on the training images' files."""
    training = {one.file for one in parts[0].listed if one.split == "train"} - {None}
    for part in parts[1:]:
        remedy = f"If its images lie in another folder, set {part.setting('root')}"
        shared = sum(one.file in training for one in part.listed)
        require(
            2 * shared <= len(part.listed),
            f"{shared:,} of the {len(part.listed):,} images of {part.title} are files that "
            f"{parts[0].title} lists for training. {remedy}",
        )
        problems = problems_of(part.listed)
        besides = f", and {in_brief(problems)}. {remedy}" if problems else ""
        is_usable = not all(one.faults for one in part.listed)
        require_despite(problems, is_usable, f"{part.title} has no usable images{besides}")
