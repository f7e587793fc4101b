"""From a study's file to its runs."""

import re
import shutil
from pathlib import Path

import pytest
from cases import thorough_but
from studies import FOLDER, sweep, write_study
from support import cli

from fl_lightning import InputError
from fl_lightning.experiment.presets import studies
from fl_lightning.experiment.settings import experiment_settings
from fl_lightning.study.file import find_study, read_study
from fl_lightning.study.grid import expand
from fl_lightning.study.planning import plan_study
from fl_lightning.study.report_settings import ReportSettings
from fl_lightning.study.resolving import resolve

METHODS = {"FedAvg": None, "FedProx": {"config": "method/fedprox", "trainer.rounds": 7}}


def planned(study="s.yaml", *overrides):
    return {run.title: run for run in plan_study(study, None, list(overrides)).runs}


def settings(*arguments):
    return {title: experiment_settings(run.config) for title, run in planned(*arguments).items()}


def test_axes_own_settings_exclusions_and_seeds():
    write_study(
        {"method": METHODS, "model.optimizer.lr": [0.1, 1e-5]},
        seeds=[0, 3],
        exclude=[
            {"method": "FedAvg", "model.optimizer.lr": "0.00001"},
            {"seed": 3, "method": "FedProx"},
        ],
    )
    found = {t: (s["trainer.rounds"], s["model.optimizer.lr"]) for t, s in settings().items()}
    assert found == {
        "method=FedAvg model.optimizer.lr=0.1 seed=0": (3, 0.1),
        "method=FedAvg model.optimizer.lr=0.1 seed=3": (3, 0.1),
        "method=FedProx model.optimizer.lr=0.1 seed=0": (7, 0.1),
        "method=FedProx model.optimizer.lr=1e-05 seed=0": (7, 1e-5),
    }
    assert {s["trainer.rounds"] for s in settings("s.yaml", "--trainer.rounds=1").values()} == {1}


def test_a_callbacks_setting_reaches_its_class_and_adds_it_nowhere():
    both = {"config": ["method/fedprox", "method/moon"]}
    write_study({"method": {"FedAvg": {}, "both": both}}, **{"trainer.callbacks.FedProx.mu": 0.25})
    plain, combined = settings().values()
    assert plain["trainer.callbacks"] == ["FedAvg"]
    assert combined["trainer.callbacks"] == ["FedAvg", "FedProx", "MOON"]
    assert combined["trainer.callbacks.FedProx.mu"] == 0.25
    assert combined["trainer.callbacks.MOON.mu"] == 5
    with pytest.raises(InputError, match="the run has no callback FedProx, only FedAvg"):
        cli("fit", "--trainer.callbacks.FedProx.mu", "0.25")


def test_ids_come_from_content_alone():
    write_study({"method": METHODS})
    before = [run.id for run in planned().values()]
    spelt_out = {"trainer": {"rounds": 7, "devices": 2}, "trainer.callbacks+": "FedProx"}
    write_study({"m": {"Prox": spelt_out, "Avg": {"trainer.local_epochs": 1}}}, seeds=[1, 0])
    after = planned()
    assert [after["m=Avg seed=0"].id, after["m=Prox seed=0"].id] == before
    assert len({run.id for run in after.values()}) == 4


def test_ids_survive_a_move_but_tell_data_sets_apart(monkeypatch):
    Path("here").mkdir()
    Path("here/s.yaml").write_text("data.source: ImageFolder\naxes: {data.source.path: [a/x, b/x]}")
    shutil.copytree("here", "there")
    found = []
    for folder in ("here", "../there"):
        monkeypatch.chdir(folder)
        found.append(list(planned().values()))
    assert [run.id for run in found[0]] == [run.id for run in found[1]]
    assert found[0][0].id != found[0][1].id
    assert found[1][0].config["data"]["source"]["init_args"]["path"] == f"{Path.cwd()}/a/x"
    assert "hidden" in found[0][0].config["trainer"]["wandb"]["name"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_text_stays_as_it_was_typed(encoding):
    text = "slurm: {time: 4:00:00, account: 007}\r\naxes:\r\n  größe: {no: , 1.10: , on: }\r\n"
    Path("s.yaml").write_bytes(text.encode(encoding))
    cells = expand(read_study(Path("s.yaml")))
    assert [cell.labels for cell in cells] == [{"größe": label} for label in ("no", "1.10", "on")]
    assert cells[0].slurm == {"time": "4:00:00", "account": "007"}


def test_files_are_found_beside_the_study_that_names_them():
    Path("sub").mkdir()
    Path("sub/base.yaml").write_text("trainer: {rounds: 9}")
    Path("sub/first.yaml").write_text("config: base.yaml\nseeds: [4]\naxes: {a: {x: }, b: {y: }}")
    Path("sub/s.yaml").write_text("extends: first.yaml\naxes: {a: {z: {trainer.local_epochs: 2}}}")
    ((title, found),) = settings("sub/s.yaml").items()
    assert (title, found["trainer.rounds"], found["trainer.local_epochs"]) == (
        "a=z b=y seed=4",
        9,
        2,
    )


BILLION = "axes:\n" + "".join(f"  model.k{n}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]\n" for n in range(9))
ALIASES = "slurm:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 35)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no study"),
        ("axis: {}", "unknown key axis (did you mean axes?)"),
        ("axes: {method: [FedAvg, MOON]}", "must give each label its settings"),
        ("axes: {method: {}}", "axes.method has no values"),
        ("axes: {m: {a: method/moon}}", "axes.m.a must hold `key: value` entries"),
        ("axes: {m: {a: , a: }}", "line 1: a is given twice"),
        ("axes: {seed: {a: }}", "cannot be called seed"),
        ("axes: {m: {a: {axes: {m: {b: }}}}}", "the axis m is given twice"),
        ("axes: {m: {a: , b: {trainer.rounds: 0}}}", "m=b: rounds must be at least 1"),
        ("axes: {m: {a: {trainer.round: 3}}}", "m=a: unknown option trainer.round"),
        ("axes: {m: {a: }}\nexclude: {m: b}", "exclude: m has no value b"),
        ("axes: {m: {a: }}\nexclude: {m: a}", "exclude leaves no runs"),
        ("axes: {m: {a: }}\nreport: {baseline: {n: a}}", "there is no axis n"),
        ("report: {metrics: dice}", "dice is not one of"),
        ("trainer.callbacks.MOON.mu: 1", "no run has the callback MOON"),
        ("config: method/moon\ntrainer.callbacks.MOON.m: 1", "unknown option"),
        ("config: study/ordinal", "is a study"),
        ("name: s\nseeds:\xa0[1]", "line 2: replace the no-break space"),
        ("seeds: 3", "seeds must list whole numbers"),
        ("seeds: [1, 1]", "a seed twice"),
        ("seed_everything: 1", "list the seeds under seeds"),
        ("name:", "name has no value"),
        ("```yaml\nname: s\n```", "delete the lines of ```"),
        ("name: ../up", "usable as a folder's name"),
        ("extends: s.yaml", "extends itself"),
        ("format_version: 2", "upgrade fl-lightning"),
        ("slurm: {array: 0-3}", "slurm.array is set by sweep"),
        ('slurm: {account: "a\\nreboot"}', "must be one line"),
        ("name: !!python/object/apply:os.getpid []", "is not valid YAML"),
        (BILLION, "1,000,000,000 runs, and the limit is 20,000"),
        (ALIASES, "the limit of 100,000 values"),
        ("axes: &a {m: {x: {axes: *a}}}", "nested deeper"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_study_is_refused_before_anything_starts(text, message):
    Path("s.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(message)):
        sweep("--prepare")
    assert not FOLDER.exists()


SIZES = {
    "study/cifar-cpu": 36,
    "study/finetune": 9,
    "study/grades": 630,
    "study/grades-ablation": 270,
    "study/grades-tuning": 585,
    "study/imbalance": 96,
    "study/imbalance-causes": 36,
    "study/imbalance-everyone": 96,
    "study/imbalance-recipe": 9,
    "study/knees": 81,
    "study/niid": 12,
    "study/ordinal": 189,
    "study/ordinal-decay": 189,
    "study/ordinal-fedprox": 18,
    "study/ordinal-tuning": 56,
    "study/ordinalprior": 195,
    "study/ordinalprior-ablation": 30,
    "study/ordinalprior-federations": 44,
    "study/ordinalprior-retinamnist": 195,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", thorough_but(["study/ordinal", "study/imbalance"], studies()))
def test_each_shipped_study_has_its_runs_and_each_value_parses(name):
    study = read_study(find_study(name))
    cells = expand(study)
    assert sum(len(cell.seeds) for cell in cells) == SIZES[name]
    ReportSettings.of(study.report, study.root.labels())
    seen, covering = set(), []
    for cell in cells:
        if not seen.issuperset(cell.labels.items()):
            seen.update(cell.labels.items())
            covering.append(cell)
    runs = resolve(covering, study.name, Path("none"))
    assert len({run.id for run in runs}) == len(runs)


def test_the_decays_are_those_of_the_authors_splitter():
    for cell in expand(read_study(find_study("study/ordinal-decay"))):
        given = dict(o.split("=") for o in cell.options if o.startswith("--data"))
        alpha, p, decay = (float(given[f"--data.partition.{k}"]) for k in ("alpha", "p", "decay"))
        assert decay == pytest.approx((1 - alpha / 10) / 2 + (1 - p / 0.99) / 2, abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"trainer": {"wandb": None}}, "trainer.wandb is empty: .* trainer.wandb.mode=disabled$"),
        ({"model.optimizer.lr": "nan"}, "model.optimizer.lr: expected a number, not nan$"),
        ({"trainer.enable_progress_bar": 1}, "unknown option trainer.enable_progress_bar$"),
        ({"trainer.batch_size": 1}, "did you mean data.batch_size"),
    ],
)
def test_a_slip_gets_one_line_and_no_far_fetched_advice(keys, message):
    write_study(**keys)
    with pytest.raises(InputError, match=message):
        sweep("--list")
