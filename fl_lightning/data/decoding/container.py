"""Recognising and opening DICOM files, and unpacking their stored values, through pydicom."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from numpy.typing import NDArray

from .pixels import MAX_PIXELS, UnreadableError, reason_of, require_size

if TYPE_CHECKING:
    from pydicom import Dataset

SUFFIXES = (".dcm", ".dicom", ".ima")
EXTRA = "pip install 'fl-lightning[dicom]'"
# On damaged data GDCM's JPEG 2000 decoder can abort the process, and pyjpegls can hang.
DECODERS = ("pydicom", "pylibjpeg", "pillow", "gdcm", "pyjpegls")
FRAME_SETTINGS = ("PixelValueTransformationSequence", "FrameVOILUTSequence")
MAX_INFLATED_BYTES = 4 * MAX_PIXELS
PREAMBLE, PREFIX = 128, b"DICM"
IMAGE_GROUP = 0x0028
ELEMENTS_CHECKED = 3
LONG_VALUES = (b"OB", b"OW", b"SQ", b"UN", b"UT")


def is_dicom(path: Path) -> bool:
    start = _start(path)
    if start[PREAMBLE:].startswith(PREFIX):
        return True
    return any(_starts_with_elements(start.removeprefix(PREFIX), order) for order in "<>")


def has_preamble(path: Path) -> bool:
    return _start(path)[PREAMBLE:].startswith(PREFIX)


@contextmanager
def opened(path: Path, pixels: bool) -> Iterator["Dataset"]:
    """Whatever goes wrong in the block is the file's fault."""
    try:
        import pydicom
    except ImportError:
        raise ImportError(f"{path} is a DICOM file, and reading it needs: {EXTRA}") from None
    try:
        with _binary(path) as file:
            _require_no_bomb(file)
            file.seek(0)
            dataset = pydicom.dcmread(file, stop_before_pixels=not pixels, force=True)
        if "Rows" not in dataset:
            raise UnreadableError("it is a DICOM file without an image")
        if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
            raise UnreadableError(f"it holds {frames} frames: save each as a file of its own")
        require_size(dataset.Rows, dataset.Columns)
        _adopt_frame_settings(dataset)
        yield dataset
    # pydicom and its decoders fail on damaged files with errors of many types.
    except Exception as error:
        raise UnreadableError(reason_of(error)) from error


def stored_values(dataset: "Dataset") -> NDArray:
    from pydicom import uid
    from pydicom.pixels import get_decoder, pixel_array

    syntax = dataset.file_meta.TransferSyntaxUID
    if not syntax.is_transfer_syntax:
        raise UnreadableError(f"no decoder knows its transfer syntax, {syntax}")
    if not syntax.is_compressed:
        return pixel_array(dataset)
    usable = [name for name in DECODERS if name in get_decoder(syntax).available_plugins]
    if syntax == uid.JPEGExtended12Bit and dataset.BitsStored > 8 and "pylibjpeg" not in usable:
        raise UnreadableError("12-bit JPEG needs a decoder: pip install pylibjpeg-libjpeg")
    if not usable:
        raise UnreadableError(f"{syntax.name} needs a decoder: {EXTRA}")
    return pixel_array(dataset, decoding_plugin=usable[0])


def _start(path: Path) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            return file.read(1024)
    except OSError:
        return b""


def _starts_with_elements(start: bytes, order: str) -> bool:
    """Without a preamble, only a row of elements in ascending order gives a DICOM file away."""
    at, previous = 0, (-1, -1)
    for checked in range(ELEMENTS_CHECKED):
        if len(start) < at + 12:
            return False
        group, element, kind, length = struct.unpack_from(f"{order}HH2sH", start, at)
        if not previous < (group, element) or group > IMAGE_GROUP:
            return False
        if kind in LONG_VALUES:
            at += 4
        if kind in LONG_VALUES or not re.fullmatch(b"[A-Z]{2}", kind):
            (length,) = struct.unpack_from(f"{order}I", start, at + 4)
        # A sequence of undefined length cannot be stepped over.
        if checked and length == 2**32 - 1:
            return True
        at, previous = at + 8 + length, (group, element)
    return True


def _binary(path: Path) -> BinaryIO:
    """pydicom reads a file that lacks both preamble and prefix, but not one that lacks either."""
    if _start(path).startswith(PREFIX) and not has_preamble(path):
        return io.BytesIO(bytes(PREAMBLE) + path.read_bytes())
    return path.open("rb")


def _require_no_bomb(file: BinaryIO) -> None:
    """pydicom inflates a deflated file whole, before anything can be asked about its size."""
    from pydicom import filereader, uid

    filereader.read_preamble(file, force=True)
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while chunk := file.read(2**14):
        if (size := size + len(inflater.decompress(chunk))) > MAX_INFLATED_BYTES:
            raise UnreadableError(f"it unpacks beyond the limit of {MAX_INFLATED_BYTES:,} bytes")


def _adopt_frame_settings(dataset: "Dataset") -> None:
    """Enhanced objects keep the rescale and the window with their frame."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(groups) or []:
            for name in FRAME_SETTINGS:
                for settings in group.get(name) or []:
                    dataset.update(settings)
