import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_same_run, fit, tiny_data

from fl_lightning.data import ImageFolder, read_ahead
from fl_lightning.data.module import prepare

pytestmark = pytest.mark.usefixtures("without_figures")


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("depth", ["u1", "u2"])
@pytest.mark.first_cases
def test_images_held_on_the_device_give_the_same_run(accelerator, depth):
    for number in range(40):
        pixels = np.random.default_rng(number).integers(0, np.iinfo(depth).max, (8, 8), depth)
        Path(f"set/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"set/{number % 2}/{number}.png")
    for name, on_device, devices in (("mapped", False, 1), ("held", True, 2)):
        data = tiny_data(source=ImageFolder("set"), on_device=on_device)
        fit(name, data=data, accelerator=accelerator, deterministic=True, devices=devices)
    assert_same_run("held", "mapped")


def on_a_gpu(on_device):
    return prepare(tiny_data(on_device=on_device), 0).samples("train", torch.device("cuda", 0))


@pytest.mark.gpu
def test_batches_that_are_read_ahead_have_the_same_draws_and_bits(monkeypatch):
    monkeypatch.setattr("fl_lightning.data.samples.VALUES_AT_A_TIME", 3000)

    def batches(samples):
        rng = np.random.default_rng(0)
        # Whoever takes the batches may draw from the same generator.
        found = [(batch, rng.random()) for batch in samples.training_batches(rng)]
        found += [(batch, 0) for batch in samples.batches(7)]
        return [(images.tolist(), labels.tolist(), draw) for (images, labels), draw in found]

    assert batches(on_a_gpu(False)) == batches(on_a_gpu(True))


@pytest.mark.gpu
def test_the_next_batch_is_read_meanwhile_and_no_thread_stays(monkeypatch):
    readers, second, take = [], threading.Event(), np.take

    def noting(*arguments, **settings):
        readers.append(threading.current_thread())
        if len(readers) == 2:
            second.set()
        if len(readers) > 2:
            raise OSError("stale handle")
        take(*arguments, **settings)

    samples = on_a_gpu(False)
    monkeypatch.setattr(read_ahead.np, "take", noting)
    batches = samples.batches()
    next(batches)
    assert second.wait(30)
    del batches
    assert not any(reader.is_alive() for reader in readers)
    with pytest.raises(OSError, match="stale handle"):
        next(samples.batches())
    assert not any(reader.is_alive() for reader in readers)
