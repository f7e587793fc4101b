"""The `report` command."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fl_lightning._base.console import say
from fl_lightning._base.files import absolute
from fl_lightning.errors import require
from fl_lightning.report.records import Records, drop_repeats, read_records
from fl_lightning.report.variants import label_variants
from fl_lightning.study.arguments import Parser, by_axis, whole_number
from fl_lightning.study.file import find_study, read_study
from fl_lightning.study.grid import known_labels, matches
from fl_lightning.study.planning import is_stored, study_folder

if TYPE_CHECKING:
    from fl_lightning.report.contents import Report

MAX_RESAMPLES = 100_000


def main(arguments: list[str]) -> None:
    report, output = make_report(parse_options(arguments))
    from fl_lightning.report.output import PAGE, as_text

    say(as_text(report, headline=True))
    say(f"All tables and figures are in {output}. Open {PAGE} there")


def parse_options(arguments: list[str]) -> argparse.Namespace:
    return _parser().parse_args(arguments)


def make_report(options: argparse.Namespace) -> tuple["Report", Path]:
    """The report, and the folder that it has been written to."""
    require(
        (options.resamples or 0) <= MAX_RESAMPLES, f"--resamples is limited to {MAX_RESAMPLES:,}"
    )
    folders = [study_folder(target) for target in options.studies]
    records = read_records(folders)
    label_variants(records)
    drop_repeats(records)
    if len(folders) == 1 and not is_stored(options.studies[0]):
        # So that an edit of the file's report section needs no new sweep.
        records.report = read_study(find_study(options.studies[0])).report
    _apply(options, records)
    # Slow to import, and --help needs neither.
    from fl_lightning.report.contents import compile_report
    from fl_lightning.report.output import write_report

    report = compile_report(records, options.resamples, figures=not options.no_figures)
    home = folders[0] if len(folders) == 1 and folders[0].is_dir() else Path.cwd()
    output = options.output or home / "report"
    write_report(report, output)
    return report, output


def _apply(options: argparse.Namespace, records: Records) -> None:
    for key in ("metrics", "columns", "rows", "heterogeneity", "tune", "referral", "by"):
        if (value := getattr(options, key)) is not None:
            records.report[key] = value
    if options.baseline:
        rules = [by_axis(terms, "--baseline") for terms in options.baseline]
        require(
            all(len(labels) == 1 for rule in rules for labels in rule.values()),
            "a baseline has one label on an axis: repeat --baseline for another",
        )
        records.report["baseline"] = [{a: label for a, (label,) in r.items()} for r in rules]
    if options.only:
        seeds = [str(seed) for seed in sorted({run.seed for run in records.runs})]
        rule = known_labels(
            by_axis(options.only, "--only"), records.axes | {"seed": seeds}, "--only"
        )
        records.runs = [r for r in records.runs if matches(r.labels | {"seed": str(r.seed)}, rule)]
        require(records.runs, "--only matches no run")


def _parser() -> Parser:
    parser = Parser(
        "report",
        "Makes tables, figures and comparisons from run folders, finished or not.",
        "Options go over the study's own report section.",
    )
    parser.add_argument(
        "studies",
        nargs="+",
        metavar="study",
        help="A study's folder, file or name. Or any folders that hold runs.",
    )
    parser.add_argument("--output", type=absolute, help="By default report/ in the folder.")
    parser.add_argument("--metrics", nargs="+", help="The first is tuned and compared.")
    parser.add_argument(
        "--baseline",
        nargs="+",
        action="append",
        metavar="AXIS=LABEL",
        help="What to take differences from. May be repeated.",
    )
    parser.add_argument("--tune", nargs="*", metavar="AXIS", help="Choose these on validation.")
    parser.add_argument("--columns", metavar="AXIS", help="The axis across the tables.")
    parser.add_argument("--rows", metavar="AXIS", help="The axis down the tables.")
    parser.add_argument("--heterogeneity", metavar="AXIS", help="The axis along the figures.")
    parser.add_argument(
        "--referral", nargs="+", metavar="GRADE", help="The thresholds for figures and sites."
    )
    parser.add_argument(
        "--by", nargs="*", metavar="COLUMN", help="Also score by these columns of the label table."
    )
    parser.add_argument(
        "--only", nargs="+", action="extend", metavar="AXIS=LABEL", help="Report on these alone."
    )
    parser.add_argument("--resamples", type=whole_number, help="For the bootstrap. 0 skips it.")
    parser.add_argument("--no_figures", action="store_true", help="Make the tables alone.")
    return parser
