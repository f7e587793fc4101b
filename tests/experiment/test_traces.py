"""`fit` leaves nothing behind but the run folder and the trained weights."""

import copy
import gc
import os
import pickle
import random
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from networks import Caching, Scale, plain
from support import assert_same_run, checkpoint, fit, results, rows, tiny_data, tiny_model
from torch import nn
from toys import Fault

from fl_lightning import Client, FederatedData, FederatedTrainer, InputError
from fl_lightning.callbacks import MOON, FedBABU, FedSoup, LocalOnly, OrdinalPrior
from fl_lightning.data import IID, Catalog, Source
from fl_lightning.hooks import Callback
from fl_lightning.models import CrossEntropy, SmallNet

pytestmark = pytest.mark.usefixtures("without_figures")

SHAPE = (1, 12, 12)


def weights(module):
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def assert_equal(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, check_stride=False)


class Noise(Source):
    def read(self):
        rng = np.random.default_rng(0)
        return Catalog(rng.integers(0, 256, (90, 8, 8), np.uint8), rng.integers(0, 3, 90), "abc")


@pytest.mark.parametrize("reused", ["the client", "the network"])
def test_no_fold_learns_from_another(reused):
    def client(net):
        return Client(net, CrossEntropy(), partial(torch.optim.Adam, lr=0.01))

    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU())

    model = client(net := network())
    for fold in range(3):
        data = FederatedData(Noise(), IID(1), folds=3, fold=fold, val_fraction=0)
        model = model if reused == "the client" else client(net)
        scores = fit(f"loop{fold}", model, data, rounds=1, local_epochs=30)["test"]
        assert FederatedTrainer().test(model, data, f"loop{fold}") == scores
        assert scores["accuracy"] < 0.55
    fit("alone", client(network()), data, rounds=1, local_epochs=30)
    assert_same_run("loop2", "alone")


def test_the_model_holds_the_selected_weights_and_the_same_call_is_the_same_run(capsys):
    model, methods = Client(net := plain()), [Scale(), MOON(projection_size=8)]
    for _ in range(2):
        fit(model=model, callbacks=methods)
        assert model.backbone is net
        assert_equal(weights(model), dict(checkpoint(name="best")["state_dict"]))
    output = capsys.readouterr().out
    assert "complete already" in output
    assert "model.backbone starts from the weights that it had before its last fit" in output


def test_a_method_starts_afresh_and_leaves_an_earlier_model_alone():
    methods, first = [Scale(), OrdinalPrior()], tiny_model()
    fit("first", first, callbacks=methods)
    trained, sizes = weights(first), methods[0].sizes
    fit("second", callbacks=methods)
    assert_same_run("first", "second")
    assert_equal(weights(first), trained)
    assert len(sizes) >= results("first")["best_round"]


def test_a_list_that_the_user_handed_over_goes_on_collecting():
    class Collect(Callback):
        def on_round_end(self, round):
            self.numbers.append(round.number)

    method = Collect()
    method.numbers = numbers = []
    for run_dir in "ab":
        fit(run_dir, callbacks=[method], rounds=2)
    assert numbers == [1, 2, 1, 2]


def test_what_a_method_froze_is_free_again():
    model = Client(plain())
    fit("babu", model, callbacks=[FedBABU(1)], rounds=1)
    assert all(one.requires_grad and one.grad is None for one in model.parameters())
    fit("after", model)
    fit("alone", Client(plain()))
    assert_same_run("after", "alone")


class Start(Callback):
    def setup(self, setup):
        self.weights = weights(setup.module)


@pytest.mark.parametrize("built_by", ["the client", "the backbone", "a fit"])
@pytest.mark.first_cases
def test_weights_that_are_loaded_into_built_layers_are_used(built_by):
    donor, model, start = tiny_model(), tiny_model(), Start()
    fit("donor", donor, seed=5, rounds=1)
    if built_by == "the backbone":
        model.backbone.build(*SHAPE)
    elif built_by == "the client":
        model.build(SHAPE, 5, seed=0)
    else:
        fit("earlier", model, rounds=1)
    model.backbone.load_state_dict(donor.backbone.state_dict())
    model.backbone.layers[0].requires_grad_(False)
    for run_dir in ("run", "again"):
        fit(run_dir, model, callbacks=[start], rounds=1)
        loaded = {name: start.weights[f"backbone.{name}"] for name in donor.backbone.state_dict()}
        assert_equal(loaded, weights(donor.backbone))
        assert_equal(model.backbone.layers[0].weight, donor.backbone.layers[0].weight)
    with pytest.raises(InputError, match=r"model\.backbone\.layers"):
        fit("run", tiny_model(), callbacks=[Start()], rounds=1)


def test_a_model_that_was_only_built_or_copied_starts_from_the_runs_seed():
    model = tiny_model()
    model.build((3, 50, 50), 7, seed=9)
    model(torch.rand(2, 3, 50, 50))
    fit("built", model)
    fit("copied", copy.deepcopy(model))
    fit("new")
    assert_same_run("built", "new")
    assert_same_run("copied", "new")


def test_loaded_weights_that_do_not_fit_the_run_are_refused_and_kept():
    model = tiny_model()
    model.build(SHAPE, 7, seed=0)
    nn.init.ones_(model.head.linear.weight)
    before = weights(model)
    with pytest.raises(InputError, match=r"you have changed Binomial\.linear"):
        fit(model=model)
    assert_equal(weights(model), before)


def test_a_network_goes_on_from_its_training_only_when_asked_to():
    net, start = plain(), Start()
    fit("first", Client(net), rounds=1)
    trained = net[0].weight.clone()
    fit("copy", Client(copy.deepcopy(net)), callbacks=[start], rounds=1)
    assert_equal(start.weights["backbone.0.weight"], trained)
    net[1].reset_parameters()
    with pytest.raises(InputError, match="some weights that an earlier fit trained"):
        fit("mixed", Client(net))
    assert_equal(net[0].weight, trained)


@pytest.mark.parametrize("model", [tiny_model, lambda: Client(plain())])
def test_to_load_the_trained_weights_again_is_to_start_from_them(model, capsys):
    fit("first", model := model(), rounds=1)
    model.load_state_dict(trained := checkpoint("first", "best")["state_dict"])
    fit("second", model, callbacks=[start := Start()], rounds=1)
    assert_equal(start.weights, dict(trained))
    assert "starts from its last fit's weights" in capsys.readouterr().out


def test_to_freeze_a_trained_backbone_is_not_and_says_so(capsys):
    fit("first", model := tiny_model(), rounds=1)
    model.backbone.requires_grad_(False)
    fit("second", model, rounds=1)
    assert "backbone starts from the weights that it had before" in capsys.readouterr().out


class Distil(Callback):
    def __init__(self, teacher):
        self.teacher = teacher

    def penalty(self, local, step):
        return (step.logits - self.teacher(step.images).detach()).square().mean()


@pytest.mark.parametrize("teacher", [tiny_model, lambda: Client(plain())])
@pytest.mark.first_cases
def test_a_teacher_keeps_its_training_and_names_the_students_run(teacher):
    fit("teacher", teacher := teacher(), rounds=1)
    trained = weights(teacher)
    fit("copy", callbacks=[Distil(copy.deepcopy(teacher))], rounds=1)
    fit("student", callbacks=[Distil(teacher)], rounds=1)
    assert_same_run("student", "copy")
    assert_equal(weights(teacher), trained)
    fit("again", teacher, rounds=1)
    assert_same_run("again", "teacher")
    fit("other", teacher, rounds=1, seed=1)
    with pytest.raises(InputError, match=r"weights of trainer\.callbacks\.Distil\.teacher"):
        fit("student", callbacks=[Distil(teacher)], rounds=1)


def test_a_hook_on_a_gradient_reaches_every_worker_and_a_methods_goes_again():
    class Mask(Callback):
        def setup(self, setup):
            setup.module.backbone[1].weight.register_hook(torch.zeros_like)

    model = Client(net := plain())
    net[0].weight.register_hook(torch.zeros_like)
    fit("masked", model, callbacks=[Mask()], rounds=1)
    fit("two", model, rounds=1, devices=2)
    assert_equal(net[0].weight, plain()[0].weight)
    assert not torch.equal(net[1].weight, plain()[1].weight)


def test_a_refusal_or_a_look_at_the_data_costs_no_trained_weights():
    model = Client(plain())
    fit(None, model, rounds=1)
    trained = weights(model)
    with pytest.raises(InputError, match="clients_per_round"):
        fit(model=model, clients_per_round=99)
    FederatedTrainer(run_dir="look").partition(tiny_data(), model=model)
    assert_equal(weights(model), trained)
    assert FederatedTrainer(rounds=1).test(model, tiny_data())["amae"] > 0
    fit("after", model)
    fit("alone", Client(plain()))
    assert_same_run("after", "alone")


def test_a_trained_network_is_saved_and_freed_like_any_other():
    fit(model=Client(net := plain()), callbacks=[OrdinalPrior()], rounds=1)
    assert b"fl_lightning" not in pickle.dumps(net)
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


def normalised(wrap):
    net = plain()
    net[0] = wrap(net[0])
    return net


@pytest.mark.filterwarnings("ignore:.*(is deprecated|not supported)")
@pytest.mark.parametrize(
    "network",
    [
        lambda: torch.jit.script(plain()),
        lambda: torch.jit.trace(plain(), torch.zeros(2, *SHAPE)),
        lambda: torch.fx.symbolic_trace(plain()),
        lambda: normalised(nn.utils.weight_norm),
        lambda: normalised(nn.utils.parametrizations.spectral_norm),
    ],
)
@pytest.mark.first_cases(count=2)
def test_wrapped_networks_start_afresh_too(network, capsys):
    model = Client(network())
    for run_dir in ("a", "b", "a"):
        fit(run_dir, model, rounds=1)
    assert capsys.readouterr().out.count("complete already") == 1
    assert_same_run("a", "b")


def test_a_lazy_layer_trains_again():
    model = Client(nn.Sequential(nn.Flatten(), nn.LazyLinear(4)))
    assert (
        fit("a", model, rounds=1)["weights_sha256"] == fit("b", model, rounds=1)["weights_sha256"]
    )


def test_the_callers_generators_and_environment_are_as_they_were(monkeypatch):
    def state():
        draws = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        return *draws, torch.get_rng_state().tolist(), dict(os.environ)

    def failing():
        with pytest.raises(ConnectionAbortedError):
            fit("failing", callbacks=[Fault()], devices=2)

    monkeypatch.setenv("FAIL_ROUND", "1")
    trainer = FederatedTrainer(run_dir="run")
    for command in (
        partial(fit, rounds=1),
        failing,
        trainer.test,
        partial(FederatedTrainer(run_dir="look").partition, tiny_data()),
        partial(Client(SmallNet(4)).build, SHAPE, 5, 0),
    ):
        random.random(), np.random.rand(), torch.rand(1)
        before = state()
        command()
        assert state() == before


@pytest.mark.parametrize("method", [Fault, LocalOnly, partial(FedSoup, start=1), MOON])
@pytest.mark.first_cases
def test_a_layer_that_caches_in_eval_mode_gives_the_scores_of_its_weights(method):
    for caches in (True, False):
        torch.manual_seed(0)
        model = Client(Caching(caches), optimizer=partial(torch.optim.Adam, lr=0.1))
        fit(str(caches), model, callbacks=[method()], devices=1)
    assert len({row["val/loss"] for row in rows("False")}) == 3
    assert_same_run("True", "False")
