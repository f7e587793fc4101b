import csv
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sk
from support import checkpoint, cli, fit, results, rows, table, write_hospitals, write_image

from fl_lightning import FederatedData, FederatedTrainer
from fl_lightning.callbacks import LocalOnly
from fl_lightning.data import Natural
from fl_lightning.errors import InputError
from fl_lightning.inference.cohort import Cohort

pytestmark = pytest.mark.usefixtures("trained")


def train(run_dir="run", **settings):
    data = FederatedData(write_hospitals(), Natural(), batch_size=8)
    return fit(run_dir, data=data, **settings)


@pytest.fixture(scope="module")
def trained_once():
    return {}


@pytest.fixture
def trained(trained_once, tmp_path_factory):
    """A run whose training images are gone, and a cohort without its highest grade."""
    if not trained_once:
        train()
        trained_once["run"] = shutil.copytree("run", tmp_path_factory.mktemp("trained") / "run")
        shutil.rmtree("scans")
    else:
        shutil.copytree(trained_once["run"], "run")
    lines, rng = ["file;grade;id;centre;Sex;split"], np.random.default_rng(1)
    for number in range(100):
        grade = 1 if number < 10 else rng.integers(1, 3)
        pixels = 60 * grade + rng.integers(-30, 60, (10, 10))
        image = write_image(f"cohort/{grade}/{number}.png", pixels, (10, 10))
        centre, sex = "=healthy" if number < 10 else "b", ["f", "m", ""][number // 2 % 3]
        lines.append(f"{image};{grade};{number // 2};{centre};{sex};train")
    Path("external.csv").write_text("\n".join(lines))


COLUMNS = {"image_column": "file", "label_column": "grade"}


def scored(**options):
    return FederatedTrainer(run_dir="run").test(**options)


def test_all_of_a_table_is_scored_by_site_and_column_without_the_training_images(capsys):
    options = ["--image_column=file", "--label_column=grade", "--group_column=id", "--by=[sex]"]
    options += ["--client_column=centre", "--resamples=200"]
    cli("test", "--ckpt_path=run", "--images=external.csv", "--output=scores/", *options)
    found, predictions = results("scores"), table("scores/predictions.csv")
    assert found["test"].keys() == results()["test"].keys()
    assert np.sum(found["test"]["confusion_matrix"]) == len(predictions) == 100
    assert found["calibration"] == results()["calibration"]
    positive = np.array([row["label"] != "1" for row in predictions])
    tail = np.array([float(row["p_2"]) + float(row["p_3"]) for row in predictions])
    women = np.arange(100) // 2 % 3 == 0
    expected = sk.roc_auc_score(positive[women], tail[women])
    assert found["test_by_column"]["sex"]["f"]["auroc_ge_2"] == pytest.approx(expected)
    referred = tail >= found["calibration"]["cutoffs"][0]
    assert found["test"]["sensitivity_ge_2"] == pytest.approx(referred[positive].mean())
    assert found["test"]["auroc_ge_3"] is found["test_by_site"]["=healthy"]["auroc"] is None

    lines = {(row["by"], row["value"], row["score"]): row for row in table("scores/scores.csv")}
    line = lines["sex", "f", "ece"]
    assert (line["images"], line["patients"]) == ("34", "17")
    assert float(line["low"]) < float(line["estimate"]) < float(line["high"])
    assert [*lines["site", "'=healthy", "auroc"].values()][-3:] == ["", "", ""]
    assert "Warning: the run trained" not in "".join(capsys.readouterr())


def test_a_folder_and_other_spellings_of_the_grades_give_the_tables_scores():
    expected = scored(images="external.csv", **COLUMNS)["confusion_matrix"]
    assert scored(images="cohort")["confusion_matrix"] == expected
    Path("cohort/1").rename("cohort/none")
    Path("cohort/2").rename("cohort/mild")
    with pytest.raises(InputError, match=r"'mild' is not in classes.*model's classes are 1, 2, 3"):
        scored(images="cohort")
    assert scored(images="cohort", classes=["none", "mild", "bad"])["confusion_matrix"] == expected


def test_blank_and_identical_images_are_named(capsys):
    shutil.copy("cohort/1/0.png", "cohort/2/copy.png")
    write_image("cohort/2/black.png", 0)
    scored(images="cohort")
    output = "".join(capsys.readouterr())
    assert "1/0.png = 2/copy.png" in output
    assert "2/black.png" in output


def test_a_cohorts_words_cannot_be_swapped_but_its_numbers_can_run_the_other_way():
    with pytest.raises(InputError, match="would score the images of well, ill"):
        Cohort(Path("cohort"), classes=["well", "ill"]).source(["ill", "well"])
    assert Cohort(Path("cohort"), classes=[2, 1]).source(["1", "2"]).classes == [2, 1]


def test_images_that_the_run_has_seen_are_no_external_validation(capsys):
    write_hospitals()
    scored(images="t.csv")
    seen = 72 - len(table("run/predictions.csv"))
    assert f"trained or validated on {seen} of these images" in "".join(capsys.readouterr())


def test_a_broken_image_is_refused_or_left_out_aloud():
    Path("cohort/1/0.png").write_text("no image")
    with pytest.raises(InputError, match=r"(?s)row 2.*skip_bad=true"):
        scored(images="external.csv", **COLUMNS)
    scored(images="external.csv", **COLUMNS, skip_bad=True, output="scores", resamples=0)
    assert (len(table("scores/predictions.csv")), results("scores")["problems"]) == (99, 1)


def test_what_would_not_take_effect_or_would_lose_something_is_refused():
    Path("old").mkdir()
    Path("old/scores.csv").write_text("mine")
    for options, cause in [
        ({"label_column": "grade"}, "or leave out label_column"),
        ({"images": "cohort", "sheet": "a"}, "sheet is for a table"),
        ({"images": "cohort", "by": "sex"}, "must come from a table"),
        ({"images": "cohort", "classes": [1, 2]}, "for each of the model's"),
        ({"images": "cohort", "resamples": 5}, "set output"),
        ({"images": "cohort", "output": "run", "overwrite": True}, "is a run folder"),
        ({"images": "cohort", "output": "old"}, "holds scores.csv"),
        ({"images": "external.csv", "by": "age", **COLUMNS}, "age"),
    ]:
        with pytest.raises(InputError, match=cause):
            scored(**options)
    with pytest.raises(InputError, match="do not apply to --images"):
        cli("test", "--ckpt_path=run", "--images=cohort", "--data.image_size=4")


def test_another_sensitivity_is_chosen_on_the_validation_outputs_in_the_checkpoint():
    probabilities, labels = checkpoint(name="best")["validation_outputs"]
    FederatedTrainer(run_dir="run", target_sensitivity=1).test(images="cohort", output="scores")
    cutoff = results("scores")["calibration"]["cutoffs"][0]
    tails = probabilities.double()[:, 1:].sum(1)
    assert (tails >= cutoff).tolist() == (tails >= tails[labels >= 1].min()).tolist()


@pytest.mark.thorough
def test_the_calibration_travels_with_predict_and_the_export():
    trainer = FederatedTrainer(run_dir="run")
    raw, calibrated = (trainer.predict("cohort", calibrated=one) for one in (False, True))
    fitted = results()["calibration"]
    scaled = np.array([raw[0][f"p_{c}"] for c in "123"]) ** (1 / fitted["temperature"])
    scaled *= np.exp(fitted["biases"])
    assert [calibrated[0][f"p_{c}"] for c in "123"] == pytest.approx(scaled / scaled.sum())
    assert [row["prediction"] for row in raw] == [row["prediction"] for row in calibrated]
    assert [*calibrated[0]][-2:] == ["refer_ge_2", "refer_ge_3"]

    script = trainer.export() / "predict.py"
    assert "fl_lightning" not in script.read_text()
    assert json.loads(script.with_name("model.json").read_text())["calibration"] == fitted
    command = [sys.executable, script, "--calibrated", f"cohort/{raw[0]['image']}"]
    (line,) = csv.DictReader(io.StringIO(subprocess.check_output(command, text=True)))
    numbers = dict([*calibrated[0].items()][2:])
    assert {key: float(line[key]) for key in numbers} == pytest.approx(numbers, abs=1e-4)


def test_a_clinical_score_selects_the_round():
    found = train("other", monitor="val/specificity_ge_2", target_sensitivity=0.9)
    values = [row["val/specificity_ge_2"] for row in rows("other")]
    assert found["best_round"] == 1 + np.argmax(values)
    assert found["val"]["sensitivity_ge_2"] >= 0.9
    assert "val/auroc" not in rows()[0]
    assert results()["val"]["auroc"] > 0


def test_a_personal_model_is_calibrated_on_its_clients_own_images():
    found = train("other", callbacks=[LocalOnly()], monitor="val/rps", rounds=1)
    again = FederatedTrainer(run_dir="other").test(client="Malmö")
    own = found["personal"]["clients"]["0"]
    assert again["calibrated_ece"] == own["test"]["calibrated_ece"]
    labels = checkpoint("other/personal", "client0")["validation_outputs"][1]
    assert len(labels) < len(checkpoint(name="best")["validation_outputs"][1])
