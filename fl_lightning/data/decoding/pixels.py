"""Bringing pixels of any size and depth to those that a model takes."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Shape = tuple[int, int, int]
"""Channels, height and width."""
Window = tuple[float, float]
"""Centre and width."""

MAX_PIXELS = 100_000_000
SCANNER_DEPTHS = (8, 10, 12, 14, 16)
LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)


class UnreadableError(ValueError):
    """One file cannot be used. The message does not name it."""


@dataclass(frozen=True)
class Preprocessing:
    """All that decides an image's pixels, besides its file.

    Attributes:
        bits: 8 or 16, for the result.
        bit_depths: A 16-bit file is scaled by the first of these that holds its brightest pixel.
        window: Replaces the windows of DICOM files.
        as_first_release: DICOM files are read as they were for the runs of that release.
    """

    shape: Shape
    bits: int = 8
    bit_depths: tuple[int, ...] = SCANNER_DEPTHS
    window: Window | None = None
    as_first_release: bool = False

    @classmethod
    def restore(cls, stored: dict[str, Any]) -> Self:
        window = stored["window"] and tuple(stored["window"])
        shape, depths = tuple(stored["shape"]), tuple(stored["bit_depths"])
        return cls(shape, stored["bits"], depths, window, stored.get("as_first_release", True))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"uint{self.bits}")

    @property
    def white(self) -> int:
        return 2**self.bits - 1


class Header(NamedTuple):
    """What an image is like.

    Attributes:
        kind: For people.
        used_bits: Only if the file does not state its range.
        provisional: Only the pixels can tell `deep` and `used_bits`, and they are yet to be read.
    """

    shape: Shape
    kind: str
    deep: bool = False
    used_bits: int | None = None
    provisional: bool = False


class Scan(NamedTuple):
    """Pixels in height, width and channel order: uint8, floats in [0, 1], or unscaled uint16.

    Attributes:
        padding: By height and width, the pixels that end up black, whatever they hold.
    """

    pixels: NDArray
    inverted: bool = False
    padding: NDArray | None = None

    @property
    def brightest(self) -> int:
        content = self.pixels if self.padding is None else self.pixels[~self.padding]
        return int(content.max(initial=0))

    def header(self, kind: str) -> Header:
        height, width, channels = self.pixels.shape
        unscaled = self.pixels.dtype == np.uint16
        used_bits = self.brightest.bit_length() if unscaled else None
        return Header((channels, height, width), kind, self.pixels.dtype != np.uint8, used_bits)


def reason_of(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error)
    return " ".join(text.split()) or type(error).__name__


def require_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise UnreadableError(f"it is {height}x{width}, and the limit is {MAX_PIXELS:,} pixels")


def is_blank(pixels: NDArray, white: float) -> bool:
    """Whether all pixels have one colour, to within half a step of 8 bits."""
    planes = np.moveaxis(pixels, 2, 0) if pixels.ndim == 3 else [pixels]
    return not pixels.size or all(np.ptp(plane) <= white / 510 for plane in planes)


def scaled(stored: NDArray, bits: int) -> NDArray:
    return stored.astype(np.uint8) if bits == 8 else (stored / (2**bits - 1)).astype(np.float32)


def stretched(values: NDArray, background: NDArray | None = None) -> NDArray:
    """From the darkest to the brightest pixel, leaving out the background and what is no number."""
    counted = np.isfinite(values) if background is None else np.isfinite(values) & ~background
    if not counted.any():
        return np.zeros(values.shape, np.float32)
    black, white = float(values[counted].min()), float(values[counted].max())
    return np.where(counted, (values - black) / ((white - black) or 1), 0).astype(np.float32)


def conform(scan: Scan, preprocessing: Preprocessing) -> NDArray:
    channels, height, width = preprocessing.shape
    pixels = scan.pixels
    if pixels.dtype == np.uint8:
        pixels = _padded(pixels, scan, 255)
        pixels = _conform_bytes(~pixels if scan.inverted else pixels, preprocessing.shape)
        return pixels if preprocessing.bits == 8 else pixels.astype(np.uint16) * 257
    if pixels.dtype == np.uint16:
        whites, brightest = [2**depth - 1 for depth in preprocessing.bit_depths], scan.brightest
        white = next((white for white in whites if white >= brightest), whites[-1])
        pixels = np.minimum(pixels, white) / np.float32(white)
    pixels = _padded(pixels, scan, 1)
    if pixels.shape[2] > channels:
        pixels = (pixels * LUMA).sum(2, keepdims=True)
    planes = [
        _resized(Image.fromarray(plane), height, width)
        for plane in np.moveaxis(pixels.astype(np.float32, copy=False), 2, 0)
    ]
    unit = np.broadcast_to(np.stack(planes, 2), (height, width, channels)).clip(0, 1)
    unit = 1 - unit if scan.inverted else unit
    return (unit * preprocessing.white).round().astype(preprocessing.dtype)


def _padded(pixels: NDArray, scan: Scan, white: int) -> NDArray:
    if scan.padding is None:
        return pixels
    return np.where(scan.padding[..., None], pixels.dtype.type(white * scan.inverted), pixels)


def _conform_bytes(pixels: NDArray, shape: Shape) -> NDArray:
    channels, height, width = shape
    if pixels.shape == (height, width, channels):
        return pixels
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    image = image.convert("L" if channels == 1 else "RGB")
    return _resized(image, height, width).reshape(height, width, channels)


def _resized(image: Image.Image, height: int, width: int) -> NDArray:
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
