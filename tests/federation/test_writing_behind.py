"""Checkpoints and clients' states are written while training goes on, and a fault loses no more."""

import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger
from support import assert_same_run, checkpoint, fit, rows
from toys import Stateful

from fl_lightning import RunError
from fl_lightning._base import storage
from fl_lightning._base.behind import Behind
from fl_lightning.hooks import Callback

pytestmark = pytest.mark.usefixtures("without_figures")


@pytest.fixture
def before_a_write(monkeypatch):
    """Tiny models write behind too, and each such write first calls what this is given."""

    def set_up(action):
        real = storage.atomic_write

        @contextmanager
        def atomic_write(path):
            if threading.current_thread() is not threading.main_thread():
                action(path)
            with real(path) as file:
                yield file

        monkeypatch.setattr("fl_lightning.federation.stage.LEAST_BYTES_BEHIND", 0)
        monkeypatch.setattr(storage, "atomic_write", atomic_write)

    return set_up


class Committed(CSVLogger):
    def __init__(self):
        super().__init__("logs")
        self.seen = []

    def log_metrics(self, metrics, step=None):
        self.seen.append((step, checkpoint()["round"]))


class Interrupt(Callback):
    def on_client_start(self, local):
        if local.round == 3 and Path("interrupt").exists():
            raise KeyboardInterrupt


def stateful(run_dir="run", **settings):
    return fit(run_dir, callbacks=[Stateful(), Interrupt()], clients_per_round=3, **settings)


def test_a_slow_disk_changes_nothing_and_a_round_is_logged_once_it_is_committed(before_a_write):
    stateful("plain")
    written, logger = [], Committed()
    before_a_write(lambda path: (time.sleep(0.05), written.append(path.name)))
    Path("interrupt").touch()
    with pytest.raises(KeyboardInterrupt):
        stateful(logger=logger)
    assert logger.seen == [(1, 1), (2, 2)]
    assert written.count("last.ckpt") == 2
    Path("interrupt").unlink()
    stateful()
    assert_same_run("plain", "run")
    assert sorted(path.name for path in Path("run/clients").rglob("*")) == sorted(
        path.name for path in Path("plain/clients").rglob("*")
    )


@pytest.mark.parametrize(("failing", "devices"), [("last.ckpt", 2), (".pt", 1)])
def test_a_write_that_fails_behind_ends_the_run_and_commits_nothing(
    failing, devices, before_a_write
):
    def refuse(path):
        if path.name.endswith(failing) and Path("full").exists():
            raise RunError(f"cannot write {path}")

    stateful(rounds=1)
    before_a_write(refuse)
    Path("full").touch()
    with pytest.raises(RunError, match=f"cannot write .*{failing}"):
        stateful(devices=devices, logger=(logger := Committed()))
    assert checkpoint()["round"] == 1
    assert [step for step, _ in logger.seen] == [1]
    Path("full").unlink()
    stateful()
    assert [row["round"] for row in rows()] == [1, 2, 3]


def test_nothing_runs_after_a_failure():
    done, submitted = [], threading.Event()
    with pytest.raises(ZeroDivisionError), Behind() as writer:  # noqa: PT012
        writer.submit(lambda: submitted.wait() / 0, then=lambda: done.append("then"))
        writer.submit(lambda: done.append("later"))
        submitted.set()
    assert not done
