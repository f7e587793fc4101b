"""Small runs, and ways to look at them."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from method_cases import model_settings
from PIL import Image
from torch import nn

from fl_lightning import Client, FederatedData, FederatedTrainer
from fl_lightning.cli.commands import FederatedCLI
from fl_lightning.data import Augmentation, Catalog, Dirichlet, ImageTable, Natural, Phantom, Source
from fl_lightning.data.cache import open_cache
from fl_lightning.data.images import FileImages
from fl_lightning.data.survey import ImageSettings
from fl_lightning.models import Head, SmallNet
from fl_lightning.tracking.locating import Request

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
COMMAND = str(BIN / "fl-lightning")

# The same run as `fit()` below.
TINY = [
    "--data.source.train_size=150",
    "--data.source.test_size=30",
    "--data.source.side=12",
    "--data.partition=Dirichlet",
    "--data.partition.alpha=1",
    "--data.partition.num_clients=4",
    "--data.augmentation.horizontal_flip=0.5",
    "--data.augmentation.rotation=10",
    "--data.augmentation.brightness=0.2",
    "--data.batch_size=8",
    "--model.backbone.width=4",
    "--model.backbone.dropout=0.2",
    "--trainer.rounds=3",
    "--trainer.accelerator=cpu",
]


def tiny_data(**settings):
    defaults = {
        "source": Phantom(train_size=150, test_size=30, side=12),
        "partition": Dirichlet(1.0, num_clients=4),
        "augmentation": Augmentation(horizontal_flip=0.5, rotation=10, brightness=0.2),
        "batch_size": 8,
    }
    return FederatedData(**defaults | settings)


def tiny_model(**settings):
    return Client(**{"backbone": SmallNet(width=4, dropout=0.2)} | settings)


def begin_under(monkeypatch, revision):
    monkeypatch.setattr("fl_lightning.trainer.Request", partial(Request, revision=revision))


def fit(run_dir="run", model=None, data=None, seed=0, **settings):
    settings = {"rounds": 3, "devices": 1, "accelerator": "cpu"} | settings
    trainer = FederatedTrainer(run_dir=run_dir, **settings)
    model = model or tiny_model(**model_settings(trainer.callbacks))
    return trainer.fit(model, data or tiny_data(), seed)


def cli(*arguments):
    return FederatedCLI([str(argument) for argument in arguments])


def rows(run_dir="run"):
    return [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]


def timeless_rows(run_dir="run"):
    return [{key: row[key] for key in row if "seconds" not in key} for row in rows(run_dir)]


def results(run_dir="run"):
    return json.loads(Path(run_dir, "results.json").read_text())


def checkpoint(run_dir="run", name="last"):
    return torch.load(Path(run_dir, f"{name}.ckpt"), weights_only=True)


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def wandb_records(file, kind):
    command = [BIN / "wandb", "leet", "inspect", "--json", file]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return [record[kind] for record in map(json.loads, lines) if record["type"] == kind]


def as_first_stored(run_dir):
    """Take from a run all that the first release did not record."""
    later = ("objects", "inputs", "revision", "folder", "seal", "files", "probe", "images")
    later += ("calibration", "validation_outputs")
    record = json.loads(Path(run_dir, "run.json").read_text())
    record["code"] = {key: one for key, one in record["code"].items() if " " not in key}
    earlier = {key: value for key, value in record.items() if key not in later}
    Path(run_dir, "run.json").write_text(json.dumps(earlier))
    if (file := Path(run_dir, "results.json")).exists():
        file.write_text(json.dumps({k: v for k, v in results(run_dir).items() if k != "id"}))
    Path(run_dir, "start.ckpt").unlink(missing_ok=True)
    for file in Path(run_dir).rglob("*.ckpt"):
        content = torch.load(file, weights_only=True)
        file.unlink()
        torch.save({key: value for key, value in content.items() if key not in later}, file)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_run(one, other):
    assert results(one)["weights_sha256"] == results(other)["weights_sha256"]
    assert timeless_rows(one) == timeless_rows(other)
    assert results(one).get("personal") == results(other).get("personal")
    names = "predictions.csv" if results(one)["global_model"] else "personal/*.csv"
    ours, theirs = ([*map(table, sorted(Path(run).glob(names)))] for run in (one, other))
    assert ours == theirs != []


def write_image(path, value=None, size=(8, 8), channels=1):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = size if channels == 1 else (*size, channels)
    pixels = np.random.default_rng(list(path.name.encode())).integers(0, 256, shape)
    Image.fromarray(np.full(shape, pixels if value is None else value, np.uint8)).save(path)
    return path


def cached(*names, **settings):
    images = FileImages([Path(name) for name in names])
    return open_cache(images, Path("cache"), ImageSettings(**settings))


def write_hospitals(patients=12, sites=("Malmö", "Oslo", "Rome")):
    """Two knees a patient, whose brightness gives their grade away. Returns the source."""
    lines, rng = ["image,label,patient,site"], np.random.default_rng(0)
    for patient in range(patients * len(sites)):
        for side in "lr":
            grade = rng.integers(3)
            pixels = 40 + 60 * grade + rng.integers(0, 50, (8, 8))
            image = write_image(f"scans/{patient}{side}.png", pixels)
            lines.append(f"{image},{grade + 1},p{patient},{sites[patient // patients]}")
    Path("t.csv").write_text("\n".join(lines), encoding="utf-8")
    return ImageTable("t.csv", group_column="patient", client_column="site")


def write_secret_ward(images, classes, sites):
    """Every name in it says SECRET, so that a leak shows. Returns the source."""
    lines = ["image,label,site,patient"]
    for number in range(images):
        image = write_image(f"SECRET_ward/SECRET_scan{number}.png").name
        lines.append(
            f"{image},{number % classes},SECRET_site{number % sites},SECRET_patient{number}"
        )
    Path("SECRET_ward/SECRET.csv").write_text("\n".join(lines))
    return ImageTable("SECRET_ward/SECRET.csv", group_column="patient", client_column="site")


def write_folders(root, classes, count=6, splits=("train", "test")):
    for split in splits:
        for name in classes:
            for number in range(count):
                write_image(Path(root, split, name, f"{split}{name}{number}.png"))
    return Path(root)


def write_csawm(root, per_grade=3, size=(40, 32), images="images/preprocessed"):
    """The owners' layout, and a split file like the authors'."""
    root = Path(root)
    (root / "labels").mkdir(parents=True)
    for split, count in (("train", 8 * per_grade), ("test", 8)):
        lines = ["Filename;Label;Dicom_image_laterality"]
        for number in range(count):
            write_image(root / images / split / f"{split}_{number + 1}.png", size=size)
            lines.append(f"{split}_{number + 1}.png;{number % 8 + 1};Left")
        (root / "labels" / f"CSAW-M_{split}.csv").write_text("\n".join(lines))
    lines = [f"train_{number + 1}.png,{number % 8},{number % 3}" for number in range(8 * per_grade)]
    (root / "splits.csv").write_text(
        "\n".join(["Filename,Label,Fold_0_Alpha_0.9_P_0.8", *lines[::-1]])
    )
    return root


class Sites(Source):
    """Clients given as lists of labels. An image is noise, or else flat at its client's `level`."""

    def __init__(self, labels: list, num_classes: int = 3, levels: list | None = None, side=4):
        self.labels, self.num_classes, self.levels, self.side = labels, num_classes, levels, side

    def read(self):
        sites = [site for site, held in enumerate(self.labels) for _ in held]
        labels = [label for held in self.labels for label in held] + [0, 1]
        images = np.random.default_rng(0).integers(0, 256, (len(labels), self.side, self.side))
        if self.levels:
            images[:-2] = np.array(self.levels)[sites, None, None]
        return Catalog(
            images.astype(np.uint8),
            labels,
            range(self.num_classes),
            splits=["train"] * len(sites) + ["test"] * 2,
            sites=[*sites, "", ""],
        )


def sites(labels, batch_size=8, val_fraction=0.0, **settings):
    source = Sites(labels, **settings)
    return FederatedData(source, Natural(), batch_size=batch_size, val_fraction=val_fraction)


class OneWeight(Head):
    """The loss is (w − y)²/2 from w = 0, whatever the image: its gradient is w − mean y."""

    def build(self, num_features, num_classes):
        self.w = nn.Parameter(torch.zeros(()))
        self.num_classes = num_classes

    def forward(self, features):
        return self.w.expand(len(features), self.num_classes)

    def loss(self, logits, labels):
        return (logits[:, 0] - labels).square().mean() / 2


def one_weight(labels, *callbacks, lr=0.5, run_dir="run", val_fraction=0.0, **settings):
    """The last global w, to rounding. Each client's data is one batch; by default one round."""
    model = Client(nn.Identity(), OneWeight(), partial(torch.optim.SGD, lr=lr))
    data = sites(labels, batch_size=100, val_fraction=val_fraction, num_classes=9)
    fit(run_dir, model, data, callbacks=list(callbacks), **{"rounds": 1} | settings)
    return pytest.approx(checkpoint(run_dir)["state_dict"]["head.w"].item(), rel=1e-6)


@contextmanager
def started(*command, **variables):
    """A process that can import the tests' modules. Nothing that it started outlives the block."""
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | variables
    process = subprocess.Popen(
        [str(part) for part in command],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        for member in members(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.communicate()


def finish(*command, **variables):
    with started(*command, **variables) as process:
        output, errors = process.communicate(timeout=300)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def members(process):
    """The living processes of the session that `process` began."""
    found = []
    for candidate in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(candidate.pid) == process.pid and candidate.status() != "zombie":
                found.append(candidate)
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
