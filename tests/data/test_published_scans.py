"""Scans as scanners and archives really write them."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile
from dicom_files import dicom_of, item, write_big_endian, write_dicom
from PIL import Image
from pydicom import uid
from support import cached, results, tiny_data, tiny_model, write_folders, write_image

from fl_lightning import FederatedTrainer
from fl_lightning.data import IID, ImageFolder
from fl_lightning.data.decoding import Preprocessing, UnreadableError, decode_file
from fl_lightning.data.module import prepare
from fl_lightning.inference import standalone
from fl_lightning.tracking.locating import Request

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom", "ignore:Corrupt EXIF")

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
PIXELS, RAMP = [0, 512, 1024, 2048, 3072, 4095], [0, 32, 64, 128, 191, 255]
SIGNED = [value - 2048 for value in PIXELS]
WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}


def shown(name, width=6, **settings):
    return decode_file(Path(name), Preprocessing((1, 1, width), **settings)).ravel().tolist()


def ramp(top, dtype="<u2", count=4096):
    return np.linspace(0, top, count).round().astype(dtype)


def lut(entries, bits, first=0, count=4096, vr="OW"):
    data = entries.tolist() if vr == "US" else entries.tobytes()
    descriptor = "SS" if first < 0 else "US", [count, first, bits]
    return item(LUTDescriptor=descriptor, LUTData=(vr, data))


@pytest.mark.parametrize(
    ("values", "table", "tags"),
    [
        (PIXELS, lut(ramp(255), 8), {}),
        (PIXELS, lut(ramp(255), 8, vr="US"), {}),
        (PIXELS, lut(ramp(255, "u1"), 8), {}),
        (PIXELS, lut(ramp(255, "u1").view("<u2"), 8, vr="US"), {}),
        (PIXELS, lut(ramp(255) << 8, 8), {}),
        (PIXELS, lut(ramp(4095), 16), {}),
        (PIXELS, lut(ramp(255), 12), {}),
        (PIXELS, lut(ramp(4095), 8), {}),
        (PIXELS, lut(ramp(511), 9), {}),
        (PIXELS, lut(ramp(4095), 12), {"WindowCenter": None, "WindowWidth": 10}),
        (SIGNED, lut(ramp(4095), 12, -2048), {}),
        (SIGNED, lut(ramp(4095), 12, 65536 - 2048), {}),
        (PIXELS, lut(ramp(4095), 12, 65536 - 2048), {"RescaleIntercept": -2048}),
    ],
)
def test_voi_tables(values, table, tags):
    assert shown(write_dicom("a.dcm", values, VOILUTSequence=table, **tags)) == RAMP


def test_a_dim_table_stays_dim_and_a_short_one_is_refused():
    assert shown(write_dicom("a.dcm", PIXELS, VOILUTSequence=lut(ramp(1606), 12)))[-1] == 100
    with pytest.raises(UnreadableError, match="100 of 4,096 entries"):
        shown(write_dicom("a.dcm", PIXELS, VOILUTSequence=lut(ramp(255)[:100], 8)))


@pytest.mark.parametrize(
    ("entries", "bits"),
    [
        (ramp(255), 8),
        (ramp(255), 16),
        (ramp(255, "u1"), 8),
        (ramp(65535), 16),
        (ramp(65535, ">u2"), 16),
        (ramp(255, ">u2"), 8),
    ],
)
def test_palettes(entries, bits):
    tags = {}
    for colour, plane in {"Red": entries, "Green": entries[::-1], "Blue": entries}.items():
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = "US", [4096, 0, bits]
        tags[f"{colour}PaletteColorLookupTableData"] = "OW", plane.tobytes()
    dataset = dicom_of(PIXELS, "PALETTE COLOR", **tags)
    if entries.dtype.byteorder == ">":
        write_big_endian("a.dcm", dataset)
    else:
        dataset.save_as("a.dcm", enforce_file_format=True)
    red, green, _ = decode_file(Path("a.dcm"), Preprocessing((3, 1, 6)))[0].T
    assert red.tolist() == (255 - green).tolist() == RAMP


@pytest.mark.parametrize("first", [-32768, 32768])
@pytest.mark.parametrize("tags", [{}, {"WindowCenter": 32768, "WindowWidth": 65536}])
def test_a_modality_table_over_all_signed_values(first, tags):
    table = lut(ramp(65535, count=65536), 16, first, count=0)
    values = [-32768, -16384, 0, 16384, 32767]
    write_dicom("a.dcm", values, bits=16, ModalityLUTSequence=table, **tags)
    assert shown("a.dcm", 5) == [0, 64, 128, 191, 255]


def padded(value, limit=None):
    ends = {"PixelPaddingValue": value, "PixelPaddingRangeLimit": limit}
    return {name: ("SS" if end < 0 else "US", end) for name, end in ends.items() if end is not None}


CT = [-3024, -2500, -2000, 0, 500, 1000]
INVERTED = {"interpretation": "MONOCHROME1"}


@pytest.mark.parametrize(
    ("values", "tags", "expected"),
    [
        (CT, padded(-3024, -2000) | {"bits": 16}, [0, 0, 0, 0, 128, 255]),
        (CT, padded(65536 - 2000, 65536 - 3024) | {"bits": 16}, [0, 0, 0, 0, 128, 255]),
        (CT, padded(-2000, -3024) | INVERTED | {"bits": 16}, [0, 0, 0, 255, 128, 0]),
        (PIXELS, padded(4095) | WINDOW, [*RAMP[:-1], 0]),
        (PIXELS, padded(4095) | {"VOILUTSequence": lut(ramp(255), 8)}, [*RAMP[:-1], 0]),
        (PIXELS, padded(0) | WINDOW | INVERTED, [0, 223, 191, 127, 64, 0]),
        (PIXELS, padded(0, 512) | INVERTED, [0, 0, 191, 127, 64, 0]),
        ([0, 55], padded(0) | INVERTED | {"bits": 8}, [0, 200]),
        ([65535, 1024, 4095], padded(-1) | {"bits": 16}, [0, 64, 255]),
        ([65535, 1024, 4095], padded(65535) | INVERTED | {"bits": 16}, [0, 191, 0]),
    ],
)
def test_padding_is_black_and_sets_no_scale(values, tags, expected):
    assert shown(write_dicom("a.dcm", values, **tags), len(values)) == expected


def write_bare(name, dataset, implicit=True, little=True):
    del dataset.file_meta
    pydicom.dcmwrite(name, dataset, implicit_vr=implicit, little_endian=little)
    return name


def test_dicom_without_a_preamble_or_a_transfer_syntax():
    whole = Path(write_dicom("whole", PIXELS)).read_bytes()
    Path("no preamble").write_bytes(whole[128:])
    Path("no prefix").write_bytes(whole[132:])
    write_bare("implicit", dicom_of(PIXELS))
    write_bare("explicit", dicom_of(PIXELS), implicit=False)
    write_big_endian("big", big := dicom_of(PIXELS))
    write_bare("bare and big", big, implicit=False, little=False)
    unnamed = pydicom.dcmread("whole")
    del unnamed.file_meta.TransferSyntaxUID, unnamed.SamplesPerPixel
    unnamed.save_as("no syntax")
    deflated = dicom_of(PIXELS)
    deflated.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    deflated.save_as("deflated", enforce_file_format=True)
    Path("deflated").write_bytes(Path("deflated").read_bytes()[132:])
    names = sorted(file.name for file in Path().iterdir())
    Path("zeros").write_bytes(bytes(2000))
    Path("notes").write_text("DICM files of 2019\n" * 9)
    assert sorted(file.name for file in standalone._images(Path())) == names
    assert {name: shown(name) for name in names} == dict.fromkeys(names, RAMP)


@pytest.mark.parametrize("function", ["", None, "linear"])
def test_an_empty_window_function_is_linear(function):
    tags = WINDOW | {"VOILUTFunction": function}
    with pydicom.config.disable_value_validation():
        assert shown(write_dicom("a.dcm", PIXELS, bits=16, **tags)) == RAMP


@pytest.mark.parametrize(
    ("values", "tags", "expected"),
    [
        (np.float32([0, 0.2, 0.4]), {}, [0, 51, 102]),
        (np.float64([-5, np.nan, -3, 5]), {}, [0, 0, 51, 255]),
        (np.float32(PIXELS), WINDOW, RAMP),
        (np.float32([9e9, 2, 4, 12]), {"FloatPixelPaddingValue": 9e9}, [0, 0, 51, 255]),
    ],
)
def test_floating_point_dicom(values, tags, expected):
    dataset = dicom_of([0] * len(values), **tags)
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.BitsAllocated = 8 * values.itemsize
    setattr(dataset, "Double" * (values.itemsize == 8) + "FloatPixelData", values.tobytes())
    dataset.save_as("a.dcm", enforce_file_format=True)
    assert (cached("a.dcm").pixels.ravel() / 257).round().tolist() == expected


def test_what_is_refused_has_its_true_reason():
    tifffile.imwrite("double.tif", np.zeros((4, 4)))
    tifffile.imwrite("big.tif", np.zeros((4, 4), "i8"), bigtiff=True)
    tifffile.imwrite("rgb.tif", np.zeros((4, 4, 3), "f4"), photometric="rgb", byteorder=">")
    os.truncate(write_image("cut.png"), 14)
    os.truncate(write_image("cut.tif"), 12)
    Path("empty.jpg").touch()
    compressed = pydicom.dcmread(SAMPLES / "MR_small_RLE.dcm")
    syntax = compressed.file_meta.TransferSyntaxUID.encode()
    original = (SAMPLES / "MR_small_RLE.dcm").read_bytes()
    Path("private.dcm").write_bytes(original.replace(syntax, b"1.3" + syntax[3:]))
    Path("bare.dcm").write_bytes(original[144 + compressed.file_meta[2, 0].value :])
    reasons = {
        "double.tif": "TIFF file with 64-bit floating-point values, 1 for",
        "big.tif": "TIFF file with 64-bit signed values",
        "rgb.tif": "32-bit floating-point values, 3 for",
        "cut.png": "damaged or unusual PNG",
        "cut.tif": "damaged or unusual TIFF",
        "empty.jpg": "it is empty",
        "private.dcm": "no decoder knows its transfer syntax, 1.3.840",
        "bare.dcm": "compressed, and it has no transfer syntax",
        write_dicom("f.dcm", PIXELS, **WINDOW, VOILUTFunction="LOG"): "unknown function LOG",
    }
    faults = cached(*reasons).unreadable
    for position, reason in enumerate(reasons.values()):
        assert reason in faults[position]


def test_blank_images_are_found():
    drawing = np.zeros((8, 8, 4), np.uint8)
    drawing[2:5, 2:5, 3] = 255
    Image.fromarray(drawing).save("drawing.png")
    Image.new("RGB", (9, 9), (200, 0, 0)).save("red.png")
    missing = {"WindowCenter": -900, "WindowWidth": 100}
    cache = cached(
        "unreadable.png",
        write_image("fine.png"),
        write_dicom("dark.dcm", [0, 20]),
        "drawing.png",
        "red.png",
        write_dicom("white.dcm", PIXELS, **missing),
        write_dicom("padded.dcm", PIXELS, **missing, **padded(0)),
        write_dicom("sigmoid.dcm", PIXELS, **missing, VOILUTFunction="SIGMOID"),
        size=(8, 8),
    )
    assert cache.blank == [2, 3, 4, 5, 6]


@pytest.mark.usefixtures("without_figures")
def test_every_command_names_a_blank_image(capsys, monkeypatch):
    write_folders("set", "01")
    write_image("set/train/1/void.png", 0)
    data = tiny_data(source=ImageFolder("set"), partition=IID(2))
    trainer = FederatedTrainer(run_dir="run", rounds=1, devices=1, accelerator="cpu")
    monkeypatch.setattr("fl_lightning.tracking.partition.draw_contact_sheet", lambda *_: None)
    for command in (
        lambda: trainer.partition(data, 0, tiny_model()),
        lambda: trainer.fit(tiny_model(), data, 0),
        lambda: trainer.predict("set", "run"),
    ):
        command()
        said = " ".join(capsys.readouterr().out.split())
        assert "1 image is blank, of one colour throughout: train/1/void.png" in said
    standalone._decoded(Path("set/train/1/void.png"), Preprocessing((1, 8, 8)))
    assert "void.png is blank" in capsys.readouterr().err


@pytest.mark.usefixtures("without_figures")
def test_a_run_of_the_first_release_keeps_its_pixels_and_a_new_one_does_not_get_them(capsys):
    write_folders("set", "01")
    write_image("set/train/0/void.png", 0)
    table = write_dicom("set/train/0/0.dcm", PIXELS, VOILUTSequence=lut(ramp(255), 8))
    write_bare("set/train/1/bare", dicom_of(PIXELS))
    data = tiny_data(source=ImageFolder("set"), partition=IID(2), image_size=(1, 6))
    old, new = prepare(data, 0, revision=1), prepare(data, 0)
    assert len(new.labels) == len(old.labels) + 1
    for prepared, expected in ((old, [0, 0, 0, 0, 0, 16]), (new, RAMP)):
        row = prepared.catalog.names.index("train/0/0.dcm")
        assert (prepared.cache.pixels[row].ravel() / 257).round().tolist() == expected
    stored = json.loads(json.dumps(asdict(new.cache.preprocessing)))
    assert Preprocessing.restore(stored) == new.cache.preprocessing
    del stored["as_first_release"]
    assert Preprocessing.restore(stored) == replace(new.cache.preprocessing, as_first_release=True)

    data = tiny_data(source=ImageFolder("set"), partition=IID(2))
    for rounds, request in ((1, Request(revision=1)), (2, Request())):
        trainer = FederatedTrainer(run_dir="run", rounds=rounds, devices=1, accelerator="cpu")
        trainer._request = request
        trainer.fit(tiny_model(), data, 0)
    assert results()["rounds"] == 2
    trainer = FederatedTrainer(accelerator="cpu")
    trainer.test(ckpt_path="run")
    trainer.predict(table, "run")
    said = " ".join(capsys.readouterr().out.split())
    assert "not the data" not in said
    assert "shows these wrongly: 0.dcm" in said
