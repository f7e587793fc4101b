import shutil
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from modules import Plain
from networks import Penalised
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from support import (
    assert_same_run,
    begin_under,
    checkpoint,
    cli,
    fit,
    results,
    rows,
    sites,
    tiny_data,
    tiny_model,
    write_folders,
)
from torch import nn

from fl_lightning import Client, InputError
from fl_lightning.callbacks import FedBABU, FedProx, FedRep, HeadRefit, OrdinalPrior
from fl_lightning.callbacks.ordinal_prior.discriminant import FeatureSums, fit_discriminant
from fl_lightning.callbacks.ordinal_prior.method import systematic_draw
from fl_lightning.data import IID, Dirichlet, ImageFolder, Phantom
from fl_lightning.hooks import Callback
from fl_lightning.models import ConvNet, CrossEntropy, CumulativeLink, OrdinalEncoding

pytestmark = pytest.mark.usefixtures("without_figures")

TRAINING = {"order_loss": 1, "max_draws": 3}
ON = TRAINING | {"fit_smoothing": True}
OFF = {"fit_smoothing": False, "order_loss": 0, "max_draws": np.inf}


def summed(features, labels, num_classes):
    total = FeatureSums.zeros(num_classes, 1, torch.device("cpu"))
    total.add_images(torch.tensor(features)[:, None], torch.tensor(labels))
    return total


class Seen(Callback):
    """The training images and labels of all clients, and each one's first batch."""

    def setup(self, setup):
        batches = [next(data.train.batches(10_000)) for data in setup.clients.values()]
        self.images, self.labels = (torch.cat(column) for column in zip(*batches, strict=True))
        self.counts, self.shifts = {}, {}

    def on_batch(self, local, images, labels):
        self.counts.setdefault(local.client, labels.bincount(minlength=3).tolist())
        return images, labels

    def adjust_logits(self, local, logits):
        method = self.method.adjust_logits(local, torch.zeros(3))
        self.shifts[local.client] = method.exp().tolist()
        return logits


def flat_run(method, labels, **settings):
    """The features are the pixels themselves."""
    seen, model = Seen(), Client(nn.Identity(), CrossEntropy(), mean=0.0, std=1.0)
    seen.method = method
    data = sites(labels, batch_size=1000, side=2, **settings)
    fit(model=model, data=data, callbacks=[method, seen], rounds=1)
    return model, seen


@pytest.mark.parametrize("target", ["balanced", "population"])
def test_the_head_is_the_discriminant_of_the_pooled_data(target):
    """Over more clients than are asked at a time."""
    labels = [[0, 0, 1]] * 30 + [[1, 2, 2]] * 6
    method = OrdinalPrior(target, shrinkage=1e-9, min_images=1, fit_smoothing=False)
    model, seen = flat_run(method, labels)
    pixels = seen.images.flatten(1).double()
    oracle = LinearDiscriminantAnalysis("lsqr").fit(pixels, seen.labels)
    if target == "balanced":
        oracle.intercept_ -= np.log(oracle.priors_)
    ours = model(seen.images).softmax(1).detach().numpy()
    assert ours == pytest.approx(oracle.predict_proba(pixels), abs=1e-4)
    model_bytes, sums_bytes = 4 * 15, 8 * (3 + 12 + 16)
    assert rows()[0]["bytes_up"] == 36 * (model_bytes + sums_bytes)
    assert rows()[0]["bytes_down"] == 36 * 2 * model_bytes


@pytest.mark.parametrize(
    ("min_images", "revision", "sent"),
    [
        (None, 2, [[3, 2, 0], [0, 0, 0]]),
        (3, 2, [[3, 0, 0], [0, 0, 0]]),
        (1, 2, [[3, 2, 1], [0, 0, 1]]),
        (None, 1, [[3, 2, 1], [0, 0, 1]]),
        (2, 1, [[3, 2, 0], [0, 0, 0]]),
    ],
)
def test_a_client_sends_nothing_of_a_grade_of_which_it_has_too_few_images(
    monkeypatch, min_images, revision, sent
):
    begin_under(monkeypatch, revision)
    received = []
    monkeypatch.setattr(FeatureSums, "add", lambda _, own: received.append(own))
    _, seen = flat_run(OrdinalPrior(min_images=min_images), [[0, 0, 0, 1, 1, 2], [2]])
    assert [own.counts.tolist() for own in received] == sent
    pixels = seen.images.flatten(1).double()
    for own, rows_of_client in zip(received, (slice(6), slice(6, 7)), strict=True):
        shared = pixels[rows_of_client][own.counts[seen.labels[rows_of_client]] > 0]
        assert own.sums.sum(0).numpy() == pytest.approx(shared.sum(0).numpy())
        assert own.products.numpy() == pytest.approx((shared.T @ shared).numpy())
    assert any("min_images=1" in note for note in results()["notes"]) == (sent[0][2] == 0)


def test_withheld_images_are_counted_and_their_grade_is_placed_by_the_others():
    model, data = Client(nn.Identity(), CrossEntropy()), sites([[0, 0, 1], [1, 2, 2]])
    fit(model=model, data=data, callbacks=[OrdinalPrior()], rounds=1)
    assert rows()[0]["ordinalprior/images_withheld"] == 2
    assert rows()[0]["ordinalprior/grades_seen"] == 2
    low, middle, high = model.head.linear.weight.detach()
    assert (high - low).norm() > 0.1
    assert middle.numpy() == pytest.approx(((low + high) / 2).numpy(), abs=1e-4)


def test_on_a_frozen_backbone_one_round_gives_one_head_however_the_images_are_dealt():
    def head(name, partition, rounds=1):
        model = tiny_model(head=CrossEntropy(), freeze=["backbone."])
        data = tiny_data(partition=partition, val_fraction=0.0)
        fit(name, model, data, callbacks=[OrdinalPrior(min_images=1)], rounds=rounds)
        return torch.cat([one.detach().flatten() for one in model.head.parameters()]).numpy()

    pooled = head("pooled", IID(1))
    assert head("skewed", Dirichlet(0.3, num_clients=6)) == pytest.approx(pooled, rel=1e-4)
    assert head("longer", IID(3), rounds=2) == pytest.approx(pooled, rel=1e-4)


def test_rare_grades_are_drawn_more_often_and_the_rest_is_adjusted():
    # The population's 64, 16 and 4 images are drawn with the chances 1 : 2 : 4.
    _, seen = flat_run(OrdinalPrior(), [[0] * 48, [0] * 16 + [1] * 16 + [2] * 4])
    assert seen.counts[0] == [48, 0, 0]
    assert seen.counts[1] == [9, 18, 9]
    assert seen.shifts[0] == pytest.approx([3, 0, 0], abs=1e-6)
    assert seen.shifts[1] == pytest.approx([0.75, 1.5, 0.75])
    assert rows()[0]["client/1/weight"] == pytest.approx(64 / (48 + 64))


@pytest.mark.parametrize(("max_draws", "drawn"), [(None, 6), (2, 4), (np.inf, 50)])
def test_the_only_image_of_a_grade_is_drawn_a_few_times_at_most(max_draws, drawn):
    """The chances are 1 and 1/99, whose mean over the images is 1/50."""
    _, seen = flat_run(OrdinalPrior(resampling=1, max_draws=max_draws), [[0] * 99 + [1]])
    assert seen.counts[0][1] == drawn


def test_for_the_population_every_image_is_drawn_once():
    _, seen = flat_run(OrdinalPrior("population"), [[0] * 6, [0, 0, 1, 1, 1, 1]])
    assert seen.counts == {0: [6, 0, 0], 1: [2, 4, 0]}
    assert seen.shifts[1] == pytest.approx([0.5, 2, 1])
    assert rows()[0]["client/1/weight"] == 0.5


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=30), st.integers(0, 100))
def test_each_image_is_drawn_as_often_as_its_chance_says(chances, seed):
    chances = np.array(chances)
    drawn = systematic_draw(chances, np.random.default_rng(seed))
    expected = len(chances) * chances / chances.sum()
    assert len(drawn) == len(chances)
    assert (np.abs(np.bincount(drawn, minlength=len(chances)) - expected) < 1 + 1e-9).all()


def test_strong_smoothing_puts_the_heads_rows_on_a_line():
    def bend(smoothing):
        method = OrdinalPrior(smoothing=smoothing, fit_smoothing=False)
        model, _ = flat_run(method, [[0, 0, 1, 1, 2, 2]] * 4)
        shutil.rmtree("run")
        weight = model.head.linear.weight.detach()
        return weight.diff(n=2, dim=0).norm() / weight.norm()

    assert bend(1e9) < 1e-5 < 0.01 < bend(0)


@pytest.mark.parametrize(("ordered", "predicted"), [(True, [0, 1, 2, 2]), (False, [0, 0, 2, 2])])
def test_a_grade_that_the_cohort_lacks_is_predicted_and_one_that_nobody_has_is_not(
    ordered, predicted
):
    total = summed([-0.3, 0.3, 1.7, 2.3], [0, 0, 2, 2], 4)
    prior = torch.tensor([1, 1, 1, 0], dtype=torch.float64) / 3
    weight, bias, _ = fit_discriminant(total, prior, 0.05, ordered)
    logits = torch.tensor([[0], [0.9], [2], [3]], dtype=torch.float64) @ weight.T + bias
    assert logits.argmax(1).tolist() == predicted


@pytest.mark.parametrize(("ordered", "prior"), [(True, [0.5, 0, 0.5]), (False, [1 / 3] * 3)])
def test_a_class_that_is_ruled_out_loses_even_far_from_the_others(ordered, prior):
    total = summed([-0.01, 0.01, 1.99, 2.01], [0, 0, 2, 2], 3)
    weight, bias, _ = fit_discriminant(total, torch.tensor(prior).double(), 1e-4, ordered)
    logits = torch.linspace(-9, 11, 201).double()[:, None] @ weight.T + bias
    assert logits.softmax(1)[:, 1].max() < 1e-7


def test_in_the_first_revision_such_a_class_keeps_its_fixed_logit(monkeypatch):
    begin_under(monkeypatch, 1)
    model, _ = flat_run(OrdinalPrior(), [[0, 0, 2, 2]])
    assert model.head.linear.bias[1].item() == pytest.approx(np.log(1e-8))


@pytest.mark.parametrize(
    ("labels", "levels"), [([[1, 1], [1]], None), ([[0, 0], [2, 2]], [90, 90])]
)
def test_with_nothing_to_tell_apart_the_head_stays_the_average(labels, levels):
    for name, refit in (("refit", True), ("plain", False)):
        model, data = Client(nn.Identity(), CrossEntropy()), sites(labels, levels=levels)
        fit(name, model, data, callbacks=[OrdinalPrior(refit=refit, **TRAINING)], rounds=1)
    assert results("refit")["weights_sha256"] == results("plain")["weights_sha256"]


@pytest.mark.parametrize(("revision", "tolerance"), [(1, 1e-3), (2, 0)])
def test_the_fitted_head_predicts_and_the_averaged_one_trains(monkeypatch, revision, tolerance):
    """Under the fitted one, this network diverges."""
    begin_under(monkeypatch, revision)

    def run(name, rounds=3, devices=1, **settings):
        model = Client(ConvNet(), CrossEntropy(), partial(torch.optim.SGD, lr=0.1))
        data = tiny_data(source=Phantom(train_size=80, test_size=10, side=19))
        fit(name, model, data, callbacks=[OrdinalPrior(**settings)], rounds=rounds, devices=devices)
        return [[row[key] for row in rows(name)] for key in ("train/loss", "val/loss")]

    training, validation = run("run")
    plain_training, plain_validation = run("b", refit=False, **TRAINING if revision > 1 else {})
    assert training == pytest.approx(plain_training, abs=tolerance)
    assert validation != pytest.approx(plain_validation, abs=1e-2)
    run("parts", rounds=2, devices=2)
    run("parts")
    assert_same_run("parts", "run")


@pytest.mark.parametrize(("revision", "feeds_back"), [(1, True), (2, False)])
def test_with_batch_normalisation_only_the_first_revision_feeds_back_unasked(
    monkeypatch, revision, feeds_back
):
    begin_under(monkeypatch, revision)
    found = {
        one: fit(str(one), callbacks=[OrdinalPrior(feedback=one)], rounds=2)["weights_sha256"]
        for one in (None, True, False)
    }
    assert found[None] == found[feeds_back] != found[not feeds_back]


def digest(name, **settings):
    data = sites([[0] * 60 + [1] * 4, [0, 0, 1, 1, 2, 2]])
    model, method = Client(nn.Identity(), CrossEntropy()), OrdinalPrior(resampling=1, **settings)
    fit(name, model, data, callbacks=[method], rounds=2)
    return results(name)["weights_sha256"], rows(name)[-1]["train/loss"]


def test_the_order_is_used_unasked_and_each_use_has_an_effect():
    others = {digest(name, **{name: off}) for name, off in OFF.items()}
    whole = digest("on", **ON)
    assert digest("unasked") == whole
    assert len({whole, *others}) == 4


@pytest.mark.parametrize(("revision", "refit"), [(1, True), (2, False)])
def test_in_the_first_revision_and_without_the_refit_it_is_not(monkeypatch, revision, refit):
    begin_under(monkeypatch, revision)
    run = partial(digest, refit=refit)
    assert run("unasked") == run("off", **OFF) != run("asked", order_loss=1)


class Doubling(Plain):
    def training_step(self, batch, batch_idx):
        return super().training_step([torch.cat([part, part]) for part in batch], batch_idx)


@pytest.mark.parametrize("model", [Plain, Penalised])
def test_a_users_own_step_gets_the_order_loss_only_on_request(model):
    """It may reorder the batch, and the loss would pair logits with other images' grades."""
    for asked in (None, 1):
        found = fit(str(asked), model(), callbacks=[OrdinalPrior(order_loss=asked)], rounds=1)
        assert ("train/order_loss" in rows(str(asked))[0]) == bool(asked)
        assert any("set order_loss=1" in note for note in found["notes"]) == (not asked)


def test_a_step_over_two_views_trains_and_is_refused_the_order_loss():
    assert fit(model=Doubling(), callbacks=[OrdinalPrior()], rounds=1)["rounds"] == 1
    with pytest.raises(InputError, match="or leave order_loss out"):
        fit("asked", Doubling(), callbacks=[OrdinalPrior(order_loss=1)], rounds=1)


def test_a_last_layer_without_a_bias_is_refused():
    module = Plain()
    module.out.bias = None
    with pytest.raises(InputError, match="needs a bias in the last layer"):
        fit(model=module, callbacks=[OrdinalPrior()])


@pytest.mark.parametrize(
    ("settings", "labels", "batch_size", "note"),
    [
        ({}, [0, 0, 1, 1], 2, None),
        ({}, [0, 0, 1, 1], 1, "a batch has one"),
        ({}, [0, 0, 0, 1], 2, "the averaged head predicts"),
        ({"refit": False}, [0, 0, 1, 1], 1, None),
        ({"refit": False, "feedback": True}, [0, 0, 1, 1], 2, "no effect"),
        ({"refit": False, "shrinkage": 9}, [0, 0, 1, 1], 2, "no effect"),
    ],
)
def test_the_run_says_which_part_has_no_effect(settings, labels, batch_size, note):
    model, data = Client(nn.Identity(), CrossEntropy()), sites([labels], batch_size)
    notes = fit(model=model, data=data, callbacks=[OrdinalPrior(**settings)], rounds=1)["notes"]
    assert [note in one for one in notes if "OrdinalPrior" in one] == ([True] if note else [])


def test_the_logged_smoothing_is_the_one_that_was_used():
    labels = [[0, 0, 1, 1, 2, 2]] * 4
    estimated, _ = flat_run(OrdinalPrior(), labels)
    strength = rows()[0]["ordinalprior/smoothing"]
    shutil.rmtree("run")
    fixed, _ = flat_run(OrdinalPrior(smoothing=strength), labels)
    assert torch.equal(fixed.head.linear.weight, estimated.head.linear.weight)


def test_fedprox_pulls_towards_the_averaged_head_unless_offsets_hide_it(monkeypatch):
    def losses(name, **settings):
        model = Client(nn.Identity(), CrossEntropy())
        fit(name, model, callbacks=[OrdinalPrior(**settings), FedProx(1.0)], rounds=2)
        return [row["train/loss"] for row in rows(name)]

    assert losses("refitted") == losses("plain", refit=False, **TRAINING)
    begin_under(monkeypatch, 1)
    with pytest.raises(InputError, match="only with feedback=true"):
        losses("earlier")


def test_running_statistics_keep_up_with_clients_of_one_step():
    """So the second round starts from a head that fits its batches too."""
    model, data = tiny_model(head=CrossEntropy()), tiny_data(partition=IID(2), batch_size=100)
    fit(model=model, data=data, callbacks=[OrdinalPrior(feedback=True)], rounds=2)
    assert rows()[1]["train/loss"] < 2 * rows()[0]["train/loss"]
    assert model.backbone.layers[1].momentum == 0.1


def test_without_the_refit_it_trains_thresholds_too():
    model = Client(nn.Identity(), OrdinalEncoding())
    fit(model=model, data=sites([[0, 0, 1], [2]]), callbacks=[OrdinalPrior(refit=False)])
    assert checkpoint()["state_dict"]["head.linear.bias"].isfinite().all()


def test_the_preset_learns_retinopathy(reference_data):
    source = ["--config=data/retinamnist", f"--data.source.path={reference_data}"]
    cli(
        *("fit", *source, "--config=method/ordinalprior", "--trainer.rounds=2"),
        *("--trainer.run_dir=run", "--trainer.devices=1"),
    )
    assert results()["prediction"] == "median"
    assert results()["test"]["quadratic_kappa"] > 0.35


@pytest.mark.parametrize(
    ("partner", "settings", "reason"),
    [
        ([FedRep()], {}, "OrdinalPrior and FedRep cannot"),
        ([HeadRefit()], {}, "fits it anew"),
        ([FedBABU()], {}, "fits it anew"),
        ([], {"model": Client(nn.Identity()), "data": sites([[0, 1]], side=65)}, "gives 4,225"),
    ],
)
def test_what_cannot_be_refitted_is_refused(partner, settings, reason):
    with pytest.raises(InputError, match=reason):
        fit(callbacks=[OrdinalPrior(), *partner], **settings)


def test_classes_without_an_order_are_refused_only_what_needs_one():
    source = ImageFolder(write_folders("pets", ["cat", "dog", "eel"]))
    data = tiny_data(source=source, partition=IID(2))
    run = partial(fit, data=data, callbacks=[OrdinalPrior()], monitor="val/accuracy", rounds=1)
    with pytest.raises(InputError, match=r"model\.prediction=mode"):
        run(model=Client(head=CrossEntropy(), prediction="median"))
    assert run(model=Client(head=CrossEntropy()))["prediction"] == "mode"
    for name in ("smoothing", "fit_smoothing", "order_loss"):
        with pytest.raises(InputError, match=f"'s {name} needs the order"):
            run(name, Client(head=CrossEntropy()), callbacks=[OrdinalPrior(**{name: True})])


@pytest.mark.parametrize("head", [OrdinalEncoding, CumulativeLink])
def test_the_order_loss_refuses_logits_that_are_not_free(head):
    with pytest.raises(InputError, match="order_loss needs a free logit"):
        fit(model=tiny_model(head=head()), callbacks=[OrdinalPrior(refit=False, order_loss=1)])


@pytest.mark.parametrize(
    "settings",
    [
        *({name: -1} for name in ("smoothing", "min_images", "order_loss")),
        *({name: 1, "refit": False} for name in ("smoothing", "fit_smoothing", "min_images")),
        {"smoothing": 5, "fit_smoothing": True},
        {"order_loss": np.inf},
        {"max_draws": 0.5},
        {"max_draws": 3, "resampling": 0},
        {"max_draws": 3, "target": "population"},
    ],
    ids=str,
)
def test_a_setting_that_cannot_take_effect_is_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        OrdinalPrior(**settings)
