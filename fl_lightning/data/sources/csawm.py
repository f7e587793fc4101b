from pathlib import Path, PurePosixPath

from fl_lightning._base.files import absolute
from fl_lightning.data.catalog import Catalog, Source
from fl_lightning.data.labels import rank_labels
from fl_lightning.data.tables.listed import Listed, locate, mark_repeats, problems_of
from fl_lightning.data.tables.rows import read_rows
from fl_lightning.errors import listing, require

GRADES = [str(grade) for grade in range(1, 9)]


class CSAWM(Source):
    """CSAW-M mammograms in their owners' layout, in eight grades of masking.

    Masking is how well the breast's tissue could hide a tumour. The set has 9,523 training and 497
    test images, grey and of shape (1, 632, 512). It is not fetched: its owners give access at
    <https://doi.org/10.17044/scilifelab.14687271>. The labels are read from
    `labels/CSAW-M_train.csv` and `labels/CSAW-M_test.csv`, and the images from
    `images/preprocessed`.

    Args:
        path: The folder that holds `labels` and `images`.
        split_file: A table that gives the training images to clients, for the Natural partition.
        client_column: Which of its columns to follow, such as Fold_0_Alpha_0.9_P_0.8.

    Examples:
        The clients of a published split file. Nothing is read until a run starts.

        >>> from fl_lightning import FederatedData
        >>> from fl_lightning.data import CSAWM, Natural
        >>> column = "Fold_0_Alpha_0.9_P_0.8"
        >>> source = CSAWM("CSAW-M", split_file="splits.csv", client_column=column)
        >>> data = FederatedData(source, Natural())
    """

    def __init__(
        self,
        path: str | Path = "CSAW-M",
        split_file: str | Path | None = None,
        client_column: str | None = None,
    ) -> None:
        require(
            (split_file is None) == (client_column is None),
            "data.source.split_file and data.source.client_column must be given together",
        )
        self.path = absolute(path)
        self.split_file = None if split_file is None else absolute(split_file)
        self.client_column = client_column

    def read(self) -> Catalog:
        require(
            (self.path / "labels").is_dir(),
            f"data.source.path is not a CSAW-M folder, with labels/ in it: {self.path}. "
            "Its owners give access at https://doi.org/10.17044/scilifelab.14687271",
        )
        images = self.path / "images" / "preprocessed"
        if not images.is_dir():
            images = self.path / "preprocessed"
        require(images.is_dir(), f"{self.path} has neither images/preprocessed nor preprocessed")
        files, labels, splits, places, problems, notes = [], [], [], [], [], []
        for split in ("train", "test"):
            table = self.path / "labels" / f"CSAW-M_{split}.csv"
            listed = [
                Listed(row, row.cells["Filename"], row.cells["Label"], split, table.name)
                for row in read_rows(table, ["Filename", "Label"])
            ]
            ranking = rank_labels([one.label or "" for one in listed], list(GRADES))
            for one in listed:
                if one.label in ranking.refused:
                    one.faults.append(f"the label {one.label!r} is not from 1 to 8")
            notes += locate(listed, images / split)
            mark_repeats(listed, ranking.ranks)
            for one in listed:
                if one.file and not one.faults:
                    files.append(one.file)
                    labels.append(ranking.ranks[one.label or ""])
                    splits.append(split)
                    places.append(one.place)
            problems += problems_of(listed)
        names = [file.name for file in files]
        sites = self._sites(names, splits)
        return Catalog(
            files,
            labels,
            GRADES,
            names,
            splits,
            sites=sites,
            notes=notes,
            places=places,
            problems=problems,
        )

    def _sites(self, names: list[str], splits: list[str]) -> list[str]:
        if not (self.split_file and self.client_column):
            return []
        site_of = {
            PurePosixPath(row.cells["Filename"]).name: row.cells[self.client_column]
            for row in read_rows(self.split_file, ["Filename", self.client_column])
        }
        training = [name for name, split in zip(names, splits, strict=True) if split == "train"]
        missing = [name for name in training if not site_of.get(name)]
        require(not missing, f"{self.split_file} gives no client to {listing(missing)}")
        return [site_of[name] for name in training] + [""] * (len(names) - len(training))
