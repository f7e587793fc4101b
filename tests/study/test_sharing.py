"""Several runs of a sweep on one GPU."""

import multiprocessing
from dataclasses import dataclass
from types import SimpleNamespace

import pretend
import pytest
import torch
from cuda_support import driver_says, on_cuda
from studies import folders, states, sweep, write_study
from support import results, tiny_data

from fl_lightning.data import Phantom
from fl_lightning.study import footprint, pool, sharing
from fl_lightning.study.footprint import Footprint, footprint_told
from fl_lightning.study.sharing import SharedCards, Slot

GIB = 2**30
SMALL = Footprint(on_card=2 * GIB, on_host=GIB, card_free=80 * GIB)


@dataclass(eq=False)
class Planned:
    kind: str = "small"
    devices: int | str = "auto"
    accelerator: str = "auto"
    threads: int = 1

    @property
    def run(self):
        return SimpleNamespace(id=id(self), config={"trainer": vars(self)})


@pytest.fixture
def machine(monkeypatch):
    def make(cards="0", cores=64, host=512):
        for module in (sharing, pool):
            monkeypatch.setattr(module, "available_cores", lambda: cores)
        monkeypatch.setattr(sharing, "free_host_memory", lambda: host * GIB)
        return SharedCards([Slot([card], 1) for card in cards])

    return make


def admitted(cards, tasks):
    """The card of each that may start now."""
    return "".join(slot.gpus[0] for task in tasks if (slot := cards.admit(task)))


def nine(kind="small"):
    return [Planned(kind) for _ in range(9)]


@pytest.mark.parametrize(
    ("limits", "seen", "joining"),
    [
        ({}, SMALL, "474747"),
        ({"cores": 7}, SMALL, "4"),
        ({"host": 8}, SMALL, "47"),
        ({}, Footprint(10 * GIB, GIB, 80 * GIB), "474747"),
        ({}, Footprint(11 * GIB, GIB, 80 * GIB), ""),
        ({}, Footprint(2 * GIB, GIB, 15 * GIB), ""),
        ({}, Footprint(2 * GIB, GIB, 0), ""),
    ],
)
def test_runs_are_joined_once_they_are_known_to_be_small(machine, limits, seen, joining):
    cards, tasks = machine("47", **limits), nine()
    assert admitted(cards, tasks) == "47"
    for task in tasks[:2]:
        cards.hear(task, seen)
    assert admitted(cards, tasks[2:]) == joining


def test_a_new_kind_and_a_new_card_each_begin_with_one_run(machine):
    cards, tasks, others = machine("01"), nine(), nine("other")
    assert admitted(cards, tasks) == "01"
    cards.hear(tasks[0], SMALL)
    assert admitted(cards, others) == ""
    assert admitted(cards, tasks[2:3]) == "0"
    cards.release(tasks[1], has_failed=False)
    assert admitted(cards, others) == "1"
    assert admitted(cards, tasks[3:]) == "00"


def test_a_run_that_grows_gets_no_more_company(machine):
    cards, tasks = machine(), nine()
    cards.admit(tasks[0])
    cards.hear(tasks[0], SMALL)
    assert cards.admit(tasks[1])
    cards.hear(tasks[0], Footprint(30 * GIB, GIB, 80 * GIB))
    cards.hear(tasks[1], SMALL)
    assert admitted(cards, tasks[2:]) == ""


@pytest.mark.parametrize(("fails_again", "later"), [(False, "0"), (True, "0000")])
def test_a_run_that_fails_in_company_resumes_alone_and_once(machine, fails_again, later):
    cards, (first, second, *rest) = machine(), nine()
    cards.admit(first)
    cards.hear(first, SMALL)
    cards.admit(second)
    assert cards.release(first, has_failed=True)
    assert not cards.admit(first)
    assert not cards.release(second, has_failed=False)
    assert admitted(cards, [first, *rest]) == "0"
    assert not cards.release(first, fails_again)
    assert admitted(cards, rest) == later


@pytest.mark.parametrize(
    ("gpus", "tasks", "jobs", "cores", "shares"),
    [
        ("01", nine(), None, 6, True),
        ("0", [Planned(devices=1)] * 2, None, 4, True),
        ("01", nine(), 2, 64, False),
        ("01", nine(), None, 5, False),
        ("01", nine()[:2], None, 64, False),
        ("", nine(), None, 4, False),
        ("0", [*nine(), Planned(devices=2)], None, 64, False),
        ("0", [*nine(), Planned(accelerator="cpu")], None, 64, False),
    ],
)
def test_the_users_choice_wins(machine, monkeypatch, gpus, tasks, jobs, cores, shares):
    machine(cores=cores)
    chosen = []
    monkeypatch.setattr(pool, "_gpus", lambda: list(gpus))
    monkeypatch.setattr(pool, "_run_all", lambda _, one: chosen.append(type(one)) or [])
    pool.run_here(tasks, jobs)
    assert (chosen == [SharedCards]) == shares


def test_runs_side_by_side_do_not_choose_their_own_workers(machine, monkeypatch):
    """Each would take the whole card for its own."""
    monkeypatch.setattr(pool, "_gpus", lambda: ["0", "1"])
    assert machine().admit(Planned()).devices == 1
    for jobs in (None, 2, 3, 8):
        assert {slot.devices for slot in pool.divide_machine(nine(), jobs)} == {1}


@pytest.mark.parametrize("variable", ["SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU"])
def test_a_job_has_only_its_allowance(monkeypatch, variable):
    monkeypatch.setattr("fl_lightning.runtime.sharing.available_cores", lambda: 3)
    monkeypatch.setenv(variable, "0")
    assert sharing.free_host_memory() > 6 * 2**20
    monkeypatch.setenv(variable, "2")
    assert sharing.free_host_memory() == (6 if "CPU" in variable else 2) * 2**20


def test_a_run_tells_its_peak_after_two_rounds_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(footprint, "LOOK_SECONDS", 0.001)
    monkeypatch.setattr(footprint, "free_card_memory", lambda: 9 * GIB)
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 3 * GIB)
    ours, theirs = multiprocessing.Pipe(duplex=False)
    (rows := tmp_path / "metrics.jsonl").write_text("{}\n" * 5)
    with footprint_told(theirs, tmp_path):
        pass
    with footprint_told(theirs, tmp_path):
        rows.write_text("{}\n" * 6)
        assert not ours.poll(0.05)
        rows.write_text("{}\n" * 7)
        assert ours.poll(60)
        told = ours.recv()
    assert (told.on_card, told.card_free) == (4 * GIB, 9 * GIB)


@pytest.mark.gpu
@pytest.mark.thorough
def test_running_out_of_memory_in_company_loses_nothing(machine, monkeypatch, capsys):
    machine()
    if pretend.is_on():
        driver_says(monkeypatch, "Default, 80000")
    monkeypatch.setattr(pool, "_gpus", lambda visible=pool._gpus: visible()[:1])
    settings = {"trainer.accelerator": "cuda", "trainer.callbacks+": "toys.RunsOutOfMemoryOnce"}
    write_study(seeds=[0, 1, 2], **settings, **{"data.source.train_size": 48})
    sweep()
    assert "seed=2 failed on a shared GPU (CUDA out of memory" in capsys.readouterr().out
    assert set(states().values()) == {"done"}
    folder = folders()["seed=2"]
    assert "Resuming the main stage after round 1" in (folder / "log.txt").read_text()
    alone = on_cuda(data=tiny_data(source=Phantom(train_size=48, test_size=30, side=12)), seed=2)
    assert results(folder)["weights_sha256"] == alone["weights_sha256"]
