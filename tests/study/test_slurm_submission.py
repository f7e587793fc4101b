"""What reaches a real Slurm from the submitting shell, and what reaches a task from Slurm.

The tasks are stand-ins that train nothing.
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from cluster import job_field, running_cluster, slurm
from studies import sweep, write_study
from support import ROOT, wait_until

from fl_lightning import InputError, RunError

# The real command, with its work replaced by a wait.
WAITING = """\
import os, pathlib, time
from fl_lightning import __main__ as command

def wait(arguments):
    pathlib.Path("writing").write_text(os.environ["SLURM_TASK_PID"])
    pathlib.Path("writing").rename("task")
    time.sleep(300)

command._run = wait
command.main()
"""


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, running_cluster(patch):
        yield


@pytest.fixture(autouse=True)
def empty_queue(cluster, monkeypatch):
    monkeypatch.setattr("fl_lightning.study.rehearsal.rehearse", lambda *_: None)
    before = dict(os.environ)
    yield
    subprocess.run(["scancel", "--me"], env=before, check=True)
    wait_until(lambda: not subprocess.check_output(["squeue", "-h"], env=before))


@pytest.fixture
def drained():
    slurm("scontrol", "update", "nodename=node", "state=drain", "reason=test")
    yield
    slurm("scancel", "--me")
    slurm("scontrol", "update", "nodename=node", "state=resume")


def program(name, text):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)
    return str(Path(name).absolute())


def variables_of_a_task(name="fl-lightning"):
    """A stand-in that leaves its variables in a file, and a function that waits for them."""

    def read():
        wait_until(lambda: Path("seen").exists() or not slurm("squeue", "-h"))
        assert Path("seen").exists(), [log.read_text() for log in Path().rglob("*.log")]
        return dict(re.findall(r"^(\w+)=(.*)", Path("seen").read_text(), re.MULTILINE))

    return program(name, "env > seeing; mv seeing seen"), read


def submitted(capsys):
    return re.findall(r"Submitted job (\d+)", capsys.readouterr().out)


def inherit_a_job(monkeypatch):
    """Become a task of an array that was given other resources than the jobs to come."""
    options = [
        "--array=1",
        "--ntasks=2",
        "--cpus-per-task=2",
        "--mem-per-cpu=200",
        "--output=outer",
    ]
    slurm("sbatch", *options, "--wrap=srun --ntasks=1 --overlap env > inner; mv inner inherited")
    wait_until(Path("inherited").exists)
    found = re.findall(r"^(SLURM\w+|SRUN\w+)=(.*)", Path("inherited").read_text(), re.MULTILINE)
    # This cluster binds no task to its CPUs.
    for name, value in [*found, ("SLURM_CPU_BIND", "quiet,mask_cpu:0xF000")]:
        monkeypatch.setenv(name, value)


@pytest.mark.usefixtures("drained")
def test_a_study_is_queued_while_the_nodes_are_drained_and_only_once(capsys, monkeypatch):
    write_study(seeds=[0, 1, 2], slurm={"max_running": 2})
    sweep("--submit")
    output = capsys.readouterr().out
    assert "No node can run array1.sbatch at present" in output
    first, second = re.findall(r"Submitted job (\d+) with [21] runs", output)
    assert job_field(second, "Dependency").startswith(f"afterany:{first}")
    sweep("--status")
    assert f"queued: job {second}_0 is pending" in capsys.readouterr().out
    with monkeypatch.context() as patch:
        for name, value in {"SQUEUE_STATES": "running", "SQUEUE_PARTITION": "urgent"}.items():
            patch.setenv(name, value)
        sweep("--submit")
    reasons = slurm("squeue", "-hr", "--format=%r").splitlines()
    assert len(reasons) == 3
    assert "JobHeldUser" not in reasons


@pytest.mark.usefixtures("drained")
def test_an_array_that_is_refused_takes_back_those_before_it():
    greedy = {"model.optimizer.lr": 0.5, "slurm": {"constraint": "none"}}
    write_study({"size": {"usual": {}, "greedy": greedy}}, seeds=[0])
    with pytest.raises(RunError, match=r"nothing was submitted. For size=greedy.*feature"):
        sweep("--submit")
    assert not slurm("squeue", "-h")


@pytest.mark.parametrize("action", ["--submit", "--script"])
def test_what_is_written_overrules_variables_and_they_overrule_defaults(
    action, capsys, monkeypatch
):
    variables = {"PARTITION": "usual", "MEM_PER_CPU": "20", "JOB_NAME": "theirs", "EXCLUSIVE": ""}
    variables |= {"ARRAY_INX": "1", "NO_REQUEUE": "1", "TIMELIMIT": "7"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    write_study(seeds=[0], slurm={"mem": 50, "job_name": "ours", "hold": True})
    sweep(action, "--slurm.partition=urgent", "--slurm.exclusive=false", "--slurm.requeue=true")
    if action == "--script":
        slurm(*shlex.split(re.search("runs: (.*)", capsys.readouterr().out)[1]))
    job = slurm("squeue", "-h", "--format=%F")
    expected = {"Partition": "urgent", "MinMemoryNode": "50M", "JobName": "ours", "Requeue": "1"}
    expected |= {"OverSubscribe": "OK", "ArrayTaskId": "0", "TimeLimit": "00:07:00"}
    expected |= {"Reason": "JobHeldUser"}
    assert {name: job_field(job, name) for name in expected} == expected


def test_an_option_under_which_sbatch_names_no_job_is_refused():
    write_study(seeds=[0])
    with pytest.raises(InputError, match="test-only cannot be used"):
        sweep("--submit", "--slurm.test-only=true")


@pytest.mark.slow
def test_a_task_gets_what_setup_sets_whatever_is_exported():
    command, seen = variables_of_a_task()
    write_study(seeds=[0], slurm={"export": "PATH", "setup": "export SET_UP=1", "command": command})
    sweep("--submit")
    assert seen().get("SET_UP") == "1"


@pytest.mark.slow
def test_a_study_that_is_submitted_within_a_job_inherits_nothing_of_it(monkeypatch):
    command, seen = variables_of_a_task()
    write_study(seeds=[0], slurm={"command": command, "mem": 100, "cpus-per-task": False})
    inherit_a_job(monkeypatch)
    monkeypatch.setenv("SRUN_CPUS_PER_TASK", "2")
    sweep("--submit")
    variables = seen()
    assert variables["SLURM_STEP_NUM_TASKS"] == variables["SLURM_CPUS_ON_NODE"] == "1"
    assert not variables.keys() & {"SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK"}


@pytest.mark.slow
def test_a_fit_that_is_submitted_within_an_array_requeues_itself_and_not_that_array(monkeypatch):
    Path("waiting.py").write_text(WAITING)
    program("fl-lightning", f'env > seen; exec {sys.executable} waiting.py "$@"')
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
    inherit_a_job(monkeypatch)
    job = slurm("sbatch", "--parsable", "--mem=100", "--output=fit.log", ROOT / "slurm/fit.sbatch")
    wait_until(lambda: Path("task").exists() or not slurm("squeue", "-h"))
    assert Path("task").exists(), Path("fit.log").read_text()
    assert "SLURM_CPU_BIND=" not in Path("seen").read_text()
    assert "SLURM_STEP_NUM_TASKS=1\n" in Path("seen").read_text()
    slurm("scancel", "--signal=USR1", job)
    wait_until(lambda: job_field(job, "Restarts") == "1")


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["", "trap : USR1;"], ids=["dying", "swallowing"])
def test_a_wrapper_does_not_keep_the_warning_from_the_run(wrapper, capsys):
    """The signal goes to the task's own process alone, as cgroup tracking would send it."""
    Path("waiting.py").write_text(WAITING)
    command = program("wrapper", f'{wrapper} {sys.executable} waiting.py "$@"; exit $?')
    write_study(seeds=[0], slurm={"command": command})
    sweep("--submit")
    (job,) = submitted(capsys)
    wait_until(Path("task").exists)
    os.kill(int(Path("task").read_text()), signal.SIGUSR1)
    wait_until(lambda: job_field(job, "Restarts") == "1")
