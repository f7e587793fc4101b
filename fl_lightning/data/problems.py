"""Refusing data that has problems, with all of them at once."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fl_lightning._base.spelling import in_natural_order
from fl_lightning.errors import InputError

SHOWN = 20
KINDS_SHOWN, OF_EACH_KIND = 8, 3
PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\d+|(?<=could be any of).*""")
REMEDY = "Correct them, or leave those images out with data.skip_bad=true"


def unreadable(place: str, name: str, fault: str) -> str:
    """`place` is where a table lists the image, if one does."""
    return f"{place}: " * bool(place) + f"cannot read {name!r}: {fault}"


def counted(problems: Sequence[str]) -> str:
    return f"{len(problems):,} problem{'s' * (len(problems) != 1)}"


def summarised(problems: Sequence[str]) -> list[str]:
    """All of a few problems. Of many, the first of each kind, so that none hides behind another."""
    if len(problems := in_natural_order(problems)) <= SHOWN:
        return problems
    by_kind = defaultdict(list)
    for problem in problems:
        by_kind[PARTICULARS.sub("", problem.partition(": ")[2] or problem)].append(problem)
    kinds, lines = sorted(by_kind.values(), key=len, reverse=True), []
    for kind in kinds[:KINDS_SHOWN]:
        more = len(kind) - OF_EACH_KIND
        lines += kind[:OF_EACH_KIND] + [f"and {more:,} more like that"] * (more > 0)
    others = sum(map(len, kinds[KINDS_SHOWN:]))
    return lines + [f"and {others:,} of other kinds"] * (others > 0)


def in_brief(problems: Sequence[str]) -> str:
    return f"{counted(problems)}: {'; '.join(summarised(problems))}"


class ProblemsError(InputError):
    """Its message has only a summary of them."""

    problems: Sequence[str] = ()


def require_despite(problems: Sequence[str], condition: object, message: str) -> None:
    """As `require`, where the problems may be the cause."""
    if not condition:
        error = ProblemsError(message)
        error.problems = problems
        raise error


def refuse(problems: Sequence[str]) -> None:
    whole_list = "`fl-lightning partition` lists them all in problems.txt. " * (
        len(problems) > SHOWN
    )
    require_despite(
        problems,
        not problems,
        f"the data has {in_brief(problems)}. {whole_list}{REMEDY}",
    )
