"""Which scores the clinical tables and figures show."""

from dataclasses import dataclass
from typing import Self

from fl_lightning._base.clinical import AT_LEAST, OF_RANKING, OF_REFERRAL, OVERALL
from fl_lightning._base.scores import NEED_ORDER, SCORES
from fl_lightning.errors import listing, require
from fl_lightning.report.metric_choice import with_own_direction
from fl_lightning.report.records import Record
from fl_lightning.report.table import plain_metric
from fl_lightning.tracking.tables import MAX_THRESHOLDS_SHOWN

AT_A_GLANCE = ("auroc", "sensitivity", "specificity")


@dataclass(frozen=True)
class ClinicalChoice:
    """Only scores that some run has.

    Attributes:
        overall: The main score comes first.
        by_grade: The scores at each threshold.
        referral: The grades for the figures, and for the tables of sites and subgroups.
    """

    overall: list[str]
    by_grade: dict[str, list[str]]
    referral: list[str]

    @classmethod
    def of(cls, runs: list[Record], metrics: list[str], referral: list[str]) -> Self:
        """`runs` have finished."""
        found = {name for run in runs for name in run.results["test"]}
        scales = [run.results["classes"] for run in runs if run.is_ordered]
        grades = [*dict.fromkeys(grade for classes in scales for grade in classes[1:])]
        for grade in referral if runs else ():
            require(scales, "report.referral is a grade, but the classes have no order")
            require(
                grade in grades,
                f"report.referral: {grade} is not one of the grades above the lowest: "
                f"{listing(grades, 20)}",
            )
        middles = (classes[len(classes) // 2] for classes in scales if len(classes) > 1)
        referral = [*dict.fromkeys(referral or middles)] if runs else []

        def present(names: list[str]) -> list[str]:
            return [with_own_direction(n, runs) for n in dict.fromkeys(names) if n in found]

        usual = [name for name in (*SCORES, *OVERALL) if scales or name not in NEED_ORDER]
        by_grade = {
            grade: present([kind + AT_LEAST + grade for kind in OF_RANKING + OF_REFERRAL])
            for grade in (grades if len(grades) <= MAX_THRESHOLDS_SHOWN else referral)
        }
        return cls(present([*map(plain_metric, metrics), *usual]), by_grade, referral)

    def of_whole_sets(self) -> list[str]:
        return self._with(list(self.by_grade))

    def of_parts(self) -> list[str]:
        return self._with(self.referral)

    def at_a_glance(self, grade: str | None) -> list[str]:
        wanted = [kind + AT_LEAST + grade for kind in AT_A_GLANCE] if grade else ["auroc"]
        scores = self.of_parts()
        return [*dict.fromkeys(scores[:1] + [name for name in scores if name in wanted])]

    def _with(self, grades: list[str]) -> list[str]:
        at_thresholds = [name for grade in grades for name in self.by_grade[grade]]
        return [*dict.fromkeys(self.overall + at_thresholds)]
