"""Taking each image's group, such as its patient, from its name."""

import re
from collections.abc import Sequence

from fl_lightning.errors import InputError, first_line, require

SETTING = "data.source.group_pattern"
NO_GROUP = f"{SETTING} finds no group"


def check_pattern(pattern: str | None) -> None:
    try:
        re.compile(pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(
            f"{SETTING} '{pattern}' is no regular expression: {first_line(error)}"
        ) from error


def spellings(pattern: str, *paths: Sequence[str]) -> list[Sequence[str]]:
    """The ways to name the images that `pattern` may be meant for, the likeliest first.

    A pattern without a slash must not take in a folder. With it, the two eyes of a patient would
    be two groups whenever they lie in the folders of two grades.
    """
    names = [[path.replace("\\", "/").rpartition("/")[2] for path in some] for some in paths]
    stems = [name.rpartition(".")[0] or name for name in names[-1]]
    return [*paths, *names, stems] if "/" in pattern else [*names, stems, *paths]


def groups_by(pattern: str, texts: Sequence[Sequence[str]], notes: list[str]) -> list[str]:
    """Each image's group, or "", from the first of the lists of `texts` that fits most images."""
    search = re.compile(pattern).search
    groups, used = [""] * len(texts[0]), texts[0]
    for some in texts:
        found = [_captured(search(text)) for text in some]
        if found.count("") < groups.count(""):
            groups, used = found, some
        if all(groups):
            break
    if not used:
        return []
    require(any(groups), f"{SETTING} '{pattern}' fits no name, such as {texts[-1][0]!r}")
    group, text = next(pair for pair in zip(groups, used, strict=True) if pair[0])
    count = len(set(groups) - {""})
    idle = ". No two images share one, so it keeps nothing together"
    notes.append(
        f"{SETTING} finds {count:,} group{'s' * (count != 1)}, such as {group!r} in {text!r}"
        + idle * (count == len(groups) - groups.count(""))
    )
    return groups


def _captured(found: re.Match[str] | None) -> str:
    return next(filter(None, found.groups() or [found[0]]), "") if found else ""
