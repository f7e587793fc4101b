"""The command as real processes: killed, signalled, and spread over nodes."""

import os
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from cases import thorough
from commands import by_hand, by_srun, running, succeed
from stalls import has_ended
from support import (
    BIN,
    COMMAND,
    TINY,
    assert_same_run,
    checkpoint,
    cli,
    free_port,
    members,
    results,
    started,
    wait_until,
)

from fl_lightning import InputError
from fl_lightning.runtime.cluster import available_cores
from fl_lightning.runtime.hardware import Hardware
from fl_lightning.runtime.placement import Placement, find_placement

FIT = [
    "fit",
    *TINY,
    "--trainer.rounds=4",
    "--trainer.clients_per_round=3",
    "--trainer.callbacks+=toys.Stateful",
    "--trainer.callbacks+=toys.Fault",
    "--trainer.run_dir=run",
]
ADDRESS = {"MASTER_ADDR": "first", "MASTER_PORT": "29500"}
TORCHRUN = ADDRESS | {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
BY_HAND = ADDRESS | {"NODE_RANK": "1"}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    cli(*FIT, "--trainer.devices=1", f"--trainer.run_dir={folder}")
    return folder


def both_are_held():
    return Path("held-0").exists() and Path("held-1").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "number", "status", "message", "resume_on"),
    [
        (0, signal.SIGKILL, -9, "", 1),
        (1, signal.SIGKILL, 1, "error: worker 1 was killed by SIGKILL", 1),
        (0, signal.SIGTERM, 143, "The same command resumes", 3),
    ],
)
def test_a_signalled_run_ends_whole_and_resumes_with_the_same_bits(
    undisturbed, victim, number, status, message, resume_on
):
    with running([*FIT, "--trainer.devices=2"], {"HOLD_ROUND": "3"}) as (command,):
        wait_until(both_are_held)
        with pytest.raises(InputError, match="another process is running"):
            cli(*FIT, "--trainer.devices=1")
        workers = [psutil.Process(int(Path(f"held-{rank}").read_text())) for rank in (0, 1)]
        workers[victim].send_signal(number)
        assert command.status == status
        wait_until(lambda: all(map(has_ended, workers)), seconds=60)
        assert message in command.errors
        assert "Traceback" not in command.errors
    assert checkpoint()["round"] == 2
    cli(*FIT, f"--trainer.devices={resume_on}")
    assert_same_run("run", undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGUSR1, thorough(signal.SIGINT)])
@pytest.mark.thorough
def test_a_signal_to_the_whole_group_leaves_no_process(undisturbed, number):
    in_the_background = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", COMMAND]
    with started(*in_the_background, *FIT, "--trainer.devices=2", HOLD_ROUND="3") as process:
        wait_until(both_are_held)
        os.killpg(process.pid, number)
        _, errors = process.communicate(timeout=60)
        wait_until(lambda: not members(process), seconds=60)
    assert process.returncode == 128 + number
    assert "The same command resumes" in errors
    assert "Traceback" not in errors
    assert checkpoint()["round"] == 2
    cli(*FIT, "--trainer.devices=1")
    assert_same_run("run", undisturbed)


@pytest.mark.slow
def test_a_kill_during_a_checkpoint_write(undisturbed):
    with running([*FIT, "--trainer.devices=1"], {"KILL_WRITING_ROUND": "2"}) as (command,):
        assert command.status == -9
    assert Path("run/.last.ckpt.partial").exists()
    assert checkpoint()["round"] == 1
    cli(*FIT, "--trainer.devices=2")
    assert_same_run("run", undisturbed)


def together(*commands):
    """Run each (arguments, variables) at once, and return what each printed."""
    with ExitStack() as stack:
        processes = [
            stack.enter_context(started(*line, **variables)) for line, variables in commands
        ]
        outputs = [process.communicate(timeout=300) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(commands), outputs
    return [output for output, _ in outputs]


@pytest.mark.slow
def test_two_nodes_over_loopback(undisturbed):
    command, nodes = [*FIT, "--trainer.num_nodes=2"], by_hand()
    with (
        running([*command, "--trainer.devices=1"], nodes[0]) as (first,),
        running([*command, "--trainer.devices=2"], nodes[1]) as (second,),
    ):
        assert (first.status, second.status) == (0, 0)
        assert "Test scores" in first.output
        assert "Round" not in second.output
    assert results()["workers"] == 3
    assert_same_run("run", undisturbed)


@pytest.mark.slow
def test_tasks_with_the_variables_of_srun(undisturbed):
    succeed(FIT, *by_srun())
    assert results()["workers"] == 2
    assert_same_run("run", undisturbed)


@pytest.mark.slow
@pytest.mark.thorough
def test_two_runs_under_one_job_id_with_the_port_taken(undisturbed):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        job = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "1", "MASTER_ADDR": "127.0.0.1"}
        job["MASTER_PORT"] = str(taken.getsockname()[1])
        with (
            running([*FIT, "--trainer.devices=2", "--trainer.run_dir=a"], job) as (one,),
            running([*FIT, "--trainer.devices=2", "--trainer.run_dir=b"], job) as (other,),
        ):
            assert (one.status, other.status) == (0, 0)
    for name in "ab":
        assert results(name)["workers"] == 2
        assert_same_run(name, undisturbed)


@pytest.mark.slow
@pytest.mark.thorough
def test_torchrun(undisturbed):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    together(([BIN / "torchrun", *options, "-m", "fl_lightning", *FIT], {}))
    assert results()["workers"] == 2
    assert_same_run("run", undisturbed)


SCRIPT = """\
import multiprocessing, os, signal, tempfile
from multiprocessing import forkserver
from support import fit
from fl_lightning.hooks import Callback

class Marks(Callback):
    def on_client_end(self, local):
        local.log("mark", 7)
        assert not os.path.exists("fail")

def state():
    return {
        "start method": multiprocessing.get_start_method(allow_none=True),
        "server": dict(vars(forkserver._forkserver)),
        "connection": forkserver.connect_to_new_process,
        "folder": tempfile.tempdir,
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
    }

print("top")
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
tempfile.tempdir = None
before = state()
runs = [fit(f"on{n}", devices=n, callbacks=[Marks()]) for n in (2, 3)]
assert state() == before, (state(), before)
open("fail", "w").close()
try:
    fit("failed", devices=2, callbacks=[Marks()])
except Exception:
    assert state() == before, (state(), before)
    multiprocessing.set_start_method("spawn")
    print(len({run["weights_sha256"] for run in runs}))
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_a_script_needs_no_main_guard_runs_once_and_keeps_its_own_multiprocessing():
    Path("script.py").write_text(SCRIPT)
    deep = Path("a-temporary-folder-too-deep-for-a-socket" * 3).absolute()
    deep.mkdir()
    (output,) = together(([sys.executable, "script.py"], {"TMPDIR": str(deep)}))
    assert output.count("top\n") == 1
    assert output.endswith("\n1\n")


@pytest.mark.parametrize(
    ("variables", "devices", "num_nodes", "expected"),
    [
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, 2, None, Placement()),
        (by_srun(tasks=1)[0], 2, None, Placement()),
        (by_srun(tasks=4, nodes=2)[3], 2, 2, Placement(3, 4, 1, False)),
        (by_srun(nodes=2)[1], 4, None, Placement(1, 2, 0, True)),
        (by_srun()[0], 1, None, "devices is 1, but srun started 2 processes"),
        (by_srun()[0], None, 2, "num_nodes is 2, but srun started the job on 1"),
        (TORCHRUN, None, None, Placement(3, 4, 1, False, ("first", 29500))),
        (TORCHRUN | {"RANK": "x"}, None, None, "no valid rank"),
        (BY_HAND, None, 2, Placement(1, 2, address=("first", 29500))),
        (BY_HAND | {"MASTER_PORT": ""}, None, 2, "no valid rank, MASTER_PORT"),
        ({}, None, 2, "set MASTER_ADDR, MASTER_PORT, NODE_RANK"),
    ],
)
def test_placement(monkeypatch, variables, devices, num_nodes, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            find_placement(devices, num_nodes)
    else:
        assert find_placement(devices, num_nodes) == expected


@pytest.mark.parametrize(
    ("cores", "clients", "workers"),
    [(2, 5, 2), (2, 3, 3), (4, 5, 5), (2, 4, 2), (2, 51, 2), (8, 5, 5), (1, 5, 1)],
)
def test_only_on_a_machine_of_ones_own_do_more_workers_fill_idle_cores(
    monkeypatch, cores, clients, workers
):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    for module in ("cluster", "hardware"):
        monkeypatch.setattr(f"fl_lightning.runtime.{module}.available_cores", lambda: cores)
    hardware = Hardware("cpu", None, None, 1, "32-true", False)
    assert hardware.local_workers(clients) == workers
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert hardware.local_workers(clients) == min(cores, clients)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert hardware.local_workers(clients) == min(cores, clients)


def test_workers_stay_within_the_jobs_cores(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert 1 <= available_cores() <= 4
    two_threads = Hardware("cpu", None, None, 2, "32-true", False)
    assert two_threads.local_workers(useful=50) == max(1, available_cores() // 2)
    assert Hardware("cpu", None, None, 1, "32-true", False).local_workers(useful=1) == 1
