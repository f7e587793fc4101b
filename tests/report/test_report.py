"""What a report says about runs whose results are known."""

import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from studies import FOLDER, MadeUp, report, report_table
from support import fit, snapshot

from fl_lightning import InputError
from fl_lightning.callbacks import FedProx
from fl_lightning.report.published import CIFAR_CLASSES

OUTPUT = FOLDER / "report"
ODD = "=<b>&_%$x^$'|\\"


class Page(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed((OUTPUT / "report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_an_unfinished_study_in_the_papers_layout(capsys):
    study = MadeUp(metrics=["mae"])
    moon = [{"class_path": "fl_lightning.callbacks.MOON", "init_args": {}}]

    def add(partition, method, *arguments, **trainer):
        study.add({"partition": partition, "method": method, "head": "CE"}, *arguments, **trainer)

    for seed, count in enumerate([6, 12, 24]):
        add("mild", "FedAvg", seed, slice(count))
        add("mild", "MOON", seed, None if seed else slice(3), callbacks=moon)
        add("harsh", "FedAvg", seed)
    add("mild", "Pooled", 0, slice(1), centralized=True)
    report("--no_figures")
    output = capsys.readouterr().out
    assert "5 of 10 runs have finished" in output
    assert re.search(
        r"mild\]\nCE +0.233 ± 0.153 +0.050 \(1/3\) +0.017\n.*harsh\]\nCE +missing\n", output
    )
    mild, harsh = report_table("mae")
    assert float(mild["FedAvg std"]) == pytest.approx(np.std([0.1, 0.2, 0.4], ddof=1))
    assert (harsh["FedAvg mean"], harsh["FedAvg n"], harsh["MOON n"]) == ("", "0", "")
    assert (
        "| CE | 0.233 ± 0.153 | **0.050 (1/3)** | 0.017 |" in (OUTPUT / "tables/mae.md").read_text()
    )
    assert r"CE & 0.233 $\pm$ 0.153 & \textbf{" in (OUTPUT / "tables/mae.tex").read_text()
    assert [row["section"] for row in report_table("centralised")] == [
        "partition=mild, Pooled",
        "partition=mild, FedAvg",
    ]
    assert [row["Seeds"] for row in report_table("missing")] == ["0, 1, 2", "1, 2"]
    assert "warning" not in output


@pytest.mark.parametrize(("clients", "figure"), [(10, "0.682"), (20, None)])
def test_niid_benchs_figure_stands_beside_runs_on_its_partition(clients, figure):
    study = MadeUp(CIFAR_CLASSES)
    study.config["model"]["head"]["class_path"] = "fl_lightning.models.CrossEntropy"
    study.config["data"]["partition"] = {
        "class_path": "fl_lightning.data.CappedDirichlet",
        "init_args": {"alpha": 0.5, "num_clients": clients},
    }
    study.add({"method": "FedAvg"}, 0, [0, 10, 1])
    report("--no_figures", "--metrics=accuracy")
    assert report_table("accuracy")[0].get("FedAvg, published mean") == figure
    assert ("NIID-Bench" in Page().text) == bool(figure)


def test_times_recalls_and_the_thesis_figures():
    study = MadeUp(CIFAR_CLASSES)
    study.config["model"]["head"]["class_path"] = "fl_lightning.models.CrossEntropy"
    study.config["data"]["partition"]["init_args"]["alpha"] = 0.5
    study.add({"method": "FedAvg"}, 0, [0, 10, 1], local_epochs=2)
    report("--no_figures")
    recalls = {row[""]: row for row in report_table("recall")}
    found = [float(recalls[name]["FedAvg mean"]) for name in recalls]
    assert found == pytest.approx([4 / 6, 5 / 6, *[1] * 8, 0.95, 9])
    theirs = [recalls[n]["FedAvg, published mean"] for n in ("Class cat", "Balanced accuracy")]
    assert theirs == ["0.229", "0.5355"]
    assert "Durán González" in Page().text
    # Client 0 takes 3 and 5 s, of which 1 s is blending, for two epochs.
    assert [float(row["FedAvg mean"]) for row in report_table("epoch-time")] == [2.25, 1.5, 3]
    assert float(report_table("aggregation-time")[0]["FedAvg mean"]) == pytest.approx(1.15)


def test_personal_models_have_their_own_table():
    study = MadeUp(metrics="mae")
    study.add({"method": "FedAvg"}, 0, [1])
    for seed in (0, 1):
        file = study.add({"method": "FedBABU"}, seed, [1]) / "results.json"
        personal = {"personal": {"val": {"mae": 0.1 + seed}, "test": {"mae": 0.9}}}
        file.write_text(json.dumps(json.loads(file.read_text()) | personal))
    report("--no_figures")
    (row,) = report_table("personal")
    assert row[""] == "FedBABU"
    means = [float(value) for key, value in row.items() if key.endswith("mean")]
    assert means == pytest.approx([0.6, 0.9])


def test_a_personalised_method_is_tuned_by_its_personal_models():
    study = MadeUp(metrics="mae", tune=["epochs"])
    for epochs, of_global, of_personal in (("1", 0.2, 0.5), ("5", 0.3, 0.1)):
        file = study.add({"method": "FedBABU", "epochs": epochs}, 0, [1], val=of_global)
        personal = {"val": {"mae": of_personal}, "test": {"mae": 1 - of_personal}}
        stored = json.loads((file / "results.json").read_text())
        (file / "results.json").write_text(json.dumps(stored | {"personal": personal}))
    report("--no_figures")
    (row,) = report_table("tuning")
    assert row["Chosen"] == "epochs=5, by its personal models"
    assert (row["Validation MAE ↓ mean"], row["Test MAE ↓ mean"]) == ("0.1", "0.9")


def test_tuning_reads_validation_alone_and_only_the_seeds_that_all_have():
    study = MadeUp(metrics="mae", tune=["mu"])
    for seed in (0, 1):
        study.add({"method": "FedAvg"}, seed, slice(30))
        study.add({"method": "FedProx", "mu": "best on test"}, seed, slice(1), val=0.4)
        study.add({"method": "FedProx", "mu": "best on val"}, seed, slice(18), val=[0.2, 0.9][seed])
        study.add({"method": "FedProx", "mu": "half"}, seed, None if seed else slice(1), val=0.3)
        study.add({"method": "MOON", "mu": "1"}, seed)
    report("--no_figures")
    _, prox, moon = report_table("tuning")
    assert (prox["Chosen"], prox["Settings finished"]) == ("mu=best on val", "2/3")
    assert float(prox["Test MAE ↓ mean"]) == pytest.approx(0.3)
    assert moon["Chosen"].startswith("none")
    assert float(report_table("mae")[0]["FedProx mean"]) == pytest.approx(0.3)
    assert report_table("difference-1")[0]["Difference"] == "-0.200"
    report("--no_figures", "--tune")
    assert "FedProx mu=half mean" in report_table("mae")[0]
    assert not (OUTPUT / "tables/tuning.csv").exists()


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (
            {"rounds": 9},
            "Budgets differ: 2 rounds × 1 epochs (FedAvg); 9 rounds × 1 epochs (other)",
        ),
        ({"clients_per_round": 2}, "2 clients a round (other)"),
        ({"rounds": 9, "centralized": True}, "9 passes over the data (other)"),
        ({"data": "edited"}, "The data differs from that of FedAvg in other"),
        ({"data": "dealt", "alpha": 9}, "The partition differs from that of FedAvg in other"),
    ],
)
def test_an_unfair_comparison_is_pointed_out(change, warning, capsys):
    study = MadeUp()
    study.add({"method": "FedAvg"}, 0, slice(3))
    study.config["data"]["partition"]["init_args"]["alpha"] = change.pop("alpha", 1.0)
    study.add({"method": "other"}, 0, slice(5), **change)
    report("--no_figures")
    assert warning in capsys.readouterr().out
    assert warning in Page().text


def test_labels_that_stand_for_the_same_runs_are_pointed_out(capsys):
    study = MadeUp()
    for method in ("FedAvg", "other"):
        study.add({"method": method}, 0, slice(3))
    study.plan.runs.append(replace(study.plan.runs[0], labels={"method": "alias"}))
    study.plan.axes["method"].append("alias")
    study.plan.save()
    report("--no_figures")
    assert "The settings of FedAvg, alias are equal" in capsys.readouterr().out


def test_the_page_needs_no_other_file_and_text_stays_text():
    study = MadeUp([ODD, "-b", "c"], metrics="auoc")
    for partition in (ODD, "_harsh"):
        for method, count in (("FedAvg", 5), (ODD, 9)):
            study.add({"partition": partition, "method": method, "head": ODD}, 0, slice(count))
    report()
    page = Page()
    assert not page.tags & {"b", "script"}
    assert ODD in page.text
    assert all(address.startswith(("data:", "#")) for address in page.addresses)
    names = ["partitions", "heterogeneity-auoc", "confusion-1", "confusion-2"]
    names += ["curves-rounds", "curves-seconds", "curves-bytes"]
    assert sum(address.startswith("data:image/png") for address in page.addresses) == len(names)
    for name in names:
        assert (OUTPUT / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (OUTPUT / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert report_table("auoc")[0]["head"] == f"'{ODD}"
    assert report_table("difference-1")[0]["95% over the test set"]
    assert r"=\<b\>\&\_%\$x\^\$'\|\\" in (OUTPUT / "tables/auoc.md").read_text()
    escaped = r"=\textless{}b\textgreater{}\&\_\%\$x\textasciicircum{}\$'\textbar{}\textbackslash{}"
    assert escaped in (OUTPUT / "tables/auoc.tex").read_text()


def test_plain_run_folders_are_told_apart_by_their_settings(capsys, without_figures):
    for seed in (0, 1):
        fit(f"runs/s/a{seed}", seed=seed, rounds=1)
    for mu in (0.5, 10.0):
        fit(f"runs/s/deep/b{mu}", callbacks=[FedProx(mu)], rounds=1)
    shutil.copytree("runs/s/a0", "runs/s/copy")
    report("--no_figures")
    assert "which repeats" in capsys.readouterr().out
    (row,) = report_table("amae")
    assert {key: count for key, count in row.items() if key.endswith(" n")} == {
        "FedAvg n": "2",
        "FedProx trainer.callbacks.FedProx.mu=0.5 n": "1",
        "FedProx trainer.callbacks.FedProx.mu=10.0 n": "1",
    }
    report("--no_figures", "--output=one", study="runs/s/a1")
    assert "1 of 1 runs" in capsys.readouterr().out


def test_damage_and_undefined_scores_spoil_nothing_else(capsys):
    study = MadeUp(metrics="kendall_tau_b")
    damaged, undefined, _ = (study.add({"method": m}, 0, slice(3)) for m in ("a", "b", "c"))
    (damaged / "results.json").write_text('{"format_version": 1, "cla')
    stored = json.loads((undefined / "results.json").read_text())
    stored["test"]["kendall_tau_b"] = None
    (undefined / "results.json").write_text(json.dumps(stored))
    report("--no_figures")
    output = capsys.readouterr().out
    assert "results.json is damaged" in output
    assert re.search(r"missing +n/a +0\.9", output)


def test_files_that_are_not_the_reports_are_never_replaced():
    MadeUp().add({}, 0, slice(3))
    Path("mine").mkdir()
    Path("mine/runs.csv").write_text("my notes")
    before = snapshot("mine")
    with pytest.raises(InputError, match=r"would overwrite .*runs\.csv"):
        report("--no_figures", "--output=mine")
    assert snapshot("mine") == before


@pytest.mark.parametrize(
    ("study", "arguments", "message"),
    [
        ("study/ordinal", [], "sweep it first"),
        ("nowhere", [], "no such study"),
        ("empty", [], "there are no runs"),
        (FOLDER, ["--baseline", "method=FedAgv"], "did you mean FedAvg"),
        (FOLDER, ["--rows=method", "--columns=method"], "two roles"),
        (FOLDER, ["--only", "seed=4"], "seed has no value 4"),
    ],
)
def test_bad_options(study, arguments, message):
    MadeUp().add({"method": "FedAvg"}, 0)
    Path("empty").mkdir()
    with pytest.raises(InputError, match=message):
        report(*arguments, study=study)
