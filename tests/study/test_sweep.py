"""Running studies on this machine, in real processes."""

import json
import re
import shutil
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
from cases import thorough
from studies import FOLDER, folders, plan, report, report_table, states, sweep, write_study
from support import (
    COMMAND,
    ROOT,
    cli,
    finish,
    fit,
    members,
    results,
    rows,
    snapshot,
    started,
    wait_until,
    write_csawm,
    write_folders,
    write_image,
)

from fl_lightning import InputError, RunError
from fl_lightning.experiment.settings import experiment_settings
from fl_lightning.study import pool
from fl_lightning.study.plan import PlannedRun
from fl_lightning.study.task import Task

MINE = """
import os, signal
from fl_lightning.hooks import Callback

class Mine(Callback):
    def on_round_end(self, round):
        if os.environ.get("DIE") and round.number == 2:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def own_class(monkeypatch, tmp_path):
    Path("own.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "own", raising=False)
    return {"trainer.callbacks+": "own.Mine"}


@pytest.mark.slow
def test_runs_have_the_bits_of_fit_and_only_what_is_missing_runs(capsys, without_figures):
    write_study({"method": {"FedAvg": {}}}, seeds=[0, 1])
    sweep()
    first = folders()["method=FedAvg seed=1"]
    assert results(first)["weights_sha256"] == fit(seed=1)["weights_sha256"]
    assert "Round 3/3" in (first / "log.txt").read_text()
    before = snapshot(first)

    write_study({"method": {"renamed": {}, "MOON": {"config": "method/moon"}}}, seeds=[1])
    capsys.readouterr()
    sweep()
    output = capsys.readouterr().out
    assert "Running 1," in output
    assert "1 other run folders" in output
    assert folders()["method=renamed seed=1"] == first
    assert snapshot(first) == before
    sweep()
    assert "Running" not in capsys.readouterr().out

    light = (["s.yaml", "--status"], [FOLDER, "--index=1"])
    for command in (*(["sweep", *rest] for rest in light), ["report", "s.yaml", "--no_figures"]):
        done = finish(sys.executable, "-X", "importtime", "-m", "fl_lightning", *command)
        assert done.returncode == 0
        assert " torch" not in done.stderr


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_failures_stop_nothing_else_and_are_retried_on_request(own_class, monkeypatch, capsys):
    kinds = {"raises": {"trainer.callbacks+": "toys.Fault"}, "dies": own_class, "fine": {}}
    write_study({"kind": kinds})
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_ROUND", "2")
        patch.setenv("DIE", "1")
        with pytest.raises(RunError, match="2 failed"):
            sweep()
    capsys.readouterr()
    sweep("--status")
    _, raises, dies, fine, _ = capsys.readouterr().out.splitlines()
    assert raises.endswith("failed: ConnectionAbortedError: the planned fault")
    assert "failed: the process was killed by SIGKILL" in dies
    assert fine.endswith("done")
    with pytest.raises(RunError, match="2 failed"):
        sweep()
    assert "Running" not in capsys.readouterr().out

    sweep("--retry")
    assert set(states().values()) == {"done"}
    assert len({results(folder)["weights_sha256"] for folder in folders().values()}) == 1
    assert "Resuming" in (folders()["kind=dies seed=0"] / "log.txt").read_text()


@pytest.mark.slow
def test_a_run_forks_its_own_workers_and_ends_them(without_figures):
    """A worker that came from another server would have waited for Lightning's import."""
    write_study(**{"trainer.callbacks+": "toys.Lineage", "trainer.devices": 2, "trainer.rounds": 1})
    sweep()
    (folder,) = folders().values()
    first, second = (Path(f"lineage-{rank}").read_text().split() for rank in (0, 1))
    assert second[1] == first[0]
    assert not psutil.pid_exists(int(second[0]))
    assert "worker 1 was here" in (folder / "log.txt").read_text()
    assert results(folder)["weights_sha256"] == fit(rounds=1)["weights_sha256"]


def test_a_changed_study_starts_its_server_before_it_is_planned(monkeypatch):
    write_study()
    sweep("--prepare")
    write_study(seeds=[0, 1])
    monkeypatch.setattr("fl_lightning.study.planning.warm_up", lambda: sys.exit("in time"))
    with pytest.raises(SystemExit, match="in time"):
        sweep()


def test_a_finished_study_starts_no_workers(monkeypatch, without_figures):
    write_study({"model.optimizer.lr": [0.01]}, **{"trainer.rounds": 1})
    sweep("--index=0")
    for module in ("sweep", "planning"):
        monkeypatch.setattr(f"fl_lightning.study.{module}.warm_up", lambda: pytest.fail("started"))
    sweep()
    assert list(states().values()) == ["done"]


def test_two_kinds_of_kernels_never_share_a_folder():
    write_study({"trainer.deterministic": [None, False]})
    with pytest.raises(InputError, match="compare true with false"):
        sweep("--list")


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.first_cases
def test_an_edit_to_an_imported_module_is_noticed(recorded, monkeypatch, without_figures):
    package = f"folded_{recorded}"
    Path(package).mkdir()
    sources = {
        "__init__": "from .method import Folded",
        "method": "from fl_lightning.hooks import Callback\nfrom . import sums\n"
        "class Folded(Callback): ...",
        "sums": f"from {package}.constants import FACTOR",
        "constants": "FACTOR = 1",
        "unused": "",
    }
    for name, source in sources.items():
        Path(package, f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    write_study({"trainer.callbacks+": [f"{package}.Folded"]}, **{"trainer.rounds": 1})
    sweep("--index=0")
    (folder,) = folders().values()
    if not recorded:
        record = json.loads((folder / "run.json").read_text())
        record["code"] = {name: code for name, code in record["code"].items() if "Folded" in name}
        (folder / "run.json").write_text(json.dumps(record))
    Path(package, "unused.py").write_text("FACTOR = 22")
    assert list(states().values()) == ["done"]
    Path(package, "constants.py").write_text("FACTOR = 22")
    assert list(states().values()) == ["stale" if recorded else "done"]
    refused = pytest.raises(InputError, match=rf"the module {package}\.constants has changed")
    with refused if recorded else nullcontext():
        cli("fit", f"--config={folder}/config.yaml")


def test_a_retry_stays_within_only(without_figures):
    write_study(seeds=[0, 1], **{"trainer.rounds": 1, "trainer.devices": 1})
    sweep("--index=0")
    sweep("--only", "seed=1", "--retry", "seed=0")
    assert list(states().values()) == ["done", "pending"]
    assert not (FOLDER / "replaced").exists()


def test_each_cache_folder_of_a_study_is_prepared():
    write_study({"data.cache_dir": ["one", "other"]})
    sweep("--prepare")
    assert [len(list(Path(name).glob("*.json"))) for name in ("one", "other")] == [1, 1]


@pytest.mark.slow
@pytest.mark.thorough
def test_edited_code_or_data_makes_a_run_stale_and_a_retry_keeps_the_old_one(own_class, capsys):
    write_folders("set", "01")
    data = "data.source: ImageFolder\ndata.source.path: set\ndata.partition: IID\n"
    Path("s.yaml").write_text(
        f"{data}trainer.rounds: 1\naxes: {{kind: {{plain: , own: {own_class}}}}}"
    )
    sweep()
    with Path("own.py").open("a") as file:
        file.write("# edited\n")
    assert list(states().values()) == ["done", "stale"]
    with pytest.raises(InputError, match=r"stale: the code of own\.Mine has changed"):
        sweep("--index=1")
    report("--no_figures")
    assert "1 finished run is stale" in capsys.readouterr().out
    old = snapshot(folders()["kind=own seed=0"])
    sweep()
    assert snapshot(folders()["kind=own seed=0"]) == old

    sweep("--retry", "status=stale")
    assert list(states().values()) == ["done", "done"]
    (kept,) = (FOLDER / "replaced").iterdir()
    assert {(kept / path.name).read_bytes() == old[path] for path in old} == {True}
    write_image("set/train/0/train00.png", value=7)
    sweep("--prepare")
    assert list(states().values()) == ["stale", "stale"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"trainer.clients_per_round": 9}, "there are 4 clients"),
        ({"config": ["method/climb", "method/trimmedmean"]}, "cannot be combined"),
        ({"model.backbone": "ConvNet"}, "needs images of 19x19"),
    ],
)
def test_what_only_the_data_or_the_set_up_reveals_is_refused_first(setting, message):
    write_study({"kind": {"fine": {}, "bad": setting}})
    with pytest.raises(InputError, match=f"kind=bad seed=0: .*{message}"):
        sweep()
    assert not FOLDER.exists()


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, thorough(signal.SIGKILL)], ids=["term", "kill"])
@pytest.mark.thorough
def test_an_ended_sweep_leaves_no_process_and_goes_on_later(ending, capsys, without_figures):
    write_study(**{"trainer.callbacks+": "toys.Fault", "trainer.devices": 1})
    with started(COMMAND, "sweep", "s.yaml", HOLD_ROUND="2", DISGUISE="1") as process:
        wait_until(lambda: Path("held-0").exists() or process.poll() is not None)
        sweep("--status", study=FOLDER)
        assert "running: after round 1 of 3" in capsys.readouterr().out
        with pytest.raises(InputError, match="another process is running"):
            sweep("--index=0", study=FOLDER)
        process.send_signal(ending)
        process.wait(60)
        wait_until(lambda: not members(process), 30)
    assert states() == {"seed=0": "pending"}
    sweep("--index=0", study=FOLDER)
    assert results(folders()["seed=0"])["weights_sha256"] == fit()["weights_sha256"]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_run_without_its_resume_state_is_still_whole(capsys, without_figures):
    stages = {"config": ["method/moon", "method/fedfed"], "trainer.callbacks.FedFed.rounds": 1}
    write_study(**stages, **{"trainer.devices": 1})
    sweep("--index=0")
    folder = folders()["seed=0"]
    assert list(folder.glob("clients/*/*"))
    shutil.copytree(FOLDER, "copy")
    cli(
        "fit",
        "-c",
        folder / "config.yaml",
        "--trainer.rounds=4",
        f"--trainer.run_dir=copy/{folder.name}",
    )
    assert states("copy") == {"seed=0": "stale"}
    sweep("--drop_resume_state")
    kept = {file.name for file in folder.rglob("*") if file.suffix in (".ckpt", ".pt", ".float16")}
    assert kept == {"best.ckpt"}
    assert len(rows(folder / "stages/distillation")) == 1
    capsys.readouterr()
    cli("fit", "--config", folder / "config.yaml")
    assert "complete already" in capsys.readouterr().out
    cli("test", "--ckpt_path", folder)
    assert f"{results(folder)['test']['amae']:.3f}" in capsys.readouterr().out
    before = snapshot(folder)
    with pytest.raises(InputError, match=r"last\.ckpt is missing"):
        cli("fit", "--config", folder / "config.yaml", "--trainer.rounds=5")
    assert snapshot(folder) == before


def test_a_staged_cache_is_read_in_place_of_the_shared_one(capsys, without_figures):
    write_study(seeds=[0, 1], **{"data.cache_dir": "shared", "trainer.devices": 1})
    sweep("--prepare")
    Path("blocked").touch()
    sweep("--index=1", "--stage_cache=blocked/cache", study=FOLDER)
    assert "staging it failed" in capsys.readouterr().out
    sweep("--index=0", "--stage_cache=local", study=FOLDER)
    shutil.rmtree("shared")
    shutil.rmtree(folders()["seed=0"])
    sweep("--index=0", "--stage_cache=local", study=FOLDER)
    assert "Decoding" not in capsys.readouterr().out
    assert not Path("shared").exists()
    assert set(states().values()) == {"done"}


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
@pytest.mark.thorough
def test_the_estimate_scales_with_the_schedule_and_starts_no_run(capsys):
    lengths = {"short": {}, "long": {"trainer.rounds": 30000, "config": "method/moon"}}
    write_study({"length": lengths}, seeds=[0, 1], **{"data.source.train_size": 600})
    sweep("--estimate")
    output = capsys.readouterr().out
    found = re.findall(r"length=\w+ +2 +(\d+):(\d+):\d+ +[\d.]+ [MG]B +([\d.]+) ([kM])B", output)
    (short, little), (long, more) = (
        (60 * int(hours) + int(minutes), float(size) * {"k": 1, "M": 1000}[unit])
        for hours, minutes, size, unit in found
    )
    assert long > short
    # A row of metrics.jsonl has over 1 kB.
    assert more > little + 30000
    assert not FOLDER.exists()


@pytest.mark.parametrize(
    ("gpus", "devices", "runs", "jobs", "expected"),
    [
        ("", "auto", 9, None, [([], 1)] * 8),
        ("", "auto", 2, None, [([], 4)] * 2),
        ("", "auto", 1, None, [([], None)]),
        ("", 3, 9, None, [([], 4)] * 2),
        ("47", "auto", 9, None, [(["4"], 1), (["7"], 1)]),
        ("47", "auto", 9, 4, [(["4"], 1), (["7"], 1)] * 2),
        ("0123", 2, 9, None, [(["0", "1"], 2), (["2", "3"], 2)]),
    ],
)
def test_how_the_machine_is_divided(monkeypatch, gpus, devices, runs, jobs, expected):
    monkeypatch.setattr(pool, "_gpus", lambda: list(gpus))
    monkeypatch.setattr(pool, "available_cores", lambda: 8)
    config = {"trainer": {"accelerator": "auto", "threads": 1, "devices": devices}}
    tasks = [Task(PlannedRun("", "", {}, config), Path(), "")] * runs
    assert [(slot.gpus, slot.devices) for slot in pool.divide_machine(tasks, jobs)] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--index=1"], "--index must be below 1"),
        (["--index=-1"], "expected a whole number"),
        (["--only", "seed=5"], "seed has no value 5"),
        (["--retry", "failed"], "takes AXIS=LABEL"),
        (["--stauts"], "did you mean --status"),
        (["--slurm.time=1:00"], "need --submit"),
        (["--trainer.run_dir=x"], "--folder"),
        (["--trainer.rounds"], "needs a value"),
    ],
)
def test_bad_options(arguments, message):
    write_study()
    with pytest.raises(InputError, match=message):
        sweep(*arguments)


@pytest.mark.parametrize("option", ["--only", "--retry"])
def test_a_misspelt_filter_is_refused_before_any_configuration_is_checked(option, capsys):
    write_study({"size": {"small": {}, "large": {"trainer.rounds": 4}}})
    with pytest.raises(InputError, match=r"size has no value smal \(did you mean small"):
        sweep("--list", option, "seed=0", "size=smal")
    assert "Checking" not in capsys.readouterr().out


@pytest.mark.slow
def test_an_ascii_locale_shows_users_text_and_refuses_only_what_it_cannot_name():
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    write_study({"size": {"μικρό": {}}}, name="Größe")
    listed = finish(COMMAND, "sweep", "s.yaml", "--list", "--folder", FOLDER, **ascii_only)
    assert "μικρό" in listed.stdout, listed.stderr
    refused = finish(COMMAND, "sweep", "s.yaml", "--list", **ascii_only)
    assert refused.returncode == 2
    assert "ascii, lacks the letter '\\xf6': set PYTHONUTF8=1" in refused.stderr


@pytest.mark.thorough
@pytest.mark.slow
def test_the_papers_study_validates_and_reports_beside_the_published_figures():
    """All 189 runs take too long here: benchmarks/ordinal.py does them."""
    write_csawm("CSAW-M", per_grade=12)
    small = ["--model.backbone=SmallNet", "--data.image_size=[20,16]"]
    sweep("--prepare", *small, study="study/ordinal")
    folder = Path("runs/ordinal")
    keys = ("trainer.rounds", "trainer.local_epochs", "model.optimizer.lr")
    schedules = {
        (run.labels["method"], *map(experiment_settings(run.config).get, keys))
        for run in plan(folder).runs
    }
    assert schedules == {
        ("FedAvg", 20, 5, 1e-5),
        ("FedProx", 100, 1, 1e-4),
        ("MOON", 100, 1, 1e-5),
        ("FedALA", 20, 5, 1e-5),
        ("Centralised", 20, 5, 1e-5),
    }
    assert len({run.id for run in plan(folder).runs}) == 189

    stored = plan(folder)
    for run in stored.runs:
        run.config["trainer"] |= {"rounds": 2, "local_epochs": 1}
    stored.save()
    chosen = ["method=MOON", "method=Centralised", "partition=(10, 0.99)", "head=Binomial"]
    sweep("--only", "seed=0", *chosen, study=folder)
    report("--no_figures", study=folder)
    rows = report_table("auoc", folder)
    assert len(rows) == 15
    ran = results(folders(folder)["partition=(10, 0.99) method=MOON head=Binomial seed=0"])
    assert float(rows[1]["MOON mean"]) == ran["test"]["auoc"]
    assert (rows[1]["MOON n"], rows[0]["MOON n"]) == ("1", "0")
    assert rows[1]["MOON, published mean"] == "0.7062"
    assert rows[1]["Centralised, published std"] == "0.0123"
    assert all(row["FedProx, published mean"] for row in rows)
    assert "Corbetta et al." in (folder / "report/tables/auoc.tex").read_text()


def test_the_shipped_figures_are_the_papers(reference_data):
    def figures(path):
        lines = path.read_text().splitlines()[1:]
        return [tuple(line.split(",")[-3:]) for line in lines]

    theirs = figures(reference_data / "ordinal_paper_results.csv")
    assert figures(ROOT / "configs/published/ordinal.csv")[: len(theirs)] == theirs
