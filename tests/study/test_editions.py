"""A study that began before a shipped study gained a setting goes on without it."""

import json
from pathlib import Path

import pytest
from studies import FOLDER, TINY_SETTINGS, plan, states, sweep
from support import snapshot

from fl_lightning.experiment import presets
from fl_lightning.experiment.settings import experiment_settings
from fl_lightning.study.editions import EDITION, FIRST_EDITION
from fl_lightning.study.file import find_study, read_study
from fl_lightning.study.grid import expand
from fl_lightning.study.planning import plan_study

pytestmark = pytest.mark.usefixtures("without_figures")

KEY = "trainer.callbacks.MOON.batch_statistics"


def as_first_stored():
    """The first release knew neither editions nor the setting."""
    stored = json.loads((FOLDER / "study.json").read_text())
    del stored["edition"]
    stored["fingerprint"] = "that of another release"
    for run in stored["runs"]:
        del run["revision"]
        for callback in run["config"]["trainer"]["callbacks"]:
            callback["init_args"].pop("batch_statistics", None)
    (FOLDER / "study.json").write_text(json.dumps(stored))


@pytest.mark.parametrize("name", ["ordinal", "ordinal-decay", "ordinal-tuning"])
def test_the_papers_studies_have_moon_on_batch_statistics_from_the_second_edition(name):
    for edition, methods in ((FIRST_EDITION, set()), (EDITION, {"MOON"})):
        cells = expand(read_study(find_study(f"study/{name}"), edition))
        assert {c.labels["method"] for c in cells if KEY in " ".join(c.options)} == methods


def test_the_ablation_of_feedback_keeps_its_first_runs_and_its_meaning():
    def feedback(edition):
        cells = expand(read_study(find_study("study/ordinalprior-ablation"), edition))
        said = {c.labels["variant"]: [o for o in c.options if "feedback" in o] for c in cells}
        return [[o.split("=")[1] for o in said[one]][-1:] for one in ("whole", "no feedback")]

    assert feedback(FIRST_EDITION) == [[], ["false"]]
    assert feedback(EDITION) == [["true"], ["false"]]


@pytest.mark.slow
def test_a_finished_study_reruns_nothing_once_the_shipped_one_has_the_setting(monkeypatch, capsys):
    shipped = Path("configs/study/s.yaml")
    shipped.parent.mkdir(parents=True)
    monkeypatch.setattr(presets, "CONFIGS", Path("configs").absolute())
    content = TINY_SETTINGS | {"trainer.rounds": 1, "trainer.devices": 1}
    moon = {"trainer.callbacks+": "MOON"}
    shipped.write_text(json.dumps(content | {"axes": {"method": {"MOON": moon}}}))
    sweep("--index=0", study="study/s")
    as_first_stored()
    (before,), done = plan().runs, snapshot(next(FOLDER.glob("MOON*")))
    assert experiment_settings(before.config)[KEY] is False

    shipped.write_text(json.dumps(content | {"axes": {"method": {"MOON": moon | {KEY: True}}}}))
    # The second time, the plan is one that this release has written.
    for _ in range(2):
        capsys.readouterr()
        sweep(study="study/s")
        assert f"the shipped study set {KEY}, so that" in capsys.readouterr().out
        assert ([run.id for run in plan().runs], [*states().values()]) == ([before.id], ["done"])
    assert snapshot(next(FOLDER.glob("MOON*"))) == done

    def is_set(target, folder, *options):
        (run,) = plan_study(target, folder.absolute(), list(options)).runs
        return experiment_settings(run.config)[KEY]

    Path("extended.yaml").write_text("extends: study/s\nseeds: [1]")
    Path("copied.yaml").write_text(shipped.read_text())
    assert not is_set("extended.yaml", FOLDER)
    assert is_set("copied.yaml", FOLDER)
    assert is_set("study/s", FOLDER, f"--{KEY}=true")
    sweep("--folder=new", "--prepare", study="study/s")
    assert is_set("study/s", Path("new"))
