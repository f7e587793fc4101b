from pathlib import Path

import numpy as np
import pytest
from studies import folders, states, sweep, write_study
from support import results, write_folders, write_image

from fl_lightning import run_study
from fl_lightning.errors import InputError


@pytest.mark.slow
@pytest.mark.thorough
def test_a_cohort_that_is_added_or_changed_is_scored_without_training_again():
    write_folders("oslo", "012", splits=[""])
    axes = {"config": ["method/fedavg", "method/localonly"]}
    write_study(axes, **{"trainer.rounds": 1})
    sweep()
    logs = [(folder / "metrics.jsonl").read_text() for folder in folders().values()]
    lines = [f"{file},{file.parent.name},{n % 2}" for n, file in enumerate(Path().glob("oslo/*/*"))]
    Path("t.csv").write_text("\n".join(["image,label,site", *lines]))
    cohort = {"images": "t.csv", "client_column": "site"}
    write_study(axes, **{"trainer.rounds": 1}, external={"Oslo 2": cohort})
    runs = run_study("s.yaml")
    for run, models in zip(runs, (1, 4), strict=True):
        found = results(run["run/folder"] / "external/Oslo 2")
        scores = found["test"]
        assert found["test_by_site"].keys() == {"0", "1"}
        assert np.sum(scores["confusion_matrix"]) == 18 * models
        assert run["external/Oslo 2/auroc"] == scores["auroc"]
    assert logs == [(folder / "metrics.jsonl").read_text() for folder in folders().values()]

    write_image(lines[0].partition(",")[0], 7)
    sweep("--prepare")
    assert set(states().values()) == {"pending"}


@pytest.mark.parametrize(
    ("cohort", "cause"),
    [
        ({"label_column": "grade"}, "external.a needs images"),
        ({"images": "oslo", "label_colum": "grade"}, "external.a: unknown key label_colum"),
        ("oslo", "external.a: .*'9' is not in classes"),
    ],
)
def test_a_bad_cohort_is_refused_before_anything_trains(cohort, cause):
    write_folders("oslo", "09", splits=[""])
    write_study(external={"a": cohort})
    with pytest.raises(InputError, match=f"(?s){cause}"):
        sweep()
    assert not Path("runs/s").exists()
