"""What every method, and every tested pair of methods, must do."""

import math
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from cases import thorough, thorough_but
from method_cases import METHODS, TOGETHER, made, model_settings
from option_cases import OPTIONS
from support import assert_same_run, checkpoint, fit, rows, tiny_data, tiny_model
from torch import nn

from fl_lightning import Client, InputError, callbacks
from fl_lightning.data import Partition, Phantom
from fl_lightning.experiment.presets import presets
from fl_lightning.hooks import Callback
from fl_lightning.models import Binomial, CrossEntropy, OrdinalEncoding, SmallNet

pytestmark = pytest.mark.usefixtures("without_figures")

NOT_FOR_THRESHOLDS = {"FedVLS", "OrdinalPrior", "FedNTD", "HeadRefit"}
UNIFORM = {"CLIMB", "TrimmedMean"}
CASES = [*METHODS, "FedProx+CLIMB", "MOON+CLIMB", "MOON+CUCB", "FedALA+FedFed", "MOON+FedSAM"]
# These are alike enough to be tried together.
FAULTS = ("ClientDropout", "LabelNoise", "ScaledUpdates")
CASES = [*(case for case in CASES if case not in FAULTS), "+".join(FAULTS)]
# Between them, these have every method.
USUAL = [*TOGETHER, "FedAvg", "LocalOnly", "LogitAdjustment", "+".join(FAULTS)]
WITH_NEUTRAL = [case for case in CASES if METHODS.get(case, ({}, {}))[1] is not None]


@pytest.fixture(scope="module")
def fedavg(tmp_path_factory):
    hashes = {}

    def weights_of(weighting, cohort):
        if (weighting, cohort) not in hashes:
            method, folder = callbacks.FedAvg(weighting), tmp_path_factory.mktemp("fedavg")
            results = fit(folder, callbacks=[method], clients_per_round=cohort, rounds=4)
            hashes[weighting, cohort] = results["weights_sha256"]
        return hashes[weighting, cohort]

    return lambda case, cohort: weights_of(
        "uniform" if UNIFORM & set(case.split("+")) else "samples", cohort
    )


def test_every_shipped_method_is_under_contract_and_has_a_preset():
    assert set(METHODS) == set(callbacks.__all__) - {"EarlyStopping"}
    assert set(METHODS) == {name for case in USUAL for name in case.split("+")}
    assert {f"method/{name.lower()}" for name in METHODS} < set(presets())


@pytest.mark.parametrize("case", WITH_NEUTRAL)
def test_the_neutral_setting_is_fedavg(case, fedavg):
    """CUCB is neutral when everyone takes part."""
    cohort = None if "CUCB" in case else 3
    results = fit(callbacks=made(case, neutral=True), clients_per_round=cohort, rounds=4)
    assert results["weights_sha256"] == fedavg(case, cohort)


@pytest.mark.slow
@pytest.mark.parametrize("cohort", [thorough(None), 3])
@pytest.mark.parametrize("case", thorough_but(USUAL, CASES + TOGETHER))
def test_workers_and_interruptions_change_nothing(case, cohort, fedavg):
    run = partial(fit, clients_per_round=cohort, rounds=4)
    results = run("whole", callbacks=made(case))
    run("parts", callbacks=made(case), devices=2, rounds=2)
    run("parts", callbacks=made(case), devices=2)
    assert_same_run("parts", "whole")
    is_neutral = case in ("FedAvg", "Ditto") or (case == "CUCB" and cohort is None)
    assert (results["weights_sha256"] == fedavg(case, cohort)) == is_neutral


@pytest.mark.slow
@pytest.mark.parametrize("options", thorough_but(OPTIONS[:4], OPTIONS))
def test_options_give_the_same_bits_on_two_workers_and_after_a_resume(options):
    run = partial(fit, clients_per_round=3, rounds=4)
    run("whole", **options())
    run("parts", **options(), devices=2, rounds=2)
    run("parts", **options(), devices=2)
    assert_same_run("parts", "whole")


class Pretrained(SmallNet):
    """Its file is gone by the time that the run resumes, as on another cluster."""

    def __init__(self, width):
        super().__init__(width)
        # Unlike the built layers, this one is the same object in the next fit.
        self.norm = nn.BatchNorm2d(1)

    def load_pretrained(self):
        self.load_state_dict(torch.load("pretrained.pt"))

    def forward(self, images):
        return super().forward(self.norm(images))


class Interruption(Callback):
    """In the middle of a step, where methods have frozen layers and changed their momentum."""

    def on_before_step(self, local, closure):
        if os.environ.get("INTERRUPT") == str(local.round):
            raise KeyboardInterrupt

    def on_round_end(self, round):
        """A cohort may be empty."""
        if os.environ.get("INTERRUPT") == str(round.number):
            raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("case", thorough_but([*TOGETHER[:2], "LocalOnly"], CASES + TOGETHER))
def test_a_pretrained_model_resumes_and_survives_exceptions(case, monkeypatch):
    """In a small cohort, some clients first train after the resume."""
    donor = Pretrained(4)
    donor.build(1, 12, 12)
    noise = torch.Generator().manual_seed(0)
    state = donor.state_dict().items()
    torch.save({k: 0.1 + torch.rand(t.shape, generator=noise) for k, t in state}, "pretrained.pt")

    def parts():
        model = Client(Pretrained(4), **model_settings(made(case)))
        return {"model": model, "callbacks": [*made(case), Interruption()]}

    run = partial(fit, clients_per_round=2)
    run("whole", **parts())
    same = parts()
    for round in "12":
        monkeypatch.setenv("INTERRUPT", round)
        with pytest.raises(KeyboardInterrupt):
            run("parts", **same)
    monkeypatch.delenv("INTERRUPT")
    run("parts", **same, rounds=2)
    Path("pretrained.pt").unlink()
    run("parts", **parts())
    assert_same_run("parts", "whole")


class Awkward(Partition):
    """After validation takes its share: 1, 3 and batch + 1 samples, two classes only, the rest."""

    def assign(self, labels, num_classes, rng):
        owners = np.where(labels < 2, rng.randint(3, 5, len(labels)), 4)
        owners[:16] = [0] + [1] * 4 + [2] * 11
        return owners


@pytest.mark.slow
@pytest.mark.parametrize("head", [thorough(Binomial), thorough(CrossEntropy), OrdinalEncoding])
@pytest.mark.parametrize("case", thorough_but([c for c in CASES if "+" not in c], CASES))
def test_every_head_trains_with_awkward_clients(case, head):
    # The last map of these images is one pixel, on which one sample has no batch statistics.
    data = tiny_data(source=Phantom(train_size=150, test_size=10, side=8), partition=Awkward())
    adam = partial(torch.optim.Adam, lr=0.01)
    model = tiny_model(head=head(), optimizer=adam, **model_settings(made(case)))
    if head is OrdinalEncoding and case in NOT_FOR_THRESHOLDS:
        with pytest.raises(InputError, match=f"{case}.*OrdinalEncoding"):
            fit(model=model, data=data, callbacks=made(case))
        return
    fit(model=model, data=data, callbacks=made(case), rounds=4)
    assert all(tensor.isfinite().all() for tensor in checkpoint()["state_dict"].values())
    assert all(math.isfinite(row[f"client/{k}/loss"]) for row in rows() for k in row["cohort"])
    assert {client for row in rows() for client in row["cohort"]} == set(range(5))
    assert rows()[-1]["train/loss"] < rows()[0]["train/loss"]


@pytest.mark.slow
@pytest.mark.parametrize("case", thorough_but(TOGETHER[:2], TOGETHER))
def test_methods_in_bf16(case):
    run = partial(fit, clients_per_round=3, precision="bf16-mixed", deterministic=True)
    run("whole", callbacks=made(case))
    run("parts", callbacks=made(case), devices=2, rounds=2)
    run("parts", callbacks=made(case))
    assert_same_run("parts", "whole")
