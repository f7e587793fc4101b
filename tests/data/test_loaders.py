"""FederatedData in Lightning's own Trainer."""

import sys
from pathlib import Path

import pytest
import torch
from lightning import LightningModule, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from support import ROOT, finish, fit, tiny_data, tiny_model
from torch import nn

from fl_lightning import FederatedTrainer
from fl_lightning.data import ImageFolder
from fl_lightning.hooks import Callback

pytestmark = pytest.mark.usefixtures("without_figures")

# Within an epoch, at its last step, and after it.
POINTS = [("steps", 20), ("steps", 5), ("steps", 15), ("epochs", 15)]


class Tutorial(LightningModule):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(1, 2, 3), nn.Linear(200, 5)
        self.seen, self.scored = [], []

    def forward(self, images):
        return self.linear(self.convolution(images).view(len(images), -1))

    def training_step(self, batch, batch_idx):
        self.seen.append(batch)
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.scored += batch[0].sum((1, 2, 3)).tolist()

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Watching(Callback):
    def __init__(self, seen):
        self.seen = seen

    def on_batch(self, local, images, labels):
        self.seen.append((images.clone(), labels))
        return images, labels


def trainer(**settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(**quiet | {"accelerator": "cpu", "num_sanity_val_steps": 0} | settings)


def assert_same_batches(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "sampling", ["shuffled", pytest.param("balanced", marks=pytest.mark.thorough)]
)
def test_epochs_have_the_batches_of_a_centralised_run(sampling):
    data, module, expected = tiny_data(sampling=sampling), Tutorial(), []
    seed_everything(3)
    trainer(max_epochs=2).fit(module, data)
    fit(data=data, seed=3, rounds=2, centralized=True, callbacks=[Watching(expected)])
    assert_same_batches(module.seen, expected)
    loader = data.train_dataloader()
    assert_same_batches([*loader, *loader], expected)
    assert 2 * len(loader) == len(expected)
    assert (data.seed, data.num_classes, data.image_shape) == (3, 5, (1, 12, 12))
    assert 2 * data.class_counts.sum() == sum(len(labels) for _, labels in expected)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize(
    ("reloads", "points"),
    [(0, POINTS[:1]), *(pytest.param(n, POINTS, marks=pytest.mark.thorough) for n in (0, 1))],
)
def test_a_resumed_trainer_goes_on_with_the_batches_and_splits_that_it_had(reloads, points):
    whole, settings = Tutorial(), {"max_epochs": 3, "reload_dataloaders_every_n_epochs": reloads}
    seed_everything(3)
    saving = [
        ModelCheckpoint("steps", "{step}", save_top_k=-1, every_n_train_steps=5),
        ModelCheckpoint("epochs", "{step}", save_top_k=-1),
    ]
    trainer(callbacks=saving, **settings).fit(whole, tiny_data())
    assert len(whole.seen) == 45
    seed_everything(4)
    for folder, step in points:
        resumed, file = Tutorial(), f"{folder}/step={step}.ckpt"
        again = trainer(enable_checkpointing=False, **settings)
        again.fit(resumed, tiny_data(), ckpt_path=file)
        assert_same_batches(resumed.seen, whole.seen[step:])
        assert resumed.scored[-30:] == whole.scored[-30:]


def test_testing_and_predicting_see_the_test_images():
    data, module = tiny_data(), Tutorial()
    trainer().test(module, data)
    images = torch.cat([images for images, _ in data.test_dataloader()])
    assert module.scored == images.sum((1, 2, 3)).tolist()
    assert (len(images), len(data.test_dataloader())) == (30, 4)
    torch.testing.assert_close(torch.cat(trainer().predict(module, data)), module(images))


def test_a_trainer_leaves_the_name_of_the_run():
    data, federated, folders = tiny_data(), FederatedTrainer(), set()
    for _ in range(2):
        federated.partition(data, model=tiny_model())
        folders.add(federated.folder)
        trainer(max_steps=1, enable_checkpointing=False).fit(Tutorial(), data)
    assert len(folders) == 1


@pytest.mark.filterwarnings("ignore:You requested to overfit")
def test_overfitting_repeats_its_batches():
    module = Tutorial()
    trainer(max_epochs=2, overfit_batches=2).fit(module, tiny_data())
    assert_same_batches(module.seen[:2], module.seen[2:])


def test_printing_reads_nothing():
    assert "ImageFolder" in str(tiny_data(source=ImageFolder("absent")))


def test_a_batch_size_that_is_tuned_after_setup_takes_effect():
    data = tiny_data()
    data.setup()
    data.batch_size = 16
    assert len(next(iter(data.train_dataloader()))[1]) == 16


@pytest.mark.thorough
def test_a_trainer_of_several_processes_is_refused():
    Path("script.py").write_text(
        "from test_loaders import Tutorial, tiny_data, trainer\n"
        "trainer(devices=2, strategy='ddp', max_epochs=1).fit(Tutorial(), tiny_data())\n"
    )
    paths = f"{ROOT / 'tests'}:{ROOT / 'tests/data'}"
    process = finish(sys.executable, "script.py", PYTHONPATH=paths, GLOO_SOCKET_IFNAME="lo")
    assert process.returncode
    assert "set devices=1" in process.stderr
