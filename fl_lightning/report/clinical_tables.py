"""The tables that give each score with its number of images and its interval."""

from collections.abc import Sequence

from fl_lightning._base.clinical import CALIBRATED
from fl_lightning._base.resampling import LEVEL
from fl_lightning.report.findings import Finding, Findings, Part
from fl_lightning.report.layout import Layout, joined
from fl_lightning.report.score_tables import with_direction
from fl_lightning.report.table import Estimate, Row, Table

AT_THRESHOLDS = (
    "A score with ≥ concerns that grade or a higher one. Sensitivity, specificity, PPV and NPV are "
    "at the cutoff that each run chose on validation."
)

Section = tuple[str, Part, list[str], str | None]
"""A heading, the images, the scores, and the grade from which images count as positive."""


class ClinicalTables:
    def __init__(self, layout: Layout, findings: Findings) -> None:
        self._layout, self._findings, self._choice = layout, findings, findings.choice

    def chapters(self) -> dict[str, list[Table]]:
        test, parts = Part(), self._findings.parts
        sites = [part for part in parts if part.site and not part.cohort]
        subgroups = [part for part in parts if part.column]
        cohorts = [part for part in parts if part.cohort and part.is_whole]
        external = [part for part in parts if part.cohort and not part.column]
        overall = [name for name in self._choice.overall if not name.startswith(CALIBRATED)]
        return {
            "Clinical scores": [
                self._down("clinical", "Test scores with intervals", [("", test, overall, None)]),
                self._thresholds("thresholds", "Test scores at each threshold", [test]),
                self._calibration([part for part in parts if part.is_whole]),
            ],
            "Sites": self._brief_and_full("by-site", "each site", sites),
            "Subgroups": self._brief_and_full("subgroups", "each subgroup", subgroups),
            "External cohorts": [
                *self._brief_and_full("external", "each external cohort", external),
                self._thresholds("external-thresholds", "External scores by threshold", cohorts),
            ],
        }

    def _brief_and_full(self, name: str, where: str, parts: list[Part]) -> list[Table]:
        grades: Sequence[str | None] = self._choice.referral or [None]
        main = [*dict.fromkeys(n for grade in grades for n in self._choice.at_a_glance(grade))]
        sections: list[Section] = [(p.title, p, self._choice.of_parts(), None) for p in parts]
        return [
            self._across(name, f"Main scores of {where}", parts, main, self._choice.referral),
            self._down(f"{name}-all", f"All scores of {where}", sections),
        ]

    def _thresholds(self, name: str, title: str, parts: list[Part]) -> Table:
        sections: list[Section] = [
            (joined(part.cohort, f"grade ≥ {grade}"), part, scores, grade)
            for part in parts
            for grade, scores in self._choice.by_grade.items()
        ]
        return self._down(name, title, sections)

    def _calibration(self, parts: list[Part]) -> Table:
        pairs = [name for one in ("ece", "rps") for name in (one, CALIBRATED + one)]
        scores = [name for one in pairs for name in self._choice.overall if name == one]
        table = self._across("calibration", "Calibration, before and after", parts, scores, [])
        table.notes.append("Each run's calibration is fitted on its validation images.")
        return table

    def _across(
        self, name: str, title: str, parts: list[Part], scores: list[str], grades: list[str]
    ) -> Table:
        """A row for each part and setting, and a column for each score."""
        layout, sections = self._layout, dict[str, list[Row]]()
        for block in layout.blocks if scores else ():
            for setting in layout.in_block(block):
                own = joined(layout.column_of(setting), layout.row_of(setting))
                for part in parts:
                    if found := self._findings.of(setting, part):
                        heading, label = (own, part.title) if len(parts) > 1 else (part.title, own)
                        counts = self._counts(found, grades).values()
                        row: Row = [label, *counts, *(found.scores[one] for one in scores)]
                        sections.setdefault(joined(block, heading), []).append(row)
        header = ["", *self._counts(None, grades), *map(with_direction, scores)]
        return self._table(name, title, header, list(sections.items()), scores)

    def _down(self, name: str, title: str, wanted: list[Section]) -> Table:
        """A row for each score, and the columns of the report's other tables."""
        layout, sections = self._layout, []
        for block, row in ((block, row) for block in layout.blocks for row in layout.rows):
            settings = [layout.at(block, row, column) for column in layout.columns]
            for heading, part, scores, grade in wanted:
                found = [self._findings.of(setting, part) for setting in settings]
                if not (scores and any(found)):
                    continue
                counts = [self._counts(one, [grade] if grade else []) for one in found]
                rows: list[Row] = [[label, *(own[label] for own in counts)] for label in counts[0]]
                rows += [
                    [with_direction(score), *(one.scores[score] if one else "" for one in found)]
                    for score in scores
                ]
                sections.append((joined(block, row, heading), rows))
        shown = [score for _, _, scores, _ in wanted for score in scores]
        return self._table(name, title, ["", *layout.columns], sections, shown)

    def _counts(self, found: Finding | None, grades: list[str]) -> dict[str, str]:
        found = found or Finding([], [], {})
        counts = {"Images": found.images()}
        if self._findings.has_patients:
            counts["Patients"] = found.patients
        counts |= {f"Images ≥ {grade}": found.images(grade) for grade in grades}
        return {label: span(own) for label, own in counts.items()}

    def _table(
        self, name: str, title: str, header: list[str], sections: list, scores: list[str]
    ) -> Table:
        table = Table(name, title, header, sections, [over_seeds(self._findings)])
        if any(score in own for own in self._choice.by_grade.values() for score in scores):
            table.notes.append(AT_THRESHOLDS)
        if any(isinstance(c, Estimate) and not c.count for row in table.rows for c in row):
            table.notes.append(
                "n/a: the score is undefined, as without positive cases, or these runs lack it."
            )
        return table


def over_seeds(findings: Findings) -> str:
    if not findings.resamples:
        return "Mean over seeds."
    unit = "patients (images, where there are no groups)" if findings.has_patients else "images"
    return (
        f"Mean over seeds, with a {LEVEL:.0%} interval from {findings.resamples:,} resamples of "
        f"the {unit}. It holds the trained models fixed."
    )


def span(counts: list[int]) -> str:
    """Seeds may have been tested on different numbers of images."""
    return "-".join(map(str, sorted({min(counts), max(counts)}))) if counts else ""
