"""A report's clinical scores, by site, subgroup and cohort."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from cases import thorough
from sklearn import metrics
from studies import FOLDER, MadeUp, MadeUpClinic, report, report_table, sweep
from support import snapshot, table, write_hospitals

from fl_lightning import InputError, report_study
from fl_lightning.report import contents
from fl_lightning.report.clinical_figures import FALSE_POSITIVE_RATES, roc

STORED = Path(__file__).parents[1] / "stored/format-1"
QUICKLY = ("--no_figures", "--resamples=50")


def row_of(name, label, section=None, folder=FOLDER):
    rows = report_table(name, folder)
    (row,) = (row for row in rows if row[""] == label and section in (None, row["section"]))
    return row


def numbers(row, column):
    return [float(row[f"{column} {part}"] or "nan") for part in ("mean", "low", "high")]


def outputs(file, upper=("1", "2")):
    """Whether each image has one of the `upper` grades, and their probability."""
    rows = table(file)
    risks = [sum(float(row[f"p_{grade}"]) for grade in upper) for row in rows]
    return np.array([row["label"] in upper for row in rows]), np.array(risks)


def edit(file, change):
    results = json.loads(file.read_text())
    change(results)
    file.write_text(json.dumps(results))


def test_sites_subgroups_and_cohorts_have_counts_and_intervals_of_the_mean_over_seeds():
    study = MadeUpClinic(by="sex")
    runs = [study.add_model({"method": "FedAvg"}, seed, cohorts=["Bergen"]) for seed in (0, 1)]
    report(*QUICKLY)
    for name, label, folder, rows in (
        ("by-site", "Rome", "", study.sites == "Rome"),
        ("subgroups", "sex: M", "", study.sexes == "M"),
        ("external", "Bergen, Oslo", "external/Bergen", study.sites == "Oslo"),
    ):
        seeds = [outputs(run / folder / "predictions.csv") for run in runs]
        patients = [np.flatnonzero(study.patients == p) for p in np.unique(study.patients[rows])]
        rng = np.random.default_rng(0)
        draws = [np.take(patients, rng.integers(15, size=15), 0).ravel() for _ in range(50)]
        mean, *resampled = (
            np.mean([np.mean(p[at][y[at]] > p[at][~y[at]][:, None]) for y, p in seeds])
            for at in (rows, *draws)
        )
        row = row_of(name, label)
        expected = [mean, *np.quantile(resampled, [0.025, 0.975])]
        assert numbers(row, "AUROC (≥ 1) ↑") == pytest.approx(expected)
        assert (row["Images"], row["Patients"], row["Images ≥ 1"]) == ("30", "15", "20")
        assert numbers(row_of(f"{name}-all", "AUROC (≥ 1) ↑", label), "FedAvg")[0] == mean
    bergen = json.loads((runs[0] / "external/Bergen/results.json").read_text())["test"]
    assert float(table(FOLDER / "report/runs.csv")[0]["external/Bergen/mcc"]) == bergen["mcc"]


def test_a_site_without_positive_cases():
    study = MadeUpClinic(["no", "a@b/c", "bad"], referral="bad")
    study.labels[study.sites == "Rome"] %= 2
    study.add_model({}, 0)
    tables = report_study(FOLDER, metrics="ppv_ge_a@b/c", resamples=20, figures=False).tables
    oslo, rome = tables["by-site"]
    assert (rome["Images ≥ bad"], rome["Sensitivity (≥ bad) ↑ mean"]) == ("0", None)
    assert rome["Specificity (≥ bad) ↑ low"] > 0.5
    assert tables["sites"][0]["All runs mean"] == oslo["PPV (≥ a@b/c) ↑ mean"] > 0
    assert "| n/a | n/a |" in (FOLDER / "report/tables/by-site.md").read_text()
    assert r"(\ge" in (FOLDER / "report/tables/by-site.tex").read_text().replace("$", "")


@pytest.mark.parametrize(
    ("metric", "title", "verdict"),
    [("rps", "RPS ↓", "[-"), thorough("auroc_ge_2", "AUROC (≥ 2) ↑", "[+")],
)
def test_a_clinical_score_tunes_and_compares_in_its_direction(metric, title, verdict):
    study = MadeUpClinic(metrics=[metric, f"worst_site_{metric}"], tune="mu")
    study.add_model({"method": "FedAvg"}, 0, skill=0.5)
    for skill in (0.7, 9):
        study.add_model({"method": "FedProx", "mu": str(skill)}, 0, skill)
    report(*QUICKLY)
    assert row_of("tuning", "method=FedProx")["Chosen"] == "mu=9"
    low, high = row_of("difference-1", "method=FedProx")["95% over the test set"].split(", ")
    assert low[:2] == f"[{high[0]}" == verdict
    assert f"Test Worst site's {title}" in (FOLDER / "report/report.txt").read_text()


def test_an_own_metric_under_a_clinical_name_gets_no_interval_of_the_shipped_one():
    def own_f1(results):
        results["test"]["f1"], results["higher_is_better"] = 0.123, {"f1": False}

    study = MadeUpClinic(metrics="f1", by="sex")
    for method in ("FedAvg", "MOON"):
        edit(study.add_model({"method": method}, 0) / "results.json", own_f1)
    report(*QUICKLY)
    own, shipped = (row_of("clinical", label) for label in ("f1 ↓", "MCC ↑"))
    assert (own["MOON mean"], own["MOON low"]) == ("0.123", "")
    assert shipped["MOON low"]
    assert not row_of("difference-1", "method=MOON")["95% over the test set"]
    assert not row_of("subgroups", "sex: F", "MOON")["f1 ↓ mean"]


def test_runs_of_the_first_release_gain_what_their_predictions_allow():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    before = snapshot("run")
    report(*QUICKLY, "--output=old/report", "--metrics=worst_site_rps", study="run")
    assert snapshot("run") == before
    truth, risks = outputs("run/predictions.csv", ["severe"])
    (line,) = table("old/report/runs.csv")
    assert float(line["test/auroc_ge_severe"]) == metrics.roc_auc_score(truth, risks)
    assert not line.keys() & {"test/calibrated_ece", "test/sensitivity_ge_severe"}
    sites = [row_of("by-site", site, folder="old")["RPS ↓ mean"] for site in "AB"]
    assert report_table("worst_site_rps", "old")[0]["MOON+CLIMB mean"] == max(sites)

    report(*QUICKLY, study="study")
    files = Path("study").glob("localonly-seed0*/personal/*.csv")
    expected = np.mean([metrics.roc_auc_score(*outputs(file)) for file in files])
    row = row_of("thresholds", "AUROC (≥ 1) ↑", folder="study")
    mean, low, high = numbers(row, "localonly")
    assert low < mean == pytest.approx(expected)
    assert mean < high
    assert row_of("clinical", "Images", folder="study")["localonly mean"] == "10"


@pytest.mark.parametrize(
    ("change", "arguments", "message"),
    [
        (lambda: Path("t.csv").unlink(), ["--by=sex"], r"t\.csv, which is no longer there"),
        (
            lambda: Path("t.csv").write_text("image,label,sex\n0.png,0,F"),
            ["--by=sex"],
            "no longer lists",
        ),
        (list, ["--by=age"], "report.by: age cannot be read"),
        (list, ["--referral=0"], "0 is not one of the grades above the lowest: 1, 2"),
        (list, ["--metrics=ppv_ge_7"], "ppv_ge_7 is not one of"),
    ],
)
def test_bad_settings(change, arguments, message):
    MadeUpClinic().add_model({}, 0)
    change()
    with pytest.raises(InputError, match=message):
        report(*QUICKLY, *arguments)


def test_subgroups_need_a_table():
    MadeUp().add({}, 0, [1])
    with pytest.raises(InputError, match="the source Phantom is no label table"):
        report("--by=sex")


def test_what_is_left_out_is_said(monkeypatch):
    study = MadeUpClinic()
    file = study.add_model({"method": "FedAvg"}, 0, cohorts=["Bergen"]) / "predictions.csv"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-5]))
    study.add_model({"method": "MOON"}, 0, cohorts=["Bergen"])
    study.plan.runs[1].external["Bergen"] = {"images": "another.csv"}
    study.plan.save()
    seen = {"notes": ["Decoded as grey", "Warning: the run trained on 3 of these images"]}
    edit(file.parent / "external/Bergen/results.json", lambda results: results.update(seen))
    monkeypatch.setattr(contents, "MAX_PREDICTIONS_RESAMPLED", 100)
    written = report_study(FOLDER, figures=False)
    stale, damaged, large, overlap = written.warnings
    assert overlap.endswith(
        "Bergen, for method=FedAvg seed 0: the run trained on 3 of these images"
    )
    assert "Bergen, as it is now, has not been scored for 1 of" in stale
    assert f"{file} does not match" in damaged
    assert "--resamples=1000" in large
    assert [row["row"] for row in written.tables["external"]].count("Bergen") == 1
    assert all(row["AUROC (≥ 1) ↑ mean"] for row in written.tables["by-site"])
    assert not any(row["AUROC (≥ 1) ↑ low"] for row in written.tables["by-site"])


def test_the_roc_curve_encloses_the_auroc():
    rng = np.random.default_rng(0)
    truth = rng.random(80) < 0.3
    tied = np.round(truth + rng.normal(size=80))
    area = np.trapezoid(roc(tied, truth), FALSE_POSITIVE_RATES)
    assert area == pytest.approx(metrics.roc_auc_score(truth, tied), abs=2e-3)


@pytest.mark.thorough
@pytest.mark.slow
def test_a_real_study_with_a_cohort(without_figures):
    write_hospitals()
    shutil.copy("t.csv", "bergen.csv")
    columns = "client_column: site, group_column: patient"
    Path("s.yaml").write_text(
        f"data.source: ImageTable\ndata.source.path: t.csv\ndata.partition: Natural\n"
        "data.source.client_column: site\ndata.source.group_column: patient\n"
        "trainer: {rounds: 1, devices: 1}\naxes: {config: [method/fedavg, method/localonly]}\n"
        f"external: {{Bergen: {{images: bergen.csv, {columns}}}}}\n"
        "report: {metrics: [auroc_ge_2, calibrated_ece], by: site}\n"
    )
    sweep()
    report("--resamples=50")
    for name in ("roc-1", "reliability", "forest-1", "forest-subgroups-1", "roc-external1-1"):
        assert (FOLDER / f"report/figures/{name}.pdf").exists()
    assert "no external validation" in (FOLDER / "report/report.txt").read_text()
    site, subgroup = (
        row_of(*at, "fedavg") for at in (("by-site", "Oslo"), ("subgroups", "site: Oslo"))
    )
    for score in ("AUROC (≥ 2) ↑", "Sensitivity (≥ 2) ↑"):
        assert numbers(site, score) == pytest.approx(numbers(subgroup, score), abs=1e-6)
        for method in ("fedavg", "localonly"):
            assert row_of("external", "Bergen", method)[f"{score} low"]
    assert row_of("by-site", "Oslo", "localonly")["AUROC (≥ 2) ↑ low"]
    assert row_of("calibration", "Test set", "fedavg")["Calibrated ECE ↓ low"]
