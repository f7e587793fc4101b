"""From an image file to upright pixels of one shape.

`export` copies this package beside a model, so it imports nothing else of the project.
"""

from pathlib import Path

from numpy.typing import NDArray

from . import container, dicom, first_release, raster
from .pixels import Header, Preprocessing, Scan, Shape, UnreadableError, Window, conform, is_blank

__all__ = [
    "SUFFIXES",
    "Header",
    "Preprocessing",
    "Shape",
    "UnreadableError",
    "Window",
    "decode_file",
    "is_blank",
    "is_image",
    "read_file",
    "survey_file",
]

SUFFIXES = (*raster.SUFFIXES, *container.SUFFIXES)


def is_image(path: Path, as_first_release: bool = False) -> bool:
    """DICOM files often have no extension, or a dotted id for a name."""
    is_dicom = container.has_preamble if as_first_release else container.is_dicom
    return path.suffix.lower() in SUFFIXES or (path.name != "DICOMDIR" and is_dicom(path))


def survey_file(path: Path, window: Window | None, as_first_release: bool = False) -> Header:
    """Reads no pixels."""
    if container.is_dicom(path):
        return (first_release if as_first_release else dicom).survey(path, window)
    return raster.survey(path)


def read_file(path: Path, window: Window | None, as_first_release: bool = False) -> Scan:
    if container.is_dicom(path):
        return (first_release if as_first_release else dicom).read(path, window)
    return raster.read(path)


def decode_file(path: Path, preprocessing: Preprocessing) -> NDArray:
    scan = read_file(path, preprocessing.window, preprocessing.as_first_release)
    return conform(scan, preprocessing)
