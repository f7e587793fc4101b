"""Small studies, real and made up."""

import csv
import json
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path

import numpy as np
import yaml
from support import TINY, tiny_data, tiny_model

from fl_lightning import FederatedTrainer
from fl_lightning._base.calibration import Calibration, softmax
from fl_lightning._base.clinical import Cases
from fl_lightning._base.resampling import estimates
from fl_lightning._base.scores import SCORES, confusion_matrix, per_class_recall
from fl_lightning.evaluation.scoring import worst_site
from fl_lightning.experiment.describing import describe_run
from fl_lightning.study import sweep as sweep_command
from fl_lightning.study.plan import Plan, PlannedRun
from fl_lightning.study.status import statuses
from fl_lightning.tracking.history import to_json
from fl_lightning.tracking.tables import partition_table, prediction_table, write_csv

TINY_SETTINGS = dict(option.removeprefix("--").split("=") for option in TINY)
FOLDER = Path("runs/s")


def write_study(axes=None, file="s.yaml", **keys):
    content = TINY_SETTINGS | keys | {"axes": axes or {}}
    Path(file).write_text(yaml.safe_dump(content, sort_keys=False))


def sweep(*arguments, study="s.yaml"):
    sweep_command.main([str(study), *map(str, arguments)])


def report(*arguments, study=FOLDER):
    from fl_lightning.report import command  # It needs packages that a GPU node may lack.

    command.main([str(study), *map(str, arguments)])


def plan(folder=FOLDER):
    return Plan.load(Path(folder))


def folders(folder=FOLDER):
    return {run.title: Path(folder, run.name) for run in plan(folder).runs}


def states(folder=FOLDER):
    stored = plan(folder)
    found = statuses(stored, {})
    return {run.title: found[run.id].state for run in stored.runs}


def report_table(name, folder=FOLDER):
    with Path(folder, "report/tables", f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


class MadeUp:
    """A study whose runs' predictions the test chooses."""

    def __init__(self, classes="012", **report):
        self.classes = list(classes)
        self.labels = np.arange(60) % len(self.classes)
        self.plan = Plan(FOLDER.absolute(), "s", {}, report, str(Path.cwd()), "", [])
        self.config = describe_run(FederatedTrainer(rounds=2), tiny_model(), tiny_data(), 0)

    def add(self, labels, seed, wrong=None, val=0.5, data="same", groups=None, **trainer):
        """`wrong` picks the test images that are off by a grade. Without it, the run is missing."""
        config = deepcopy(self.config) | {"seed_everything": seed}
        config["trainer"] |= trainer
        name = f"run{len(self.plan.runs)}"
        self.plan.runs.append(PlannedRun(name, name, labels, config))
        for axis, label in labels.items():
            self.plan.axes[axis] = list(dict.fromkeys([*self.plan.axes.get(axis, []), label]))
        self.plan.save()
        if wrong is not None:
            predictions = self.labels.copy()
            predictions[wrong] = np.abs(predictions[wrong] - 1)
            self._write(FOLDER / name, config, predictions, val, f"{data}{seed}", groups)
        return FOLDER / name

    def _write(self, folder, config, predictions, val, data, groups):
        confusion = confusion_matrix(predictions, self.labels, len(self.classes))
        test = {name: score(confusion) for name, score in SCORES.items()}
        test["per_class_recall"] = per_class_recall(confusion).tolist()
        results = {
            "classes": self.classes,
            "val": dict.fromkeys(SCORES, val),
            "test": test | {"confusion_matrix": confusion.tolist()},
            "totals": {"round_seconds": 9.0},
            "versions": {"fl-lightning": "1", "torch": "2"},
            "device": "cpu",
        }
        rows = [
            {"image": f"{row}.png", "label": self.classes[label], "prediction": self.classes[guess]}
            | ({} if groups is None else {"group": groups[row]})
            for row, (label, guess) in enumerate(zip(self.labels, predictions, strict=True))
        ]
        write_csv(folder / "predictions.csv", rows)
        write_csv(folder / "partition.csv", [{"client": 0} | dict.fromkeys(self.classes, 5)])
        stored = {"format_version": 1, "data_sha256": data}
        (folder / "results.json").write_text(json.dumps(stored | results))
        (folder / "run.json").write_text(json.dumps(stored | {"config": config, "code": {}}))
        lines = [
            {"round": number, "val/auoc": val, "bytes_up": 1, "bytes_down": 1, "round_seconds": 4.5}
            | {"aggregate_seconds": number / 10, "client/0/ala_seconds": 1.0}
            | {"client/0/seconds": 1.0 + 2 * number, "client/1/seconds": 6.0}
            for number in (1, 2)
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


class MadeUpClinic(MadeUp):
    """Its runs have probabilities and a calibration, and its images a label table."""

    def __init__(self, classes="012", images=60, sites=("Oslo", "Rome"), **report):
        super().__init__(classes, **report)
        rows = np.arange(images)
        self.labels = rows % len(self.classes)
        self.patients = np.array([f"p{row // 2}" for row in rows])
        self.sites = np.array(sites)[rows // 2 * 2 * len(sites) // images]
        self.sexes = np.array(["F", "M"])[rows // 2 % 2]
        write_csv(
            Path("t.csv"), [{"image": f"{r}.png", "label": 0, "sex": self.sexes[r]} for r in rows]
        )
        self.config["data"]["source"] = {
            "class_path": "fl_lightning.data.ImageTable",
            "init_args": {"path": str(Path("t.csv").absolute()), "classes": self.classes},
        }

    def add_model(self, labels, seed, skill=1.5, cohorts=()):
        """The higher its `skill`, the better. Its probabilities are too modest."""
        folder = self.add(labels, seed, wrong=[])
        rng = np.random.default_rng(len(self.plan.runs))
        self._score(folder, rng, skill, json.loads((folder / "results.json").read_text()))
        sites = dict.fromkeys(self.sites.tolist())
        counts = [np.bincount(self.labels[self.sites == s], None, len(self.classes)) for s in sites]
        write_csv(folder / "partition.csv", partition_table(np.array(counts), [*sites]))
        for name in cohorts:
            self.plan.runs[-1].external[name] = asked = {"images": str(Path("t.csv").absolute())}
            about = {"format_version": 1, "classes": self.classes, "cohort": asked, "asked": asked}
            self._score(folder / "external" / name, rng, skill / 2, about)
        self.plan.save()
        return folder

    def _score(self, folder, rng, skill, results):
        count = len(self.classes)
        guesses = self.labels + rng.normal(size=len(self.labels)) / skill
        probabilities = softmax(-((guesses[:, None] - np.arange(count)) ** 2) / 3)
        probabilities = probabilities.astype(np.float32)
        calibration = Calibration(0.4, [0.0] * count, [0.45] * (count - 1))
        outputs = self.labels, probabilities.argmax(1), probabilities
        cases = Cases(*outputs, self.classes, True, calibration)
        sites = dict.fromkeys(self.sites.tolist())
        by_site = {site: _scores(cases.subset(self.sites == site)) for site in sites}
        results |= {"test": _scores(cases), "test_by_site": by_site, "ordered": True}
        results |= {"test_worst_site": worst_site(by_site), "calibration": asdict(calibration)}
        results["val"] = {name: results["test"][name] for name in (*SCORES, *cases.names())}
        names = [f"{row}.png" for row in range(len(self.labels))]
        columns = {"client": self.sites.tolist(), "group": self.patients.tolist()}
        write_csv(folder / "predictions.csv", prediction_table(cases, names, self.classes, columns))
        (folder / "results.json").write_text(to_json(results))


def _scores(cases):
    confusion = confusion_matrix(cases.predictions, cases.labels, len(cases.classes))
    return estimates(cases, [*SCORES, *cases.names()]) | {
        "per_class_recall": per_class_recall(confusion).tolist(),
        "confusion_matrix": confusion.tolist(),
    }
