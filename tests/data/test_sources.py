import hashlib
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import write_csawm, write_folders

from fl_lightning import FederatedData, InputError
from fl_lightning.data import (
    CIFAR10,
    CSAWM,
    IID,
    ImageFolder,
    MedMNIST,
    Natural,
    Phantom,
)
from fl_lightning.data.labels import rank_labels
from fl_lightning.data.module import prepare
from fl_lightning.data.sources import cifar10, medmnist


def pixels(source):
    return prepare(FederatedData(source, IID(1)), 0).cache.pixels


class RunsCode:
    def __reduce__(self):
        return Path("ran").touch, ()


@pytest.mark.parametrize(
    ("labels", "classes", "names", "ranks"),
    [
        (["8", "1", "2.0E+00", "2,0"], None, list("12345678"), [7, 0, 1, 1]),
        (["4", "0", "1"], None, list("01234"), [4, 0, 1]),
        (["10", "2", "1"], [1, 2, 10], ["1", "2", "10"], [2, 1, 0]),
        (["1.5", "-1", "0.5"], None, ["-1", "0.5", "1.5"], [2, 0, 1]),
        (["Mild ", "None", "NA"], ["none", "NA", "mild"], ["none", "NA", "mild"], [2, 0, 1]),
    ],
)
def test_labels_become_ranks(labels, classes, names, ranks):
    ranking = rank_labels(labels, classes)
    assert (ranking.classes, ranking.ordered) == (names, True)
    assert [ranking.ranks[label] for label in labels] == ranks


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (["a", "b"], ["a", "b", "A"], "twice"),
        (["1", "20240101"], None, "more than 1000 grades"),
    ],
)
def test_unclear_labels_are_refused(labels, classes, message):
    with pytest.raises(InputError, match=message):
        rank_labels(labels, classes)


@pytest.mark.parametrize(
    ("labels", "classes", "message"),
    [
        (["1", "2", "NA"], None, "the label 'NA' is a word among numbers"),
        (["a", "b", "3"], None, "the label '3' is a number among words"),
        (["a", "b", "c"], ["a", "b"], "the label 'c' is not in data.source.classes"),
    ],
)
def test_a_stray_label_is_no_class(labels, classes, message):
    ranking = rank_labels(labels, classes)
    assert list(ranking.ranks) == labels[:2]
    assert message in ranking.refused[labels[2]]


def test_phantom_is_seeded_and_imbalanced():
    one, again, other = (
        Phantom(train_size=500, test_size=5, seed=seed).read() for seed in (0, 0, 1)
    )
    assert np.array_equal(one.images, again.images)
    assert not np.array_equal(one.images, other.images)
    assert np.bincount(one.labels)[0] > 2 * np.bincount(one.labels)[4] > 0


def test_folders_keep_the_training_numbering_and_ignore_litter():
    write_folders("set", ["1", "2", "10"], count=1, splits=["Train"])
    write_folders("set", ["10"], count=1, splits=["test", "validation"])
    for litter in (".DS_Store", "Thumbs.db", "._x.png", ".ipynb_checkpoints/a.png"):
        Path("set/Train/1", litter).parent.mkdir(exist_ok=True)
        Path("set/Train/1", litter).write_text("not an image")
    catalog = ImageFolder("set").read()
    assert sorted(zip(catalog.splits, catalog.labels, strict=True)) == [
        ("test", 9),
        ("train", 0),
        ("train", 1),
        ("train", 9),
        ("val", 9),
    ]
    assert [note[:39] for note in catalog.notes] == ["No image has the grades 3, 4, 5, 6, 7 ("]


def test_folders_say_what_they_leave_out():
    write_folders("set", ["a", "b", "c"], splits=[""])
    Path("set/a/scan.nii").touch()
    catalog = ImageFolder("set").read()
    assert len(catalog.labels) == 18
    assert not catalog.ordered
    assert "a/scan.nii" in catalog.notes[0]


@pytest.mark.parametrize("images", ["images/preprocessed", "preprocessed"])
def test_csawm_with_the_authors_split_file(images):
    root = write_csawm("csawm", images=images)
    source = CSAWM(root, root / "splits.csv", "Fold_0_Alpha_0.9_P_0.8")
    data = prepare(FederatedData(source, Natural()), 0)
    assert data.classes == list("12345678")
    assert data.labels.tolist() == [*range(8)] * 4
    assert data.layout.owners.tolist() == [0, 1, 2] * 8 + [-1] * 8
    assert data.cache.shape == (1, 40, 32)


def test_csawm_names_an_image_that_is_listed_twice():
    with (write_csawm("csawm") / "labels/CSAW-M_test.csv").open("a") as file:
        file.write("\ntest_1.png;1;Left")
    assert CSAWM("csawm").read().problems == [
        "CSAW-M_test.csv row 10: 'test_1.png' is also in row 2"
    ]


@pytest.fixture
def cifar():
    """Two images per batch, in both official forms."""
    images = np.random.default_rng(0).integers(0, 256, (6, 2, 3, 32, 32), dtype=np.uint8)
    Path("py/cifar-10-batches-py").mkdir(parents=True)
    Path("bin").mkdir()
    for number, name in enumerate(cifar10.BATCHES):
        rows, labels = images[number].reshape(2, -1), [number, 9]
        batch = pickle.dumps({b"data": rows, b"labels": labels}, protocol=2)
        Path("py/cifar-10-batches-py", name).write_bytes(batch)
        Path("bin", f"{name}.bin").write_bytes(np.c_[np.uint8(labels), rows].tobytes())
    with tarfile.open("cifar.tar.gz", "w:gz") as archive:
        archive.add("py/cifar-10-batches-py", "cifar-10-batches-py")
    return images.reshape(12, 3, 32, 32).transpose(0, 2, 3, 1)


@pytest.mark.parametrize("path", ["py", "py/cifar-10-batches-py", "bin", "cifar.tar.gz"])
def test_cifar10_in_its_official_forms(cifar, path):
    catalog = CIFAR10(path).read()
    assert catalog.labels.tolist() == [0, 9, 1, 9, 2, 9, 3, 9, 4, 9, 5, 9]
    assert catalog.splits == ["train"] * 10 + ["test"] * 2
    assert np.array_equal(pixels(CIFAR10(path)), cifar)


def test_cifar10_is_fetched_and_checked(cifar, served, monkeypatch):
    folder, address = served
    monkeypatch.setattr(cifar10, "URL", f"{address}/cifar.tar.gz")
    with pytest.raises(InputError, match=r"fl-lightning partition.*login node"):
        CIFAR10("new").read()
    archive = Path("cifar.tar.gz").rename(folder / "cifar.tar.gz")
    with pytest.raises(InputError, match="checksum"):
        CIFAR10("new").read()
    assert not list(Path("new").glob("cifar*"))
    monkeypatch.setattr(cifar10, "MD5", hashlib.md5(archive.read_bytes()).hexdigest())
    assert np.array_equal(pixels(CIFAR10("new")), cifar)
    archive.unlink()
    assert len(CIFAR10("new").read().labels) == 12


def test_medmnist_is_fetched_and_passes_the_official_checksum(reference_data, served, monkeypatch):
    folder, address = served
    (folder / "retinamnist.npz").symlink_to(reference_data / "retinamnist.npz")
    monkeypatch.setattr(medmnist, "URL", address + "/{file}")
    data = prepare(FederatedData(MedMNIST("new")), 0)
    assert [len(data.rows(split)) for split in ("train", "val", "test")] == [1080, 120, 400]
    with np.load(folder / "retinamnist.npz") as official:
        assert np.array_equal(data.cache.pixels[data.rows("test")], official["test_images"])
        assert np.array_equal(data.labels[data.rows("test")], official["test_labels"][:, 0])


def test_pickled_code_is_refused_and_never_run(cifar):
    Path("py/cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(RunsCode()))
    np.savez("bad.npz", train_labels=np.array([RunsCode()]))
    for source in (CIFAR10("py"), MedMNIST("bad.npz")):
        with pytest.raises(InputError, match="is not a"):
            source.read()
    assert not Path("ran").exists()
