import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from fl_lightning._base.console import with_progress
from fl_lightning._base.files import absolute
from fl_lightning._base.spelling import unified
from fl_lightning.data.catalog import SPLIT_SPELLINGS, Catalog, Source
from fl_lightning.data.finding import ImageFinder
from fl_lightning.data.labels import Classes, rank_labels
from fl_lightning.data.tables.rows import Row, read_rows
from fl_lightning.errors import InputError, listing, require

SPREADSHEET_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?]|#+)")
ROUNDED_ID = re.compile(r"\d[.,]\d+[eE]\+\d+")
PATIENT_COLUMNS = ("patient", "patient id", "patientid", "subject", "subject id")

Problems = dict[int, list[str]]
"""By the row's number."""


class ImageTable(Source):
    """A CSV, TSV or .xlsx table with one row per image.

    The header is the first row that has the named columns, whatever their case, so titles may stand
    above it. Commas, semicolons, tabs and bars all serve as separators. An image may be named by
    its path under `root`, or by its file's name, with or without the extension. Rows that cannot be
    used are listed with their numbers, and stop the run unless `data.skip_bad` is set.

    Args:
        path: The table.
        classes: The labels, from the lowest grade to the highest. Numbers need none.
        image_column: The column of paths or ids.
        label_column: The column of labels.
        group_column: A column, such as the patient, whose images stay in one client and one split.
        client_column: The column of sites, for the Natural partition and for scores by site.
        split_column: The column that says train, val or test. By default "split", if there is
            one; "" for none.
        root: The folder that the images are under. By default the table's.
        sheet: A workbook's sheet. By default the one that has the columns.
        encoding: A text table's, such as cp1250. By default UTF-8, UTF-16 or cp1252 is recognised.

    Examples:
        >>> from pathlib import Path
        >>> from tempfile import mkdtemp
        >>> from PIL import Image
        >>> from fl_lightning.data import ImageTable
        >>> table = Path(mkdtemp(), "labels.csv")
        >>> for name in ("a.png", "b.png"):
        ...     Image.new("L", (8, 8)).save(table.with_name(name))
        >>> _ = table.write_text("image;grade;patient\\na.png;1;p7\\nb;2;p7")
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
    ) -> None:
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

    def read(self) -> Catalog:
        require(self.path.is_file(), f"data.source.path is not a file: {self.path}")
        root = self.root or self.path.parent
        require(root.is_dir(), f"data.source.root is not a folder: {root}")
        named = (self.image_column, self.label_column, self.group_column, self.client_column)
        columns = [name for name in (*named, self.split_column) if name]
        # Ignoring a table's own split would train on its test images.
        optional = ["split"] * (self.split_column is None)
        unused = PATIENT_COLUMNS if self.group_column is None else ()
        rows = read_rows(self.path, columns, optional, self.sheet, unused, self.encoding)
        problems: Problems = defaultdict(list)
        for row in rows:
            for fault in self._faults(row):
                problems[row.number].append(fault)
        files = find_images(rows, self.image_column, root, problems)
        # A row of totals, say, must not add grades.
        sound = [row.cells[self.label_column] for row in rows if row.number not in problems]
        ranking = rank_labels(sound, self.classes)
        for row in rows:
            if refusal := ranking.refused.get(row.cells[self.label_column]):
                problems[row.number].append(refusal)
        find_repeats(rows, files, self.image_column, self.label_column, ranking.ranks, problems)

        notes = ranking.notes + [
            f"The table has a column {name!r}. Unless data.source.group_column names it, "
            "a patient's images can end up in training and in testing"
            for name in unused
            if name in rows[0].cells
        ]
        rows = [row for row in rows if row.number not in problems]

        def ids(name: str | None) -> list[str]:
            values, respelt = unified([row.cells[name] for row in rows] if name else [])
            if respelt:
                notes.append(f"The column {name!r} is read with {listing(respelt)}")
            return values

        return Catalog(
            [files[row.number] for row in rows],
            [ranking.ranks[row.cells[self.label_column]] for row in rows],
            ranking.classes,
            [row.cells[self.image_column] for row in rows],
            [SPLIT_SPELLINGS[self._split(row).lower()] for row in rows],
            groups=ids(self.group_column),
            sites=ids(self.client_column),
            ordered=ranking.ordered,
            notes=notes,
            places=[f"row {row.number}" for row in rows],
            problems=described(problems),
        )

    def _cells(self, columns: Sequence[str]) -> dict[str, dict[str, str]]:
        """By column, each image's cell under its name in the catalog. No image is looked for."""
        require(self.path.is_file(), f"data.source.path is not a file: {self.path}")
        wanted = [self.image_column, *columns]
        rows = read_rows(self.path, wanted, sheet=self.sheet, encoding=self.encoding)
        found: dict[str, dict[str, str]] = {column: {} for column in columns}
        for column in columns:
            values, _ = unified([row.cells[column] for row in rows])
            for row, value in zip(rows, values, strict=True):
                found[column].setdefault(row.cells[self.image_column], value)
        return found

    def _split(self, row: Row) -> str:
        return row.cells.get("split" if self.split_column is None else self.split_column, "train")

    def _faults(self, row: Row) -> Iterator[str]:
        split = SPLIT_SPELLINGS.get(self._split(row).lower())
        if not split:
            yield f"the split {self._split(row)!r} is not train, val or test"
        for name in filter(None, (self.label_column, self.group_column, self.client_column)):
            cell = row.cells[name]
            if not cell and not (name == self.client_column and split == "test"):
                yield f"{name} is empty"
            elif SPREADSHEET_ERROR.fullmatch(cell):
                yield f"{name} holds the spreadsheet's error {cell}"
            elif name != self.label_column and ROUNDED_ID.fullmatch(cell):
                yield f"{name} is {cell}, an id that a spreadsheet has rounded: format it as text"


def find_repeats(
    rows: list[Row],
    files: dict[int, Path],
    image_column: str,
    label_column: str,
    ranks: dict[str, int],
    problems: Problems,
) -> None:
    """Of rows that agree the first stands. Where they do not, none can be trusted."""
    first_of: dict[Path, Row] = {}
    for row in rows:
        if row.number not in files:
            continue
        if (first := first_of.setdefault(files[row.number], row)) is row:
            continue
        same = ranks.get(first.cells[label_column]) == ranks.get(row.cells[label_column])
        for one, other in [(row, first)] if same else [(row, first), (first, row)]:
            label = "" if same else f", with the label {other.cells[label_column]!r}"
            problems.setdefault(one.number, []).append(
                f"{one.cells[image_column]!r} is also in row {other.number}{label}"
            )


def find_images(rows: list[Row], column: str, root: Path, problems: Problems) -> dict[int, Path]:
    """The file of each row that has one, by the row's number. The others join `problems`."""
    finder, files = ImageFinder(root), {}
    for row in with_progress(rows, len(rows), f"Finding {len(rows):,} images", announce=False):
        try:
            files[row.number] = finder.find(row.cells[column])
        except InputError as error:
            problems.setdefault(row.number, []).append(str(error))
    return files


def described(problems: Problems, table: str = "") -> list[str]:
    return [
        f"{table} row {number}: {fault}".lstrip()
        for number in sorted(problems)
        for fault in problems[number]
    ]
