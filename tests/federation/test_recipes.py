"""Schedules, local steps, class weights, and what hooks see of them."""

from functools import partial
from pathlib import Path

import pytest
import torch
from support import (
    TINY,
    OneWeight,
    checkpoint,
    cli,
    fit,
    one_weight,
    results,
    rows,
    sites,
    tiny_data,
    tiny_model,
)
from torch import nn
from torch.optim import SGD, lr_scheduler

from fl_lightning import Client, FederatedTrainer, InputError
from fl_lightning.callbacks import FedLC, FedRep, FedSAM
from fl_lightning.hooks import Callback
from fl_lightning.models import WeightedKappa

pytestmark = pytest.mark.usefixtures("without_figures")


def rates(run_dir="run"):
    return pytest.approx([row["train/lr"] for row in rows(run_dir)])


def scheduled(scheduler, **settings):
    return tiny_model(optimizer=partial(SGD, lr=0.06), lr_scheduler=scheduler, **settings)


def single_weight(labels, batch_size=100, model=None, lr=0.5, **settings):
    client = Client(nn.Identity(), OneWeight(), partial(SGD, lr=lr), **model or {})
    data = sites(labels, batch_size=batch_size, num_classes=9)
    fit(model=client, data=data, **{"rounds": 1} | settings)
    return pytest.approx(checkpoint()["state_dict"]["head.w"].item())


def test_the_rate_warms_up_and_then_follows_the_scheduler_round_by_round():
    model = scheduled(partial(lr_scheduler.StepLR, step_size=1, gamma=0.5), warmup_rounds=2)
    fit(model=model, rounds=5, local_epochs=2, clients_per_round=1)
    assert rates() == [0.02, 0.04, 0.06, 0.03, 0.015]


def test_a_plateau_scheduler_follows_the_monitor_after_a_resume_too():
    never_better = partial(lr_scheduler.ReduceLROnPlateau, factor=0.5, patience=0, threshold=0.99)
    for rounds in (2, 5):
        fit(model=scheduled(never_better, warmup_rounds=1), rounds=rounds, clients_per_round=1)
    assert rates() == [0.03, 0.06, 0.06, 0.03, 0.015]


@pytest.mark.parametrize(("length", "is_cut_short"), [(2, False), (500, True)])
def test_a_cosine_that_outlasts_the_run_is_pointed_out(capsys, length, is_cut_short):
    fit(model=scheduled(partial(lr_scheduler.CosineAnnealingLR, T_max=length)), rounds=2)
    assert ("its cosine, which lasts" in capsys.readouterr().out) == is_cut_short


def test_a_scheduler_is_one_run_from_python_the_command_line_and_its_config(capsys):
    options = ["--model.lr_scheduler=CosineAnnealingLR", "--model.lr_scheduler.T_max=1"]
    folder = cli("fit", *TINY, "--trainer.devices=1", *options).trainer.folder
    assert "rises again after round 1" in capsys.readouterr().out
    assert rates(folder) == [1e-3, 0, 1e-3]
    trainer = FederatedTrainer(rounds=3, devices=1)
    model = tiny_model(lr_scheduler=lambda one: lr_scheduler.CosineAnnealingLR(one, 1))
    trainer.fit(model, tiny_data(), 0)
    assert trainer.folder == folder
    cli("fit", "--config", folder / "config.yaml", "--trainer.run_dir=again")
    assert results("again")["weights_sha256"] == results(folder)["weights_sha256"]


def test_a_schedule_that_no_config_can_hold_still_tells_runs_apart():
    def run(base):
        fit(model=scheduled(partial(lr_scheduler.LambdaLR, lr_lambda=lambda k: base**k)), rounds=1)

    run(0.5)
    with pytest.raises(InputError, match=r"variable base|lr_scheduler"):
        run(0.9)


def test_local_steps_go_through_small_clients_again():
    # Each step halves the distance to the label, whether a pass has one batch or ten.
    assert single_weight([[4] * 2, [4] * 20], batch_size=2, local_steps=3) == 4 * (1 - 0.5**3)


def test_clipping_bounds_the_step():
    assert one_weight([[4, 4]], gradient_clip_val=1.0) == 0.5


def test_accumulated_batches_are_one_large_batch_under_fedsam_too():
    labels, method = [[1, 2, 3, 8]], FedSAM(rho=0.5)
    whole = one_weight(labels, method, run_dir="whole")
    assert single_weight(labels, 2, accumulate_grad_batches=2, callbacks=[method]) == whole.expected
    assert whole == 0.5 * (3.5 + 0.5)


def test_the_head_has_its_own_rate():
    assert single_weight([[4, 4]], model={"head_lr": 0.25}) == 1


@pytest.mark.parametrize(("weights", "mean"), [("balanced", 2), ([1, 0, 0, 0, 9, 0, 0, 0, 0], 3)])
def test_class_weights(weights, mean):
    assert single_weight([[0, 0, 0, 4]], model={"class_weights": weights}, lr=1) == mean


def test_hooks_see_the_optimiser_the_rate_and_the_steps():
    seen = []

    class Watch(Callback):
        def on_client_start(self, local):
            seen.append((local.optimizer, local.lr, local.steps))

        def on_client_end(self, local):
            seen.append((type(local.optimizer), local.lr, local.steps))

    model = scheduled(partial(lr_scheduler.ExponentialLR, gamma=0.5))
    settings = {"local_steps": 3, "accumulate_grad_batches": 2, "clients_per_round": 1}
    fit(model=model, callbacks=[Watch()], rounds=2, **settings)
    assert seen == [(None, 0.06, 0), (SGD, 0.06, 3), (None, 0.03, 0), (SGD, 0.03, 3)]


def test_each_phase_keeps_its_own_optimiser():
    fit(callbacks=[FedRep()], keep_optimizer_state=True, rounds=2)
    for owner, parameters in (("optimizer", 2), ("optimizer1", 12)):
        kept = torch.load(f"run/clients/{owner}/client0-round2.pt")["state"]
        assert len(kept) == parameters
        assert kept[0]["step"] % 2 == 0


def test_a_phase_of_another_length_leaves_the_schedule_where_it_is():
    cycle = partial(lr_scheduler.OneCycleLR, max_lr=[0.1, 0.2], total_steps=2)
    fit(model=scheduled(cycle, head_lr=0.1), callbacks=[FedRep(head_epochs=4)], rounds=2)
    assert len(rows()) == 2


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ({"optimizer": torch.optim.LBFGS}, {}, "LBFGS cannot be used"),
        ({"optimizer": torch.optim.SparseAdam}, {}, "SparseAdam cannot be used"),
        ({"optimizer": torch.optim.Muon}, {}, "configure_optimizers: Muon only supports 2D"),
        ({"lr_scheduler": lr_scheduler.StepLR}, {}, "model.lr_scheduler: .*step_size"),
        (
            {"lr_scheduler": partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=2)},
            {},
            "cannot last",
        ),
        ({"lr_scheduler": lr_scheduler.ReduceLROnPlateau}, {"monitor": "accuracy"}, "mode=max"),
        ({"class_weights": [1, 2]}, {}, "2 numbers, but there are 5 classes"),
        ({"class_weights": "balanced", "head": WeightedKappa()}, {}, "WeightedKappa"),
        ({"class_weights": "balanced"}, {"callbacks": [FedLC()]}, "cannot be combined"),
        ({}, {"local_steps": 3, "local_epochs": 2}, "takes the place of local_epochs"),
    ],
)
def test_refused_before_training(model, settings, message):
    with pytest.raises(InputError, match=message):
        fit(model=tiny_model(**model), **settings)
    assert not Path("run/run.json").exists()


def test_a_subclass_keeps_attributes_that_are_named_like_the_new_settings():
    class Mine(Client):
        def __init__(self):
            super().__init__()
            self.register_buffer("class_weights", torch.ones(5))
            self.norm, self.metrics, self.head_lr = nn.Identity(), [], 9.0

    model = Mine()
    model.freeze()
    model.unfreeze()
    fit(model=model, rounds=1)
    assert (checkpoint()["config"]["model"]["init_args"], model.head_lr) == ({}, 9.0)
    assert model.configure_optimizers().param_groups[-1]["lr"] == 1e-3


def test_a_setting_that_is_assigned_later_takes_effect():
    model = scheduled(None)
    model.warmup_rounds = 1
    fit(model=model, rounds=2)
    assert rates() == [0.03, 0.06]
    with pytest.raises(InputError, match="head_lr must be at least 0"):
        model.head_lr = -1


def test_a_run_with_nested_schedulers_is_tested_but_not_repeated_from_its_config():
    def nested(optimizer):
        parts = [lr_scheduler.ConstantLR(optimizer, 0.5), lr_scheduler.StepLR(optimizer, 1)]
        return lr_scheduler.SequentialLR(optimizer, parts, [1])

    fit(model=scheduled(nested))
    assert rates() == [0.03, 0.06, 0.006]
    assert FederatedTrainer().test(ckpt_path="run")["amae"] == results()["test"]["amae"]
    with pytest.raises(InputError, match="only Python can give a scheduler that holds others"):
        cli("fit", "--config=run/config.yaml")


def test_the_plateau_scheduler_has_its_short_name(capsys):
    with pytest.raises(SystemExit):
        cli("fit", "--model.lr_scheduler=ReduceLROnPlateau", "--print_config")
    assert "torch.optim.lr_scheduler.ReduceLROnPlateau" in capsys.readouterr().out


def test_a_setting_that_an_override_would_drop_is_refused():
    class Own(Client):
        def configure_optimizers(self):
            return SGD(self.parameters())

    with pytest.raises(InputError, match=r"replaces the one that applies model\.head_lr"):
        fit(model=Own(head_lr=0.1))
