"""Signs that several images are of one patient, where no setting says so."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fl_lightning._base.spelling import id_key
from fl_lightning.data.split_names import WORD

PERSON = "patient|pat|pt|subject|subj|sub|participant|person|case"
GROUP_COLUMN = re.compile(
    rf"(\w+ )?(({PERSON}|lesion|slide|wsi|user|study|exam|animal) ?"
    r"(id|uid|instance uid|no|nr|num|number|code)|pid|mrn|empi)( anon)?"
    r"|(patient|subject|participant|person|case|slide|wsi)( name)?"
)
SIDES = "left|right|l|r|od|os|cc|mlo"
DATE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d")
LONG_ID = re.compile(r"(?=.*\d).{6,}")
RISK = "a patient's images can end up in training and in testing"
PARTS_TRIED = 6
# Fewer numbers than this more likely stand for classes, sites or batches than for patients.
MANY = 8
FEW_IMAGES = 10
SHARED = 0.1


@dataclass(frozen=True)
class _Guess:
    """A `group_pattern`. An unmarked id is a mere part of the name, with no word beside it."""

    pattern: str
    in_path: bool = False
    unmarked: bool = False
    long: bool = False


def may_hold_groups(column: str) -> bool:
    return _names_a_group(column) or column.lower().endswith("id")


def _names_a_group(column: str) -> bool:
    return bool(GROUP_COLUMN.fullmatch(" ".join(WORD.findall(column)).lower()))


def group_column_hints(columns: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for name, cells in columns.items():
        ids = [id_key(cell) for cell in cells if cell] if may_hold_groups(name) else []
        # Any other id may be that of a class or a site, of which there are few.
        fewest = 2 if _names_a_group(name) else max(MANY, len(ids) // FEW_IMAGES)
        if fewest <= len(set(ids)) < len(ids):
            yield (
                f"The table has a column {name!r}. Unless data.source.group_column names it, "
                + RISK
            )


def group_name_hints(paths: Sequence[str], kinds: Sequence[object]) -> list[str]:
    """`kinds` tell apart the images whose names may differ anyway: by class, site and split."""
    names = [path.rpartition("/")[2] for path in paths]
    kind_count = len(set(kinds))
    for guess in _guesses(max((path.count("/") for path in paths), default=0)):
        if pair := _pair(guess, paths if guess.in_path else names, kind_count):
            return [
                f"Names such as {pair[0]!r} and {pair[1]!r} look like one patient's. If so, set "
                f"data.source.group_pattern='{guess.pattern}', or {RISK}"
            ]
    return []


def _guesses(depth: int) -> Iterator[_Guess]:
    yield _Guess(rf"(?i)(?<![a-z])((?:{PERSON})[-_ ]?\d+)[^/]*/", in_path=True)
    yield _Guess(rf"(?i)(?<![a-z])((?:{PERSON})[-_ ]?\d+)[-_ a-z]")
    yield _Guess(r"(?i)^(.*?\d)(?:left|right|l|r|od|os)[-_ .]")
    yield _Guess(rf"(?i)^(.+?)[-_ .](?:{SIDES})(?![a-z])")
    yield _Guess(rf"(?i)^(?:{SIDES})[-_ ](.+)\.")
    for skipped in range(min(depth, PARTS_TRIED)):
        yield _Guess("^" + "[^/]+/" * skipped + "([^/]+)/", in_path=True, unmarked=True)
    yield _Guess(r"^(\D*\d[^-_]*)[-_]", unmarked=True)
    for skipped in range(1, PARTS_TRIED):
        yield _Guess("^" + "[^-_]+[-_]" * skipped + "([^-_]+)[-_]", unmarked=True, long=True)


def _pair(guess: _Guess, texts: Sequence[str], kind_count: int) -> list[str]:
    """Two images of one group, if the guess makes groups that look like patients."""
    members, search = defaultdict(set), re.compile(guess.pattern).search
    for text in texts:
        if found := search(text):
            members[found[1]].add(text)
    if guess.unmarked:
        members = defaultdict(set, {id_: members[id_] for id_ in members if _is_an_id(id_, guess)})
    shared = [group for group in members.values() if len(group) > 1]
    count, images = len(members), sum(map(len, shared))
    enough = max(MANY, kind_count + 1) if guess.unmarked else 2
    # Patients are many and have few images each. With classes and sites it is the reverse.
    are_patients = count >= enough and images / count <= 4 * count
    # Where a word marks the ids of most images, a single pair is no chance.
    is_the_rule = not guess.unmarked and 2 * count > len(texts)
    is_sure = is_the_rule or images >= SHARED * len(texts)
    return sorted(shared[0])[:2] if shared and are_patients and is_sure else []


def _is_an_id(text: str, guess: _Guess) -> bool:
    return not DATE.search(text) and (not guess.long or bool(LONG_ID.fullmatch(text)))
