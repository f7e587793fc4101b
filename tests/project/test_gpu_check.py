"""`make gpu-check`, as far as it runs without a GPU."""

import json
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, finish

CHECK = [sys.executable, ROOT / "benchmarks/gpu/check.py"]


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks/gpu")
    return import_module("steps")


def part(steps, *programs, seconds=100):
    own = [steps.Step(str(n), [sys.executable, "-c", code]) for n, code in enumerate(programs)]
    return steps.run_part(own, time.monotonic() + seconds)


def test_a_failure_does_not_stop_the_next_step(steps):
    found = part(steps, "raise SystemExit('broken')", "pass", """print('RESULT {"a": 1}')""")
    assert (found["status"], found["rows"]) == ("failed", [{"a": 1}])
    assert found["problems"] == ["0 failed: broken", "1 failed: "]


@pytest.mark.slow
@pytest.mark.thorough
def test_a_step_that_runs_out_of_time_keeps_its_rows_and_leaves_no_process(steps):
    stubborn = (
        "import json, os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN)\n"
        "if pid := os.fork(): print('RESULT', json.dumps({'pid': pid}), flush=True)\n"
        "time.sleep(1000)"
    )
    found = part(steps, stubborn, "open('ran', 'w')", seconds=3)
    assert (found["status"], len(found["problems"])) == ("out of time", 2)
    pid = found["rows"][0]["pid"]
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"
    assert not Path("ran").exists()


@pytest.mark.thorough
@pytest.mark.slow
def test_a_rehearsal_writes_one_file():
    done = finish(*CHECK, "--pretend-gpus=1", "--small", "--only", "protocol")
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.name for path in Path().iterdir()] == ["gpu-check.json"]
    found = json.loads(Path("gpu-check.json").read_text())
    assert (found["pretend"], found["machine"]["rows"][0]["gpus"]) == (True, ["Pretend GPU"])
    assert [row["precision"] for row in found["protocol"]["rows"]] == ["32-true", "bf16-mixed"]


@pytest.mark.thorough
@pytest.mark.slow
def test_a_rehearsal_of_the_round_at_full_size():
    done = finish(*CHECK, "--pretend-gpus=1", "--small", "--only", "full-size")
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads(Path("gpu-check.json").read_text())["full-size"]["rows"]
    assert {"fl-lightning", "loop"} <= {row["contender"] for row in rows if row["round_seconds"]}


@pytest.mark.slow
def test_the_gpu_tests_need_no_package_that_a_node_may_lack():
    lacking = ["orjson", "tenacity", "openpyxl", "pydicom", "wandb", "monai", "kornia", "timm"]
    program = f"import sys, pytest; sys.modules |= dict.fromkeys({lacking}); exit(pytest.main())"
    options = ["-m", "gpu", "--collect-only", "-q", "-p", "no:cacheprovider"]
    done = finish(sys.executable, "-c", program, ROOT / "tests", *options)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--results=.", "cannot write"),
        ("--wheels=.", "is damaged"),
        ("--minutes=nan", "must leave"),
    ],
)
def test_bad_options_are_refused_at_once(option, cause):
    Path("cut.whl").write_text("PK")
    done = finish(*CHECK, option)
    assert (done.returncode, cause in done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.thorough
def test_without_a_gpu_nothing_passes():
    done = finish(*CHECK)
    assert done.returncode == 1
    assert "finds no CUDA device" in done.stdout
