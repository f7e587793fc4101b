"""NumPy's numbers as Python's own, so that a setting acts as its config will say."""

from typing import Any

import numpy as np


def plain(value: Any) -> Any:
    """Also within lists and tuples. `np.float32(0.1)` becomes the 0.1 that it prints as."""
    if type(value) in (list, tuple):
        items = [plain(item) for item in value]
        is_same = all(new is old for new, old in zip(items, value, strict=True))
        return value if is_same else type(value)(items)
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value
