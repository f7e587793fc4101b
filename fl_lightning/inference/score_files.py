"""The folder that `test` writes: scores, their intervals, and the predictions behind them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.console import say, with_progress
from fl_lightning._base.files import write_text
from fl_lightning._base.formats import FORMAT_VERSION
from fl_lightning._base.resampling import LEVEL, interval, resampled
from fl_lightning._base.scores import SCORES, score_names
from fl_lightning.errors import listing, require
from fl_lightning.evaluation.scoring import Evaluation, rows_by_value
from fl_lightning.tracking.history import to_json
from fl_lightning.tracking.tables import meaningful, prediction_table, write_csv

FILES = ("predictions.csv", "scores.csv", "results.json")
GROUPED = ("by_site", "worst_site", "by_column")


@dataclass(frozen=True)
class Listed:
    """What a source says of each scored image. `groups` and `sites` may be empty."""

    names: Sequence[str]
    groups: Sequence[str]
    sites: Sequence[str]
    columns: Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class ScoreFiles:
    folder: Path
    overwrite: bool
    resamples: int

    def require_room(self) -> None:
        require(self.resamples >= 0, f"resamples must be 0 or more, not {self.resamples}")
        require(not self.folder.is_file(), f"output must be a folder, but {self.folder} is a file")
        require(
            not (self.folder / "run.json").exists(),
            f"{self.folder} is a run folder, which has results of its own: choose another output",
        )
        taken = [name for name in FILES if (self.folder / name).exists()]
        require(
            self.overwrite or not taken,
            f"{self.folder} holds {listing(taken)}: choose another output, or set overwrite=true",
        )

    def write(
        self, evaluation: Evaluation, report: dict[str, Any], listed: Listed, about: dict[str, Any]
    ) -> None:
        """`about` joins the results, which come last, since they say that the rest is there."""
        parts = [*_parts(report, listed)]
        shown = with_progress(parts, len(parts), "Resampling", announce=False)
        table = [row for part in shown for row in self._rows(evaluation, listed, *part)]
        columns = {"client": listed.sites, "group": listed.groups}
        predictions = prediction_table(evaluation, listed.names, about["classes"], columns)
        write_csv(self.folder / "predictions.csv", predictions)
        write_csv(self.folder / "scores.csv", table)
        results = {"format_version": FORMAT_VERSION, **about}
        results["calibration"] = evaluation.calibration and asdict(evaluation.calibration)
        results["test"] = {name: one for name, one in report.items() if name not in GROUPED}
        results |= {f"test_{name}": report[name] for name in GROUPED if name in report}
        write_text(self.folder / "results.json", to_json(results, 2) + "\n")
        unit = "patients" if listed.groups else "images"
        intervals = f", with {LEVEL:.0%} intervals over {unit}," * bool(self.resamples)
        say(f"The scores{intervals} are in {self.folder / 'scores.csv'}")

    def _rows(
        self,
        evaluation: Evaluation,
        listed: Listed,
        by: str,
        value: str,
        rows: NDArray,
        scores: Mapping[str, Any],
    ) -> Iterator[dict[str, Any]]:
        assert evaluation.cases
        cases = evaluation.cases.subset(rows)
        patients = np.array(listed.groups)[rows] if listed.groups else rows
        count = len(np.unique(patients))
        own = {*evaluation.scorer.higher_is_better(), *evaluation.logged}
        shipped = [name for name in (*SCORES, *cases.names()) if name not in own]
        # Every resample of one patient is the same, which says nothing of the uncertainty.
        draws = (
            resampled(cases, patients, shipped, self.resamples)
            if self.resamples and count > 1
            else {}
        )
        for name in meaningful(score_names(scores), cases.ordered):
            low, high = interval(draws.get(name, np.empty(0)))
            numbers = {"estimate": scores[name], "low": low, "high": high}
            yield {
                "by": by,
                "value": value,
                "images": len(rows),
                "patients": count if listed.groups else None,
                "score": name,
                **{key: one if np.isfinite(one) else None for key, one in numbers.items()},
            }


def _parts(
    report: dict[str, Any], listed: Listed
) -> Iterator[tuple[str, str, NDArray, dict[str, Any]]]:
    yield "all", "", np.arange(len(listed.names)), report
    sites = rows_by_value(listed.sites)
    yield from (("site", site, sites[site], own) for site, own in report.get("by_site", {}).items())
    for column, cells in listed.columns.items():
        for value, rows in rows_by_value(cells).items():
            yield column, value, rows, report["by_column"][column][value]
