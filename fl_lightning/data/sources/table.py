from pathlib import Path

from fl_lightning.data.catalog import SPLIT_SPELLINGS, Catalog, Source
from fl_lightning.data.delimited import Row, read_rows
from fl_lightning.data.finding import ImageFinder
from fl_lightning.data.labels import Classes, rank_labels
from fl_lightning.errors import InputError, listing, require
from fl_lightning.files import absolute

PROBLEMS_SHOWN = 20


class ImageTable(Source):
    """A CSV or TSV table with one row per image.

    Args:
        path: The table.
        classes: The labels, from the lowest grade to the highest. Numbers need none.
        image_column: The column of paths or ids.
        label_column: The column of labels.
        group_column: A column, such as the patient, whose images stay in one client and one split.
        client_column: The column of sites, for the Natural partition.
        split_column: The column that says train, val or test. By default "split", if there is
            one; "" for none.
        root: The folder that the images are under. By default the table's.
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
    ) -> None:
        self.path = absolute(path)
        self.classes = classes
        self.image_column = image_column
        self.label_column = label_column
        self.group_column = group_column
        self.client_column = client_column
        self.split_column = split_column
        self.root = None if root is None else absolute(root)

    def read(self) -> Catalog:
        require(self.path.is_file(), f"data.source.path is not a file: {self.path}")
        root = self.root or self.path.parent
        require(root.is_dir(), f"data.source.root is not a folder: {root}")
        named = (self.image_column, self.label_column, self.group_column, self.client_column)
        # Ignoring a table's own split would train on its test images.
        rows = read_rows(
            self.path, [name for name in (*named, self.split_column) if name], ["split"]
        )
        split_column = "split" if self.split_column is None else self.split_column
        splits = [
            SPLIT_SPELLINGS.get(row.cells.get(split_column, "train").lower(), "") for row in rows
        ]
        problems = []
        for row, split in zip(rows, splits, strict=True):
            if not split:
                given = row.cells[split_column]
                problems.append((row.line, f"the split {given!r} is not train, val or test"))
            needed = [self.label_column, self.group_column, split != "test" and self.client_column]
            problems += [
                (row.line, f"{name} is empty") for name in needed if name and not row.cells[name]
            ]
        files = find_images(self.path, rows, self.image_column, root, problems)

        def column(name: str | None) -> list[str]:
            return [row.cells[name] for row in rows] if name else []

        ranking = rank_labels(column(self.label_column), self.classes)
        return Catalog(
            files,
            ranking.ranks,
            ranking.classes,
            column(self.image_column),
            splits,
            groups=column(self.group_column),
            sites=column(self.client_column),
            ordered=ranking.ordered,
        )


def find_images(
    table: Path, rows: list[Row], column: str, root: Path, problems: list[tuple[int, str]]
) -> list[Path]:
    """Each row's file. Refuses the table, row by row, for these and the caller's `problems`."""
    finder = ImageFinder(root)
    first_line: dict[Path, int] = {}
    problems = list(problems)
    for row in rows:
        try:
            line = first_line.setdefault(finder.find(row.cells[column]), row.line)
            require(line == row.line, f"{row.cells[column]!r} is also in row {line}")
        except InputError as error:
            problems.append((row.line, str(error)))
    described = [f"row {line}: {problem}" for line, problem in sorted(problems)]
    require(not problems, f"{table}: {listing(described, PROBLEMS_SHOWN, '; ')}")
    return list(first_line)
