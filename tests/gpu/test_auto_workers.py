"""How many workers `devices=auto` puts on the GPUs."""

import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from cuda_support import driver_says, on_cuda
from modules import Plain, seeded
from support import assert_same_run, results

from fl_lightning import Client, FederatedData, FederatedTrainer
from fl_lightning.callbacks import TrimmedMean
from fl_lightning.data import IID, Phantom
from fl_lightning.federation.load import load_of
from fl_lightning.hooks import Callback
from fl_lightning.models import ConvNet, ResNet
from fl_lightning.runtime import sharing
from fl_lightning.runtime.hardware import Hardware

pytestmark = [pytest.mark.gpu, pytest.mark.pretend, pytest.mark.usefixtures("without_figures")]

SMALL = sharing.Load(operators=40, flops=2e9, moved=7e7, steps=70, summed=10**6, memory=1e8)


@pytest.fixture(autouse=True)
def node(monkeypatch):
    """Two idle cards, and plenty of cores and memory."""
    monkeypatch.setenv("PRETEND_GPUS", "2")
    monkeypatch.setattr(sharing, "available_cores", lambda: 32)
    monkeypatch.setattr(sharing, "CGROUPS", Path.cwd())
    monkeypatch.setattr(sharing, "OWN_CGROUPS", Path("cgroup"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**12))
    driver_says(monkeypatch, "Default, 80000", "Default, 80000")


def workers(cohort=50, load=SMALL, **settings):
    hardware = replace(Hardware("cuda", None, None, 1, "32-true", None), **settings)
    shared = sharing.may_share(hardware, cohort) and sharing.sharing_workers(hardware, cohort, load)
    return shared or hardware.local_workers(cohort)


def load(model, side=32, callbacks=(), **settings):
    data = FederatedData(Phantom(5, 20, 5, side), IID(2), **settings)
    run = FederatedTrainer(callbacks=[*callbacks])._plan(model, data, 0)
    run.model.build(run.data.cache.shape, 5, 0)
    return load_of(run, cohort=50)


def test_up_to_four_share_a_card_and_none_that_saves_no_turn():
    assert [workers(cohort) for cohort in (1, 2, 3, 5, 8, 9, 50)] == [1, 2, 3, 5, 8, 5, 8]


def test_no_more_share_a_card_than_keep_it_busy():
    """The host takes 2.8 ms for a step, and the card half of that."""
    assert workers(48, replace(SMALL, flops=1.4e10)) == 4


def test_settings_that_rule_it_out():
    assert [workers(devices=2), workers(backend="nccl"), workers(threads=15)] == [2, 2, 2]
    assert workers(threads=9) == 3


@pytest.mark.parametrize(
    "change", [{"flops": 3e10}, {"moved": 9e8}, {"summed": 10**9}, {"memory": 2e10}], ids=str
)
def test_a_load_that_would_not_gain_or_fit_keeps_its_card(change):
    assert workers(load=replace(SMALL, **change)) == 2


@pytest.mark.parametrize(
    "second", [["Exclusive_Process, 80000"], ["Default, 4000"], ["Default, [N/A]"], []], ids=str
)
def test_one_card_that_is_exclusive_busy_or_unknown_rules_it_out(monkeypatch, second):
    driver_says(monkeypatch, "Default, 80000", *second)
    assert workers() == 2


def test_a_driver_that_does_not_answer_rules_it_out():
    Path("nvidia-smi").write_text("#!/bin/sh\nexit 9\n")
    assert workers() == 2


def test_the_jobs_memory_on_the_host_counts(monkeypatch):
    Path("cgroup").write_text("0::/job/step\n")
    Path("job/step").mkdir(parents=True)
    Path("job/step/memory.max").write_text("max\n")
    Path("job/memory.max").write_text(f"{26 * 10**9}\n")
    assert workers() == 3
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "8000")
    assert workers() == 2


@pytest.mark.thorough
def test_the_load_tells_small_models_from_large_ones(monkeypatch):
    small = load(Client(ConvNet()))
    assert workers(load=replace(load(Client(ResNet()), side=224), steps=10**6)) == 2
    assert load(Client(ConvNet()), callbacks=[TrimmedMean()]).memory > small.memory + 50 * 2.2e6
    assert load(Client(ConvNet()), on_device=True).memory == small.memory + 25 * 32 * 32
    # The convolution and the linear layer, forward and backward, for a batch of 32.
    assert load(seeded(Plain), side=12).flops == 3 * 2 * (25 * 4 * 9 + 100 * 5) * 32
    # The round that was fastest with four workers on a real card.
    monkeypatch.setenv("PRETEND_GPUS", "1")
    assert workers(load=replace(small, steps=7)) == 4


def test_a_run_that_cannot_be_sent_stays_in_its_process(monkeypatch):
    class Locked(Callback):
        def __reduce__(self):
            return type(self), (), {"lock": threading.Lock()}

    monkeypatch.setenv("PRETEND_GPUS", "1")
    assert on_cuda(devices="auto", rounds=1, callbacks=[Locked()])["workers"] == 1


@pytest.mark.slow
@pytest.mark.thorough
def test_workers_that_share_a_card_give_the_same_bits(monkeypatch):
    monkeypatch.setenv("PRETEND_GPUS", "1")
    for devices in ("auto", 1):
        on_cuda(str(devices), devices=devices, rounds=2, clients_per_round=2)
    assert results("auto")["workers"] == 2
    assert_same_run("auto", "1")
