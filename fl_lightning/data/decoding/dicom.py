"""Single DICOM images as a viewer shows them."""

from pathlib import Path
from typing import TYPE_CHECKING

from . import container, display
from .pixels import Header, Scan, UnreadableError, Window

if TYPE_CHECKING:
    from pydicom import Dataset


def survey(path: Path, window: Window | None) -> Header:
    with container.opened(path, pixels=False) as dataset:
        _complete_layout(dataset)
        return header_of(dataset, dataset.BitsStored, bool(window) or display.has_window(dataset))


def read(path: Path, window: Window | None) -> Scan:
    with container.opened(path, pixels=True) as dataset:
        _complete_layout(dataset)
        _complete_syntax(dataset)
        return display.shown(container.stored_values(dataset), dataset, window)


def header_of(dataset: "Dataset", bits: int, has_window: bool) -> Header:
    is_grey = display.is_grey(dataset)
    kind = f"DICOM, {bits}-bit {'grey' if is_grey else 'colour'}"
    shape = 1 if is_grey else 3, dataset.Rows, dataset.Columns
    if is_grey and not has_window:
        return Header(shape, f"{kind} without a window", bits > 8, provisional=True)
    return Header(shape, kind, bits > 8)


def _complete_layout(dataset: "Dataset") -> None:
    """Old files, and those with floating-point pixels, leave out what goes without saying."""
    if not dataset.get("BitsAllocated"):
        raise UnreadableError("it does not say how many bits a pixel has")
    usual = {
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "RGB"
        if dataset.get("SamplesPerPixel") == 3
        else "MONOCHROME2",
        "PlanarConfiguration": 0,
        "PixelRepresentation": 0,
        "BitsStored": dataset.BitsAllocated,
        "NumberOfFrames": 1,
    }
    for name, value in usual.items():
        if not dataset.get(name):
            setattr(dataset, name, value)


def _complete_syntax(dataset: "Dataset") -> None:
    """A file that names none has its pixels in the byte order of its other elements."""
    from pydicom import uid

    if dataset.file_meta.get("TransferSyntaxUID"):
        return
    if "PixelData" in dataset and dataset["PixelData"].is_undefined_length:
        raise UnreadableError("its pixels are compressed, and it has no transfer syntax to say how")
    _, is_little_endian = dataset.original_encoding
    dataset.file_meta.TransferSyntaxUID = (
        uid.ExplicitVRLittleEndian if is_little_endian else uid.ExplicitVRBigEndian
    )
