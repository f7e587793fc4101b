"""PNG, JPEG, TIFF and their like, through Pillow."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin

from .pixels import MAX_PIXELS, Header, Scan, UnreadableError, reason_of, require_size, stretched

SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".pgm", ".ppm")
# Pillow would hand other formats, whatever the file is called, to outside programs.
FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
QUARTER_TURNS = (5, 6, 7, 8)
DEEP_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")
SAMPLE_FORMATS = {1: "unsigned", 2: "signed", 3: "floating-point"}
Tag = ExifTags.Base

# `require_size` refuses what it warns of.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def survey(path: Path) -> Header:
    with _opened(path) as image:
        colour = "grey" if Image.getmodebase(image.mode) == "L" else "colour"
        width, height = image.size
        # A PNG gives up its EXIF data only to a full decode, and a TIFF reports its upright size.
        if "exif" in image.info and image.getexif().get(Tag.Orientation) in QUARTER_TURNS:
            width, height = height, width
        shape = 1 if colour == "grey" else 3, height, width
        if image.mode.startswith(("I", "F")) or _deep_colour(image):
            depth = {"I": "32-bit or signed", "F": "floating-point"}.get(image.mode, "16-bit")
            return Header(shape, f"{image.format}, {depth} {colour}", deep=True, provisional=True)
        return Header(shape, f"{image.format}, 8-bit {colour}")


def read(path: Path) -> Scan:
    with _opened(path) as image:
        if layout := _deep_colour(image):
            return Scan(_upright(image)[..., :3].astype(np.uint16) << 8 | _low_bytes(path, layout))
        if not image.mode.startswith(("I", "F")):
            mode = "L" if Image.getmodebase(image.mode) == "L" and image.mode != "P" else "RGB"
            return Scan(_upright(image, mode))
        # Pillow inverts only the 8-bit files in which zero is white.
        inverted = getattr(image, "tag_v2", {}).get(Tag.PhotometricInterpretation) == 0
        pixels = _upright(image)
        top = 1 if image.mode == "F" else 2**16 - 1
        if not (pixels.min() >= 0 and pixels.max() <= top):
            return Scan(stretched(pixels.astype(np.float32)), inverted)
        return Scan(pixels if image.mode == "F" else pixels.astype(np.uint16), inverted)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
    try:
        # Given a name, Pillow maps a raw TIFF into memory, and scrambles it if it is rotated.
        with path.open("rb") as file, Image.open(file, formats=FORMATS) as image:
            require_size(image.height, image.width)
            if image.format == "TIFF":
                _require_plain_tiff(image)
            yield image
    except Image.UnidentifiedImageError as error:
        raise UnreadableError(_why_unidentified(path)) from error
    except Image.DecompressionBombError as error:
        raise UnreadableError(f"it exceeds the limit of {MAX_PIXELS:,} pixels") from error
    # Pillow's parsers fail on damaged files with errors of many types.
    except Exception as error:
        raise UnreadableError(reason_of(error)) from error


def _why_unidentified(path: Path) -> str:
    """Pillow does not tell a foreign format from a file that one of its parsers gave up on."""
    with path.open("rb") as file:
        if not (start := file.read(16)):
            return "it is empty"
        for name in FORMATS:
            parse, accepts = Image.OPEN[name]
            if accepts and accepts(start):
                file.seek(0)
                try:
                    parse(file, "")
                except Exception as error:
                    if name == "TIFF" and (samples := _tiff_samples(file, start)):
                        return (
                            f"it is a TIFF file with {samples}, which cannot be read: save it as "
                            "grey or RGB with 8 or 16 bits, or as grey with 32-bit floats"
                        )
                    return f"it is a damaged or unusual {name} file ({reason_of(error)})"
    return f"it is none of {', '.join(FORMATS)} and DICOM"


def _tiff_samples(file: BinaryIO, start: bytes) -> str | None:
    """What a pixel holds, unless the file is damaged or its compression is what is unknown."""
    with suppress(Exception):
        is_big_tiff = b"+" in start[2:4]
        tags = TiffImagePlugin.ImageFileDirectory_v2(start if is_big_tiff else start[:8])
        file.seek(tags.next)
        tags.load(file)
        has_pixels = Tag.StripOffsets in tags or Tag.TileOffsets in tags
        if has_pixels and tags.get(Tag.Compression, 1) in TiffImagePlugin.COMPRESSION_INFO:
            kind = SAMPLE_FORMATS.get(tags.get(Tag.SampleFormat, (1,))[0], "complex")
            count = tags.get(Tag.SamplesPerPixel, 1)
            return f"{tags[Tag.BitsPerSample][0]}-bit {kind} values, {count} for each pixel"
    return None


def _require_plain_tiff(image: ImageFile.ImageFile) -> None:
    tags, size = getattr(image, "tag_v2", {}), image.size
    bits = tags.get(Tag.BitsPerSample, ())
    if tags.get(Tag.PlanarConfiguration) == 2 and len(bits) > 1 and max(bits) > 8:
        raise UnreadableError("it stores 16-bit colours in separate planes: save it interleaved")
    if getattr(image, "is_animated", False):
        image.seek(1)
        # A smaller page is a thumbnail.
        if image.size == size:
            raise UnreadableError("it is a stack of images: save each as a file of its own")
        image.seek(0)


def _upright(image: Image.Image, mode: str | None = None) -> NDArray:
    ImageOps.exif_transpose(image, in_place=True)
    if mode and image.mode != mode:
        image = (image.convert("RGBA") if image.mode == "P" else image).convert(mode)
    return np.atleast_3d(np.asarray(image))


def _deep_colour(image: ImageFile.ImageFile) -> re.Match[str] | None:
    """How the samples lie in the file, if Pillow would keep only their high bytes."""
    return DEEP_COLOUR.search(str(image.tile[0].args)) if image.tile else None


def _low_bytes(path: Path, layout: re.Match[str]) -> NDArray:
    """Told the wrong byte order, Pillow keeps the other byte."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}[layout[2]]
    # Grey with alpha has no other order, but its four bytes can pass for RGBA.
    raw, wanted = (
        ("RGBA", [1, 1, 1]) if layout[1] == "LA" else (f"{layout[1]};16{other}", [0, 1, 2])
    )
    with _opened(path) as image:
        image.tile = [
            tile._replace(args=(raw, *tile.args[1:]) if isinstance(tile.args, tuple) else raw)
            for tile in image.tile
        ]
        return _upright(image)[..., wanted]
