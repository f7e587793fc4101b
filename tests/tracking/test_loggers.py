"""Lightning's loggers beside W&B."""

import threading
from pathlib import Path

import pytest
import yaml
from lightning.fabric.loggers import CSVLogger as FabricCSVLogger
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from modules import Plain
from support import TINY, cli, fit, results, rows, table

from fl_lightning import FederatedTrainer, InputError
from fl_lightning.hooks import Callback


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.rows, self.endings, self.config = [], [], None
        # So that it cannot be sent to a worker.
        self.lock = threading.Lock()

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        self.config = params

    def finalize(self, status):
        self.endings.append(status)


class Crash(Callback):
    def on_round_end(self, round):
        if round.number == 3 and Path("crash").exists():
            raise ZeroDivisionError


def logged(file, key):
    return [(int(row["step"]), float(row[key])) for row in table(file) if row[key]]


def by_round(key):
    return [(row["round"], row[key]) for row in rows()]


@pytest.mark.usefixtures("without_figures")
def test_every_logger_has_each_round_once_after_a_failure_and_a_resume():
    memory = Memory()
    Path("crash").touch()
    with pytest.raises(ZeroDivisionError):
        fit(callbacks=[Crash()], logger=memory)
    assert [step for step, _ in memory.rows] == [1, 2]
    Path("crash").unlink()
    found = fit(callbacks=[Crash()], logger=[memory, CSVLogger("a"), FabricCSVLogger("b")])
    assert memory.endings == ["failed", "success"]
    assert memory.config["trainer"]["rounds"] == 3
    assert [(step, row["val/amae"]) for step, row in memory.rows[:-1]] == by_round("val/amae")
    for folder in "ab":
        file = f"{folder}/lightning_logs/version_0/metrics.csv"
        assert logged(file, "val/amae") == by_round("val/amae")
        assert logged(file, "test/amae") == [(3, found["test"]["amae"])]
    cli("test", "--config", "run/config.yaml")
    assert not Path("a/lightning_logs/version_1").exists()


def test_a_logger_by_name_writes_into_the_run_folder_and_names_no_other_run(capsys):
    options = ["fit", *TINY, "--trainer.rounds=1", "--trainer.devices=1"]
    cli(*options, "--trainer.logger=CSVLogger")
    (folder,) = Path("runs").iterdir()
    assert len(table(folder / "lightning_logs/version_0/metrics.csv")) == 2
    assert yaml.safe_load((folder / "config.yaml").read_text())["trainer"]["logger"]
    cli(*options, "--trainer.logger+=CSVLogger", "--trainer.logger.save_dir=010")
    assert "complete already" in capsys.readouterr().out
    assert len(table("010/lightning_logs/version_0/metrics.csv")) == 2


def test_what_cannot_log_is_refused_before_training():
    with pytest.raises(InputError, match=r"set trainer\.wandb\.project"):
        cli("fit", "--trainer.logger=WandbLogger")
    with pytest.raises(InputError, match=r"set trainer\.wandb\.project"):
        FederatedTrainer(logger=WandbLogger(offline=True))
    with pytest.raises(InputError, match="must be a Lightning logger"):
        FederatedTrainer(logger="CSVLogger")
    Path("file").touch()
    with pytest.raises(InputError, match=r"trainer\.logger cannot start"):
        fit(logger=CSVLogger("file"))
    assert not Path("run/metrics.jsonl").exists()


class Writing(Plain):
    def on_fit_start(self):
        self.logger.log_metrics({"started": 1}, step=0)

    def on_train_epoch_end(self):
        self.logger.experiment.log_metrics({"visited": 1}, step=0)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_a_module_can_use_its_logger_on_any_worker(devices):
    fit(model=Writing(), rounds=1, devices=devices, logger=True)
    file = "run/lightning_logs/version_0/metrics.csv"
    assert len(logged(file, "started")) == 1
    assert logged(file, "visited")


@pytest.mark.thorough
def test_tensorboard_with_two_workers():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    memory = Memory()
    fit(devices=2, logger=[TensorBoardLogger("tb"), memory])
    (folder,) = Path("tb/lightning_logs").iterdir()
    read = events.EventAccumulator(str(folder)).Reload()
    assert [one.step for one in read.Scalars("val/amae")] == [1, 2, 3]
    assert read.Scalars("test/amae")[0].value == pytest.approx(results()["test"]["amae"])
    assert len(memory.rows) == 4
