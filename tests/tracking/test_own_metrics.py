"""The user's own TorchMetrics, in a run and in Lightning's `Trainer`."""

import math
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchmetrics as tm
import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn import metrics as reference
from support import (
    TINY,
    assert_same_run,
    cli,
    fit,
    results,
    rows,
    table,
    tiny_data,
    tiny_model,
    write_hospitals,
)
from torch.optim.lr_scheduler import ReduceLROnPlateau

from fl_lightning import FederatedTrainer, InputError, metrics
from fl_lightning._base.scores import SCORES, confusion_matrix
from fl_lightning.callbacks import LocalOnly
from fl_lightning.data import Natural
from fl_lightning.experiment.metric_config import beyond_config, describe_metrics
from fl_lightning.models.metric_inputs import Outputs
from fl_lightning.models.scorer import Scorer

FIVE = {"task": "multiclass", "num_classes": 5}
AUROC = "{class_path: torchmetrics.AUROC, init_args: {task: multiclass, num_classes: 5}}"


class Confidence(tm.MeanMetric):
    def __init__(self, power: float = 1.0):
        super().__init__()
        self.exponent = power

    def update(self, preds, target):
        super().update(preds[range(len(target)), target] ** self.exponent)


class Near(tm.MeanMetric):
    higher_is_better = True

    def update(self, preds, target):
        super().update(((preds - target).abs() <= 1).float())


class Either(tm.MeanMetric):
    def update(self, preds, target):
        super().update(((preds.argmax(1) if preds.ndim == 2 else preds) == target).float())


def outputs(num_classes, present=None, count=90):
    """Its predictions are the medians, which differ from the most probable classes."""
    rng = np.random.default_rng(1)
    shares = torch.from_numpy(rng.dirichlet([1] * num_classes, count)).float()
    labels = torch.from_numpy(rng.integers(present or num_classes, size=count))
    return Outputs(shares, (shares.cumsum(1)[:, :-1] < 0.5).sum(1), labels)


def test_shipped_classes_give_the_bits_of_their_formulas():
    found = outputs(7, present=6)
    confusion = confusion_matrix(found.predictions.numpy(), found.labels.numpy(), 7)
    expected = {name: formula(confusion) for name, formula in SCORES.items()}
    assert Scorer(7)(found) == Scorer(7, of_clients=True)(found) == expected


def test_each_kind_of_metric_gets_what_it_takes():
    found = outputs(5)
    shares, predicted, truth = (one.numpy() for one in vars(found).values())
    assert (shares.argmax(1) != predicted).any()
    recall = tm.Recall(**FIVE, average=None)
    given = {
        "auroc": tm.AUROC(**FIVE),
        "top2": tm.Accuracy(**FIVE, top_k=2),
        "group": tm.MetricCollection({"f1": tm.F1Score(**FIVE, average="macro")}),
        "mse": tm.MeanSquaredError(),
        "recall": recall,
        "named": tm.ClasswiseWrapper(recall, labels=[*"abcde"], prefix="of "),
        "error": 1 - tm.Accuracy(**FIVE),
        "ours": metrics.MAE(5),
        "confidence": Confidence(),
        "near": Near(),
        "either": Either(),
    }
    recalls = reference.recall_score(truth, predicted, average=None)
    expected = {
        "auroc": reference.roc_auc_score(truth, shares, multi_class="ovr"),
        "top2": reference.top_k_accuracy_score(truth, shares, k=2),
        "group_f1": reference.f1_score(truth, predicted, average="macro"),
        "mse": reference.mean_squared_error(truth, predicted),
        **{f"recall_{label}": value for label, value in enumerate(recalls)},
        **{f"named_of_{label}": value for label, value in zip("abcde", recalls, strict=True)},
        "error": (truth != predicted).mean(),
        "ours": abs(truth - predicted).mean(),
        "confidence": shares[range(90), truth].mean(),
        "near": (abs(truth - predicted) <= 1).mean(),
        "either": (truth == predicted).mean(),
    }
    scorer = Scorer(5, given)
    scores = scorer(found)
    assert list(scorer.higher_is_better()) == list(expected)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert not any(metric.update_called for metric in (recall, given["auroc"], given["near"]))


def test_binary_metrics_take_the_second_class():
    found = outputs(2)
    given = {"auroc": tm.AUROC("binary"), "strict": tm.Recall("binary", threshold=0.8)}
    scores, second = Scorer(2, given)(found), found.probabilities[:, 1]
    assert scores["auroc"] == pytest.approx(reference.roc_auc_score(found.labels, second))
    assert scores["strict"] == pytest.approx(reference.recall_score(found.labels, second > 0.8))


def test_what_is_undefined_is_not_scored_as_zero():
    found = outputs(5, present=3)
    given = {"auroc": tm.AUROC(**FIVE), "each": tm.AUROC(**FIVE, average=None), "r2": tm.R2Score()}
    scores = Scorer(5, given)(found)
    each = [reference.roc_auc_score(found.labels == c, found.probabilities[:, c]) for c in range(3)]
    assert scores["auroc"] == pytest.approx(np.mean(each))
    assert scores["each_2"] == pytest.approx(each[2])
    assert math.isnan(scores["each_3"])
    with pytest.warns(UserWarning, match="model.metrics.r2 is undefined"):
        alone = Scorer(5, given)(outputs(5, count=1))
    assert math.isnan(alone["r2"])
    assert math.isnan(alone["auroc"])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a": tm.AUROC("multiclass", num_classes=4)}, "is for 4 classes, but the data has 5"),
        ({"a": tm.AUROC("binary")}, "task=multiclass and num_classes=5"),
        ({"a": tm.ROC(**FIVE)}, "as a curve does not"),
        ({"a": tm.MeanMetric()}, "does not score one set"),
        ({"a": tm.KLDivergence()}, "cannot score 5 classes"),
        ({"a": tm.AUROC}, "must be an instance"),
        ({"mae": tm.MeanAbsoluteError()}, "has a score named mae already"),
        ({"a": metrics.PerClassRecall(5), "a_1": Near()}, "has a score named a_1 already"),
        ({"val/a": Near()}, "val/ is added"),
        ([Near()], "must be a dict"),
    ],
)
def test_unfit_metrics_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        Scorer(5, given).higher_is_better()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monitor": "val/dice"}, r"near, sure.*To add a metric, give it in model.metrics$"),
        ({"monitor": "val/auc"}, r"did you mean val/auroc"),
        ({"monitor": "sure"}, "does not say whether higher is better"),
        ({"monitor": "near", "monitor_mode": "min"}, "the best val/near is its max"),
    ],
)
def test_a_monitor_without_one_meaning_is_refused_before_training(settings, message):
    with pytest.raises(InputError, match=message):
        fit(model=tiny_model(metrics={"near": Near(), "sure": Confidence()}), **settings)
    assert not Path("run/metrics.jsonl").exists()


@pytest.mark.usefixtures("without_figures")
def test_a_run_selects_and_tests_by_the_users_metric():
    data = tiny_data(source=write_hospitals(), partition=Natural())
    given = {"auroc": tm.AUROC("multiclass", num_classes=3), "sure": Confidence()}
    found = fit(model=tiny_model(metrics=given), data=data, monitor="sure", monitor_mode="min")
    values = [row["val/sure"] for row in rows()]
    assert found["best_round"] == 1 + np.argmin(values) != 1 + np.argmax(values)
    assert found["higher_is_better"] == {"auroc": True, "sure": False}
    predicted = table("run/predictions.csv")
    shares = np.array([[float(row[f"p_{grade}"]) for grade in "123"] for row in predicted])
    truth = [int(row["label"]) - 1 for row in predicted]
    expected = reference.roc_auc_score(truth, shares, multi_class="ovr")
    assert found["test"]["auroc"] == pytest.approx(expected)
    by_site = [own["sure"] for own in found["test_by_site"].values()]
    assert found["test_worst_site"]["sure"]["value"] == max(by_site) > min(by_site)
    again = FederatedTrainer(accelerator="cpu").test(ckpt_path="run")
    assert again["auroc"] == found["test"]["auroc"]
    assert again["worst_site"]["sure"] == found["test_worst_site"]["sure"]


@pytest.mark.usefixtures("without_figures")
def test_personal_models_are_scored_too():
    found = fit(
        model=tiny_model(metrics={"near": Near()}),
        callbacks=[LocalOnly()],
        monitor="near",
        rounds=1,
    )
    own = [client["test"]["near"] for client in found["personal"]["clients"].values()]
    assert found["test"]["near"] == pytest.approx(np.mean(own))
    assert rows()[0]["val/near"] == rows()[0]["personal/near"] == found["personal"]["val"]["near"]


@pytest.mark.usefixtures("without_figures")
def test_python_and_the_command_line_name_one_run(capsys):
    used = tm.AUROC(**FIVE)
    used.update(torch.rand(4, 5), torch.arange(4))
    fit(None, tiny_model(metrics=tm.MetricCollection({"auroc": used})), rounds=1)
    (folder,) = Path("runs").iterdir()
    cli("fit", *TINY, "--trainer.rounds=1", "--trainer.devices=1", f"--model.metrics.auroc={AUROC}")
    cli("fit", "--config", folder / "config.yaml")
    assert capsys.readouterr().out.count("complete already") == 2
    assert len(used.target) == 1


@pytest.mark.thorough
def test_a_config_keeps_an_argument_that_the_metric_renames():
    entry = {"class_path": f"{__name__}.Confidence", "init_args": {"power": 2.0}}
    cli("fit", *TINY, "--trainer.rounds=1", "--trainer.devices=1", "--trainer.run_dir=run",
        f"--model.metrics.sure={entry}")  # fmt: skip
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert config["model"]["metrics"] == {"sure": entry}
    again = FederatedTrainer(accelerator="cpu").test(ckpt_path="run")
    assert again["sure"] == results()["test"]["sure"]


@pytest.mark.usefixtures("without_figures")
def test_a_checkpoint_is_of_use_without_the_metrics_of_its_script(capsys, monkeypatch):
    fit(model=tiny_model(metrics={"sure": Confidence(2), "near": Near()}), rounds=1)
    with pytest.raises(InputError, match=r"differs in the layers of model.metrics.sure"):
        fit(model=tiny_model(metrics={"sure": Confidence(3), "near": Near()}), rounds=1)
    with pytest.raises(InputError, match="run its script instead"):
        cli("fit", "--config", "run/config.yaml")
    monkeypatch.delattr(sys.modules[__name__], "Near")
    cli("test", "--ckpt_path=run")
    assert "Not scored here, unlike in the run: sure, near" in capsys.readouterr().out


def test_the_librarys_metrics_can_be_written_in_a_config():
    given = {
        "f1": tm.F1Score(**FIVE, average=None),
        "f2": tm.FBetaScore(**FIVE, beta=2.0),
        "binned": tm.AUROC("binary", thresholds=11),
        "rmse": tm.MeanSquaredError(squared=False),
        "named": tm.ClasswiseWrapper(tm.Recall(**FIVE, average=None), labels=[*"abcde"]),
        "ours": metrics.AMAE(5),
    }
    assert not beyond_config(given)
    assert describe_metrics(given)["binned"] == {
        "class_path": "torchmetrics.classification.BinaryAUROC",
        "init_args": {"thresholds": 11},
    }


@pytest.mark.thorough
def test_workers_change_no_value():
    given = {"auroc": tm.AUROC(**FIVE), "spread": tm.BootStrapper(tm.MeanSquaredError())}
    for devices in (1, 2):
        fit(str(devices), tiny_model(metrics=given), monitor="auroc", devices=devices)
    assert_same_run("1", "2")
    assert results("1")["test"] == results("2")["test"]


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_trainer_monitors_the_same_scores(one_thread):
    model = tiny_model(
        metrics={"auroc": tm.AUROC(**FIVE)}, prediction="median", lr_scheduler=ReduceLROnPlateau
    )
    data, saver = tiny_data(), ModelCheckpoint(monitor="val/amae")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet)
    trainer.fit(model, data)
    assert saver.best_model_score > 0
    (scores,) = trainer.test(model, data, verbose=False)
    batches = trainer.predict(model, data.test_dataloader())
    shares, predicted = (
        torch.cat([b[k] for b in batches]) for k in ("probabilities", "predictions")
    )
    truth = torch.cat([labels for _, labels in data.test_dataloader()])
    assert scores["test/mae"] == pytest.approx((predicted - truth).abs().float().mean().item())
    assert scores["test/auroc"] == pytest.approx(tm.AUROC(**FIVE)(shares, truth).item())
    assert scores.keys() == {f"test/{name}" for name in ("loss", "auroc", *SCORES)}
    assert all(key.startswith(("backbone.", "head.")) for key in model.state_dict())


@pytest.mark.usefixtures("without_figures")
def test_a_huge_batch_size_allocates_only_for_the_images(monkeypatch):
    model, data = tiny_model(), tiny_data(batch_size=10**8)
    sizes, empty = [], torch.empty
    monkeypatch.setattr(torch, "empty", lambda *a, **k: sizes.append(a) or empty(*a, **k))
    fit(model=model, data=data, rounds=1)
    assert (1, 30, 5) in sizes
