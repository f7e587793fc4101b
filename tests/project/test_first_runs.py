"""Runs that were stored before their objects were recorded, and before revision 2."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from networks import Penalised, plain
from support import TINY, as_first_stored, assert_same_run, cli, fit, results, tiny_data, tiny_model
from torch import nn
from toys import Fault

from fl_lightning import Client, FederatedTrainer, InputError
from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning.callbacks import FedProx
from fl_lightning.data import BernoulliDirichlet
from fl_lightning.experiment.describing import identify
from fl_lightning.experiment.identity import Experiment
from fl_lightning.models import SmallNet
from fl_lightning.tracking.locating import Request

pytestmark = pytest.mark.usefixtures("without_figures")


def own(activation=nn.ReLU):
    return Client(plain(activation), optimizer=partial(torch.optim.Adam, lr=0.05))


def stored_in_its_default_folder():
    (folder,) = Path("runs").iterdir()
    as_first_stored(folder)
    config = json.loads((folder / "run.json").read_text())["config"]
    return folder.rename(Experiment(config, "", {}).default_folder)


def test_a_users_network_resumes_if_it_shows_the_logged_loss(capsys):
    fit("whole", own())
    fit("run", own(), rounds=2)
    as_first_stored("run")
    # After two rounds, a milder change can leave the loss within the tolerance.
    other = partial(nn.LeakyReLU, -10.0)
    for rounds in (2, 3):
        with pytest.raises(InputError, match="not the model that was trained"):
            fit("run", own(other), rounds=rounds)
    fit("run", own())
    assert "has no record of its layers" in capsys.readouterr().out
    assert_same_run("run", "whole")
    with pytest.raises(InputError, match=r"the layers of model\.backbone"):
        fit("run", own(nn.Tanh))


def test_an_unfinished_run_is_found_in_its_default_folder(monkeypatch):
    monkeypatch.setenv("FAIL_ROUND", "2")
    with pytest.raises(ConnectionAbortedError):
        fit(None, own(), callbacks=[Fault()])
    monkeypatch.delenv("FAIL_ROUND")
    folder = stored_in_its_default_folder()
    for _ in range(2):
        assert fit(None, own(), callbacks=[Fault()]) == results(folder)
    assert len([*Path("runs").iterdir()]) == 1


def test_a_finished_run_does_not_answer_for_a_network_that_a_script_built():
    first = fit(None, Client(plain()), rounds=1)
    stored_in_its_default_folder()
    assert fit(None, Client(plain(seed=1)), rounds=1)["weights_sha256"] != first["weights_sha256"]


def test_a_finished_run_answers_for_the_same_command(capsys):
    data = [option for option in TINY if "backbone" not in option]
    command = "fit", *data, "--model.backbone=networks.Net", "--trainer.devices=1"
    cli(*command)
    stored_in_its_default_folder()
    cli(*command)
    assert "complete already" in capsys.readouterr().out


def test_a_subclass_resumes_under_the_config_of_a_plain_client(monkeypatch):
    def model(weight=2):
        return Penalised(weight, backbone=SmallNet(4))

    fit("whole", model())
    with monkeypatch.context() as patch:
        patch.setattr("fl_lightning.trainer.identify", lambda *run: identify(*run).flattened())
        fit("run", model(), rounds=1)
    as_first_stored("run")
    with pytest.raises(InputError, match="put together in Python"):
        cli("fit", "--config=run/config.yaml", "--trainer.run_dir=repeated")
    fit("run", model(), rounds=2)
    with pytest.raises(InputError, match="the settings of model"):
        fit("run", model(9), rounds=2, allow_code_change=True)
    fit("run", model())
    assert_same_run("run", "whole")


def test_what_the_first_revision_did_not_record_or_use_stays_so():
    def assigned():
        method = FedProx()
        method.mu = 5.0
        return [method]

    fit("whole", callbacks=assigned())
    fit("run", callbacks=assigned(), rounds=1)
    as_first_stored("run")
    record = Path("run/run.json")
    record.write_text(record.read_text().replace('"mu": 5.0', '"mu": 0.5'))
    model = tiny_model()
    model.build((1, 12, 12), 5, seed=7)
    model.backbone.requires_grad_(False)
    fit("run", model, callbacks=assigned())
    assert_same_run("run", "whole")


def test_a_run_stays_dealt_as_it_began():
    def data():
        return tiny_data(partition=BernoulliDirichlet(num_clients=70))

    def begin(run_dir, rounds):
        trainer = FederatedTrainer(rounds, clients_per_round=3, run_dir=run_dir, devices=1)
        trainer._request = Request(revision=FIRST_REVISION)
        return trainer.fit(Client(SmallNet(4)), data())

    begin("whole", 2)
    begin("run", 1)
    as_first_stored("run")
    again = partial(fit, data=data(), clients_per_round=3, rounds=2)
    resumed = again("run", Client(SmallNet(4)))
    assert_same_run("run", "whole")
    assert FederatedTrainer(run_dir="run").test()["auoc"] == resumed["test"]["auoc"]
    assert again("new", Client(SmallNet(4)))["data_sha256"] != resumed["data_sha256"]
