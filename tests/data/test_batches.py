import numpy as np
import pytest
import torch
from support import fit, rows, tiny_data, tiny_model, write_image

from fl_lightning import Client, FederatedData, FederatedTrainer, InputError
from fl_lightning.callbacks import Ditto, FedProx
from fl_lightning.data import Augmentation, Dirichlet
from fl_lightning.data.module import prepare
from fl_lightning.data.sampling import balanced_order
from fl_lightning.experiment.describing import identify


def training_set(**settings):
    return prepare(tiny_data(**settings), 0).samples("train", torch.device("cpu"))


def epoch(samples, batch_size=None):
    return [*samples.training_batches(np.random.default_rng(0), batch_size)]


def test_batches_are_counted_as_they_are_served():
    whole = training_set()
    for count in (0, 1, 2, 8, 9, 10, 17):
        samples = whole.subset(slice(count))
        for size in (None, 1, 3, 10**12):
            assert samples.num_batches(size) == len(epoch(samples, size))


def test_a_balanced_epoch_keeps_its_length_and_repeats_no_image_sooner_than_it_must():
    labels, rng = np.repeat([0, 2, 5], [20, 3, 2]), np.random.default_rng(0)
    epochs = [balanced_order(labels, rng) for _ in range(30)]
    for order in epochs:
        assert sorted(np.unique(labels[order], return_counts=True)[1]) == [8, 8, 9]
        draws = np.bincount(order, minlength=25)
        assert all(np.ptp(draws[labels == label]) <= 1 for label in (0, 2, 5))
        assert np.count_nonzero(np.diff(labels[order])) > 2
    assert {np.bincount(labels[order]).argmax() for order in epochs} == {0, 2, 5}
    assert len(np.unique(epochs)) == 25


def test_balanced_sampling_changes_training_batches_only():
    samples = training_set(sampling="balanced")
    assert np.ptp(samples.class_counts) > 10
    assert np.ptp(torch.cat([labels for _, labels in epoch(samples)]).bincount().numpy()) <= 1
    assert torch.cat([labels for _, labels in samples.batches()]).tolist() == [*samples.labels]


class WithOwnStep(Client):
    def validation_step(self, batch):
        self.log("largest", float(len(batch[1])), reduce_fx="max")


def test_the_loaders_for_scoring_take_the_batch_size_for_evaluation():
    data = tiny_data(eval_batch_size=25)
    assert [len(labels) for _, labels in data.test_dataloader()] == [25, 5]
    assert len(data.test_dataloader()) == 2
    assert len(next(iter(data.train_dataloader()))[1]) == 8
    data.eval_batch_size = None
    assert len(next(iter(data.val_dataloader()))[1]) == 8


@pytest.mark.usefixtures("without_figures")
def test_all_scoring_takes_the_batch_size_for_evaluation(monkeypatch):
    sizes, forward = [], Client.forward
    monkeypatch.setattr(Client, "forward", lambda m, x: sizes.append(len(x)) or forward(m, x))
    model, data = WithOwnStep(), tiny_data(eval_batch_size=25)
    fit(model=model, data=data, rounds=1, callbacks=[Ditto()])
    # The global model's validation, twice, and its test. Then the four personal models' tests.
    assert sizes.count(25) == 3 + 4
    assert rows()[0]["val/largest"] == 25
    for number in range(26):
        write_image(f"new/{number}.png")
    FederatedTrainer(run_dir="run").predict("new", model=model)
    assert sizes[-2:] == [25, 1]


def test_the_usual_batch_size_for_evaluation_names_the_usual_run():
    usual, same, other = (
        identify(FederatedTrainer(), tiny_model(), tiny_data(eval_batch_size=size), 0)
        for size in (None, 8, 9)
    )
    assert usual.default_folder == same.default_folder != other.default_folder


def test_text_is_no_switch():
    for cls, name in ((FederatedTrainer, "compile"), (FedProx, "adaptive")):
        with pytest.raises(InputError, match=f"{name} must be true or false, not 'false'"):
            cls(**{name: "false"})


def test_numpy_numbers_and_a_float64_default_give_the_same_name_and_batches():
    def outcome(whole, fraction):
        data = tiny_data(
            partition=Dirichlet(fraction(0.3), num_clients=whole(3)),
            augmentation=Augmentation(fraction(0.3), 0, whole(1), brightness=fraction(0.1)),
            batch_size=whole(7),
            image_size=whole(10),
            val_fraction=fraction(0.1),
            test_seed=whole(1),
        )
        folder = identify(FederatedTrainer(), tiny_model(), data, 0).default_folder
        return folder, [(images.tolist(), images.dtype) for images, _ in data.train_dataloader()]

    expected = outcome(int, float)
    torch.set_default_dtype(torch.float64)
    try:
        assert outcome(np.int64, np.float32) == expected
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 10**9}, "1,000,000,000, and the limit is"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"image_size": np.float32(7.5)}, "image_size must be a whole number"),
        ({"eval_batch_size": 0}, "eval_batch_size must be at least 1"),
        ({"keep_features": "false"}, "keep_features must be true or false"),
        ({"sampling": "weighted"}, "shuffled or balanced"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        FederatedData(**settings)
