"""The two kinds of failure that the command line reports in one line, without a traceback.

The `require` functions check settings in the same way in your own methods, heads and sources.
"""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher, get_close_matches

__all__ = [
    "InputError",
    "RunError",
    "require",
    "require_at_least",
    "require_positive",
    "require_share",
]

SEPARATOR = re.compile(r"[./](?=[a-z])")
ALIKE = 0.75


class InputError(ValueError):
    """A setting, file or folder cannot be used. The message names the cause.

    Examples:
        >>> from fl_lightning import FederatedTrainer, InputError
        >>> try:
        ...     FederatedTrainer(rounds=0)
        ... except InputError as error:
        ...     print(error)
        rounds must be at least 1, not 0
    """


class RunError(RuntimeError):
    """A run had to stop, for example because training diverged or a worker died.

    Every round that the run had saved is intact, so it can resume from the last one.

    Examples:
        >>> from fl_lightning import Client, FederatedData, FederatedTrainer, RunError
        >>> from fl_lightning.callbacks import ScaledUpdates
        >>> from fl_lightning.data import Phantom
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> trainer = FederatedTrainer(rounds=1, devices=1, callbacks=[ScaledUpdates(factor=1e20)])
        >>> trainer.fit(Client(), data)
        Traceback (most recent call last):
        fl_lightning.errors.RunError: training diverged in round 1: ...
    """


def require(condition: object, message: str) -> None:
    """Raise `InputError` with `message`, unless `condition` is true.

    Examples:
        >>> from fl_lightning.errors import require
        >>> clients = [0]
        >>> require(len(clients) > 1, "this method needs two clients")
        Traceback (most recent call last):
        fl_lightning.errors.InputError: this method needs two clients
    """
    if not condition:
        raise InputError(message)


def require_at_least(minimum: float, **settings: float | None) -> None:
    """Raise `InputError` for a setting below `minimum`, and name it. None is accepted.

    Examples:
        >>> from fl_lightning.errors import require_at_least
        >>> require_at_least(1, start=None, period=0)
        Traceback (most recent call last):
        fl_lightning.errors.InputError: period must be at least 1, not 0
    """
    for name, value in settings.items():
        require(
            value is None or value >= minimum, f"{name} must be at least {minimum}, not {value}"
        )


def require_positive(**settings: float | None) -> None:
    """Raise `InputError` for a setting that is not above 0, and name it. None is accepted.

    Examples:
        >>> from fl_lightning.errors import require_positive
        >>> require_positive(lr=0.1, temperature=0)
        Traceback (most recent call last):
        fl_lightning.errors.InputError: temperature must be above 0, not 0
    """
    for name, value in settings.items():
        require(value is None or value > 0, f"{name} must be above 0, not {value}")


def require_share(**settings: float | None) -> None:
    """Raise `InputError` for a setting outside [0, 1], and name it. None is accepted.

    Examples:
        >>> from fl_lightning.errors import require_share
        >>> require_share(fraction=20)
        Traceback (most recent call last):
        fl_lightning.errors.InputError: fraction must be from 0 to 1, not 20
    """
    for name, value in settings.items():
        require(value is None or 0 <= value <= 1, f"{name} must be from 0 to 1, not {value}")


def listing(items: Sequence[object], limit: int = 5, separator: str = ", ") -> str:
    """Join the first few items, so that a message stays readable however many there are."""
    shown = separator.join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} (and {len(items) - limit} more)"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A shared section, such as `trainer.`, makes no two names alike, so their ends must be."""
    close = get_close_matches(name, [one for one in known if _ends_alike(name, one)], 1, cutoff=0)
    return f" (did you mean {close[0]}?)" if close else ""


def _ends_alike(name: str, other: str) -> bool:
    ours, theirs = (SEPARATOR.split(one.casefold())[-1].lstrip("-") for one in (name, other))
    is_a_word_of_it = len(ours) > 3 and ours in theirs.split("_")
    return is_a_word_of_it or SequenceMatcher(None, ours, theirs).ratio() >= ALIKE


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
