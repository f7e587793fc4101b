"""Grades images with the model in this folder, and prints a CSV table.

    python predict.py [--calibrated] IMAGE_OR_FOLDER...

With --calibrated, the probabilities are calibrated, and further columns say whom to refer.

It needs PyTorch, NumPy and Pillow, and pydicom for DICOM files.
"""

import csv
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from fl_lightning._base.calibration import Calibration
from fl_lightning.data.decoding import (
    Preprocessing,
    UnreadableError,
    decode_file,
    is_blank,
    is_image,
)

HERE = Path(__file__).parent


def predict(files: list[Path]) -> Iterator[tuple[Path, str, list[float]]]:
    """Each file with its predicted class, and the probabilities of all classes."""
    about = json.loads((HERE / "model.json").read_text(encoding="utf-8"))
    preprocessing = Preprocessing.restore(about["preprocessing"])
    model = torch.export.load(HERE / "model.pt2").module()
    for start in range(0, len(files), about["batch_size"]):
        batch = files[start : start + about["batch_size"]]
        pixels = np.stack([_decoded(file, preprocessing) for file in batch]).astype(np.float32)
        with torch.no_grad():
            images = torch.from_numpy(pixels).permute(0, 3, 1, 2) / preprocessing.white
            probabilities, ranks = model(images)
        classes = [about["classes"][rank] for rank in ranks]
        yield from zip(batch, classes, probabilities.tolist(), strict=True)


def main(arguments: list[str]) -> None:
    paths = [Path(argument) for argument in arguments if argument != "--calibrated"]
    if not (files := [file for path in paths for file in _images(path)]):
        sys.exit(__doc__)
    about = json.loads((HERE / "model.json").read_text(encoding="utf-8"))
    classes, calibration = about["classes"], None
    if "--calibrated" in arguments and not (
        calibration := Calibration.restore(about["calibration"])
    ):
        sys.exit("error: this model has no calibration")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    try:
        for number, (file, name, probabilities) in enumerate(predict(files)):
            cells = {f"p_{of}": [p] for of, p in zip(classes, probabilities, strict=True)}
            if calibration:
                cells = calibration.columns(np.array([probabilities]), classes)
            if not number:
                writer.writerow(["image", "prediction", *cells])
            numbers = (f"{cell:.8g}" for (cell,) in cells.values())
            writer.writerow([_inert(str(file)), _inert(name), *numbers])
    except UnreadableError as error:
        sys.exit(f"error: {error}")


def _images(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if "/." not in f"/{file.relative_to(path)}")
    return sorted(file for file in visible if file.is_file() and is_image(file))


def _decoded(file: Path, preprocessing: Preprocessing) -> np.ndarray:
    try:
        pixels = decode_file(file, preprocessing)
    except UnreadableError as error:
        raise UnreadableError(f"cannot read {file}: {error}") from error
    if is_blank(pixels, preprocessing.white):
        sys.stderr.write(f"warning: {file} is blank, of one colour throughout\n")
    return pixels


def _inert(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    is_number = text[1:].replace(".", "").isdecimal()
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) and not is_number else text


if __name__ == "__main__":
    main(sys.argv[1:])
