"""Running some of a test's cases only under `make test-all`."""

import pytest


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def thorough_but(usual, values):
    """`values` as cases, of which `make test` runs the `usual` ones."""
    assert set(usual) <= set(values)
    return [value if value in usual else thorough(*_as_tuple(value)) for value in values]


def _as_tuple(value):
    return value if isinstance(value, tuple) else (value,)
