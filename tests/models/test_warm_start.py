import shutil
from pathlib import Path

import pytest
import torch
from method_cases import made
from networks import plain
from support import assert_same_run, checkpoint, fit, results, tiny_model

from fl_lightning import Client, FederatedTrainer, InputError
from fl_lightning.models import CrossEntropy, SmallNet

pytestmark = pytest.mark.usefixtures("without_figures")

IMAGES = torch.rand(2, 1, 12, 12, generator=torch.Generator().manual_seed(0))


def built(model, classes=5):
    model.build((1, 12, 12), classes, seed=1)
    return model


def test_the_head_is_taken_only_if_it_is_the_same(capsys):
    fit("a", trained := tiny_model(), rounds=1, callbacks=made("MOON"))
    capsys.readouterr()
    torch.testing.assert_close(built(tiny_model(init_from="a"))(IMAGES), trained(IMAGES))
    assert not capsys.readouterr().out
    for head, classes, reason in ((None, 3, "5 classes, not 3"), (CrossEntropy, 5, "Binomial")):
        model = built(tiny_model(head=head and head(), init_from="a/best.ckpt"), classes)
        torch.testing.assert_close(model.features(IMAGES), trained.features(IMAGES))
        assert torch.equal(model.head.linear.bias, built(tiny_model(), classes).head.linear.bias)
        assert reason in capsys.readouterr().out


def test_adapters_are_added_kept_or_merged():
    pytest.importorskip("peft")
    fit("a", trained := tiny_model(lora_rank=2), rounds=1)
    for rank in (None, 2, 3):
        model = built(tiny_model(init_from="a", lora_rank=rank))
        torch.testing.assert_close(model(IMAGES), trained(IMAGES))
    assert not torch.allclose(built(tiny_model()).features(IMAGES), trained.features(IMAGES))


def test_what_does_not_fit_is_refused():
    fit("a", rounds=1, callbacks=made("LocalOnly"))
    torch.save([1], "list.pt")
    Path("empty").mkdir()
    own = "a/personal/client0.ckpt"
    for settings, message in (
        ({"init_from": "a"}, "a model for each client"),
        ({"init_from": "empty"}, "there is no .*best.ckpt"),
        ({"init_from": "list.pt"}, "is no checkpoint"),
        ({"init_from": own, "backbone": SmallNet(8)}, "do not fit this model, at backbone"),
        ({"init_from": own, "norm": "group"}, "running_mean"),
    ):
        with pytest.raises(InputError, match=message):
            fit(model=tiny_model(**settings))
    assert not Path("run").exists()


def test_the_earlier_run_names_this_one_and_is_needed_only_at_its_start():
    def run(folder, rounds):
        model = tiny_model(init_from="a", freeze=["backbone.layers.0."])
        fit(folder, model, rounds=rounds, callbacks=made("LocalOnly"), clients_per_round=2)

    fit("a", rounds=1)
    run("whole", 2)
    run("run", 1)
    name = "backbone.layers.0.weight"
    assert torch.equal(checkpoint()["state_dict"][name], checkpoint("a")["state_dict"][name])
    shutil.rmtree("a")
    fit("a", seed=1, rounds=1)
    with pytest.raises(InputError, match=r"differs in the file best\.ckpt in model\.init_from"):
        run("run", 2)
    shutil.rmtree("a")
    run("run", 2)
    assert_same_run("run", "whole")
    assert FederatedTrainer(accelerator="cpu").test(ckpt_path="run", client=0)


@pytest.mark.thorough
def test_a_users_network_gets_its_own_weights_back_for_the_next_fit():
    fit("a", Client(plain()), rounds=1)
    fit("b", Client(net := plain(), init_from="a"), rounds=1)
    assert results("b")["weights_sha256"] != results("a")["weights_sha256"]
    assert fit("a", Client(net), rounds=1) == results("a")
