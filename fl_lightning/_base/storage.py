"""Files of tensors and plain values, which load without running any code."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from fl_lightning._base.files import atomic_write
from fl_lightning._base.limits import require_unpacked_within
from fl_lightning.errors import InputError, first_line, require

PLAIN_TYPES = (type(None), bool, int, float, str, bytes, Tensor, nn.Parameter)


def save_tensors(content: Any, path: Path) -> None:
    with atomic_write(path) as file:
        _serialise(content, file)


def saving_tensors(content: Any, path: Path) -> Callable[[], None]:
    """A job that writes `content` as it is now, whatever becomes of it in the meantime."""
    _serialise(content, memory := BytesIO())

    def write() -> None:
        with atomic_write(path) as file:
            file.write(memory.getbuffer())

    return write


def _serialise(content: Any, file: BinaryIO) -> None:
    # The checksums show damage later on, and a script may have switched them off.
    was_on = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(content, file)
    finally:
        torch.serialization.set_crc32_options(was_on)


def require_intact(path: Path) -> None:
    """PyTorch writes checksums, but reads damaged numbers without looking at them."""
    require(path.is_file(), f"{path} is missing")
    try:
        with zipfile.ZipFile(path) as archive:
            require_unpacked_within(path, _most_unpacked(path))
            is_intact = archive.testzip() is None
    except InputError:
        raise
    # A damaged header can claim any compression, version or encoding.
    except Exception as error:
        raise InputError(f"{path} is damaged ({first_line(error)})") from error
    require(is_intact, f"{path} is damaged (its checksum fails)")


def load_tensors(path: Path, device: torch.device | str = "cpu") -> Any:
    # PyTorch compresses nothing. A file that is missing gets its error below.
    with suppress(OSError):
        require_unpacked_within(path, _most_unpacked(path))
    try:
        return torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and plain values"
        ) from error
    # A damaged file fails in the zip reader or the unpickler, with errors of many types.
    except Exception as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error


def _most_unpacked(path: Path) -> int:
    return max(2 * path.stat().st_size, 2**24)


def require_storable(value: Any, what: str) -> None:
    """Refuse now what would save without complaint, and then fail to load."""
    if type(value) in (dict, OrderedDict):
        require_storable([*value, *value.values()], what)
    elif type(value) in (list, tuple, set):
        for item in value:
            require_storable(item, what)
    elif type(value) not in PLAIN_TYPES:
        kind = f"{type(value).__module__}.{type(value).__name__}"
        raise InputError(f"{what} may hold only tensors and plain Python values, not {kind}")
