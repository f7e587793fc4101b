"""Users' LightningModules and Lightning callbacks in a federation."""

import multiprocessing
from functools import partial
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from cases import thorough_but
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.cli import OptimizerCallable
from method_cases import METHODS, TOGETHER, made
from modules import Busy, Noise, Plain, Tally, seeded
from support import (
    TINY,
    assert_same_run,
    begin_under,
    checkpoint,
    cli,
    fit,
    results,
    rows,
    table,
    tiny_data,
    tiny_model,
    write_image,
)
from torch import nn
from torch.nn import functional as F

from fl_lightning import Client, FederatedData, FederatedTrainer, InputError
from fl_lightning.callbacks import MOON, FedLC, FedRep
from fl_lightning.experiment.identity import Experiment
from fl_lightning.models import CrossEntropy, SmallNet

pytestmark = pytest.mark.usefixtures("without_figures")

WITHOUT_MODEL = [option for option in TINY if not option.startswith("--model")]


class Twin(Plain):
    """The same function as `twin_client`, with a bare loss."""

    def __init__(self, norm=nn.BatchNorm1d):
        L.LightningModule.__init__(self)
        self.out = nn.Linear(8, 5)
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(144, 8), norm(8), nn.Tanh())

    def forward(self, x):
        return self.out(self.body((x - 0.5) / 0.5))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def twin_client(norm=nn.BatchNorm1d):
    twin = seeded(Twin, norm=norm)
    client = Client(twin.body, CrossEntropy(), lambda some: torch.optim.SGD(some, 0.05))
    client.build((1, 12, 12), 5, 0)
    client.head.linear.load_state_dict(twin.out.state_dict())
    return client


@pytest.mark.slow
@pytest.mark.parametrize("case", thorough_but(TOGETHER[:2], [*TOGETHER, *METHODS]))
@pytest.mark.first_cases
def test_every_method_treats_a_plain_module_like_a_client(case, monkeypatch):
    # Runs that differ draw other samples, and the two order their parameters' noise differently.
    monkeypatch.setitem(METHODS["DPSGD"][0], "noise_multiplier", 0.0)
    monkeypatch.setattr(Experiment, "digest", lambda *_: "")
    norm = nn.LayerNorm if "DPSGD" in case else nn.BatchNorm1d
    fit("plain", seeded(Twin, norm=norm), callbacks=made(case), clients_per_round=3)
    fit("client", twin_client(norm), callbacks=made(case), clients_per_round=3)
    for key in ("train/loss", "val/loss"):
        ours, theirs = ([row[key] for row in rows(run)] for run in ("plain", "client"))
        assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_subclass_with_lightnings_signature_and_a_bare_loss():
    class Bare(Client):
        def training_step(self, batch, batch_idx):
            return self.head.loss(self(batch[0]), batch[1])

    for cls in (Client, Bare):
        fit(cls.__name__, cls(SmallNet(4)), callbacks=[FedLC(), MOON(projection_size=8)], rounds=2)
    assert_same_run("Client", "Bare")


def test_a_plain_module_from_the_command_line_through_test_predict_and_export():
    options = ["--model=modules.Busy", "--model.width=3", "--trainer.devices=1"]
    options += ["--trainer.callbacks+=modules.Noise", "--trainer.callbacks.scale=0.02"]
    options += ["--trainer.callbacks+=modules.Tally", "--trainer.callbacks.step=3"]
    options += ["--trainer.monitor=val_acc", "--trainer.monitor_mode=max"]
    cli("fit", *WITHOUT_MODEL, *options, "--trainer.run_dir=run")
    scores = [row["val/val_acc"] for row in rows()]
    assert results()["best_round"] == 1 + np.argmax(scores)
    cli("fit", "--config=run/config.yaml", "--trainer.run_dir=again")
    assert_same_run("run", "again")

    trainer = FederatedTrainer(run_dir="run")
    tested = trainer.test()
    assert all(tested[name] == results()["test"][name] for name in ("amae", "test_loss", "tally"))
    write_image("new/a.png", size=(12, 12))
    cli("predict", "--ckpt_path=run", "--images=new")
    cli("export", "--ckpt_path=run")
    exported = torch.export.load("export/model.pt2").module()
    module = Busy.load_from_checkpoint("run/best.ckpt").eval()
    module.temperature = 1.1 ** results()["best_round"]
    images = torch.rand(4, 1, 12, 12)
    torch.testing.assert_close(exported(images)[0], module(images).exp())
    assert len(table("predictions.csv")) == 1


def test_a_callback_that_python_made_is_heard_in_a_later_test_or_else_missed_aloud(capsys):
    settings = {"rounds": 2, "devices": 1, "run_dir": "run"}
    trainer = FederatedTrainer(**settings, callbacks=[Tally(3)])
    model = tiny_model()
    in_the_run = trainer.fit(model, tiny_data())["test"]["tally"]
    assert in_the_run > 3
    assert trainer.test()["tally"] == in_the_run
    assert trainer.fit(model, tiny_data())["test"]["tally"] == in_the_run
    assert FederatedTrainer(**settings, callbacks=[Tally(3)]).test()["tally"] == in_the_run
    assert "tally" not in FederatedTrainer(**settings).test()
    assert "unlike in the run: Tally" in "".join(capsys.readouterr())


def test_a_second_fit_starts_from_the_same_module():
    module = seeded(Busy)
    for run in ("one", "two"):
        fit(run, module, rounds=2)
    assert_same_run("one", "two")
    assert module.state_dict().keys() == checkpoint("two", "best")["state_dict"].keys()
    assert torch.equal(module.out.weight, checkpoint("two", "best")["state_dict"]["out.weight"])
    assert module._trainer is None


def test_a_client_loads_from_a_run():
    model = tiny_model(head=CrossEntropy())
    fit(model=model)
    loaded = Client.load_from_checkpoint("run/best.ckpt", prediction="median").eval()
    images = torch.rand(3, 1, 12, 12)
    assert torch.equal(loaded(images), model(images))
    assert (type(loaded.head), loaded.prediction) == (CrossEntropy, "median")


def test_logged_values_are_reduced_as_in_lightning():
    class Logging(Plain):
        def training_step(self, batch, batch_idx):
            labels = batch[1].double()
            self.log("train/grade", labels.mean())
            self.log("images", len(labels), reduce_fx="sum")
            self.log("index", batch_idx, reduce_fx=torch.max)
            self.log("first", batch_idx == 0, batch_size=1)
            self.log("loss", 7.0)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("accuracy", 2.0)

    class Look(L.Callback):
        def on_validation_end(self, trainer, pl_module):
            trainer.should_stop = trainer.callback_metrics.get("val/accuracy", 2) <= 1

    fit(model=Logging(), callbacks=[Look()], centralized=True)
    (row,) = rows()
    batches = -(-(row["train/images"] - 1) // 8)
    assert row["train/index"] + 1 == batches
    assert row["train/first"] == pytest.approx(1 / batches)
    assert (row["train/grade"] * row["train/images"]) == pytest.approx(
        round(row["train/grade"] * row["train/images"])
    )
    assert (row["train/loss"], row["val/own_accuracy"]) == (7, 2)


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(12, 4)
        self.calls = 0

    def forward(self, images):
        self.calls += self.training
        return super().forward(images) * (1 + self.calls / 100)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def test_extra_state_goes_on_from_round_to_round_and_into_the_checkpoint():
    fit("whole", Client(seeded(Counting)), local_steps=2)
    fit("parts", Client(seeded(Counting)), local_steps=2, rounds=1)
    fit("parts", Client(seeded(Counting)), local_steps=2)
    assert_same_run("parts", "whole")
    assert checkpoint("parts")["state_dict"]["backbone._extra_state"] == {"calls": 6}


def test_layers_from_setup_and_what_the_checkpoint_hooks_keep():
    class Late(Plain):
        def setup(self, stage):
            self.out = nn.Linear(100, 5)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = [self.current_epoch]

        def on_load_checkpoint(self, checkpoint):
            Path("loaded").write_text(str(checkpoint["mine"]))

    fit("whole", seeded(Late))
    fit("parts", seeded(Late), rounds=1)
    Path("loaded").unlink(missing_ok=True)
    fit("parts", seeded(Late))
    assert_same_run("parts", "whole")
    assert checkpoint("parts")["mine"] == [2]
    assert Path("loaded").exists()


def test_layers_in_eval_mode_stay_so():
    module = seeded(Plain)
    module.norm.eval()
    fit(model=module, rounds=1)
    assert module.norm.num_batches_tracked == 0
    assert "1 of the model's layers are in eval mode" in results()["notes"][0]
    with pytest.raises(InputError, match="modes"):
        fit(model=seeded(Plain), rounds=1)


def test_the_callers_modes_of_torch_change_nothing():
    fit("usual", rounds=np.int64(1))
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            fit("switched", rounds=1, devices=np.int64(1))
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_run("usual", "switched")


def variant(**members):
    return type("Mine", (Plain,), members)()


def frozen(module):
    module.conv.requires_grad_(False)
    return module


def by_hand():
    module = Plain()
    module.automatic_optimization = False
    return module


def two_optimizers(self):
    return [torch.optim.SGD(layer.parameters()) for layer in (self.conv, self.out)]


def plateau(self):
    optimizer = torch.optim.SGD(self.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "val_f1"}


def thaw(self):
    if self.current_epoch == 2:
        self.conv.requires_grad_(True)


def pooled(self, x):
    return self.conv(x).mean(1).mean(1)


REFUSED = [
    (lambda: nn.Linear(1, 1), [], "Client\\(backbone="),
    (by_hand, [], "optimises by hand"),
    (lambda: variant(configure_optimizers=two_optimizers), [], "one optimiser"),
    (lambda: variant(configure_optimizers=plateau), [], "monitors val_f1"),
    (lambda: variant(train_dataloader=lambda self: None), [], "train_dataloader.*FederatedData"),
    (lambda: variant(on_after_batch_transfer=lambda *_: None), [], "data.augmentation"),
    (lambda: variant(training_epoch_end=lambda *_: None), [], "use on_train_epoch_end"),
    (lambda: variant(on_train_end=lambda self: self.trainer.datamodule), [], "trainer.datamodule"),
    (lambda: variant(setup=lambda self, stage: self.trainer.max_epochs), [], "on_fit_start"),
    (lambda: variant(forward=lambda self, x: x.flatten(1)), [], "5 classes.*\\(2, 144\\)"),
    (lambda: variant(forward=lambda self, x: Plain.forward(self, x).exp()), [], "probabilities"),
    (lambda: frozen(variant(on_train_epoch_start=thaw)), [], "unfreezes"),
    (lambda: frozen(variant(on_train_start=lambda self: self.unfreeze())), [], "unfreezes"),
    (lambda: variant(forward=pooled), [MOON()], "nn.Linear"),
    (lambda: variant(forward=pooled), [FedRep()], "nn.Linear"),
    (Plain, [lightning_callbacks.EarlyStopping("x")], "fl_lightning.callbacks.EarlyStopping"),
    (Plain, [lightning_callbacks.ModelCheckpoint()], "best.ckpt"),
    (Plain, [Noise(), Noise()], "one class name"),
]


@pytest.mark.parametrize(("make", "callbacks", "message"), REFUSED)
def test_refused_before_training(make, callbacks, message):
    with pytest.raises(InputError, match=message):
        fit(model=make(), callbacks=callbacks)
    assert not Path("run/run.json").exists()


def test_a_data_modules_own_loader_is_refused():
    data = type("Mine", (FederatedData,), {"train_dataloader": lambda self: None})()
    with pytest.raises(InputError, match=r"Mine\.train_dataloader would never be called"):
        fit(data=data)


def test_a_module_without_a_last_linear_layer_has_its_logits_adjusted():
    for run, methods in (("plain", []), ("adjusted", [FedLC()])):
        module = seeded(variant, forward=pooled, training_step=Twin.training_step)
        fit(run, module, callbacks=methods, rounds=1)
    assert results("plain")["weights_sha256"] != results("adjusted")["weights_sha256"]


def _fit_in_a_pool(devices):
    try:
        return fit(f"run{devices}", rounds=1, devices=devices)["rounds"]
    except InputError as error:
        return str(error)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_process_of_a_pool_trains_alone():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        alone, refused = pool.map(_fit_in_a_pool, ["auto", 2])
    assert alone == 1
    assert "devices=1" in refused


def test_without_a_global_model_the_steps_run_with_each_clients_own():
    fit(model=seeded(Busy), callbacks=made("LocalOnly"), rounds=2)
    assert rows()[-1]["val/val_loss"] == pytest.approx(rows()[-1]["val/loss"])
    own = results()["personal"]["clients"]
    assert all(
        one["test"]["test_loss"] == pytest.approx(one["test"]["loss"]) for one in own.values()
    )


class Annealed(Client):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx)["loss"] * (1 + self.current_epoch)

    def train_dataloader(self):
        raise NotImplementedError


def test_a_run_of_the_first_revision_goes_on_without_hooks_and_counters(monkeypatch):
    begin_under(monkeypatch, 1)
    fit("usual", Client(SmallNet(4)), rounds=2)
    assert (
        "goes on without those of Annealed"
        in fit("old", Annealed(SmallNet(4)), rounds=2)["notes"][0]
    )
    assert_same_run("old", "usual")


class Averaged(Plain):
    def __init__(self):
        super().__init__()
        self.average = nn.Linear(144, 5).requires_grad_(False)

    def forward(self, x):
        return super().forward(x) if self.training else self.average(x.flatten(1))


def test_a_module_that_scores_with_other_layers_than_it_trains():
    for run, methods in (("plain", []), ("adjusted", [FedLC()])):
        fit(run, seeded(Averaged), callbacks=methods, rounds=1)
    assert results("plain")["weights_sha256"] != results("adjusted")["weights_sha256"]
    with pytest.raises(InputError, match=r"nn\.Linear"):
        fit(model=Averaged(), callbacks=[FedRep()])


class WithFactory(Plain):
    def __init__(self, optimizer: OptimizerCallable):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())


def test_a_partial_optimiser_stands_in_the_config():
    fit(model=WithFactory(partial(torch.optim.Adam, lr=0.02)), rounds=1)
    described = checkpoint()["config"]["model"]["init_args"]["optimizer"]
    assert described == {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.02}}
    assert FederatedTrainer().test(ckpt_path="run")["amae"] == results()["test"]["amae"]
