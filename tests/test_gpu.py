from functools import partial

import pytest
import torch
from support import assert_same_run, checkpoint, fit, tiny_data, tiny_model
from toys import Stateful

from fl_lightning import Client, FederatedTrainer
from fl_lightning.data import IID, Phantom
from fl_lightning.hooks import Callback
from fl_lightning.models import Binomial, CrossEntropy, OrdinalEncoding

pytestmark = pytest.mark.gpu

PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]
on_cuda = partial(fit, accelerator="cuda", deterministic=True)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_learns(precision):
    data = tiny_data(source=Phantom(train_size=2000), partition=IID(2), batch_size=32)
    results = on_cuda(model=Client(), data=data, rounds=8, precision=precision)
    assert results["device"] == torch.cuda.get_device_name(0)
    assert results["test"]["amae"] < 0.7


@pytest.mark.parametrize("precision", PRECISIONS)
def test_several_workers_and_a_resume_give_the_same_bits(precision):
    """With one GPU the workers share it over gloo; with more they use NCCL."""
    on_cuda("whole", callbacks=[Stateful()], precision=precision)
    on_cuda("parts", callbacks=[Stateful()], precision=precision, devices=2, rounds=2)
    on_cuda("parts", callbacks=[Stateful()], precision=precision, devices=3)
    assert_same_run("parts", "whole")


def test_a_checkpoint_from_cuda_serves_on_a_cpu():
    on_cuda()
    assert {tensor.device.type for tensor in checkpoint()["state_dict"].values()} == {"cpu"}
    report = FederatedTrainer(accelerator="cpu").test(ckpt_path="run")
    assert sum(map(sum, report["confusion_matrix"])) == 30


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("head", [Binomial, CrossEntropy, OrdinalEncoding])
def test_the_host_never_waits_between_steps(head, precision):
    class Watch(Callback):
        """Makes a wait an error from each client's second batch to its last."""

        def on_client_start(self, local):
            self.seen = 0

        def on_batch(self, local, images, labels):
            inside = self.seen > 0 and self.seen + len(labels) < len(local.train)
            torch.cuda.set_sync_debug_mode("error" if inside else "default")
            self.seen += len(labels)
            return images, labels

    try:
        model = tiny_model(head=head())
        results = fit(model=model, callbacks=[Watch()], accelerator="cuda", precision=precision)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results["rounds"] == 3
