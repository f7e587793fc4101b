from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import norm
from support import assert_same_run, checkpoint, fit, results, rows, sites, tiny_data

from fl_lightning import InputError
from fl_lightning.callbacks import FedFed
from fl_lightning.callbacks.fedfed.distiller import Distiller, LossWeights
from fl_lightning.callbacks.fedfed.mixing import mixup, mosaics
from fl_lightning.callbacks.fedfed.privacy import epsilon
from fl_lightning.callbacks.fedfed.release import Pool, Release
from fl_lightning.hooks import Callback

pytestmark = pytest.mark.usefixtures("without_figures")

STAGE = Path("run/stages/distillation")
SHAPE = (1, 12, 12)


def distiller(shape=SHAPE, max_norm=None, weights=(50, 2, 0.005, 0.4), noise=(0.2,)):
    return Distiller(shape, 5, noise, max_norm, LossWeights(*weights), lr=1e-3)


class TrainingImages(Callback):
    def setup(self, setup):
        batches = [batch for data in setup.clients.values() for batch in data.train.batches()]
        self.images, self.labels = map(torch.cat, zip(*batches, strict=True))


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 13, 30), (1, 1, 1)])
def test_the_two_parts_add_up_to_the_image_at_any_size(shape):
    images = torch.rand(2, *shape)
    reconstruction, residual, _ = distiller(shape).split(images)
    torch.testing.assert_close(reconstruction + residual, images)
    assert 0 <= reconstruction.min() <= reconstruction.max() <= 1


def test_the_bound_shrinks_only_the_residuals_that_exceed_it():
    module, images = (
        distiller().eval(),
        torch.stack([torch.full(SHAPE, 0.5), torch.ones(SHAPE) * 9]),
    )
    free = module.split(images)[1].flatten(1)
    module.max_norm = 10
    bounded = module.split(images)[1].flatten(1)
    torch.testing.assert_close(bounded, torch.stack([free[0], 10 * free[1] / free[1].norm()]))


def test_the_distillation_loss():
    module = distiller(weights=(50, 2, 6, 0.4), noise=(0.0,)).eval()
    images, labels = torch.rand(4, *SHAPE), torch.arange(4)
    module.log = lambda *_: None
    mean, log_variance = module.vae.encoder(images).chunk(2, 1)
    normal = torch.distributions.Normal
    kl = torch.distributions.kl_divergence(normal(mean, (log_variance / 2).exp()), normal(0, 1))
    residual = images - module.vae(images)[0]
    of_residual, of_image = (
        torch.nn.functional.cross_entropy(module.helper(x), labels) for x in (residual, images)
    )
    expected = 50 * residual.square().mean() + 2 * of_residual + 6 * kl.mean() / 3 + 0.4 * of_image
    torch.testing.assert_close(module.training_step((images, labels), 0), expected)


def test_the_release_is_each_training_images_residual_plus_noise_of_its_own():
    seen = TrainingImages()
    fit(callbacks=[FedFed(rounds=1, noise=[0, 0.2, 0.25]), seen], rounds=1)
    module = distiller().eval()
    module.load_state_dict(checkpoint(STAGE)["state_dict"])
    pool = Pool(STAGE, 3, SHAPE)
    views = torch.from_numpy(np.array(pool.views)).float().flatten(2)
    distances, nearest = torch.cdist(views[:, 0], module.split(seen.images)[1].flatten(1)).min(1)
    assert distances.max() < 0.02
    assert sorted(nearest.tolist()) == list(range(120))
    assert seen.labels[nearest].tolist() == pool.labels.tolist()

    noise = views[:, 1:] - views[:, :1]
    assert noise.std((0, 2)).tolist() == pytest.approx([0.2, 0.25], rel=0.03)
    assert (torch.corrcoef(noise.flatten(0, 1)) - torch.eye(240)).abs().max() < 0.5
    assert {path.name for path in STAGE.glob("rel*")} == {
        *("release.png", "released.float16", "released-labels.npy")
    }
    last, pool_bytes = rows(STAGE)[-1], 120 * (3 * 144 * 2 + 8)
    model_bytes = (last["bytes_up"] - pool_bytes) // 4
    assert model_bytes == sum(tensor.nbytes for tensor in module.state_dict().values())
    assert results()["totals"]["bytes_up"] == last["bytes_up"] + rows()[0]["bytes_up"]
    assert "no privacy guarantee" in results()["notes"][0]
    assert "fedfed/epsilon" not in last


def test_each_batch_is_joined_by_an_equal_class_balanced_batch_from_each_view():
    batches = []

    class Recorder(Callback):
        def on_batch(self, local, images, labels):
            batches.append((images.chunk(3), labels.chunk(3)))
            return images, labels

    fit(callbacks=[FedFed(rounds=1, noise=[0, 5], share=0.5), Recorder()], rounds=1)
    assert rows(STAGE)[0]["fedfed/released"] == pytest.approx(60, abs=2)
    assert sum(len(labels[0]) for _, labels in batches) == 120
    for (own, clean, noisy), labels in batches:
        assert own.min() >= 0
        assert clean.mean() > 0.1 > (clean - 0.5).mean()
        assert clean.std() < 1 < noisy.std()
        for shared in labels[1:]:
            counts = shared.bincount(minlength=5)
            assert len(shared) == len(own)
            assert counts.max() - counts.min() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("step", ["on_round_end", "_join"])
@pytest.mark.first_cases
def test_distillation_and_release_resume(monkeypatch, capsys, step):
    settings = {"rounds": 1, "data": tiny_data()}
    fit("whole", callbacks=[FedFed(rounds=2)], **settings)
    original = getattr(Release, step)

    def fails_afterwards(self, argument):
        original(self, argument)
        if step == "_join" or argument.number == 2:
            raise ConnectionAbortedError

    with monkeypatch.context() as patch:
        patch.setattr(Release, step, fails_afterwards)
        with pytest.raises(ConnectionAbortedError):
            fit(callbacks=[FedFed(rounds=2)], **settings)
    capsys.readouterr()
    fit(callbacks=[FedFed(rounds=2)], devices=3, **settings)
    output = capsys.readouterr().out
    assert "distillation: round 2/2" in output
    assert "distillation: round 1/2" not in output
    assert_same_run("run", "whole")


@pytest.mark.parametrize("max_norm", [0.01, 0.1, 1, 10])
def test_epsilon_bounds_that_of_the_exact_gaussian_mechanism(max_norm):
    shift = 2 * max_norm * np.hypot(1 / 0.2, 1 / 0.25)

    def excess(e):
        tail = np.exp(e + norm.logcdf(-shift / 2 - e / shift))
        return norm.cdf(shift / 2 - e / shift) - tail - 1e-5

    exact = brentq(excess, 0, 1e5)
    assert exact <= epsilon([0.2, 0.25], max_norm, 1e-5) <= 1.15 * exact


def test_with_a_bound_the_privacy_is_reported_with_its_limits(capsys):
    fit(callbacks=[FedFed(rounds=1, max_norm=0.1, noise=[0.001])], rounds=1)
    assert (
        np.linalg.norm(Pool(STAGE, 1, SHAPE).views.reshape(120, -1).astype(float), axis=1).max()
        < 0.11
    )
    assert rows(STAGE)[0]["fedfed/epsilon"] == epsilon([0.001], 0.1, 1e-5)
    assert "does not cover their labels" in capsys.readouterr().out


@pytest.mark.parametrize(
    "settings", [{"noise": []}, {"noise": [0.0], "max_norm": 1}, {"rounds": 0}, {"share": 2}]
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        FedFed(**settings)


# With a mean size of 13: a tiny client, one with 75% of a class, and one with 70%.
UNEQUAL = [[0, 0], [0] * 12 + [1] * 4, [2] * 14 + [1] * 6]


@pytest.fixture
def steps(monkeypatch):
    """Each step of distillation: its batch's size, the networks that train, and the weights."""
    seen, original = [], Distiller.training_step

    def step(self, batch, batch_idx):
        names = {name.split(".")[0] for name, one in self.named_parameters() if one.requires_grad}
        seen.append((len(batch[1]), "+".join(sorted(names)), self.joint_weights))
        return original(self, batch, batch_idx)

    monkeypatch.setattr(Distiller, "training_step", step)
    return seen


def test_each_epoch_follows_a_warm_up_of_the_helper_and_one_of_the_vae(steps):
    method = FedFed(rounds=1, local_epochs=2, warm_up=True)
    fit(data=sites([[0], *UNEQUAL[1:]]), callbacks=[method], rounds=1)
    for client in (1, 16, 20):
        passes = [trained for size, trained, _ in steps if size == client]
        assert passes == ["helper", "vae", "helper+vae"] * 2
    assert {weights for *_, weights in steps} == {LossWeights(50, 2, 0.005, 0.4)}


def test_adaptive_weights_follow_each_clients_size_and_skew(steps):
    method = FedFed(rounds=1, kl_weight=1, warm_up=True, adaptive_weights=True)
    fit(data=sites(UNEQUAL), callbacks=[method], rounds=1)
    assert {(size, weights) for size, _, weights in steps} == {
        (2, LossWeights(250, 2, 0.5, 0.4)),
        (16, LossWeights(50, 10, 5, 2)),
        (20, LossWeights(50, 2, 1, 0.4)),
    }
    assert {size for size, trained, _ in steps if trained == "vae"} == {2, 20}
    assert [rows(STAGE)[0][f"client/{k}/residual_weight"] for k in range(3)] == [2, 10, 2]


def test_the_losses_of_the_warm_ups():
    module = distiller(weights=(50, 2, 6, 0.4)).eval()
    images, labels = torch.rand(8, *SHAPE), torch.arange(8) % 5

    def seeded(function, *arguments):
        torch.manual_seed(0)
        return function(*arguments)

    mixed, partners, share = seeded(mixup, images)
    torch.testing.assert_close(mixed, share * images + (1 - share) * images[partners])
    targets = torch.lerp(torch.eye(5)[labels[partners]], torch.eye(5)[labels], share)
    of_helper = torch.nn.functional.cross_entropy(module.helper(mixed), targets)
    reconstruction, kl = module.vae(mixed := seeded(mosaics, images))
    of_vae = 50 * (reconstruction - mixed).square().mean() + 6 * kl / 3
    for frozen, expected in ((module.vae, of_helper), (module.helper, of_vae)):
        module.requires_grad_(True)
        frozen.requires_grad_(False)
        torch.testing.assert_close(seeded(module.training_step, (images, labels), 0), expected)


def test_a_mosaic_has_one_crop_of_four_images_and_a_black_patch():
    """Each pixel holds its image, row and column, counted from 1."""
    torch.manual_seed(0)
    images = torch.stack(torch.meshgrid(*map(torch.arange, (50, 8, 12)), indexing="ij"), 1) + 1.0
    donors = []
    for mosaic in mosaics(images):
        is_seen = mosaic[0] > 0
        assert 2 * 3 <= (~is_seen).sum() <= 4 * 6
        offsets = mosaic[1:] - images[0, 1:, :4, :6].repeat(1, 2, 2)
        assert offsets[:, is_seen].unique(dim=1).shape == (2, 1)
        quarters = [one for half in mosaic[0].chunk(2) for one in half.chunk(2, 1)]
        assert all(len(one[one > 0].unique()) <= 1 for one in quarters)
        donors.append(len(mosaic[0, is_seen].unique()))
    assert max(donors) == 4
    for shape in [(1, 1, 1, 1), (2, 3, 13, 30)]:
        assert mosaics(torch.rand(shape)).shape == shape
