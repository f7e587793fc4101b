"""`trainer.compile`. Most cases put a quick stand-in in the place of Inductor."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from method_cases import TOGETHER, made
from modules import Busy, Plain, seeded
from support import (
    TINY,
    assert_same_run,
    checkpoint,
    cli,
    finish,
    fit,
    results,
    rows,
    sites,
    tiny_data,
    tiny_model,
)
from torch import nn

from fl_lightning import Client, FederatedTrainer, InputError, RunError
from fl_lightning.callbacks import FedLC, FedRep
from fl_lightning.data import Augmentation
from fl_lightning.hooks import Callback
from fl_lightning.models import SmallNet
from fl_lightning.runtime import compiler

pytestmark = pytest.mark.usefixtures("without_figures")

LABELS = [[0, 1, 2, 3, 4] * 4, [0, 1, 2, 3, 4], [4, 3, 2] * 3, [1, 2, 3, 4] * 3]
# Of 8 images, which the second client lacks and the third has one too many for.
FULL_BATCHES = 3


class StandIn:
    """Gives the traced graph, and notes the length of each batch that goes through it."""

    def __init__(self):
        self.compilations, self.batches, self.backend = 0, [], lambda graph, _: graph.forward

    def __call__(self, graph, inputs):
        self.compilations += 1
        run = self.backend(graph, inputs)

        def noting(*given):
            self.batches.append(next(len(one) for one in given if type(one) is torch.Tensor))
            return run(*given)

        return noting


@pytest.fixture
def inductor(monkeypatch):
    monkeypatch.setattr(compiler, "inductor", stand_in := StandIn())
    monkeypatch.setattr(compiler, "compiler_version", lambda on_cuda: "none")
    return stand_in


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Flatten(), nn.Linear(144, 6), nn.Dropout(0.2))
        self.calls, self.scale = 0, 1

    def forward(self, images):
        return self.inner(images) * self.scale


class Branching(Small):
    def forward(self, images):
        return self.inner(images if images.mean() < 9 else -images)


class Counting(Small):
    def forward(self, images):
        self.calls += 1
        return self.inner(images) * (self.calls > 0)


class LaterBranching(Small):
    def forward(self, images):
        return self.inner(-images if self.scale == 2 and images.mean() > 0 else images)


class Nested(Plain):
    def __init__(self):
        super().__init__()
        self.conv = nn.Sequential(self.conv, nn.ReLU())


class Direct(Plain):
    def training_step(self, batch, batch_idx):
        return nn.functional.nll_loss(self.forward(batch[0]), batch[1])


class Rescale(Callback):
    def on_client_start(self, local):
        local.module.backbone.scale = local.round


class Kill(Callback):
    def on_client_end(self, local):
        if "KILL_THIS_RUN" in os.environ and local.round == 2:
            os.kill(os.getpid(), signal.SIGKILL)


def run(folder="run", model=None, backbone=Small, batch_size=8, **settings):
    data = sites(LABELS, batch_size, num_classes=5, side=12)
    model = model or Client(seeded(backbone))
    return fit(folder, model, data, **{"compile": True, "rounds": 2} | settings)


def test_one_compilation_serves_every_full_batch_and_leaves_no_trace(inductor):
    model = Client(seeded(Small))
    run(model=model)
    assert (inductor.compilations, inductor.batches) == (1, [8] * FULL_BATCHES * 2)
    assert model.backbone._compiled_call_impl is None
    run("eager", compile=False)
    assert_same_run("run", "eager")
    assert checkpoint()["state_dict"].keys() == checkpoint("eager")["state_dict"].keys()
    assert results()["id"] != results("eager")["id"]
    with pytest.raises(InputError, match=r"trainer\.compile"):
        run(compile=False, rounds=3)


@pytest.mark.thorough
def test_a_phase_that_freezes_layers_is_compiled_once_too(inductor):
    run(callbacks=[FedRep()])
    assert inductor.compilations == 2


@pytest.mark.parametrize(
    ("backbone", "cause"), [(Branching, "PyTorch cannot trace it"), (Counting, "it changes")]
)
def test_what_cannot_be_compiled_gives_way_to_its_parts(inductor, capsys, backbone, cause):
    run(backbone=backbone, rounds=1)
    said = capsys.readouterr().out
    assert f"backbone is not compiled as a whole: {cause}" in said
    assert "Compiling backbone.inner " in said
    assert (inductor.compilations, inductor.batches) == (1, [8] * FULL_BATCHES)


def test_clients_without_a_full_batch_are_mentioned(inductor, capsys):
    run(batch_size=21, rounds=1)
    assert "no client has a full batch" in capsys.readouterr().out


def test_a_step_that_calls_forward_itself_is_warned(inductor):
    with pytest.warns(UserWarning, match="nothing runs compiled"):
        run(model=seeded(Direct), rounds=1)
    assert not inductor.batches


def test_a_hook_is_never_passed_over(inductor):
    for compiles in (True, False):
        run(str(compiles), seeded(Nested), callbacks=[FedLC()], compile=compiles)
    assert_same_run("True", "False")
    assert (inductor.compilations, inductor.batches) == (1, [8] * FULL_BATCHES * 2)


@pytest.mark.thorough
def test_a_frozen_backbone_is_compiled_in_training_and_kept_for_validation(inductor, capsys):
    model = Client(SmallNet(width=4, dropout=0.0), freeze=["backbone"])
    fit(model=model, data=tiny_data(augmentation=Augmentation()), rounds=2, compile=True)
    assert "It still runs in training, which is compiled" in capsys.readouterr().out
    assert (inductor.compilations, set(inductor.batches)) == (1, {8})


@pytest.mark.thorough
def test_there_is_no_limit_past_which_a_worker_stops_compiling(inductor):
    rounds = torch._dynamo.config.recompile_limit + 1
    with pytest.warns(UserWarning, match="again and again"):
        run(callbacks=[Rescale()], rounds=rounds)
    assert (inductor.compilations, len(inductor.batches)) == (rounds, FULL_BATCHES * rounds)


@pytest.mark.thorough
def test_a_call_that_cannot_be_traced_does_not_bear_on_later_ones(inductor):
    with pytest.warns(UserWarning, match="not as it is now"):
        run(backbone=LaterBranching, callbacks=[Rescale()], rounds=3)
    assert len(inductor.batches) == FULL_BATCHES * 2


def test_a_compiler_that_fails_ends_the_run(inductor):
    def fail(*_):
        raise RuntimeError("g++ main.cpp\nmain.cpp:1: fatal error: Python.h: No such file")

    inductor.backend = fail
    with pytest.raises(RunError, match=r"compiling failed \(main.cpp:1: fatal error: Python.h"):
        run()


def test_refusals_come_before_anything_is_written(monkeypatch):
    with pytest.raises(InputError, match="true or false"):
        FederatedTrainer(compile="max-autotune")
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.raises(InputError, match=r"needs a C\+\+ compiler"),
    ):
        cli("fit", *TINY, "--trainer.compile=true", "--trainer.run_dir=run")
    for name in ("max_autotune", "triton.cudagraphs"):
        with torch._inductor.config.patch({name: True}), pytest.raises(InputError, match=name):
            run()
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    with pytest.raises(InputError, match="forbids compiling"):
        run()
    assert not Path("run").exists()


@pytest.mark.thorough
def test_gradients_of_gradients_are_refused(inductor):
    class Curvature(Callback):
        def penalty(self, local, step):
            weight = local.module.backbone.inner[1].weight
            return torch.autograd.grad(step.outputs["loss"], weight, create_graph=True)[0].norm()

    inductor.backend = torch._dynamo.lookup_backend("aot_eager")
    with pytest.raises(RunError, match="gradients of gradients"):
        run(callbacks=[Curvature()])


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:trainer.compile")
@pytest.mark.parametrize("case", [*TOGETHER, "LocalOnly"])
def test_every_method_does_what_it_does_uncompiled(inductor, case):
    inductor.backend = torch._dynamo.lookup_backend("aot_eager")
    # It changes the momentum in a client's first nine.
    steps = {"local_steps": 10} if "OrdinalPrior" in case else {}
    for compiles in (True, False):
        fit(str(compiles), rounds=2, callbacks=made(case), compile=compiles, **steps)
    assert 1 <= inductor.compilations <= 2
    # A private run draws noise of its own.
    if not case.startswith("DP"):
        assert_same_run("True", "False")


@pytest.mark.thorough
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_module_that_logs_and_counts_trains_as_it_does_uncompiled(inductor, precision):
    for compiles in (True, False):
        model = seeded(Busy, dropout=0.2)
        fit(str(compiles), model, rounds=2, compile=compiles, precision=precision)
    assert_same_run("True", "False")
    # Its temperature changes with the epoch.
    assert (inductor.compilations, set(inductor.batches)) == (2, {8})


def for_real(folder, devices, compiles=True):
    callbacks = [*made("MOON+FedSAM"), Kill()]
    fit(folder, tiny_model(), callbacks=callbacks, devices=devices, compile=compiles)


@pytest.mark.slow
@pytest.mark.thorough
def test_inductor_gives_the_same_bits_on_two_workers_and_after_a_kill(tmp_path):
    def start(folder, devices, cache, **variables):
        code = f"import federation.test_compile as own; own.for_real({folder!r}, {devices})"
        variables["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / cache)
        return finish(sys.executable, "-c", code, **variables)

    done = start("straight", 1, "one-cache")
    assert done.returncode == 0, done.stderr
    assert start("killed", 1, "one-cache", KILL_THIS_RUN="1").returncode == -signal.SIGKILL
    done = start("killed", 2, "another-cache")
    assert "Resuming" in done.stdout, done.stderr
    assert_same_run("straight", "killed")
    for_real("eager", 1, compiles=False)
    assert results("straight")["weights_sha256"] != results("eager")["weights_sha256"]
    losses = [rows(folder)[0]["train/loss"] for folder in ("straight", "eager")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert FederatedTrainer().export("straight", "export").exists()
