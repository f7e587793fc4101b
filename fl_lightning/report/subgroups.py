"""The columns of the label tables that `report.by` names."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fl_lightning.errors import InputError, listing, require
from fl_lightning.experiment.settings import short_if_shipped
from fl_lightning.report.records import Record

if TYPE_CHECKING:
    from fl_lightning.data.sources.table import ImageTable

MAX_VALUES = 100


class Subgroups:
    """A column may be in some tables only, since each cohort has its own."""

    def __init__(self, runs: list[Record], columns: list[str]) -> None:
        self.columns = columns
        self._cells: dict[str, dict[str, dict[str, str]]] = {}
        lacking: dict[str, list[str]] = {column: [] for column in columns}
        for run in runs if columns else ():
            for tested in run.test_sets().values():
                if (key := _key(tested)) not in self._cells:
                    self._cells[key] = _read(tested, lacking)
        for column, causes in lacking.items():
            require(
                not causes or len(causes) < len(self._cells),
                f"report.by: {column} cannot be read: {listing(causes, 3, '; ')}",
            )
        self.warnings = [
            f"Some images have no scores by {column}: {listing(causes, 3, '; ')}"
            for column, causes in lacking.items()
            if causes
        ]

    def values(self, tested: Record, images: NDArray) -> dict[str, NDArray]:
        """By column, each image's cell."""
        found, names = {}, images.tolist()
        for column, cells in self._cells[_key(tested)].items() if self.columns else ():
            gone = [name for name in names if name not in cells]
            require(
                not gone,
                f"report.by: the label table of {tested.folder} no longer lists {listing(gone, 3)}",
            )
            found[column] = np.array([cells[name] for name in names])
            require(
                (count := len(np.unique(found[column]))) <= MAX_VALUES,
                f"report.by: {column} has {count:,} values, and the limit is {MAX_VALUES}. Add a "
                "column that puts them in bands",
            )
        return found


def _key(tested: Record) -> str:
    return json.dumps(tested.results.get("cohort") or tested.config["data"]["source"])


def _read(tested: Record, lacking: dict[str, list[str]]) -> dict[str, dict[str, str]]:
    table = _table(tested)
    cells: dict[str, dict[str, str]] = {}
    for column, causes in lacking.items():
        if isinstance(table, str):
            causes.append(f"{table} is no label table")
            continue
        try:
            cells |= table._cells([column])
        except InputError as error:
            causes.append(str(error))
    return cells


def _table(tested: Record) -> "ImageTable | str":
    """Or else the name of what the images came from."""
    source, cohort = tested.config["data"]["source"], tested.results.get("cohort")
    if cohort and Path(cohort["images"]).is_dir():
        return f"the folder {cohort['images']}"
    if not cohort and (kind := short_if_shipped(source["class_path"])) != "ImageTable":
        return f"the source {kind}"
    path = Path(cohort["images"] if cohort else source["init_args"]["path"])
    require(path.is_file(), f"report.by needs the label table {path}, which is no longer there")
    # These load PyTorch, which no other part of a report needs.
    from fl_lightning.data.sources.table import ImageTable
    from fl_lightning.inference.cohort import Cohort

    if not cohort:
        return ImageTable(**source["init_args"])
    settings: dict[str, Any] = cohort | {"images": path}
    table = Cohort(**settings).source(tested.results["classes"])
    assert isinstance(table, ImageTable)
    return table
