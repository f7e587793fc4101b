"""Machines other than the one that runs the tests, as far as they can be imitated."""

import resource
import socket
import sys
from importlib.metadata import version
from types import SimpleNamespace

import psutil
import pytest
import torch
from floors import floors
from packaging.version import Version
from support import assert_same_run, finish, fit

import fl_lightning
from fl_lightning import FederatedTrainer, InputError
from fl_lightning.runtime import forking
from fl_lightning.runtime.placement import Placement
from fl_lightning.runtime.rendezvous import meet
from fl_lightning.study.footprint import peak_memory

pytestmark = pytest.mark.usefixtures("without_figures")


@pytest.fixture
def unusable_gpu(monkeypatch):
    """The system counts a card, and PyTorch's own start of CUDA then fails, as on an old driver."""
    if torch.cuda.is_available() or not torch.backends.cuda.is_built():
        pytest.skip("needs a CUDA build of PyTorch, and no GPU")
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: 1)
    assert torch.cuda.is_available()


@pytest.mark.usefixtures("unusable_gpu")
@pytest.mark.parametrize("precision", ["32-true", "auto"])
def test_an_unusable_gpu_is_refused_in_one_line_whose_remedy_works(precision):
    remedy = r"^PyTorch .* cannot use cuda:0 \(.*\). Install a build .*trainer.accelerator=cpu$"
    with pytest.raises(InputError, match=remedy):
        fit(accelerator="auto", precision=precision)
    assert fit(accelerator="cpu", precision=precision, rounds=1)["rounds"] == 1
    with pytest.raises(InputError, match=remedy):
        FederatedTrainer(precision=precision).test(ckpt_path="run")


@pytest.mark.parametrize("system", ["darwin", "linux"])
def test_only_macos_starts_workers_without_forking(system):
    code = (
        f"import multiprocessing.forkserver, sys; sys.platform = {system!r}\n"
        "from fl_lightning.runtime import forking; print(forking._context().get_start_method())"
    )
    method = finish(sys.executable, "-c", code).stdout
    assert method == {"darwin": "spawn\n", "linux": "forkserver\n"}[system]


@pytest.mark.slow
@pytest.mark.thorough
def test_workers_that_are_not_forked_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(forking, "FORKS", False)
    fit("one")
    fit("two", devices=2)
    assert_same_run("one", "two")


def test_the_loopback_interface_may_have_any_name(monkeypatch, tmp_path):
    loopback = SimpleNamespace(family=socket.AF_INET, address="127.0.0.1")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"lo0": [loopback]})
    with meet(Placement(), tmp_path) as meeting:
        assert meeting.choose_interface() == "lo0"


@pytest.mark.parametrize(("system", "expected"), [("linux", 2048), ("darwin", 2)])
def test_peak_memory_is_in_bytes(system, expected, monkeypatch):
    monkeypatch.setattr(resource, "getrusage", lambda _: SimpleNamespace(ru_maxrss=2))
    monkeypatch.setattr(sys, "platform", system)
    assert peak_memory() == expected


def test_windows_gets_one_line(monkeypatch):
    code = (
        "import runpy, signal, sys; del signal.SIGUSR1; sys.platform = 'win32'\n"
        "runpy.run_module('fl_lightning', run_name='__main__')"
    )
    done = finish(sys.executable, "-c", code, "--help")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "WSL" in done.stderr
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(InputError, match="WSL"):
        fl_lightning.FederatedTrainer  # noqa: B018


def test_the_floors_exclude_releases_that_are_known_to_fail():
    failing = {
        "torch": "2.6.0",
        "jsonargparse": "4.51.0",
        "numpy": "2.0.0",
        "pillow": "11.0.0",
        "lightning-utilities": "0.11.9",
        "wandb-workspaces": "0.4.3",
        "pydicom": "3.0.0",
        "opacus": "1.5.3",
    }
    for name, floor in floors().items():
        assert Version(failing.get(name, "0")) < Version(floor) <= Version(version(name))
