"""A report does not mix runs on other images, of other models, or with damaged files in silence."""

import json
import shutil
from pathlib import Path

import pytest
from studies import FOLDER, MadeUp, report, report_table
from support import Sites, fit

from fl_lightning import FederatedData
from fl_lightning.callbacks import FedProx, LabelNoise, LocalOnly
from fl_lightning.data import IID, Dirichlet, MinorityClasses

pytestmark = pytest.mark.usefixtures("without_figures")

OTHER_IMAGES = "saw different images or labels"
LAYERS, WEIGHTS = "the layers of model.backbone", "the starting weights of model.backbone"


def edit(file, *without, **changes):
    content = json.loads(Path(file).read_text()) | changes
    Path(file).write_text(json.dumps({k: v for k, v in content.items() if k not in without}))


def warnings(capsys, *arguments):
    capsys.readouterr()
    report("--no_figures", "--resamples=0", *arguments)
    lines = capsys.readouterr().out.splitlines()
    # Models that have barely trained may predict one class.
    return [line for line in lines if "warning" in line and "one class" not in line]


class Changing(Sites):
    """Its settings stay the same while a file changes it, as a table's do."""

    def __init__(self):
        super().__init__([[0, 1, 2] * 10], side=8)

    def read(self):
        catalog = super().read()
        change = Path("change").read_text() if Path("change").exists() else ""
        if change == "training labels":
            catalog.labels[:15] = 0
        elif change == "test labels":
            catalog.labels[-2:] = 1, 0
        elif change == "pixels":
            catalog.images[0] = 0
        return catalog


def run(name, seed, hashed=True, partition=None, callbacks=None, **splitting):
    data = FederatedData(Changing(), partition or Dirichlet(9, num_clients=2), **splitting)
    fit(FOLDER / name, data=data, seed=seed, rounds=1, callbacks=callbacks)
    if not hashed:
        edit(FOLDER / name / "results.json", "images_sha256")


@pytest.mark.parametrize(
    ("change", "hashed"),
    [
        ("training labels", (True, True)),
        ("pixels", (True, True)),
        ("training labels", (False, False)),
        ("training labels", (False, True)),
        ("test labels", (False, False)),
    ],
)
def test_seeds_that_saw_other_images_or_labels_are_named(change, hashed, capsys):
    run("a", 0, hashed[0])
    Path("change").write_text(change)
    run("b", 2, hashed[1])
    (warning,) = warnings(capsys)
    assert OTHER_IMAGES in warning
    assert warning.endswith("method=FedAvg seed 0; method=FedAvg seed 2")


@pytest.mark.parametrize("hashed", [True, False])
def test_folds_that_saw_other_labels_are_named(hashed, capsys):
    run("a", 0, hashed, folds=2, fold=0)
    Path("change").write_text("training labels")
    run("b", 0, hashed, folds=2, fold=1)
    assert OTHER_IMAGES in warnings(capsys)[0]


def test_runs_without_the_hash_are_compared_by_their_data_at_equal_seeds(capsys):
    run("a", 0, False)
    Path("change").write_text("pixels")
    run("b", 0, False, callbacks=[FedProx()])
    assert OTHER_IMAGES in warnings(capsys, "--tune", "method")[0]


def test_methods_on_other_images_are_named_although_they_share_no_seed(capsys):
    study = MadeUp()
    for seed, method in enumerate(("FedAvg", "other")):
        study.config["data"]["source"]["init_args"]["seed"] = seed
        edit(study.add({"method": method}, seed, [1]) / "results.json", images_sha256=method)
    (warning,) = warnings(capsys)
    assert "The data differs from that of FedAvg in other" in warning


def test_seeds_partitions_splits_and_methods_raise_no_alarm(capsys):
    for seed in (0, 1):
        run(f"plain{seed}", seed, hashed=bool(seed))
        run(f"thinned{seed}", seed, False, MinorityClasses([0], 0.5, num_clients=2))
        run(f"fold{seed}", seed, False, IID(2), folds=3, fold=seed)
    run("local", 0, False, callbacks=[LocalOnly()])
    run("noisy", 1, False, callbacks=[LabelNoise(1, share=1)])
    table = FOLDER / "plain0/predictions.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    assert not [line for line in warnings(capsys) if OTHER_IMAGES in line]


@pytest.mark.parametrize("planned", [True, False])
@pytest.mark.parametrize(
    ("runs", "counts"),
    [
        ([(0, "relu", "a"), (1, "relu", "b"), (2, None, None)], [3]),
        ([(0, "relu", "a"), (1, "relu", "b"), (2, "tanh", "c")], [1, 2]),
        ([(0, "relu", "a"), (1, "tanh", "b"), (2, None, None)], [1, 1, 1]),
        ([(0, "relu", "a"), (1, "", "")], [1, 1]),
        ([(0, "relu", "a"), (0, "relu", "b")], [1, 1]),
        ([(0, "r", "a"), (1, "r", "b"), (2, "r", "c"), (0, "r", "load"), (1, "r", "load")], [2, 3]),
    ],
)
def test_other_objects_make_another_model(runs, counts, planned, capsys):
    study = MadeUp()
    for seed, layers, weights in runs:
        folder = study.add({"method": "FedAvg"}, seed, [seed])
        if layers is not None:
            edit(folder / "run.json", objects={LAYERS: layers, WEIGHTS: weights} if layers else {})
    if not planned:
        (FOLDER / "study.json").unlink()
    said = warnings(capsys)
    cells = [(key, cell) for row in report_table("auoc") for key, cell in row.items()]
    assert sorted(int(cell) for key, cell in cells if key.endswith(" n") and cell) == counts
    assert len(said) == (len(counts) > 1)
    assert all("of model.backbone" in line for line in said)


DAMAGE = {
    "cut": lambda raw: raw[:-9],
    "halved": lambda raw: raw[: raw.find(b"\n") + 1 or len(raw) // 2],
    "empty": lambda raw: b"",
    "zeroed": lambda raw: raw[: len(raw) // 2] + bytes(20) + raw[len(raw) // 2 + 20 :],
}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("file", ["results.json", "metrics.jsonl", "stages/early/metrics.jsonl"])
def test_a_damaged_file_is_named_and_its_run_left_out(file, how, capsys):
    study = MadeUp()
    for seed in (0, 1):
        folder = study.add({"method": "FedAvg"}, seed, [seed])
        (folder / "stages/early").mkdir(parents=True)
        shutil.copy(folder / "metrics.jsonl", folder / "stages/early")
        edit(folder / "results.json", rounds=2, totals={"round_seconds": 18.0})
    (folder / file).write_bytes(DAMAGE[how]((folder / file).read_bytes()))
    for _ in ("as a study", "as plain folders"):
        (warning,) = warnings(capsys)
        assert f"{folder / file} is damaged" in warning
        assert report_table("auoc")[0]["FedAvg n"] == "1"
        (FOLDER / "study.json").unlink(missing_ok=True)


def test_results_that_lack_their_scores_are_damaged(capsys):
    study = MadeUp()
    study.add({"method": "FedAvg"}, 0, [0])
    edit(study.add({"method": "FedAvg"}, 1, [0]) / "results.json", "test")
    assert "results.json is damaged: it lacks test" in warnings(capsys)[0]


def test_a_run_whose_log_was_deleted_keeps_its_scores(capsys):
    (MadeUp().add({"method": "FedAvg"}, 0, [0]) / "metrics.jsonl").unlink()
    assert not warnings(capsys)
    assert report_table("auoc")[0]["FedAvg n"] == "1"
