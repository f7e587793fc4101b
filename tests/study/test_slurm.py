"""Batch scripts, and what a real Slurm does with them."""

import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
from cluster import job_field, running_cluster, slurm
from studies import FOLDER, folders, plan, states, sweep, write_study
from support import BIN, ROOT, TINY, fit, results, rows, wait_until

from fl_lightning import InputError, RunError
from fl_lightning.runtime.slurm import job_to_requeue, progress
from fl_lightning.study import arrays
from fl_lightning.study.plan import Plan

PATIENCE = 400
TRAINER = {"accelerator": "auto", "devices": "auto", "threads": 1}
NCCL = {"process_group_backend": "nccl"}
ODD = 'it\'s "5%j" $(touch owned) #a'


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    with running_cluster(monkeypatch):
        yield


def wait_for(*files):
    wait_until(lambda: all(map(os.path.exists, files)) or not slurm("squeue", "-h"), PATIENCE)
    logs = [*Path().rglob("*.log"), *Path().glob("*.out")]
    assert all(map(os.path.exists, files)), [log.read_text() for log in logs if log.is_file()]


@pytest.mark.slow
@pytest.mark.thorough
def test_an_array_with_two_ranks_a_task_of_which_one_is_warned(cluster, capsys, without_figures):
    folder = Path(ODD)
    # The last task has the array's own job id, which a careless requeue would name.
    setup = [
        'if [ "$SLURM_ARRAY_TASK_ID" = 1 ] && [ -z "$SLURM_RESTART_COUNT" ]; then',
        "  export HOLD_ROUND=2",
        "fi",
    ]
    batch = {"ntasks-per-node": 2, "cpus-per-task": 1, "time": "0:20:00", "max_running": 2}
    batch |= {"setup": setup, "stage_cache": "local-$SLURM_ARRAY_TASK_ID", "comment": ODD}
    own = {"trainer.callbacks+": "toys.Fault", "trainer.wandb.mode": "offline"}
    write_study({"label": {ODD: own}}, seeds=[0, 1], slurm=batch)

    with pytest.raises(RunError, match=r"nothing was submitted.*nowhere"):
        sweep("--submit", "--folder", folder, "--slurm.partition=nowhere")
    sweep("--submit", "--folder", folder)
    (job,) = re.findall(r"Submitted job (\d+) with 2 runs", capsys.readouterr().out)
    assert ODD in slurm("scontrol", "show", "job", job)
    sweep("--submit", study=folder)
    assert "Submitted" not in capsys.readouterr().out

    wait_for("held-0", "held-1")
    slurm("scancel", "--signal=USR1", f"{job}_1")
    runs = list(folders(folder).values())
    wait_for(*(run / "results.json" for run in runs))
    wait_until(lambda: not slurm("squeue", "-h"))
    tasks = (f"{job}_0", f"{job}_1")
    assert [job_field(task, "Restarts") for task in tasks] == ["0", "1"]
    assert {job_field(task, "JobState") for task in tasks} == {"COMPLETED"}
    for seed, run in enumerate(runs):
        assert results(run)["weights_sha256"] == fit(f"local{seed}", seed=seed)["weights_sha256"]
        assert results(run)["workers"] == 2
        assert [row["round"] for row in rows(run)] == [1, 2, 3]
    records = [file.name for file in runs[1].glob("wandb/offline-run-*/*.wandb")]
    assert (len(records), len(set(records))) == (2, 1)
    log = (folder / "slurm/1/array1-1.log").read_text()
    assert "Resuming the main stage after round 1" in log
    assert "Traceback" not in log
    assert list(Path("local-1").glob("*.pixels"))
    assert set(states(folder).values()) == {"done"}
    assert not list(Path().rglob("owned"))

    plain = ["--array=0-1", "--export=ALL,FIRST_INDEX=1", "--output=plain.out"]
    slurm("sbatch", *plain, ROOT / "slurm/sweep.sbatch", folder)
    wait_until(lambda: not slurm("squeue", "-h"))
    assert "seed=1 is done already" in Path("plain.out").read_text()
    assert "the number of runs, not 2" in Path("plain.out").read_text()


@pytest.mark.slow
@pytest.mark.first_cases
def test_a_preempted_fit_comes_back_and_a_cancelled_one_does_not(cluster, monkeypatch):
    monkeypatch.setenv("HOLD_ROUND", "2")
    run = [*TINY, "--trainer.callbacks+=toys.Fault", "--trainer.run_dir=run", "--trainer.devices=1"]
    job = slurm("sbatch", "--parsable", ROOT / "slurm/fit.sbatch", *run)
    wait_for("held-0")
    Path("held-0").unlink()
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=4", "--wrap=true")
    wait_for("held-0")
    slurm("scancel", job)
    wait_until(lambda: not slurm("squeue", "-h"))
    assert (job_field(job, "JobState"), job_field(job, "Restarts")) == ("CANCELLED", "1")
    assert Path(f"slurm-{job}.out").read_text().count("Requeueing") == 1
    assert len(rows()) == 1


@pytest.mark.parametrize(("then", "expected"), [("RUNNING", "7"), ("CANCELLED", None)])
def test_a_job_that_slurm_is_still_signalling_is_asked_about_again(then, expected, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    answers = (f"JobState={state} PreemptTime=12:00 BatchFlag=1" for state in ("SIGNALING", then))
    monkeypatch.setattr("fl_lightning.runtime.slurm.ask", lambda *_: next(answers))
    assert job_to_requeue(signal.SIGTERM) == expected


def test_a_job_that_gets_nowhere_is_not_requeued_forever(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(
        "fl_lightning.runtime.slurm.ask", lambda *_: "JobState=RUNNING Restarts=1 BatchFlag=1"
    )
    progress.clear()
    with pytest.raises(RunError, match="finished no round"):
        job_to_requeue(signal.SIGUSR1)
    progress.set()
    assert job_to_requeue(signal.SIGUSR1) == "7"
    assert job_to_requeue(signal.SIGTERM) is None


@pytest.mark.parametrize(
    ("section", "trainer", "expected"),
    [
        ({}, {}, {"cpus-per-task": "4"}),
        ({}, {"devices": 6, "threads": 2}, {"cpus-per-task": "12"}),
        ({"ntasks-per-node": 6}, {"devices": 6}, {"cpus-per-task": "4"}),
        ({"gpus-per-node": 4}, {}, {"cpus-per-gpu": "4"}),
        ({"gres": "gpu:a100:2"}, {"threads": 7}, {"cpus-per-gpu": "8"}),
        ({"gpus": 2}, {"devices": 8}, {"cpus-per-task": "16"}),
        ({"gpus": 2, "cpus-per-task": 3}, {}, {"cpus-per-task": "3"}),
        ({"gpus": 2, "cpus-per-task": False}, {}, {"cpus-per-task": "false"}),
        ({"gpus-per-node": 0}, {}, {"cpus-per-task": "4"}),
        ({"gres": "gpu:0"}, {}, {"cpus-per-task": "4"}),
        ({"gpus": 2}, {"accelerator": "cpu", "threads": 8}, {"cpus-per-task": "8"}),
        ({"gpus": False, "gres": "scratch:1"}, {}, {"cpus-per-task": "4"}),
    ],
)
def test_cpus_follow_the_workers(section, trainer, expected):
    job = arrays.JobSettings.of(section).with_cpus_for(TRAINER | trainer)
    assert {key: text for key, text in job.options.items() if "cpus" in key} == expected


@pytest.mark.parametrize(
    ("section", "trainer", "cause"),
    [
        ({"ntasks-per-node": 2}, {"devices": 4}, "make them agree"),
        ({"gpus-per-node": "a100:1"}, {"devices": 3, **NCCL}, "a GPU for each"),
        ({"gpus-per-node": 1, "ntasks-per-node": 2}, NCCL, "a GPU for each"),
        ({}, {"accelerator": "cpu", **NCCL}, "a GPU for each"),
    ],
)
def test_a_job_that_its_run_would_refuse_is_not_queued(section, trainer, cause):
    with pytest.raises(InputError, match=cause):
        arrays.JobSettings.of(section).require_fit_for(TRAINER | trainer)
    fitting = {"gpus-per-node": 4, "ntasks-per-node": 4}
    arrays.JobSettings.of(fitting).require_fit_for(TRAINER | NCCL | {"devices": 4})


@pytest.mark.thorough
def test_scripts_follow_each_methods_own_batch_settings(monkeypatch, capsys):
    monkeypatch.setattr(arrays, "max_array_size", lambda _: 2)
    heavy = {"config": "method/moon", "slurm": {"nodes": 2, "cpus_per_gpu": 8, "setup": "ml cuda"}}
    batch = {"account": "lab", "gpus-per-node": 4, "exclusive": True, "max_running": 5}
    on_gpus = {"trainer.accelerator": "auto"}
    write_study({"method": {"FedAvg": {}, "MOON": heavy}}, seeds=[0, 1, 2], slurm=batch, **on_gpus)
    Path("a\\b").mkdir()
    with pytest.raises(InputError, match="holds a backslash"):
        sweep("--script", "--folder=a\\b")
    sweep("--script", "--slurm.time=2-00:00:00", "--drop_resume_state")
    commands = re.findall(r"runs: (sbatch .*)", capsys.readouterr().out)
    scripts = [Path(shlex.split(command)[-1]) for command in commands]
    directives = [set(re.findall(r"^#SBATCH (.*)", s.read_text(), re.MULTILINE)) for s in scripts]
    common = {"--account=lab", "--gpus-per-node=4", "--exclusive", "--time=2-00:00:00", "--requeue"}
    assert all(common <= found for found in directives)
    assert {"--array=0-1%5", "--cpus-per-gpu=4"} <= directives[0]
    assert directives[3] - directives[1] >= {"--nodes=2", "--cpus-per-gpu=8"}
    assert {"--array=0-0%5", "--cpus-per-gpu=4"} & directives[3] == {"--array=0-0%5"}
    assert ["\nml cuda\n" in script.read_text() for script in scripts] == [False, False, True, True]
    frozen = [Plan.load(script.with_suffix(".json")) for script in scripts]
    assert [run.id for part in frozen for run in part.runs] == [run.id for run in plan().runs]
    assert {part.folder for part in frozen} == {FOLDER.absolute()}
    for script in scripts:
        subprocess.run(["bash", "-n", script], check=True)
        assert "--drop_resume_state" in script.read_text()
