import json
import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule, Trainer
from scipy.stats import kendalltau
from sklearn import metrics as reference
from torchmetrics import MetricCollection

from fl_lightning import InputError, metrics
from fl_lightning._base import chains, scores
from fl_lightning.runtime.hardware import Hardware
from fl_lightning.runtime.launch import launch
from fl_lightning.runtime.placement import Placement

SIX = {
    "auoc": metrics.AUOC,
    "mae": metrics.MAE,
    "amae": metrics.AMAE,
    "kendall_tau_b": metrics.KendallTauB,
    "balanced_accuracy": metrics.BalancedAccuracy,
    "quadratic_kappa": metrics.QuadraticKappa,
}
pairs = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=2, max_size=40)


def score(metric, truth, prediction, num_classes):
    return metric(num_classes)(torch.as_tensor(prediction), torch.as_tensor(truth))


@pytest.mark.parametrize("name", SIX)
def test_reference_cases(reference_data, name):
    cases = json.loads((reference_data / "metric_cases.json").read_text())
    assert len(cases) == 8
    for case in cases:
        counts = np.array(case["confusion"])
        truth, prediction = np.repeat(np.indices(counts.shape).reshape(2, -1), counts.ravel(), 1)
        expected = math.nan if case[name] is None else case[name]
        value = score(SIX[name], truth, prediction, len(counts)).item()
        assert value == pytest.approx(expected, abs=1e-5, nan_ok=True), case["name"]


@given(pairs)
def test_agree_with_scipy_and_scikit_learn(samples):
    truth, prediction = np.array(samples).T
    with warnings.catch_warnings(action="ignore"):
        expected = {
            metrics.MAE: reference.mean_absolute_error(truth, prediction),
            metrics.Accuracy: reference.accuracy_score(truth, prediction),
            metrics.BalancedAccuracy: reference.balanced_accuracy_score(truth, prediction),
            metrics.KendallTauB: kendalltau(truth, prediction).statistic,
            metrics.QuadraticKappa: reference.cohen_kappa_score(
                truth, prediction, labels=range(4), weights="quadratic"
            ),
            metrics.ConfusionMatrix: reference.confusion_matrix(truth, prediction, labels=range(4)),
            metrics.PerClassRecall: reference.recall_score(
                truth, prediction, labels=range(4), average=None, zero_division=np.nan
            ),
        }
    for metric, value in expected.items():
        np.testing.assert_allclose(score(metric, truth, prediction, 4), value, atol=1e-6)


def paths(row, column):
    if row < 0 or column < 0:
        return []
    if row == column == 0:
        return [[(0, 0)]]
    before = paths(row - 1, column) + paths(row, column - 1) + paths(row - 1, column - 1)
    return [[*path, (row, column)] for path in before]


@given(pairs)
def test_auoc_is_the_integral_of_the_cheapest_of_all_paths(samples):
    counts = reference.confusion_matrix(*np.array(samples).T, labels=range(4))
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    present = counts.any(1).sum()
    spread = sum(shares[r, c] * abs(r - c) for r, c in np.ndindex(4, 4))
    beta = np.linspace(0, 1, 2001)
    costs = [
        1
        + sum(
            shares[r, c] * (beta * abs(r - c) / present - 1 / (present + spread)) for r, c in path
        )
        for path in paths(3, 3)
    ]
    assert scores.auoc(counts) == pytest.approx(np.trapezoid(np.min(costs, 0), beta), abs=1e-6)


def confusions(count, rng):
    distances = np.abs(np.subtract(*np.indices((count, count))))
    dense = rng.integers(0, 20, (count, count))
    absent = rng.random(count) < 0.5
    return {
        "dense": dense,
        "sparse": dense * (rng.random(dense.shape) < 2 / count),
        "near the diagonal": rng.poisson(9 / (1 + distances)),
        "absent classes": dense * absent[:, None] * rng.permutation(absent),
        "all paths tie": np.ones_like(dense),
        "many paths tie": 1 - distances % 2,
        "heavier further out": distances**2,
        "rival diagonals": np.triu(distances) * (distances % 3 == 1) + np.tril(distances == 2),
        "counts of every size": 10 ** rng.integers(0, 12, dense.shape),
        "perfect": np.eye(count, dtype=int),
        "reversed": np.eye(count, dtype=int)[::-1],
        "one prediction": dense * (np.arange(count) == count // 3),
        "one sample": (np.tril(distances) == count - 1).astype(int),
    }


@pytest.mark.parametrize("count", [2, 3, 5, 9, 17, 24])
def test_auoc_of_many_classes_is_what_a_search_of_every_cell_gives(count, monkeypatch):
    for name, counts in confusions(count, np.random.default_rng(count)).items():
        monkeypatch.setattr(scores, "FEW_CLASSES", count)
        expected = scores.auoc(counts)
        monkeypatch.setattr(scores, "FEW_CLASSES", 0)
        assert scores.auoc(counts) == pytest.approx(expected, abs=1e-13, nan_ok=True), name


def test_auoc_visits_each_cell_a_few_times(monkeypatch):
    visits, search = [], chains._best_at
    monkeypatch.setattr(
        chains, "_best_at", lambda cells, beta: visits.append(cells.gains) or search(cells, beta)
    )
    cases = confusions(64, np.random.default_rng(0))
    # Nearly each of its cells is a corner of UOC(β).
    del cases["heavier further out"]
    for name, counts in cases.items():
        visits.clear()
        scores.auoc(counts)
        assert 0 < sum(map(len, visits)) < 20 * np.count_nonzero(counts), name


def test_absent_classes_keep_their_distance():
    assert score(metrics.AMAE, [0, 7], [7, 0], 8) == 7
    assert score(metrics.AMAE, [0, 0, 2], [0, 1, 2], 3) == 0.25


def test_no_samples_give_nan():
    assert all(math.isnan(formula(np.zeros((3, 3)))) for formula in scores.SCORES.values())


@pytest.mark.parametrize("prediction", [[0, 3], [-1, 0], [0.5, 1.0], [0, 1, 2]])
def test_predictions_that_are_no_classes_are_refused(prediction):
    with pytest.raises(InputError, match="preds"):
        score(metrics.MAE, [0, 1], prediction, 3)


def test_work_in_a_plain_lightning_project():
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.scores = MetricCollection([metrics.AMAE(3), metrics.MAE(3)])

        def validation_step(self, batch):
            self.scores.update(*batch)
            self.log_dict(self.scores)

    samples = list(zip(torch.eye(3), [0, 0, 2], strict=True))
    trainer = Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (logged,) = trainer.validate(Plain(), torch.utils.data.DataLoader(samples, 2), verbose=False)
    assert logged == pytest.approx({"AMAE": 0.25, "MAE": 1 / 3})


def test_count_each_sample_once_across_workers(tmp_path):
    truth, prediction = torch.tensor([[0, 0, 1, 2, 2, 2, 1], [0, 2, 1, 2, 0, 2, 1]])

    def count(workers):
        metric = metrics.ConfusionMatrix(3)
        metric.update(prediction[workers.rank :: 3], truth[workers.rank :: 3])
        return metric.compute().tolist()

    three = Hardware("cpu", 3, None, 1, "32-true", False)
    assert launch(count, three, Placement(), 3, tmp_path) == [[1, 0, 1], [0, 2, 0], [1, 0, 2]]
