"""The `report` command as a function."""

import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fl_lightning._base.files import absolute
from fl_lightning.report.command import make_report, parse_options
from fl_lightning.report.contents import Report
from fl_lightning.report.output import PAGE, as_text
from fl_lightning.report.rendering import as_csv_rows
from fl_lightning.study.arguments import as_terms


class WrittenReport:
    """A notebook shows its page, and a prompt its main tables."""

    def __init__(self, report: Report, folder: Path) -> None:
        self.folder, self.runs, self.warnings = folder, report.runs, report.warnings
        self.tables: dict[str, list[dict[str, Any]]] = {}
        for table in (table for tables in report.tables.values() for table in tables):
            header, *rows = as_csv_rows(table)
            self.tables[table.name] = [
                {
                    str(key or "row"): None if cell == "" else cell
                    for key, cell in zip(header, row, strict=True)
                }
                for row in rows
            ]
        self._text = as_text(report, headline=True)
        self._page = (folder / PAGE).read_text(encoding="utf-8")

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        """In a frame, so that the page's style stays out of the notebook."""
        style = "width: 100%; height: 40rem; border: 0"
        return f'<iframe sandbox srcdoc="{html.escape(self._page)}" style="{style}"></iframe>'


def report_study(
    *studies: str | Path,
    output: str | Path | None = None,
    metrics: str | Sequence[str] | None = None,
    baseline: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    tune: str | Sequence[str] | None = None,
    only: Mapping[str, Any] | None = None,
    columns: str | None = None,
    rows: str | None = None,
    heterogeneity: str | None = None,
    referral: str | int | Sequence[str | int] | None = None,
    by: str | Sequence[str] | None = None,
    resamples: int | None = None,
    figures: bool = True,
) -> WrittenReport:
    """Write the tables and figures of a study, as `fl-lightning report` does, and return them.

    Args:
        *studies: A study's folder, file or name. Or any folders that hold runs.
        output: By default `report/` in the study's folder.
        metrics: The scores to show. The first is tuned and compared.
        baseline: The labels to take differences from, such as `{"method": "FedAvg"}`, or a list.
        tune: The axes on which validation chooses the best value.
        only: Report on these alone: a label, or a list of labels, for each axis or for `seed`.
        columns: The axis across the tables.
        rows: The axis down the tables.
        heterogeneity: The axis along the figures.
        referral: The grade, or grades, that the figures and the tables of sites take as the
            threshold. By default the middle one.
        by: Columns of the label table, for whose values every score is given too.
        resamples: For the bootstrap. 0 skips it.
        figures: Whether to draw them.

    Returns:
        The report, which a notebook shows as a page. Its `tables` are lists of dicts, by the names
        of their files. `runs` is such a list too, with a dict for each run. It also has its
        `warnings`, and the `folder` that it was written to.

    Examples:
        >>> from fl_lightning import Client, FederatedData, FederatedTrainer, report_study
        >>> from fl_lightning.data import Phantom
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> results = FederatedTrainer(rounds=1, devices=1, run_dir="pilot/a").fit(Client(), data)
        >>> report = report_study("pilot", metrics=["amae"], figures=False)
        >>> report.tables["amae"][0]["FedAvg mean"] == results["test"]["amae"]
        True
    """
    count = [f"--resamples={resamples}"] * (resamples is not None)
    options = parse_options([*count, "--", *map(str, studies)])
    baselines = [baseline] if isinstance(baseline, Mapping | str) else baseline or []
    vars(options).update(
        output=output and absolute(output),
        metrics=_listed(metrics),
        baseline=[as_terms(one, "baseline") for one in baselines],
        tune=_listed(tune),
        only=as_terms(only, "only"),
        columns=columns,
        rows=rows,
        heterogeneity=heterogeneity,
        referral=_listed(referral),
        by=_listed(by),
        no_figures=not figures,
    )
    return WrittenReport(*make_report(options))


def _listed(names: Any) -> list[Any] | None:
    return None if names is None else [names] if isinstance(names, str | int) else list(names)
