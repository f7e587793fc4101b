"""The user's own torch Datasets as a source."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_same_run, cli, fit, results, write_folders
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision import datasets
from torchvision.transforms import v2

from fl_lightning import FederatedData, FederatedTrainer, InputError
from fl_lightning.cli.commands import ParsedFit
from fl_lightning.data import IID, Datasets, Natural
from fl_lightning.data.module import prepare

pytestmark = pytest.mark.usefixtures("without_figures")

PIXELS = np.random.default_rng(0).integers(0, 256, (30, 6, 8, 3), np.uint8)
LABELS = np.arange(30) % 3


class Scans(Dataset):
    def __init__(self, count: int = 30, transform=None, folder: Path = Path()):
        self.count, self.transform, self.where = count, transform, folder / "scans"

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = Image.fromarray(PIXELS[index])
        return self.transform(image) if self.transform else image, int(LABELS[index])


def planes(pixels):
    return torch.tensor(pixels).permute(2, 0, 1)


def prepared(source, partition=None, **settings):
    return prepare(FederatedData(source, partition or IID(2), **settings), 0)


FORMS = {
    "PIL": lambda pixels, label: (Image.fromarray(pixels).convert("RGBA"), int(label)),
    "uint8": lambda pixels, label: (planes(pixels), torch.tensor(label), "a path"),
    "float": lambda pixels, label: [planes(pixels) / 255, torch.tensor([float(label)])],
    "NumPy": lambda pixels, label: (pixels / 255, np.array([label])),
    "MONAI": lambda pixels, label: {"image": planes(pixels).numpy(), "label": label},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_items_of_every_form_give_the_same_data(form):
    data = prepared([*map(form, PIXELS, LABELS)])
    np.testing.assert_array_equal(data.cache.pixels, PIXELS, strict=True)
    assert data.labels.tolist() == LABELS.tolist()
    assert (data.classes, data.catalog.ordered) == (["0", "1", "2"], True)


def test_floats_keep_more_than_eight_bits_under_any_default_dtype():
    images = torch.rand(30, 5, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    torch.set_default_dtype(torch.float64)
    try:
        data = prepared(TensorDataset(images, torch.tensor(LABELS)))
        ((found, _),) = data.samples("train", torch.device("cpu")).batches(100)
    finally:
        torch.set_default_dtype(torch.float32)
    expected = images[data.rows("train"), None].float()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


class LateAndRandom(Scans):
    def __getitem__(self, index):
        return np.random.rand(6, 8, 3) if index == 29 else PIXELS[index], LABELS[index]


TO_TENSOR = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Scans(transform=v2.RandomRotation(90)), "changes from one reading to the next"),
        (LateAndRandom(), "train/29 changes"),
        (Scans(transform=v2.Compose([*TO_TENSOR, v2.Normalize([0.5], [0.5])])), "from -1 to"),
        ([(np.full((4, 4), np.nan), 0)], "from nan to nan"),
        ([(np.ones((4, 4), np.int64), 0)], "its pixels are int64"),
        ([(torch.ones(1, 4, 4, 4), 0)], r"the shape \(1, 4, 4, 4\)"),
        ([(PIXELS[0], torch.eye(3)[0])], "its label has 3 values"),
        ([{"img": PIXELS[0], "label": 0}], "its keys are img, label: set data.source.image_key"),
        (DataLoader(Scans()), "is a DataLoader"),
        (Subset(Scans(), []), "is empty"),
        ("os.getcwd", "is no Dataset or transform"),
    ],
)
def test_what_the_cache_cannot_stand_for_is_refused(dataset, message):
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            prepared(dataset)


def test_an_item_that_fails_is_a_problem():
    with pytest.raises(InputError, match="cannot read 'train/30': IndexError"):
        prepared(Scans(31))
    assert prepared(Scans(31), skip_bad=True).cache.count == 30


def test_a_changed_dataset_gets_neither_the_cache_nor_the_results_of_the_old_one():
    images = torch.tensor(PIXELS)
    data = FederatedData(TensorDataset(images, torch.tensor(LABELS)), IID(2))
    found = fit(data=data, rounds=1)
    assert fit(data=data, rounds=1) == found
    trainer = FederatedTrainer(accelerator="cpu")
    assert trainer.test(datamodule=data, ckpt_path="run")["amae"] == found["test"]["amae"]
    with pytest.raises(InputError, match="train was made in Python"):
        trainer.test(ckpt_path="run")
    images[29, 5, 7, 2] ^= 1
    np.testing.assert_array_equal(prepare(data, 0).cache.pixels, images)
    with pytest.raises(InputError, match="the images or their labels have changed"):
        fit(data=data, rounds=1)


def test_sites_are_clients_and_share_a_common_validation_set():
    whole = Scans()
    train = {"Rome": Subset(whole, range(6)), "Oslo": Subset(whole, range(6, 15))}
    source = Datasets(train, Subset(whole, range(15, 21)), [Subset(whole, range(21, 30))])
    data = prepared(source, Natural())
    assert data.layout.client_names == ["Oslo", "Rome"]
    assert data.class_counts("train").tolist() == [[3, 3, 3], [2, 2, 2]]
    assert data.class_counts("val").tolist() == [[1, 1, 1], [1, 1, 1]]
    np.testing.assert_array_equal(data.cache.pixels[data.rows("test")], PIXELS[21:])
    with pytest.raises(InputError, match="which have no site"):
        prepared(source, Natural(), val_fraction=0.5)
    with pytest.raises(InputError, match="or a Dataset for each site"):
        prepared(Datasets(whole, test=train), Natural())
    with pytest.raises(InputError, match="val has the sites Bern"):
        Datasets(train, {"Bern": whole})


def test_classes_name_the_numbers_or_order_them():
    named = Datasets(Scans(), classes=["none", "mild", "severe", "worst"]).read()
    assert (named.classes[1], named.labels.tolist()) == ("mild", LABELS.tolist())
    source = Datasets(Scans())
    source.classes = [2, 1, 0]
    assert source.read().labels.tolist() == (2 - LABELS).tolist()


def test_the_alphabetical_numbers_of_torchvisions_folders_are_not_taken_for_grades():
    grades = ["none", "mild", "severe"]
    write_folders("a", grades, count=1, splits=["train"])
    write_folders("b", ["none", "severe"], count=1, splits=["train"])
    a, b = datasets.ImageFolder("a/train"), datasets.ImageFolder("b/train")
    assert not Datasets(a).read().ordered
    both = Datasets(Subset(ConcatDataset([a, b]), [4, 3, 2, 1, 0]), classes=grades).read()
    assert (both.labels.tolist(), both.ordered) == ([2, 0, 2, 0, 1], True)
    a.target_transform = [1, 0, 2].__getitem__
    assert Datasets(a, classes=grades).read().labels.tolist() == [1, 0, 2]


def test_a_datasets_own_list_orders_its_classes_if_its_labels_are_positions_in_it():
    dataset = TensorDataset(torch.tensor(PIXELS), torch.tensor(LABELS))
    dataset.classes = ["none", "mild", "severe"]
    catalog = Datasets(dataset).read()
    assert (catalog.classes, catalog.ordered) == (dataset.classes, True)
    dataset.classes = ["1", "2", "3"]
    dataset.tensors[1].add_(1)
    assert Datasets(dataset).read().labels.tolist() == LABELS.tolist()


def halves(part: int) -> Dataset:
    return torch.utils.data.random_split(Scans(), [15, 15])[part]


@pytest.mark.thorough
def test_a_config_names_datasets_and_repeats_the_run(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    sites = {n: {"class_path": f"{__name__}.halves", "init_args": {"part": n}} for n in (0, 1)}
    grey = {"class_path": "torchvision.transforms.v2.Grayscale"}
    options = [
        *("--data.source=Datasets", f"--data.source.train={json.dumps(sites)}"),
        *(f"--data.source.test={__name__}.Scans", "--data.source.test.count=9"),
        *("--data.source.test.folder=a", f"--data.source.test.transform={json.dumps(grey)}"),
        *("--data.partition=Natural", "--trainer.rounds=1", "--trainer.devices=1"),
    ]
    cli("fit", *options, "--trainer.accelerator=cpu", "--trainer.run_dir=run")
    cli("fit", "--config=run/config.yaml", "--trainer.run_dir=again")
    assert_same_run("run", "again")
    scores = FederatedTrainer(accelerator="cpu").test(ckpt_path="run")
    assert scores["confusion_matrix"] == results()["test"]["confusion_matrix"]
    assert np.sum(scores["confusion_matrix"]) == 9
    assert not prepared(Datasets(sites)).cache.identical


def test_options_reach_a_datasets_arguments_as_their_annotations_say(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    options = [f"--data.source.train{part}" for part in (f"={__name__}.Scans", ".count=12")]
    _, _, data = ParsedFit(
        ["--data.source=Datasets", *options, "--data.source.train.folder=a"]
    ).parts
    assert len(data.source.read().labels) == 12
