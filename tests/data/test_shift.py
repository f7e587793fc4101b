from collections import Counter

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from support import fit, table, tiny_data, write_hospitals

from fl_lightning import FederatedData, FederatedTrainer, InputError
from fl_lightning.callbacks import LocalOnly
from fl_lightning.data import IID, Natural, ScannerShift
from fl_lightning.data.module import prepare
from fl_lightning.data.scanning import scanned
from fl_lightning.data.shift import Scanner
from fl_lightning.tracking.contact_sheet import panels_of

CPU = torch.device("cpu")


def shifted(strength=1.0, seed=0, **settings):
    return prepare(tiny_data(shift=ScannerShift(strength), **settings), seed)


def images(samples, batch_size=None):
    return torch.cat([batch for batch, _ in samples.batches(batch_size)])


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 1), ("u2", 3)])
def test_the_formula(dtype, channels):
    white = np.iinfo(dtype).max
    pixels = np.random.default_rng(0).integers(0, white, (2, 9, 7, channels), dtype)
    scanners = [Scanner(0.6, 1.3, 1.0, 0), Scanner(1.5, 0.8, 0.3, 0)]
    found = scanned(torch.from_numpy(pixels), white, scanners, np.arange(2), 0)
    for image, (gamma, contrast, blur, _), own in zip(pixels, scanners, found, strict=True):
        toned = (contrast * ((image / white) ** gamma - 0.5) + 0.5).clip(0, 1)
        expected = gaussian_filter(toned, (blur, blur, 0), mode="nearest", truncate=3)
        assert own.numpy() == pytest.approx(expected, abs=1e-6)


def test_each_image_has_noise_of_its_own():
    grey, scanners = (
        torch.full((3, 64, 64, 1), 128, dtype=torch.uint8),
        [Scanner(1, 1, 0, 0.05)] * 3,
    )
    first, second, again = scanned(grey, 255, scanners, np.array([-5, 2**40 + 99, -5]), 0).flatten(
        1
    )
    assert first.std() == pytest.approx(0.05, rel=0.05)
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert torch.equal(first, again)


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_an_image_has_its_sites_scanner_and_the_same_bits_in_any_batch(split):
    data = shifted(2)
    rows, sites = data.rows(split), data.shifted
    whole = images(data.samples(split, CPU), 1000)
    assert torch.equal(whole, images(data.samples(split, CPU), 1))
    assert torch.equal(whole, images(shifted(2, on_device=True).samples(split, CPU), 7))
    scanners = [sites.scanners[int(name)] for name in data.sites(split)]
    expected = scanned(
        torch.tensor(data.cache.pixels[rows]), 255, scanners, data.cache.image_ids[rows], 0
    )
    assert torch.equal(whole, expected.permute(0, 3, 1, 2))
    assert len(set(scanners)) == 4
    if split != "test":
        assert data.sites(split) == [str(owner) for owner in data.layout.owners[rows]]
    if split == "train":
        assert torch.equal(whole, images(data.for_training(CPU, pooled=True).clients[0].train))


def test_strength_and_seeds():
    plain, none, some = prepare(tiny_data(), 0), shifted(0), shifted(0.5)
    read = images(plain.samples("test", CPU))
    changes = [
        float((images(data.samples("test", CPU)) - read).abs().mean())
        for data in (none, some, shifted(1))
    ]
    assert 0 == changes[0] < changes[1] < changes[2]
    assert plain.sha256 == none.sha256 != some.sha256
    assert none.sites("test") == some.sites("test") != shifted(seed=1).sites("test")
    fixed = prepare(tiny_data(shift=ScannerShift(0.5, seed=0)), 1)
    assert fixed.shifted.scanners == some.shifted.scanners != shifted(0.5, 1).shifted.scanners


def test_test_images_keep_their_site_or_are_dealt_by_group():
    source = write_hospitals()
    natural = shifted(source=source, partition=Natural())
    assert natural.sites("test") == [natural.catalog.sites[row] for row in natural.rows("test")]
    for partition in (Natural(), IID(2)):
        new = shifted(source=source, partition=partition, held_out_site="Oslo")
        assert set(new.sites("test")) == {"Oslo"}
        assert new.shifted.scanners[2] == natural.shifted.scanners[1]
    dealt = shifted(source=source, partition=IID(3), test_fraction=0.5)
    groups = [dealt.catalog.groups[row] for row in dealt.rows("test")]
    homes = set(zip(groups, dealt.sites("test"), strict=True))
    assert Counter(site for _, site in homes) == {"0": 6, "1": 6, "2": 6}


@pytest.mark.usefixtures("without_figures")
def test_a_run_scores_by_site_and_only_predict_takes_images_as_they_are(monkeypatch):
    source = write_hospitals()
    data = tiny_data(source=source, partition=IID(2), shift=ScannerShift(2))
    results = fit(data=data, rounds=1)
    stored = table("run/predictions.csv")
    assert set(results["test_by_site"]) == {row["client"] for row in stored} == {"0", "1"}
    trainer = FederatedTrainer(accelerator="cpu")
    seen = []
    monkeypatch.setattr(
        "fl_lightning.data.samples.scanned",
        lambda pixels, *rest: seen.append(len(pixels)) or scanned(pixels, *rest),
    )
    trainer.predict("t.csv", "run")
    assert seen == []
    assert set(trainer.test(ckpt_path="run")["by_site"]) == {"0", "1"}
    assert sum(seen) == len(stored)


@pytest.mark.usefixtures("without_figures")
def test_a_personal_model_is_scored_on_its_own_site():
    data = tiny_data(partition=IID(2), shift=ScannerShift())
    clients = fit(data=data, callbacks=[LocalOnly()], rounds=1)["personal"]["clients"]
    assert [list(own["test_by_site"]) for own in clients.values()] == [["0"], ["1"]]


def test_the_contact_sheet_shows_the_same_images_at_each_site():
    *_, rows = panels_of(shifted()).values()
    assert [name for name, _ in rows] == ["as read", "0", "1", "2", "3"]
    assert len({float(shown.sum()) for _, shown in rows}) == 5


def test_refusals():
    for strength in (-1, 6, float("nan")):
        with pytest.raises(InputError, match="strength must be from 0 to 5"):
            ScannerShift(strength)
    with pytest.raises(InputError, match="shift must be a ScannerShift"):
        FederatedData(shift=ScannerShift)
