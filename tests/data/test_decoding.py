import os
import shutil
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
from dicom_files import item, write_dicom
from PIL import Image
from pydicom.pixels import pixel_array
from support import cached, write_image

from fl_lightning import InputError
from fl_lightning.data import ImageFolder

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")


def shown(*names, **settings):
    """With values in [0, 1]."""
    cache = cached(*names, **settings)
    assert cache.unreadable == {}
    return (cache.pixels / cache.preprocessing.white).squeeze()


def deep(name, *values):
    Image.fromarray(np.array([values], np.uint16)).save(name)
    return name


def approx(values):
    return pytest.approx(np.array(values), abs=1e-5)


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
@pytest.mark.parametrize("stored", [[0, 255, 256, 4095, 65535], [0, 1024, 4095]])
def test_sixteen_bit_images_keep_their_order_and_contrast(name, stored):
    assert shown(deep(name, *stored)) == approx(np.divide(stored, stored[-1]))


def test_a_set_has_one_scale_unless_it_mixes_12_and_16_bits():
    files = [deep(f"{value}.png", value) for value in (200, 800, 3000)]
    assert shown(*files) == approx(np.divide([200, 800, 3000], 4095))
    files.append(deep("full.png", 40000))
    assert shown(*files)[2:] == approx([3000 / 4095, 40000 / 65535])
    assert shown(*files, bit_depth=16)[2:] == approx([3000 / 65535, 40000 / 65535])
    clipped = cached(*files, bit_depth=12)
    assert clipped.pixels.max() == 65535
    assert "1 of them have brighter pixels" in clipped.survey.notes(clipped.preprocessing)[-1]
    assert shown(files[2], write_image("bytes.png", 51, (1, 1))) == approx([3000 / 4095, 0.2])


@pytest.mark.parametrize("settings", [{}, {"compression": "zlib"}, {"byteorder": ">"}])
def test_sixteen_bit_colour_tiff(settings):
    stored = np.arange(24, dtype=np.uint16).reshape(2, 4, 3) * 170
    tifffile.imwrite("a.tif", stored, photometric="rgb", **settings)
    assert shown("a.tif") == approx(stored / 4095)


@pytest.mark.parametrize(
    ("colour_type", "samples", "expected"),
    [
        (2, [1, 300, 4095], [1, 300, 4095]),
        (6, [1, 300, 4095, 9], [1, 300, 4095]),
        (4, [3000, 9], [3000] * 3),
    ],
)
def test_sixteen_bit_colour_png(colour_type, samples, expected):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, colour_type, 0, 0, 0))
    row = chunk(b"IDAT", zlib.compress(b"\0" + np.array(samples, ">u2").tobytes()))
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + row + chunk(b"IEND", b""))
    assert shown("a.png") == approx(np.divide(expected, 4095))


@pytest.mark.parametrize(
    ("stored", "settings", "expected"),
    [
        (np.uint16([0, 1365, 4095]), {"photometric": "miniswhite"}, [1, 2 / 3, 0]),
        (np.uint8([0, 51, 255]), {"photometric": "miniswhite"}, [1, 0.8, 0]),
        (np.uint16([0, 1365, 4095]), {"byteorder": ">"}, [0, 1 / 3, 1]),
        (np.int16([-1000, 0, 3000]), {}, [0, 0.25, 1]),
        (np.float32([0.1, 0.2, 0.5]), {}, [0.1, 0.2, 0.5]),
        (np.float32([np.nan, 2, 4, 10]), {}, [0, 0, 0.25, 1]),
    ],
)
def test_other_grey_tiffs(stored, settings, expected):
    tifffile.imwrite("a.tif", stored[None], **settings)
    assert shown("a.tif") == approx(expected)


def test_modes_and_sizes_become_one_shape():
    red = Image.new("RGB", (6, 4), (255, 0, 0))
    red.convert("RGBA").save("rgba.png")
    red.convert("P").save("palette.png")
    red.convert("CMYK").resize((20, 9)).save("cmyk.tif")
    write_image("grey.png", 7, size=(30, 30))
    pixels = cached("rgba.png", "palette.png", "cmyk.tif", "grey.png").pixels
    assert pixels.shape == (4, 4, 6, 3)
    assert (pixels[:3] == (255, 0, 0)).all()
    assert (pixels[3] == 7).all()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("a.jpg", "u1"), ("a.png", "u1"), ("a.tif", "u1"), ("a.png", "u2"), ("a.tif", "u2")],
)
def test_exif_rotation_is_undone(name, dtype):
    lying = np.zeros((16, 32), dtype)
    lying[:, :16] = np.iinfo(dtype).max
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(lying).save(name, exif=exif)
    upright = shown(name)
    assert upright.shape == (32, 16)
    assert upright[:16].min() > 0.9 > 0.1 > upright[16:].max()


def test_what_cannot_be_read_says_why():
    for name in ("cut.png", "cut.jpg", "cut.tif"):
        os.truncate(write_image(name, size=(64, 64)), 900)
    tifffile.imwrite("stack.tif", np.zeros((5, 8, 8), np.uint8))
    tifffile.imwrite("planes.tif", np.zeros((3, 8, 8), "u2"), photometric="rgb", planarconfig=2)
    Path("text.png").write_text("no image")
    reasons = {
        "cut.png": "truncated",
        "cut.jpg": "truncated",
        "cut.tif": "truncated",
        "stack.tif": "a stack of images",
        "planes.tif": "separate planes",
        "text.png": "none of PNG",
        "gone.png": "No such file",
        SAMPLES / "MR_truncated.dcm": "less than expected",
        SAMPLES / "rtdose.dcm": "15 frames",
        SAMPLES / "rtplan.dcm": "without an image",
        SAMPLES / "JPGExtended.dcm": "pip install pylibjpeg-libjpeg",
    }
    faults = cached(*reasons).unreadable
    for position, reason in enumerate(reasons.values()):
        assert reason in faults[position]


WINDOW = {"WindowCenter": 1500.5, "WindowWidth": 1001}
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -500}
LUT = item(LUTDescriptor=[3, 10, 8])
LUT[0].add_new("LUTData", "US", [0, 51, 255])


@pytest.mark.parametrize(
    ("values", "tags", "expected"),
    [
        ([0, 1250, 1500, 4000], WINDOW, [0, 0.25, 0.5, 1]),
        ([0, 1250, 1500, 4000], WINDOW | {"interpretation": "MONOCHROME1"}, [1, 0.75, 0.5, 0]),
        ([0, 1250], WINDOW | {"PresentationLUTShape": "INVERSE"}, [1, 0.75]),
        (
            [0, 1250],
            WINDOW | {"interpretation": "MONOCHROME1", "PresentationLUTShape": "INVERSE"},
            [1, 0.75],
        ),
        ([0, 875, 2000], WINDOW | RESCALE, [0, 0.25, 1]),
        ([0, 1250], WINDOW | {"RescaleSlope": None, "RescaleIntercept": None}, [0, 0.25]),
        ([0, 1250], {"WindowCenter": [1500.5, 9], "WindowWidth": [1001, 9]}, [0, 0.25]),
        (
            [100, 150],
            {"WindowCenter": 100, "WindowWidth": 200, "VOILUTFunction": "SIGMOID"},
            [0.5, 0.731059],
        ),
        ([0, 11, 99], {"VOILUTSequence": LUT}, [0, 0.2, 1]),
        (
            [0, 875],
            {
                "SharedFunctionalGroupsSequence": item(
                    FrameVOILUTSequence=item(**WINDOW),
                    PixelValueTransformationSequence=item(**RESCALE),
                )
            },
            [0, 0.25],
        ),
        ([0, 1365], {"WindowCenter": 0, "WindowWidth": 0}, [0, 1 / 3]),
        ([0, 1365], {"interpretation": "MONOCHROME1"}, [1, 2 / 3]),
        ([0, 1365], {"interpretation": "MONOCHROME1", "bits": 16}, [1, 2 / 3]),
        ([-2000, -1000, 0, 1000], {"PixelPaddingValue": -2000}, [0, 0, 0.5, 1]),
    ],
)
def test_dicom_is_shown_as_a_viewer_shows_it(values, tags, expected):
    assert shown(write_dicom("a.dcm", values, **tags)) == approx(expected)


def test_a_sample_ct_in_the_users_window_and_an_mr_in_its_own():
    ct = SAMPLES / "CT_small.dcm"
    hounsfield = pixel_array(ct) - 1024.0
    assert shown(ct, window=(40.5, 401)) == approx(((hounsfield + 160) / 400).clip(0, 1))
    assert shown(ct) == approx((hounsfield - hounsfield.min()) / np.ptp(hounsfield))
    mr = SAMPLES / "MR_small.dcm"
    assert shown(mr) == approx(((pixel_array(mr) - 599.5) / 1599 + 0.5).clip(0, 1))


@pytest.mark.parametrize(
    ("plain", "others"),
    [
        (
            "MR_small",
            ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless", "padded"],
        ),
        ("SC_rgb_rle", ["16bit", "32bit"]),
    ],
)
def test_lossless_syntaxes_give_the_same_image(plain, others):
    first, *rest = shown(SAMPLES / f"{plain}.dcm", *(SAMPLES / f"{plain}_{n}.dcm" for n in others))
    assert first.std() > 0.1
    assert np.abs(np.array(rest) - first).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        ("SC_rgb_jpeg_gdcm", 0),
        ("SC_rgb_jpeg_dcmtk", 0.01),
        ("SC_rgb_gdcm_KY", 0.01),
        ("SC_rgb_jls_lossy_line", 0.01),
        ("SC_ybr_full_422_uncompressed", 0.01),
    ],
)
def test_colour_syntaxes_give_the_colour_bars(name, tolerance):
    bars, other = shown(SAMPLES / "SC_rgb_rle.dcm", SAMPLES / f"{name}.dcm")
    assert bars[5, 50].tolist() == [1, 0, 0]
    assert np.abs(other - bars).mean() <= tolerance


@pytest.mark.parametrize("name", ["693_J2KI", "JPEG2000", "image_dfl", "examples_palette"])
def test_other_samples_have_contrast(name):
    assert np.ptp(shown(SAMPLES / f"{name}.dcm")) > 0.9


def test_dicom_is_known_by_its_content_and_asks_for_its_extra(monkeypatch):
    for name in ("0/IM0001", "1/1.2.840.7", "1/DICOMDIR"):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SAMPLES / "MR_small.dcm", Path("set", name))
    catalog = ImageFolder("set").read()
    assert catalog.names == ["0/IM0001", "1/1.2.840.7"]
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(InputError, match=r"IM0001 is a DICOM.*fl-lightning\[dicom\]"):
        cached(*catalog.images)
