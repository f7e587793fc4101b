"""What the three study commands' parsers have in common."""

import argparse
from typing import NoReturn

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
