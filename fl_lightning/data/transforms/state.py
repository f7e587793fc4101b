"""Copies of a transform without what it has drawn so far: to run, and to name a run by."""

import dis
import inspect
import random
import sys
from copy import deepcopy
from functools import cache
from typing import Any

import numpy as np
import torch

from fl_lightning._base.configurable import parameters_of
from fl_lightning._base.fingerprint import fingerprint
from fl_lightning._base.hashing import text_hash
from fl_lightning.errors import InputError, first_line

# What a call leaves in a transform, apart from all that MONAI's `randomize` assigns.
LEFT_BY_A_CALL = {
    "monai": {"R", "_do_transform", "_noise1", "_noise2", "_tracing", "affine", "tracing"},
    "kornia": {
        *("_params", "_output_image", "_lazy_matrix_args", "_sequence_matrices", "_range_versions"),
        *("_transform_matrix", "_transform_matrices", "input_dtype", "mask_dtype"),
        *("_transform_matrix_params", "_transform_matrix_params_snapshot"),
    },
}


def copy_of(transform: Any) -> tuple[Any, list[Any]]:
    """A deep copy, and every object in it."""
    copies: dict[int, Any] = {}
    try:
        return deepcopy(transform, copies), list(copies.values())
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"data.augmentation: {name_of(transform)} cannot be copied ({first_line(error)})"
        ) from error


def seed_generators(parts: list[Any], rng: np.random.Generator) -> None:
    """Those that the `parts` of a copy hold themselves, which the global seeds do not reach."""
    for part in parts:
        if is_monai(part, "Randomizable"):
            part.R = np.random.RandomState(_seed(rng))
        elif isinstance(part, np.random.Generator):
            part.bit_generator.state = type(part.bit_generator)(_seed(rng)).state
        elif isinstance(part, random.Random | np.random.RandomState):
            part.seed(_seed(rng))
        elif isinstance(part, torch.Generator):
            part.manual_seed(_seed(rng))


def settings_of(transform: Any) -> dict[str, Any]:
    """A hash that is the same before and after it is used, and the user's code within it."""
    bare, parts = copy_of(transform)
    seed_generators(parts, np.random.default_rng(0))
    for part in parts:
        for name in _drawn(part.__class__):
            getattr(part, "__dict__", {}).pop(name, None)
    found = fingerprint(bare)
    return {"hash": text_hash(found.whole + found.modes)[:16], "code": [*dict.fromkeys(found.code)]}


def is_monai(part: object, base: str) -> bool:
    """Without importing MONAI, which takes seconds."""
    return isinstance(part, getattr(sys.modules.get("monai.transforms"), base, ()))


def libraries_of(cls: type) -> set[str]:
    return {parent.__module__.partition(".")[0] for parent in cls.__mro__}


def name_of(transform: object) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**32))


@cache
def _drawn(cls: type) -> set[str]:
    libraries = libraries_of(cls) & LEFT_BY_A_CALL.keys()
    names = {name for library in libraries for name in LEFT_BY_A_CALL[library]}
    for parent in cls.__mro__ if "monai" in libraries else ():
        if inspect.isfunction(randomize := vars(parent).get("randomize")):
            steps = dis.get_instructions(randomize)
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return names and names - parameters_of(cls).keys()
