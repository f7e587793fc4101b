"""A frozen backbone runs once, and nothing but rounding tells that it does."""

import os
import shutil
import time
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from hub_models import save_timm, save_transformer
from lightning.pytorch import LightningModule
from method_cases import METHODS, made, model_settings
from support import assert_same_run, fit, rows, tiny_data
from torch import nn

from fl_lightning import Client
from fl_lightning.data import IID, Augmentation, Phantom, ScannerShift
from fl_lightning.data.module import prepare
from fl_lightning.data.signatures import Index, signatures
from fl_lightning.federation import keeping
from fl_lightning.federation.round import FederatedRound
from fl_lightning.hooks import Callback, GlobalCopy
from fl_lightning.models import CrossEntropy, Timm, Transformers
from fl_lightning.models.network import Network
from fl_lightning.runtime.switches import attribute_set

pytestmark = pytest.mark.usefixtures("without_figures")
thorough = pytest.mark.thorough
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def several_files(monkeypatch):
    monkeypatch.setattr(keeping, "MOST_IN_A_BATCH", 8)
    monkeypatch.setattr(keeping, "IMAGES_IN_A_FILE", 16)


@pytest.fixture
def in_rounds(monkeypatch):
    """For each round, how many images have gone through a backbone in this process."""
    counts, run_round, run_backbone = [], FederatedRound.run, Network._through_backbone

    def counted_backbone(model, images):
        Network.images_passed += len(images)
        return run_backbone(model, images)

    def counted_round(*arguments):
        Network.images_passed = 0
        run_round(*arguments)
        counts.append(Network.images_passed)

    monkeypatch.setattr(Network, "images_passed", 0, raising=False)
    monkeypatch.setattr(Network, "_through_backbone", counted_backbone)
    monkeypatch.setattr(FederatedRound, "run", counted_round)
    return counts


def backbone(*more, seed=0):
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 4, 3, 2), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.Flatten()
    return nn.Sequential(*layers, *more)


def probe(net=None, **settings):
    return Client(backbone() if net is None else net, **{"freeze": ["backbone."]} | settings)


def data(**settings):
    own = {"source": Phantom(train_size=60, test_size=10, side=8), "partition": IID(2)}
    return tiny_data(**own | {"augmentation": Augmentation(), "cache_dir": "cache"} | settings)


def run(name="run", model=None, images=None, **settings):
    return fit(name, model or probe(), images or data(), **{"rounds": 2} | settings)


def stores():
    return sorted(Path("cache").glob("*.features"))


def losses(name):
    return [value for row in rows(name) for key, value in row.items() if key.endswith("loss")]


def test_no_round_runs_the_backbone_and_the_run_learns_the_same(in_rounds, capsys):
    run("kept", probe(projection_size=4))
    assert in_rounds == [0, 0]
    assert "Keeping the frozen backbone's features of 60 images (60 new)" in capsys.readouterr().out
    run("plain", probe(projection_size=4), data(keep_features=False))
    assert in_rounds[2:] == [60, 60]
    assert "frozen backbone" not in capsys.readouterr().out
    assert losses("kept") == pytest.approx(losses("plain"), rel=1e-5)


def test_other_runs_share_the_features_and_the_test_images_are_not_among_them(capsys):
    run(rounds=1)
    (store,) = stores()
    stored = b"".join(file.read_bytes() for file in store.iterdir())
    for split in ("train", "test"):
        ((images, _),) = prepare(data(), 0).samples(split, CPU).batches(100)
        assert {one.tobytes() in stored for one in signatures(images)} == {split == "train"}
    other = data(partition=IID(3), batch_size=5)
    run("other", probe(head=CrossEntropy()), other, rounds=1, seed=1, callbacks=made("FedProx"))
    assert "(0 new)" in capsys.readouterr().out
    assert stores() == [store]


def test_the_state_of_the_store_changes_no_bit(capsys):
    run("cold")
    (store,) = stores()
    whole = {file: file.read_bytes() for file in store.iterdir()}
    first, second, third, _ = sorted(whole)
    first.unlink()
    second.write_bytes(whole[second][:100])
    third.write_bytes(whole[third][:-1] + bytes([whole[third][-1] ^ 1]))
    run("damaged", rounds=1)
    assert "(48 new)" in capsys.readouterr().out
    assert {file: file.read_bytes() for file in store.iterdir()} == whole
    shutil.copy(first, second)
    run("damaged")
    assert "(16 new)" in capsys.readouterr().out
    assert_same_run("cold", "damaged")


@pytest.mark.parametrize("fault", ["unwritable", pytest.param("full", marks=thorough)])
def test_a_folder_that_takes_no_files_loses_no_run(fault, monkeypatch, capsys, in_rounds):
    run("stored", rounds=1)
    (store,) = stores()
    shutil.rmtree(store)
    if fault == "full":
        monkeypatch.setattr("fl_lightning.data.feature_files.BYTES_LEFT_FREE", 2**62)
    else:
        # Permissions would not hold for root.
        store.touch()
    run("in_memory", rounds=1)
    assert f"in memory, since {store.absolute()} cannot be written" in capsys.readouterr().out
    assert in_rounds == [0, 0]
    assert_same_run("stored", "in_memory")


@thorough
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_workers_build_it_together_with_the_same_bits(
    accelerator, precision, monkeypatch, in_rounds
):
    # The other workers would not know of the smaller files.
    monkeypatch.setattr(keeping, "MOST_IN_A_BATCH", 64)
    monkeypatch.setattr(keeping, "IMAGES_IN_A_FILE", 256)
    for devices in (1, 2):
        images = data(source=Phantom(train_size=600, test_size=10, side=8), batch_size=50)
        images.cache_dir, images.on_device = f"cache{devices}", False
        run(
            str(devices),
            None,
            images,
            devices=devices,
            accelerator=accelerator,
            precision=precision,
        )
    assert in_rounds == [0] * 4
    assert_same_run("1", "2")


CHANGES = {
    "weights": lambda: {"model": probe(backbone(seed=1))},
    "layers": lambda: {"model": probe(backbone(nn.Hardtanh(-100, 100)))},
    "mean": lambda: {"model": probe(mean=0.4)},
    "pixels": lambda: {"images": data(source=Phantom(train_size=60, test_size=10, side=9))},
    "shift": lambda: {"images": data(shift=ScannerShift())},
    "precision": lambda: {"precision": "bf16-mixed"},
    "threads": lambda: {"threads": 2},
}


@thorough
@pytest.mark.parametrize("change", CHANGES)
def test_what_decides_the_features_names_the_store(change, in_rounds):
    run("first", rounds=1)
    run("second", rounds=1, **CHANGES[change]())
    assert len(stores()) == 2
    assert in_rounds == [0, 0]


def test_stores_that_nobody_has_used_for_long_are_removed():
    old, recent, foreign = (
        Path("cache", f"{name}.features") for name in ("a" * 32, "b" * 32, "my")
    )
    for folder, days in ((old, 31), (recent, 29), (foreign, 31)):
        folder.mkdir(parents=True)
        os.utime(folder, (time.time() - days * 24 * 3600,) * 2)
    run(rounds=1)
    assert [one.exists() for one in (old, recent, foreign)] == [False, True, True]


def test_under_augmentation_only_validation_looks_up(in_rounds, capsys):
    run(images=data(augmentation=Augmentation(horizontal_flip=0.5)), rounds=1)
    assert in_rounds == [48]
    assert "It still runs in training, which is augmented" in capsys.readouterr().out


class Centring(nn.Module):
    def forward(self, features):
        return features - features.mean(0)


class Scaling(nn.Module):
    def forward(self, features):
        return features * (1 + self.training)


class Noisy(nn.Module):
    def forward(self, features):
        return features * (np.random.rand() > 1e-9)


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.last = backbone().requires_grad_(False).eval(), nn.Linear(36, 5)

    def forward(self, images):
        return self.last(self.body(images))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.last.parameters(), lr=0.1)


def hooked():
    net = backbone()
    net[0].register_forward_hook(lambda *_: None)
    return probe(net)


OBSTACLES = {
    "dropout": (lambda: probe(backbone(nn.Dropout(0.1))), "draws random numbers"),
    "numpy": (lambda: probe(backbone(Noisy())), "draws random numbers"),
    "statistics": (lambda: Client(backbone().requires_grad_(False)), "changes as it runs"),
    "batch": (lambda: probe(backbone(Centring())), "the rest of its batch"),
    "mode": (lambda: probe(backbone(Scaling())), "other features in training"),
    "hooks": (hooked, "forward hooks"),
    "plain": (Plain, "plain LightningModule"),
}


@pytest.mark.parametrize(
    "case", [one if one == "statistics" else pytest.param(one, marks=thorough) for one in OBSTACLES]
)
def test_a_backbone_that_is_no_fixed_function_runs_as_before_and_says_why(case, capsys):
    model, reason = OBSTACLES[case]
    run("tried", model(), rounds=1)
    (line,) = [one for one in capsys.readouterr().out.splitlines() if "frozen backbone" in one]
    assert "runs on every batch" in line
    assert reason in line
    run("off", model(), data(keep_features=False), rounds=1)
    assert not stores()
    assert_same_run("tried", "off")


@thorough
def test_compiling_nothing_costs_no_kept_features(in_rounds):
    run(images=data(batch_size=100), compile=True, rounds=1)
    assert in_rounds == [0]


def test_the_first_revision_keeps_none(monkeypatch, in_rounds):
    monkeypatch.setattr(keeping, "FIRST_REVISION", prepare(data(), 0).revision)
    run(rounds=1)
    assert in_rounds == [60]


class Scaled(nn.Module):
    factor = 1

    def forward(self, features):
        return self.factor * features


class Meddling(Callback):
    """Whatever it does to the images or the model, the features must be the backbone's."""

    def setup(self, setup):
        self._teacher = GlobalCopy(setup.module)

    def on_client_end(self, local):
        model, (images, _) = local.module, next(local.train.batches())
        weight, twin = model.backbone[0].weight, deepcopy(model)

        def is_looked_up(model, images):
            expected = model._through_backbone(images)
            before = model.images_passed
            torch.testing.assert_close(model.features(images), expected)
            return model.images_passed == before

        for alike in (model, twin, self._teacher.module):
            assert is_looked_up(alike, images)
        assert is_looked_up(model, images[[2, 0]].contiguous())
        model.features(images).zero_()
        assert not is_looked_up(model, images.clone().requires_grad_())
        assert not is_looked_up(model, images[..., :7, :])
        with torch.autocast("cpu"):
            assert not is_looked_up(model, images)
        with model.backbone[2].register_forward_hook(lambda *arguments: -arguments[2]):
            assert not is_looked_up(model, images)
        for owner, name, value in (
            (model.backbone[2], "negative_slope", 0.5),
            (Scaled, "factor", 2),
            (model.backbone[2], "__class__", nn.Tanh),
            (model.backbone[1], "running_mean", torch.ones(4)),
            (model.backbone, "2", nn.Tanh()),
            (model, "pixel_mean", torch.zeros(1, 1, 1)),
            (weight, "requires_grad", True),
        ):
            with attribute_set(owner, name, value):
                assert not is_looked_up(model, images), name
            assert is_looked_up(model, images)
        for changed, values in ((model, weight.data), (twin, twin.backbone[0].weight.data)):
            values *= 2
            assert not is_looked_up(changed, images)
            values /= 2
        twin.backbone[0].weight.copy_(weight.flip(0))
        assert not is_looked_up(twin, images)
        assert is_looked_up(model, images)
        images.numpy()[-1, 0, 0, 0] += 0.01
        assert not is_looked_up(model, images)
        local.log("meddled", 1)


def test_changed_images_and_models_get_features_of_their_own(in_rounds):
    run(model=probe(backbone(Scaled())), callbacks=[Meddling()], rounds=1)
    assert rows()[0]["train/meddled"] == 1


class Revising(Callback):
    """Replaces frozen weights after round 2, and puts them back after round 3."""

    def revise(self, round):
        name = "backbone.0.weight"
        return {name: -round.global_weights[name]} if round.number in (2, 3) else None


@thorough
def test_replaced_weights_end_it_for_good_as_a_resumed_run_must(in_rounds):
    run("whole", callbacks=[Revising()], rounds=4)
    assert in_rounds == [0, 12, 60, 60]
    for rounds in (1, 2, 3, 4):
        run("resumed", callbacks=[Revising()], rounds=rounds)
    assert in_rounds[4:] == in_rounds[:4]
    assert_same_run("whole", "resumed")


@thorough
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"FedRep", "FedBABU", "FedBN"}))
def test_every_method_learns_the_same_and_gains_unless_it_changes_the_images(method, in_rounds):
    for name, keeps in (("kept", True), ("plain", False)):
        methods = made(method)
        run(name, probe(**model_settings(methods)), data(keep_features=keeps), callbacks=methods)
        if keeps:
            assert any(in_rounds) == (method == "FedFed")
    # Private methods' noise depends on every setting.
    if not method.startswith("DP"):
        assert losses("kept") == pytest.approx(losses("plain"), rel=1e-3, nan_ok=True)


@thorough
@pytest.mark.parametrize("kind", ["timm", "ViT", "Dinov2", "ResNet"])
def test_backbones_from_the_hubs_gain_after_a_resume_too(kind, in_rounds):
    save_timm() if kind == "timm" else save_transformer(kind)
    for rounds in (1, 2):
        net = Timm("./tm") if kind == "timm" else Transformers("./hf")
        run(model=probe(net), images=data(image_size=16), rounds=rounds)
    assert in_rounds == [0, 0]
    assert len(stores()) == 1


def test_an_index_finds_images_by_their_values_in_any_layout():
    images = torch.randint(2, (50, 3, 4, 4), generator=torch.Generator().manual_seed(0)).float()
    images[7] = images[3]
    index = Index(signatures(images.contiguous(memory_format=torch.channels_last)))
    assert index.positions(images[[49, 7, 0]]).tolist() == [49, 3, 0]
    assert index.positions(torch.stack([images[0], images[1].flip(0)])) is None
