"""What reaches W&B, read back from real offline runs."""

import os
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from cases import thorough
from support import (
    fit,
    free_port,
    results,
    rows,
    tiny_data,
    wait_until,
    wandb_records,
    write_secret_ward,
)
from toys import Fault

from fl_lightning import WandB
from fl_lightning.callbacks import CLIMB, CUCB, MOON, FedALA, FedFed, FedProx
from fl_lightning.data import Natural
from fl_lightning.hooks import Callback
from fl_lightning.tracking import wandb_process, wandb_run
from fl_lightning.tracking.wandb_process import client_for, environment, started_early


@pytest.fixture(autouse=True)
def fresh_wandb(monkeypatch):
    """Whatever tries to go online finds a closed port on loopback."""
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")


def run_files():
    return sorted(Path("run/wandb").glob("offline-run-*/*.wandb"), key=os.path.getmtime)


def history(file):
    logged = [record["item"] for record in wandb_records(file, "history")]
    return [row for row in logged if "train/loss" in row]


@pytest.mark.thorough
@pytest.mark.slow
def test_the_run_mirrors_the_metrics_and_holds_nothing_private(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["fl-lightning", "--data.source.path=SECRET_ward/SECRET.csv"])
    source = write_secret_ward(images=40, classes=3, sites=2)
    settings = WandB(project="knees", entity="lab", group="pilot", tags=["first"])
    fit(data=tiny_data(source=source, partition=Natural()), wandb=settings, devices=2)

    (line,) = [line for line in capsys.readouterr().out.splitlines() if "W&B" in line]
    assert "no key" in line
    assert f"wandb sync {tmp_path}/run/wandb/" in line
    (file,) = run_files()
    for row, mirrored in zip(rows(), history(file), strict=True):
        assert {"val/auoc", "client/1/loss", "client/1/val/amae"} < row.keys()
        assert {key: mirrored.get(key) for key in row} == row
    run = wandb_records(file, "run")[0]
    assert (run["project"], run["entity"], run["run_group"]) == ("knees", "lab", "pilot")
    assert run["tags"] == ["first"]
    assert run["config"]["update"]["trainer"]["rounds"] == 3
    summary = dict(
        item for record in wandb_records(file, "summary") for item in record["update"].items()
    )
    assert summary["test/amae"] == results()["test"]["amae"]
    axes = {
        record.get("glob_name"): record.get("step_metric")
        for record in wandb_records(file, "metric")
    }
    assert axes["*"] == "round"

    uploads = [path for path in (file.parent / "files").rglob("*") if path.is_file()]
    assert sorted(path.name.split("_")[0] for path in uploads) == [
        "confusion",
        "curves",
        "partition",
    ]
    for path in (file, *uploads):
        assert b"SECRET" not in path.read_bytes()
        assert str(tmp_path).encode() not in path.read_bytes()
        assert path.read_bytes() != Path("run/partition.png").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("flushed", "second"), [(True, [3]), thorough(False, [1, 2, 3])])
def test_a_resume_keeps_the_id_and_sends_what_may_be_lost(monkeypatch, flushed, second):
    settings = {"callbacks": [Fault()], "wandb": WandB("offline", max_clients=1)}
    monkeypatch.setenv("FAIL_ROUND", "3")
    with pytest.raises(ConnectionAbortedError):
        fit(**settings)
    monkeypatch.delenv("FAIL_ROUND")
    if not flushed:
        Path("run/wandb/flushed.json").unlink()
    fit(**settings)
    before, after = run_files()
    assert before.name == after.name
    assert [row["round"] for row in history(before)] == [1, 2]
    assert [row["round"] for row in history(after)] == second
    assert {key.split("/")[1] for key in history(after)[0] if key.startswith("client/")} == {"0"}


@pytest.mark.thorough
@pytest.mark.slow
def test_an_unreachable_service_means_offline(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(wandb_run, "START_SECONDS", 2)
    fit()
    (line,) = [line for line in capsys.readouterr().out.splitlines() if "W&B" in line]
    assert "goes on offline. To upload the run: wandb sync" in line
    assert [row["round"] for row in history(run_files()[-1])] == [1, 2, 3]


@pytest.mark.slow
def test_training_outlives_the_wandb_process(capsys):
    class KillsWandB(Callback):
        def on_round_end(self, round):
            if round.number == 2:
                (core,) = [p for p in psutil.Process().children(True) if p.name() == "wandb-core"]
                core.kill()
                wait_until(lambda: core.status() == psutil.STATUS_ZOMBIE)

    fit(callbacks=[KillsWandB()], wandb=WandB("offline"), rounds=4)
    assert capsys.readouterr().out.count("W&B failed") == 1
    assert [row["round"] for row in history(run_files()[-1])] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_client_that_was_started_early_gets_the_runs_variables():
    with started_early(True):
        (early,) = wandb_process._early.values()
        with closing(client_for(environment() | {"WANDB_MODE": "dryrun"})) as client:
            assert client is early
            assert client.call("settings")["mode"] == "dryrun"


def test_an_early_client_ends_if_it_is_unfit_or_unused(monkeypatch):
    before = psutil.Process().children()
    with started_early(True):
        (early,) = wandb_process._early.values()
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "0")
        with closing(client_for(environment())) as client:
            assert client is not early
    with started_early(True):
        assert psutil.Process().children() != before
    assert psutil.Process().children() == before


def test_disabled_leaves_nothing():
    fit(wandb=WandB("disabled"), rounds=1)
    assert not Path("run/wandb").exists()


def test_paths_are_hidden_wherever_they_stand():
    config = {"class_path": "a.B", "out_dir": "x", "more": ["scans.csv", "a/b", "mode"], "lr": 0.1}
    assert wandb_run.without_paths(config) == config | {
        "out_dir": "(hidden)",
        "more": ["(hidden)", "(hidden)", "mode"],
    }
    assert wandb_run.without_paths({"held_out_site": "Oslo"}) == {"held_out_site": "(hidden)"}
    assert wandb_run.without_paths({"weights": "/x/w"}) == {"weights": "(hidden)"}
    assert wandb_run.without_paths({"weights": "timm/a.b"}) == {"weights": "timm/a.b"}


@pytest.mark.slow
def test_methods_figures_and_stages_are_sent_but_no_picture_of_the_data():
    methods = [FedProx(), MOON(), FedALA(), CUCB(), CLIMB(period=1), FedFed(rounds=2)]
    fit(callbacks=methods, clients_per_round=3, wandb=WandB("offline"))
    (file,) = run_files()
    sent = history(file)[-1]
    assert {key: sent.get(key) for key in rows()[-1]} == rows()[-1]
    client = f"client/{sent['cohort'][0]}"
    assert {"fedprox/mu", "train/contrastive_loss", "train/ala_weight", "bytes_up"} < sent.keys()
    assert {f"{client}/{name}" for name in ("dual", "weight", "estimated_mix")} < sent.keys()
    logged = [record["item"] for record in wandb_records(file, "history")]
    assert [row["distillation/round"] for row in logged if "distillation/round" in row] == [1, 2]
    assert len(list((file.parent / "files").rglob("*.png"))) == 3


def test_a_file_name_is_hidden_as_a_key_too():
    weights = {"/scans/ann.png": 2, "bo.dcm": 3, "rest": 1}
    assert wandb_run.without_paths(weights) == {"(hidden 0)": 2, "(hidden 1)": 3, "rest": 1}
