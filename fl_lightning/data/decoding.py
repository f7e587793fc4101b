"""From an image file or array to upright uint8 pixels of one shape."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from fl_lightning.errors import InputError

Shape = tuple[int, int, int]
"""Channels, height and width."""

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm")
# Pillow would hand other formats, whatever the file is called, to outside programs.
FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
SCANNER_DEPTHS = (8, 10, 12, 14, 16)
QUARTER_TURNS = (5, 6, 7, 8)

# Pillow still refuses images of twice the size that it would warn about.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def shape_of_file(path: Path) -> Shape:
    with _opened(path) as image:
        width, height = image.size
        # A PNG gives up its EXIF data only to a full decode, and a TIFF reports its upright size.
        if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS:
            width, height = height, width
        return 1 if Image.getmodebase(image.mode) == "L" else 3, height, width


def decode_file(path: Path, shape: Shape) -> NDArray:
    with _opened(path) as image:
        return _conform(_to_8_bits(ImageOps.exif_transpose(image)), shape)


def decode_array(pixels: NDArray, shape: Shape) -> NDArray:
    channels, height, width = shape
    if pixels.shape == (height, width, channels):
        return pixels
    return _conform(Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels), shape)


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a name, Pillow maps a raw TIFF into memory, and scrambles it if it is rotated.
        with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
            yield image
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path} is in none of the formats {', '.join(FORMATS)}") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: {error}") from error


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a deep grey image, which Pillow's own conversion would clip at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    black, white = float(pixels.min()), float(pixels.max())
    if image.mode != "F" and black >= 0 and white < 2**16:
        # Scanners often put 10 to 14 bits in a 16-bit file, and the file does not say so.
        black, white = 0, next(2**depth - 1 for depth in SCANNER_DEPTHS if white < 2**depth)
    scaled = (pixels - black) * (255 / ((white - black) or 1))
    return Image.fromarray(scaled.round().astype(np.uint8))


def _conform(image: Image.Image, shape: Shape) -> NDArray:
    channels, height, width = shape
    if image.mode == "P":
        image = image.convert("RGBA")
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, channels)
