"""DICOM files as the first release read them, faults included, for the runs that it began.

Their checkpoints are tied to these very pixels, and to the files that were left out.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import container
from .dicom import header_of
from .display import is_grey, is_inverted
from .pixels import Header, Scan, UnreadableError, Window, reason_of, scaled, stretched

if TYPE_CHECKING:
    from pydicom import Dataset

ADVICE = "This run reads DICOM files as the first release did, and a new run reads more of them"


def survey(path: Path, window: Window | None) -> Header:
    with _opened(path, window, pixels=False) as dataset:
        has_window = _first(dataset.get("WindowWidth")) > 0 or bool(dataset.get("VOILUTSequence"))
        return header_of(dataset, dataset.BitsStored, has_window)


def read(path: Path, window: Window | None) -> Scan:
    with _opened(path, window, pixels=True) as dataset:
        from pydicom.pixels import apply_color_lut

        stored = container.stored_values(dataset)
        if dataset.PhotometricInterpretation == "PALETTE COLOR":
            colours = apply_color_lut(stored, dataset)[..., :3]
            return Scan(scaled(colours, 8 * colours.itemsize))
        if not is_grey(dataset):
            return Scan(scaled(stored, dataset.BitsStored))
        return Scan(_grey(stored, dataset)[..., None], is_inverted(dataset))


@contextmanager
def _opened(path: Path, window: Window | None, pixels: bool) -> Iterator["Dataset"]:
    with container.opened(path, pixels) as dataset:
        try:
            if not container.has_preamble(path):
                raise UnreadableError("it has no preamble")
            _settle_display(dataset, window)
            yield dataset
        except Exception as error:
            raise UnreadableError(f"{reason_of(error).rstrip('.')}. {ADVICE}") from error


def _settle_display(dataset: "Dataset", window: Window | None) -> None:
    for name in ("RescaleSlope", "RescaleIntercept"):
        if name in dataset and dataset.get(name) is None:
            delattr(dataset, name)
    if window:
        dataset.WindowCenter, dataset.WindowWidth = window
        dataset.VOILUTFunction = "LINEAR"
    if 0 < _first(dataset.get("WindowWidth")) < 1:
        dataset.VOILUTFunction = "LINEAR_EXACT"


def _grey(stored: NDArray, dataset: "Dataset") -> NDArray:
    from pydicom.pixels import apply_modality_lut, apply_voi, apply_windowing

    values = apply_modality_lut(stored, dataset)
    if _first(dataset.get("WindowWidth")) > 0:
        # pydicom maps the window onto a range of its own choice, whose ends these give away.
        with np.errstate(over="ignore"):
            black, white = apply_windowing(np.array([-1e30, 1e30]), dataset)
            return ((apply_windowing(values, dataset) - black) / (white - black)).astype(np.float32)
    if tables := dataset.get("VOILUTSequence"):
        shown = apply_voi(np.rint(values).astype(np.int32), dataset)
        return shown / np.float32(2 ** tables[0].LUTDescriptor[2] - 1)
    if stored.dtype.kind == "u" and stored.itemsize <= 2 and np.array_equal(values, stored):
        # Scanners that use fewer bits often claim all 16.
        bits = dataset.BitsStored
        return stored.astype(np.uint16) if bits == 16 else scaled(stored, bits)
    padding = dataset.get("PixelPaddingValue")
    return stretched(values.astype(np.float32), None if padding is None else stored == padding)


def _first(values: Any) -> float:
    return float(np.ravel(values or 0)[0])
