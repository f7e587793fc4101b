"""What the three study commands' parsers have in common."""

import argparse
from collections.abc import Mapping
from typing import Any, NoReturn

from fl_lightning.errors import InputError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, epilog: str | None = None) -> None:
        super().__init__(
            f"fl-lightning {command}", description=description, epilog=epilog, allow_abbrev=False
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text}")
    return int(text)


def by_axis(terms: list[str], where: str) -> dict[str, list[str]]:
    """`AXIS=LABEL` terms, of which several for one axis are alternatives."""
    rule: dict[str, list[str]] = {}
    for term in terms:
        axis, equals, label = term.partition("=")
        if not equals:
            raise InputError(f"{where} takes AXIS=LABEL, such as seed=0, not {term}")
        rule.setdefault(axis, []).append(label)
    return rule


def as_terms(labels: Any, where: str) -> list[str]:
    """From Python's `{axis: label}` or `{axis: [labels]}`."""
    if not isinstance(labels, Mapping | None):
        raise InputError(f'{where} must be a dict such as {{"method": "FedAvg"}}, not {labels!r}')
    return [
        f"{axis}={label}"
        for axis, some in (labels or {}).items()
        for label in (some if isinstance(some, list | tuple | range) else [some])
    ]
