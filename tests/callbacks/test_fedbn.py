"""FedBN, and the scoring of models that serve their own sites."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import thorough
from cuda_support import on_cuda
from modules import Plain
from support import (
    assert_same_run,
    checkpoint,
    fit,
    results,
    rows,
    sites,
    table,
    tiny_data,
    tiny_model,
    write_hospitals,
)
from torch import nn

from fl_lightning import Client, FederatedData, FederatedTrainer, InputError
from fl_lightning.callbacks import FedBN
from fl_lightning.data import Natural, ScannerShift
from fl_lightning.hooks import Callback
from fl_lightning.tracking.results import summary_of

pytestmark = pytest.mark.usefixtures("without_figures")


def personal(client, run="run"):
    return checkpoint(f"{run}/personal", f"client{client}")["state_dict"]


def first_norm(*others):
    return Client(nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(16, 4), *others))


def test_statistics_follow_a_clients_own_images_and_are_never_sent():
    """Black and white images are -1 and 1 to the backbone, and each round is one step of 0.1."""
    data = sites([[0, 1] * 2, [0, 2] * 2], levels=[0, 255])
    fit(model=first_norm(), data=data, callbacks=[FedBN()], rounds=2)
    models, shared = [personal(0), personal(1)], checkpoint()["state_dict"]
    assert [one["backbone.0.running_mean"].item() for one in models] == pytest.approx([-0.19, 0.19])
    assert models[0]["backbone.0.bias"] != models[1]["backbone.0.bias"]
    assert torch.equal(*(one["backbone.2.weight"] for one in models))
    norm = {name: one for name, one in shared.items() if name.startswith("backbone.0.")}
    assert [one.item() for one in norm.values()] == [1, 0, 0, 1, 0]
    rest = sum(one.nbytes for name, one in shared.items() if name not in norm)
    assert rows()[1]["bytes_up"] == rows()[1]["bytes_down"] == 2 * rest


@pytest.mark.parametrize(("refresh", "trained"), [(False, 0.1), (True, 1)])
def test_a_client_that_never_trained_estimates_its_statistics(refresh, trained):
    """The third has one image, which gives none."""

    class First(Callback):
        def select(self, round, clients, count):
            return [0]

    data = sites([[0, 1] * 2, [0, 2] * 5, [1]], levels=[255, 0, 0], batch_size=4)
    model = first_norm(nn.BatchNorm1d(4))
    fit(model=model, data=data, callbacks=[FedBN(refresh), First()], rounds=1)
    means = [personal(client)["backbone.0.running_mean"].item() for client in range(3)]
    assert means == pytest.approx([trained, -1, 0])
    assert model.backbone[0].momentum == 0.1


class ScaleNorm(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(shape))

    def forward(self, features):
        return features * self.weight.mean(0)


def with_kinds():
    spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    kinds = nn.GroupNorm(2, 4), nn.LayerNorm(4), ScaleNorm(4), ScaleNorm(4, 4), spectral
    return first_norm(*kinds)


def from_timm():
    layers = pytest.importorskip("timm.layers")
    maps = layers.EvoNorm2dS0(4, groups=2), layers.RmsNorm2d(4), layers.BatchNormAct2d(4)
    return Client(nn.Sequential(layers.ConvNormAct(1, 4, 3), *maps, nn.Flatten()))


def from_transformers():
    library = pytest.importorskip("transformers.models.convnextv2.modeling_convnextv2")
    return Client(nn.Sequential(library.ConvNextV2LayerNorm(4), library.ConvNextV2GRN(4)))


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        (with_kinds, "1 BatchNorm2d, 1 GroupNorm, 1 LayerNorm, 1 ScaleNorm"),
        (lambda: tiny_model(freeze=["backbone.layers.1."]), "3 BatchNorm2d"),
        thorough(from_timm, "2 BatchNormAct2d, 1 EvoNorm2dS0, 1 RmsNorm2d"),
        thorough(from_transformers, "1 ConvNextV2LayerNorm, 1 ConvNextV2GRN"),
    ],
)
def test_which_layers_are_kept(model, kept):
    found = fit(model=model(), data=sites([[0, 1], [1, 2]]), callbacks=[FedBN()], rounds=1)
    assert found["notes"][0] == f"FedBN keeps these layers at each client: {kept}"


class Unshared(Callback):
    serves_own_site = True


@pytest.mark.parametrize(
    ("model", "method", "reason"),
    [
        (lambda: Client(nn.Sequential(nn.InstanceNorm2d(1), nn.Flatten())), FedBN, "has none"),
        (lambda: tiny_model(freeze=["backbone."]), FedBN, "has none that training changes"),
        (tiny_model, Unshared, "Unshared: serves_own_site .* set personal_only too"),
    ],
)
def test_what_cannot_work_is_refused(model, method, reason):
    with pytest.raises(InputError, match=reason):
        fit(model=model(), callbacks=[method()])


class OneModel(Callback):
    """Every client's own model is the global one."""

    personal_only = serves_own_site = True

    def personalize(self, local):
        pass


class Logging(Plain):
    def test_step(self, batch, batch_idx):
        self.log("right", (self(batch[0]).argmax(1) == batch[1]).float().mean())


def test_equal_models_at_their_own_sites_have_the_scores_of_a_global_one():
    from fl_lightning.report.images import told_apart  # A GPU node may lack what reports need.
    from fl_lightning.report.records import read_records

    def run(folder, *methods):
        return fit(folder, data=shifted(), callbacks=[*methods], rounds=1)

    ours, theirs = run("own", OneModel()), run("global")
    assert ours["test"].pop("images") == ours["own_site_images"] == 30
    for key in ("confusion_matrix", "per_class_recall"):
        assert ours["test"].pop(key) == theirs["test"].pop(key)
    for key in ("val", "test"):
        assert ours[key] == pytest.approx(theirs[key], abs=1e-4)
    assert ours["calibration"]["cutoffs"] == pytest.approx(theirs["calibration"]["cutoffs"], 1e-4)
    assert not told_apart(read_records([Path("own"), Path("global")]).runs)


def assert_report_reproduces(found, models):
    from fl_lightning.report.predictions import read_predictions
    from fl_lightning.report.records import read_records

    predicted = read_predictions(read_records([Path("run")]).runs[0])
    assert len(predicted.models) == models
    for site, scores in {"": found["test"], **found.get("test_by_site", {})}.items():
        names = [one for one in (*predicted.first.cases.names(), "amae") if scores[one] is not None]
        assert (predicted.at(site) if site else predicted).reproduced(names, scores) == names


def test_each_test_image_is_scored_by_its_own_sites_model(capsys):
    torch.manual_seed(0)
    found = fit(model=Logging(), data=tiny_data(shift=ScannerShift(2)), callbacks=[FedBN()])
    assert "with each image scored by its own site's model" in capsys.readouterr().out
    each = [table(f"run/personal/client{client}.csv") for client in range(4)]
    own = [each[int(row["client"])][at] for at, row in enumerate(each[0])]
    assert table("run/predictions.csv") == own != each[0]
    right = np.mean([row["label"] == row["prediction"] for row in own])
    assert [found["test"]["accuracy"], found["test"]["right"]] == pytest.approx([right, right])
    assert summary_of(found)["test/rps"] == found["test"]["rps"] != found["personal"]["test"]["rps"]
    assert_report_reproduces(found, models=1)

    trainer = FederatedTrainer(accelerator="cpu", devices=1)
    alone = trainer.test(Logging(), ckpt_path="run", client=2)["by_site"]["2"]
    for name in ("amae", "calibrated_rps", "sensitivity_ge_2"):
        assert alone[name] == pytest.approx(found["test_by_site"]["2"][name])


def shifted():
    return tiny_data(shift=ScannerShift())


def hospitals():
    """Two sites that train and are tested, and one with test images only."""
    source = write_hospitals()
    header, *lines = Path("t.csv").read_text("utf-8").splitlines()
    splits = ["test" if at % 24 >= 16 or at >= 48 else "train" for at in range(len(lines))]
    lines = [f"{header},split", *map(",".join, zip(lines, splits, strict=True))]
    Path("t.csv").write_text("\n".join(lines), "utf-8")
    source.split_column = "split"
    return FederatedData(source, Natural(), batch_size=4)


def test_each_client_in_turn_stands_in_for_a_site_that_did_not_train(capsys):
    found = fit(data=hospitals(), callbacks=[FedBN()], rounds=2)
    assert "16 images scored by their own site's model, and 24 by" in capsys.readouterr().out
    each = [table(f"run/personal/client{client}.csv") for client in range(2)]
    owners = {"Malmö": 0, "Oslo": 1}
    errors = [
        (float(row["p_3"]) - (row["label"] == "3")) ** 2
        + (float(row["p_1"]) - (row["label"] == "1")) ** 2
        for stand_in in range(2)
        for at, listed in enumerate(each[0])
        for row in [each[owners.get(listed["client"], stand_in)][at]]
    ]
    assert found["test"]["rps"] == pytest.approx(np.mean(errors) / 2, abs=1e-6)
    assert found["test"]["rps"] != pytest.approx(found["personal"]["test"]["rps"], abs=1e-6)
    assert not Path("run/predictions.csv").exists()
    assert_report_reproduces(found, models=2)


def test_without_images_of_the_clients_sites_the_run_says_so(capsys):
    """The second client has no validation images, and shares the calibration all the same."""
    data = sites([[0, 1, 2] * 4, [1]], val_fraction=0.5)
    found = fit(data=data, callbacks=[FedBN()], rounds=1)
    assert found["personal"]["clients"]["1"]["calibration"] == found["calibration"]
    assert "No test image is from a client's site" in found["notes"][-1] in capsys.readouterr().out
    assert found["test"]["rps"] == found["personal"]["test"]["rps"]
    assert_report_reproduces(found, models=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "run"),
    [
        (hospitals, fit),
        pytest.param(shifted, on_cuda, marks=[pytest.mark.gpu, pytest.mark.thorough]),
    ],
)
@pytest.mark.thorough
def test_workers_and_a_resume_change_no_score(data, run):
    """In the first round, a client that has not trained is scored."""
    run = partial(run, clients_per_round=1)
    run("whole", data=data(), callbacks=[FedBN()], rounds=2)
    for rounds in (1, 2):
        run("run", data=data(), callbacks=[FedBN()], rounds=rounds, devices=2)
    assert_same_run("run", "whole")
    for key in ("val", "test", "test_by_site", "calibration"):
        assert results()[key] == results("whole")[key]
