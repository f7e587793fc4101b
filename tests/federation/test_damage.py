"""A damaged run folder is refused before anything in it changes, and a sound one may move."""

import json
import os
import shutil
from pathlib import Path

import pytest
from cases import thorough
from support import TINY, assert_same_run, cli, fit, results, rows, snapshot
from toys import Stateful

from fl_lightning import FederatedTrainer, InputError
from fl_lightning.callbacks import FedFed
from fl_lightning.hooks import Callback

pytestmark = pytest.mark.usefixtures("without_figures")

POOL = "stages/distillation/released.float16"


class Ruin(Callback):
    """So that the second round stays the best."""

    def server_step(self, round, parameters, update):
        return {name: change * (-30 if round.number > 2 else 3) for name, change in update.items()}


def run(run_dir="run", rounds=3, seed=0):
    methods = [FedFed(rounds=1, clients_per_round=1), Stateful(), Ruin()]
    return fit(run_dir, seed=seed, rounds=rounds, callbacks=methods, monitor="loss")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    run(folder / "run", rounds=1)
    shutil.copy(folder / "run/best.ckpt", folder / "older.ckpt")
    assert run(folder / "run")["best_round"] == 2
    run(folder / "other", seed=1)
    return folder


def zero(file, _):
    content = bytearray(file.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 4096] = bytes(len(content[middle : middle + 4096]))
    file.write_bytes(content)


def cut(file, _):
    os.truncate(file, file.stat().st_size - 20)


def halve(file, _):
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:1]))


def edit(file, _):
    file.write_text(file.read_text().replace('"val/amae": ', '"val/amae": 1', 1))


def remove(file, _):
    file.unlink()


def older(file, stored):
    shutil.copy(stored / "older.ckpt", file)


def foreign(file, stored):
    shutil.copy(stored / "other" / file.name, file)


DAMAGE = [
    *((harm, name) for harm in (zero, cut, remove) for name in ("last.ckpt", "best.ckpt", POOL)),
    *((harm, name) for harm in (older, foreign) for name in ("last.ckpt", "best.ckpt")),
    *((harm, "metrics.jsonl") for harm in (zero, cut, halve, edit, remove, foreign)),
    *((harm, "clients/Stateful/client1-round3.pt") for harm in (zero, remove)),
    (remove, "clients/Stateful/client1-round2.pt"),
    (remove, "stages/distillation/last.ckpt"),
    (zero, "stages/distillation/metrics.jsonl"),
]


@pytest.mark.parametrize("is_finished", [True, thorough(False)])
@pytest.mark.parametrize(("harm", "name"), DAMAGE)
def test_damage_is_refused_by_name_and_nothing_is_lost(stored, harm, name, is_finished):
    shutil.copytree(stored / "run", "run")
    if not is_finished:
        Path("run/results.json").unlink()
    harm(Path("run", name), stored)
    before = snapshot("run")
    with pytest.raises(InputError, match=f"{name}.*Restore the file from a copy"):
        run(rounds=4)
    assert snapshot("run") == before


def test_a_finished_run_without_checkpoints_is_not_started_afresh(stored):
    shutil.copytree(stored / "run", "run", ignore=shutil.ignore_patterns("*.ckpt"))
    with pytest.raises(InputError, match=r"last\.ckpt is missing"):
        run(rounds=4)
    assert results()["rounds"] == 3


@pytest.mark.parametrize("harm", [zero, older, foreign])
def test_a_wrong_best_checkpoint_is_not_used(stored, harm):
    shutil.copytree(stored / "run", "run")
    harm(Path("run/best.ckpt"), stored)
    for command in (run, FederatedTrainer(run_dir="run").test):
        with pytest.raises(InputError, match=r"best\.ckpt.*Restore the file"):
            command()


@pytest.mark.parametrize("harm", [cut, foreign])
def test_results_that_are_not_the_runs_are_refused_and_can_be_written_again(stored, harm):
    shutil.copytree(stored / "run", "run")
    harm(Path("run/results.json"), stored)
    with pytest.raises(InputError, match=r"results\.json.*Delete it"):
        run()
    Path("run/results.json").unlink()
    assert run()["test"] == results(stored / "run")["test"]


def test_a_history_that_an_editor_has_saved_is_still_the_runs(stored):
    shutil.copytree(stored / "run", "run")
    file = Path("run/metrics.jsonl")
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n").rstrip())
    run(rounds=4)
    assert [row["round"] for row in rows()] == [1, 2, 3, 4]


def run_id(folder):
    return json.loads(Path(folder, "run.json").read_text())["id"]


@pytest.mark.parametrize("named", [["--trainer.run_dir=runs/original"], []])
@pytest.mark.thorough
def test_the_config_of_a_copy_continues_the_copy(named):
    options = [*TINY, "--trainer.devices=1", "--config=method/fedala"]
    cli("fit", *options, *named, "--trainer.rounds=2")
    (original,) = Path("runs").iterdir()
    before = snapshot(original)
    shutil.copytree(original, "copy")
    cli("fit", "--config", "copy/config.yaml", "--trainer.rounds=3")
    assert snapshot(original) == before
    assert run_id("copy") != run_id(original)
    cli("fit", *options, "--trainer.run_dir=whole")
    assert_same_run("copy", "whole")
    first_id = run_id(original)
    shutil.move(original, "moved")
    cli("fit", "--config=moved/config.yaml", "--trainer.rounds=3")
    assert_same_run("moved", "whole")
    assert (run_id("moved"), original.exists()) == (first_id, False)


def test_a_run_dir_that_the_user_gives_stands():
    cli("fit", *TINY, "--trainer.devices=1", "--trainer.rounds=1", "--trainer.run_dir=original")
    shutil.copytree("original", "copy")
    cli("fit", "--config=copy/config.yaml", "--trainer.rounds=2", "--trainer.run_dir=original")
    assert (results("original")["rounds"], results("copy")["rounds"]) == (2, 1)
