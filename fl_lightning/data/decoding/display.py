"""From a DICOM image's stored values to what a viewer shows."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .lookup import WORD, first_table, has_table, numbers, palette
from .pixels import Scan, UnreadableError, Window, is_blank, scaled, stretched

if TYPE_CHECKING:
    from pydicom import Dataset

FLOAT_PADDING = ("FloatPixelPadding", "DoubleFloatPixelPadding")


def shown(stored: NDArray, dataset: "Dataset", window: Window | None) -> Scan:
    """`window` replaces the file's own."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        table = palette(dataset)
        colours = scaled(table.look_up(stored, stored.dtype.kind == "i"), table.depth)
        return Scan(colours, padding=_padding(stored, dataset))
    if not is_grey(dataset):
        return Scan(scaled(stored, dataset.BitsStored))
    padding = _padding(stored, dataset)
    return Scan(_grey(stored, dataset, window, padding)[..., None], is_inverted(dataset), padding)


def is_grey(dataset: "Dataset") -> bool:
    return dataset.PhotometricInterpretation.startswith("MONOCHROME")


def is_inverted(dataset: "Dataset") -> bool:
    return (
        dataset.PhotometricInterpretation == "MONOCHROME1"
        or dataset.get("PresentationLUTShape") == "INVERSE"
    )


def has_window(dataset: "Dataset") -> bool:
    return bool(_own_window(dataset)) or has_table(dataset, "VOILUTSequence")


def _grey(
    stored: NDArray, dataset: "Dataset", window: Window | None, padding: NDArray | None
) -> NDArray:
    if stored.dtype.kind == "f":
        stored = np.where(np.isfinite(stored), stored, 0)
    values, signed = _in_modality_units(stored, dataset)
    content = ... if padding is None else ~padding
    if window or has_window(dataset):
        unit = _windowed(values, signed, dataset, window).astype(np.float32)
        # Its outline against the padding would hide that the window has missed the whole image.
        if padding is not None and is_blank(unit[content], 1) and not is_blank(values[content], 0):
            padding[:] = True
        return unit
    if stored.dtype.kind == "u" and stored.itemsize <= 2 and np.array_equal(values, stored):
        # Scanners that use fewer bits often claim all 16.
        bits = dataset.BitsStored
        return stored.astype(np.uint16) if bits == 16 else scaled(stored, bits)
    if stored.dtype.kind != "f":
        return stretched(values.astype(np.float32), padding)
    is_unit = ((values[content] >= 0) & (values[content] <= 1)).all()
    return values.clip(0, 1).astype(np.float32) if is_unit else stretched(values, padding)


def _in_modality_units(stored: NDArray, dataset: "Dataset") -> tuple[NDArray, bool]:
    """The values, and whether such a file can have negative ones."""
    signed = stored.dtype.kind != "u"
    if has_table(dataset, "ModalityLUTSequence"):
        return first_table(dataset, "ModalityLUTSequence").look_up(stored, signed), False
    slope = _first(dataset.get("RescaleSlope")) or 1
    intercept = _first(dataset.get("RescaleIntercept")) or 0
    return stored.astype(np.float64) * slope + intercept, signed or min(slope, intercept) < 0


def _windowed(values: NDArray, signed: bool, dataset: "Dataset", given: Window | None) -> NDArray:
    """By the formulas of DICOM PS3.3, C.11.2.1."""
    if not (window := given or _own_window(dataset)):
        table = first_table(dataset, "VOILUTSequence")
        return table.look_up(values, signed) / np.float32(2**table.depth - 1)
    centre, width = window
    function = "" if given else str(dataset.get("VOILUTFunction") or "").strip().upper()
    if function == "SIGMOID":
        return (1 + np.tanh(2 * (values - centre) / width)) / 2
    if function not in ("", "LINEAR", "LINEAR_EXACT"):
        raise UnreadableError(f"its window has the unknown function {function}: set data.window")
    if function != "LINEAR_EXACT" and width >= 1:
        centre, width = centre - 0.5, width - 1
    return ((values - centre) / width + 0.5).clip(0, 1) if width else values > centre


def _own_window(dataset: "Dataset") -> Window | None:
    centre, width = (_first(dataset.get(name)) for name in ("WindowCenter", "WindowWidth"))
    return (centre, width) if centre is not None and width and width > 0 else None


def _padding(stored: NDArray, dataset: "Dataset") -> NDArray | None:
    """The pixels that are no part of the image."""
    if stored.dtype.kind == "f":
        padding = ~np.isfinite(stored)
        named = (
            dataset.get(kind + end) for kind in FLOAT_PADDING for end in ("Value", "RangeLimit")
        )
        ends = [stored.dtype.type(end) for end in named if end is not None]
    else:
        padding = np.zeros(stored.shape, bool)
        ends = [
            _as_stored(end, stored, dataset.BitsStored)
            for name in ("PixelPaddingValue", "PixelPaddingRangeLimit")
            if name in dataset
            for end in numbers(dataset[name], dataset).tolist()
        ]
    if ends:
        padding |= (stored >= min(ends)) & (stored <= max(ends))
    return padding if padding.any() else None


def _as_stored(value: int, stored: NDArray, bits: int) -> int:
    """Files often write a signed value as unsigned, or the reverse."""
    if stored.dtype.kind == "u":
        return value % WORD
    if value >= WORD // 2:
        return value - WORD
    return value - 2**bits if 2 ** (bits - 1) <= value < 2**bits else value


def _first(values: Any) -> float | None:
    first = np.ravel(values)[:1].tolist()
    return None if first in ([], [None], [""]) else float(first[0])
