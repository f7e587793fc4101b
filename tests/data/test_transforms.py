"""The user's own transforms as augmentation."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_run, cli, fit, results, tiny_data, tiny_model
from torchvision import transforms as v1
from torchvision.transforms import v2

from fl_lightning import FederatedTrainer, InputError
from fl_lightning.data import Transforms
from fl_lightning.data.module import prepare
from fl_lightning.experiment.describing import identify

pytestmark = pytest.mark.usefixtures("without_figures")

IMAGES = torch.rand(1, 1, 12, 12, generator=torch.Generator().manual_seed(0)).repeat(6, 1, 1, 1)
OUT_OF_REACH = random.Random()


class Noise:
    """It draws from everywhere, and counts its calls."""

    def __init__(self, size: float = 0.02):
        self.size, self.calls, self.rng = size, 0, np.random.default_rng()

    def __call__(self, image):
        self.calls += 1
        draws = self.rng.random() + random.random() + np.random.rand() + self.calls % 5
        return image.add_(self.size * draws * torch.rand_like(image))


def kornia(size):
    from kornia import augmentation

    steps = augmentation.RandomAffine(size * 100, p=1.0), augmentation.RandomVerticalFlip()
    return augmentation.AugmentationSequential(*steps)


def monai(size):
    from monai import transforms

    return transforms.Compose(
        [transforms.RandRotated("scan", size, prob=1), transforms.RandGaussianNoised("scan", 0.5)]
    )


MAKERS = {
    "v1": lambda size: v1.RandomAffine(size * 100, interpolation=v1.InterpolationMode.BILINEAR),
    "v2": lambda size: v2.Compose([v2.ToImage(), v2.ColorJitter(size), v2.RandomCrop(12, 2)]),
    "kornia": kornia,
    "monai": monai,
}


def folder_of(augmentation):
    data = tiny_data(augmentation=augmentation)
    return identify(FederatedTrainer(), tiny_model(), data, 0).default_folder


@pytest.mark.parametrize("make", [*MAKERS.values(), Noise], ids=[*MAKERS, "own"])
def test_each_image_has_its_own_draws_which_come_from_the_batchs_generator_alone(make):
    augmentation, images = Transforms(make(0.3)), IMAGES.clone()
    before = torch.get_rng_state(), np.random.get_state()[1], random.getstate()
    first, other, again = (augmentation(images, np.random.default_rng(n)) for n in (0, 1, 0))
    np.testing.assert_equal(np.random.get_state()[1], before[1])
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[2]
    assert type(first) is torch.Tensor
    assert len(torch.cat([first, other]).unique(dim=0)) == 12
    torch.rand(1), np.random.rand(), random.random()
    assert torch.equal(first, again)
    assert torch.equal(first, Transforms(make(0.3))(images, np.random.default_rng(0)))
    assert torch.equal(images, IMAGES)


@pytest.mark.parametrize("library", MAKERS)
def test_settings_name_the_run_and_earlier_draws_do_not(library):
    used = MAKERS[library](0.3)
    used({"scan": IMAGES[0]} if library == "monai" else IMAGES)
    assert folder_of(used) == folder_of(MAKERS[library](0.3)) != folder_of(MAKERS[library](0.2))


def test_a_transform_counts_as_it_is_when_the_run_starts():
    flip = v2.RandomHorizontalFlip(0.0)
    augmentation = Transforms(flip)
    flip.p = 1.0
    assert torch.equal(augmentation(IMAGES, np.random.default_rng(0)), IMAGES.flip(3))
    assert folder_of(augmentation) == folder_of([v2.RandomHorizontalFlip(1.0)])
    assert folder_of(lambda image: image * 0.9) != folder_of(lambda image: image * 0.8)


def test_a_function_that_takes_the_generator_gets_whole_batches():
    data = tiny_data(augmentation=lambda images, rng: torch.full_like(images, len(images)))
    assert (next(iter(data.train_dataloader()))[0] == 8).all()


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v2.RandomCrop(8), r"\(1, 12, 12\) into \(1, 8, 8\), which validation would not get"),
        ([v2.RandomRotation(20), v2.Normalize([0.13], [0.31])], "normalises"),
        (lambda image: image * 255, "normalises"),
        (lambda image: (image - image.mean()) / image.std(), "normalises"),
        (v1.ToTensor(), "ToTensor fails on a float tensor"),
        (v2.ToDtype(torch.uint8, scale=True), "must return a float tensor"),
        (v2.MixUp(num_classes=5), "mixes images"),
        (lambda image: image * OUT_OF_REACH.random(), "cannot seed"),
        (v2.RandomInvert, "give a transform"),
        ({"class_path": "torchvision.transforms.v2.RandomInvert", "q": 1}, "RandomInvert failed"),
        ("absent.Flip", "not the import path"),
    ],
)
def test_what_would_not_work_or_would_miss_validation_is_refused(transform, message):
    with pytest.raises(InputError, match=message):
        prepare(tiny_data(augmentation=transform), 0)


def test_noise_beyond_the_range_is_no_normalising():
    data = tiny_data(augmentation=v2.GaussianNoise(sigma=1, clip=False))
    assert next(iter(data.train_dataloader()))[0].min() < -1


def test_transforms_leave_the_models_draws_and_validation_alone():
    fit("plain", data=tiny_data(augmentation=None), rounds=1)
    fit(data=tiny_data(augmentation=v2.RandomHorizontalFlip(0.0)), rounds=1)
    assert_same_run("run", "plain")
    scores = FederatedTrainer(accelerator="cpu").test(ckpt_path="run")
    assert scores["amae"] == results()["test"]["amae"]
    with pytest.raises(InputError, match="in Python"):
        cli("fit", "--config=run/config.yaml", "--trainer.run_dir=again")


@pytest.mark.thorough
def test_a_config_names_transforms_and_repeats_the_run(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    key = "--data.augmentation.transforms"
    cli(
        *("fit", "--data.source.train_size=40", "--data.source.test_size=10"),
        *("--data.source.side=12", "--data.augmentation=Transforms"),
        *(f"{key}+=torchvision.transforms.v2.RandomRotation", f"{key}.degrees=[5,20]"),
        *(f"{key}+={__name__}.Noise", f"{key}.size=0.01", "--trainer.run_dir=run"),
        *("--trainer.rounds=1", "--trainer.devices=1", "--trainer.accelerator=cpu"),
    )
    cli("fit", "--config=run/config.yaml", "--trainer.run_dir=again")
    assert_same_run("run", "again")
    cli("fit", "--config=run/config.yaml", f"{key}.size=0.02", "--trainer.run_dir=other")
    assert results("other")["weights_sha256"] != results()["weights_sha256"]
    monkeypatch.setattr(Noise, "__call__", lambda self, image: image)
    with pytest.raises(InputError, match="has changed since"):
        cli("fit", "--config=run/config.yaml")
