"""A subclass of `Client` in configs, and the configs that cannot say all of a run."""

from pathlib import Path

import pytest
import torch
from networks import Net, Penalised, plain
from studies import states, sweep
from support import TINY, assert_same_run, cli, fit, results

from fl_lightning import Client, InputError
from fl_lightning.models import Beta, SmallNet

pytestmark = pytest.mark.usefixtures("without_figures")

OPTIONS = [*TINY, "--trainer.rounds=1", "--trainer.devices=1"]


class Opinionated(Client):
    def __init__(self, width=4, **settings):
        super().__init__(backbone=SmallNet(width), head=Beta(), **settings)


@pytest.mark.parametrize(
    "model", [lambda: Penalised(9, backbone=SmallNet(4)), lambda: Opinionated(2, mean=0.3)]
)
@pytest.mark.thorough
def test_the_config_of_a_subclass_repeats_and_continues_its_run(model, capsys):
    fit("run", model(), rounds=1)
    cli("fit", "--config=run/config.yaml", "--trainer.run_dir=repeated")
    assert_same_run("repeated", "run")
    cli("fit", "--config=run/config.yaml", "--trainer.rounds=2")
    fit("repeated", model(), rounds=2)
    assert_same_run("repeated", "run")
    capsys.readouterr()
    cli("test", "--ckpt_path=run")
    assert f"amae               {results()['test']['amae']:.3f}" in capsys.readouterr().out


def test_options_name_a_subclass_and_print_as_a_config(capsys):
    own = ["--model=networks.Penalised", "--model.weight=9", *OPTIONS]
    with pytest.raises(SystemExit):
        cli("fit", *own, "--print_config")
    Path("printed.yaml").write_text(capsys.readouterr().out)
    cli("fit", "--config=printed.yaml", "--trainer.run_dir=printed")
    fit("python", Penalised(9, backbone=SmallNet(4, 0.2)), rounds=1)
    assert_same_run("printed", "python")
    cli("fit", *own, "--model.init_args.weight=1", "--trainer.run_dir=other")
    assert results("other")["weights_sha256"] != results("python")["weights_sha256"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model=networks.Absent", "cannot import networks.Absent"),
        ("--model=networks.Net", "is no LightningModule"),
        ("--trainer.callbacks=[{class_path: FedProx, dict_kwargs: {a: 1}}]", "dict_kwargs"),
        ("--model.weight=1", "unknown option model.weight"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused(option, message):
    with pytest.raises(InputError, match=message):
        cli("fit", option)


@pytest.mark.parametrize("option", ["--config=method/ordinalprior", "--model.prediction=median"])
def test_a_setting_that_only_a_client_has_is_refused_as_such(option):
    with pytest.raises(InputError, match=r"model\.(head|prediction) is a setting of Client"):
        cli("fit", "--model=modules.Plain", option)


@pytest.mark.parametrize("network", [plain, lambda: Net("tanh")])
@pytest.mark.first_cases
def test_a_config_that_lacks_a_scripts_layers_is_refused(network):
    fit("run", Client(network()), rounds=1)
    for options in (
        [],
        ["--trainer.run_dir=other"],
        ["--trainer.run_dir=b", "--seed_everything=1"],
    ):
        with pytest.raises(InputError, match=r"put together in Python.*layers of model\.backbone"):
            cli("fit", "--config=run/config.yaml", *options)
    cli("fit", "--config=run/config.yaml", "--model.backbone=SmallNet", "--trainer.run_dir=small")


def test_a_config_continues_a_run_whose_script_drew_the_weights(capsys):
    for run_dir, rounds in (("run", 1), ("whole", 2)):
        torch.manual_seed(123)
        fit(run_dir, Client(Net()), rounds=rounds)
    cli("fit", "--config=run/config.yaml", "--trainer.rounds=2")
    assert_same_run("run", "whole")
    cli("fit", "--config=run/config.yaml", "--trainer.run_dir=other")
    assert "starts from other weights" in capsys.readouterr().out


def test_a_study_varies_a_subclass_and_notices_a_replaced_file():
    Path("prior.txt").write_text("1")
    Path("study.yaml").write_text(
        "model: networks.Penalised\ntrainer.rounds: 1\ndata.source.train_size: 40\n"
        "trainer.callbacks+: [{class_path: networks.Scale, init_args: {file: prior.txt}}]\n"
        "axes: {model.weight: [0.1, 9]}\nseeds: [0]"
    )
    for index in range(2):
        sweep("--folder=study", f"--index={index}", "--trainer.devices=1", study="study.yaml")
    assert len({results(run)["weights_sha256"] for run in Path("study").glob("*seed0*")}) == 2
    assert set(states("study").values()) == {"done"}
    Path("prior.txt").write_text("22")
    assert set(states("study").values()) == {"stale"}
