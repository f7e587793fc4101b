"""One client against Lightning's own Trainer."""

from functools import partial

import lightning as L
import pytest
import torch
from modules import Busy, Plain, seeded
from support import checkpoint, fit, results, rows, tiny_data
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

from fl_lightning import Client
from fl_lightning.data import IID
from fl_lightning.models import CrossEntropy, SmallNet

pytestmark = pytest.mark.usefixtures("without_figures")

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
RECIPE = {"gradient_clip_val": 0.5, "accumulate_grad_batches": 4}


def one_client():
    return tiny_data(partition=IID(num_clients=1))


def by_lightning(model, epochs=4, **settings):
    settings = {"enable_checkpointing": False} | QUIET | settings
    trainer = L.Trainer(max_epochs=epochs, accelerator="cpu", **settings)
    trainer.fit(model, one_client())
    return trainer


def assert_equal_weights(model):
    torch.testing.assert_close(checkpoint()["state_dict"], dict(model.state_dict()))


@pytest.mark.parametrize("how", [{"centralized": True}, {"keep_optimizer_state": True}])
def test_a_module_with_hooks_schedulers_clipping_and_accumulation(how):
    theirs = seeded(Busy)
    logged = by_lightning(theirs, **RECIPE).callback_metrics
    fit(model=seeded(Busy), data=one_client(), rounds=4, **RECIPE, **how)
    assert_equal_weights(theirs)
    for name, value in logged.items():
        key = f"{name.partition('_')[0]}/{name}"
        assert rows()[-1][key] == pytest.approx(value.item(), rel=1e-5), name
    assert len(logged) == 6
    assert results()["test"]["test_loss"] > 0


class OwnSteps(Plain):
    def training_step(self, batch):
        return None if batch[1].sum() % 3 == 0 else super().training_step(batch, 0)

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        self.out.bias.data *= 0.9 + self.optimizers().param_groups[0]["lr"]

    def backward(self, loss):
        (2 * loss).backward()

    def configure_gradient_clipping(self, optimizer, *_, **__):
        self.clip_gradients(optimizer, 0.05, "norm")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        scheduler = OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_module_that_takes_its_own_steps():
    theirs = seeded(OwnSteps)
    by_lightning(theirs)
    fit(model=seeded(OwnSteps), data=one_client(), rounds=4, centralized=True)
    ours = checkpoint()["state_dict"]
    # Adam blows up the rounding noise in the gradient of a bias that BatchNorm cancels.
    for name in ("conv.weight", "out.weight", "out.bias"):
        torch.testing.assert_close(ours[name], theirs.state_dict()[name], atol=1e-4, rtol=0)


def test_a_client_in_lightnings_trainer():
    def client():
        return Client(
            SmallNet(width=4),
            CrossEntropy(),
            partial(torch.optim.SGD, lr=0.05, momentum=0.9),
            lr_scheduler=partial(CosineAnnealingLR, T_max=3),
            warmup_rounds=1,
            head_lr=0.1,
            class_weights="balanced",
        )

    theirs = client()
    by_lightning(theirs, **RECIPE).save_checkpoint("theirs.ckpt")
    fit(model=client(), data=one_client(), rounds=4, centralized=True, **RECIPE)
    assert_equal_weights(theirs)
    loaded = Client.load_from_checkpoint("theirs.ckpt")
    assert_equal_weights(loaded)
    assert (type(loaded.head), loaded.head_lr) == (CrossEntropy, 0.1)


def test_hooks_come_in_lightnings_order_with_its_counters():
    def recorded(run):
        calls = []

        def hook(name):
            def record(self, *arguments):
                trainer = arguments[0] if isinstance(self, L.Callback) else self.trainer
                calls.append(
                    (type(self).__name__, name, trainer.current_epoch, trainer.global_step)
                )

            return record

        wanted = ("on_train", "on_before", "on_after_backward", "on_fit_start")
        names = [name for name in dir(L.Callback) if name.startswith(wanted)]
        hooks = {name: hook(name) for name in names}
        run(type("Module", (Plain,), hooks)(), [type("Callback", (L.Callback,), hooks)()])
        return calls

    theirs = recorded(lambda model, some: by_lightning(model, 2, callbacks=some, **RECIPE))
    settings = {"data": one_client(), "rounds": 1, "local_epochs": 2} | RECIPE
    assert recorded(lambda model, some: fit(model=model, callbacks=some, **settings)) == theirs
    assert len({name for _, name, _, _ in theirs}) == 11
