"""Reading and dealing data as the first release did, for the runs that began under it.

That release took the classes of CIFAR-10 and of all MedMNIST sets for grades, and numbered the
latter's. It also never corrected the rounding of Dirichlet shares, and knew a DICOM file only by
its preamble.

The switch is no argument, since it must reach a shipped source or partition through a user's class
that extends or wraps it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning.data import decoding

_APPLIES = ContextVar("first_release", default=False)


def applies() -> bool:
    return _APPLIES.get()


def is_image(path: Path) -> bool:
    return decoding.is_image(path, applies())


@contextmanager
def applied_to(revision: int) -> Iterator[None]:
    token = _APPLIES.set(revision == FIRST_REVISION)
    try:
        yield
    finally:
        _APPLIES.reset(token)
