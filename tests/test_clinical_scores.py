import math

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from fl_lightning._base.calibration import Calibration, softmax
from fl_lightning._base.clinical import Cases
from fl_lightning._base.resampling import estimates, interval, resampled
from fl_lightning._base.scores import SCORES
from fl_lightning.evaluation.calibrating import calibrate
from fl_lightning.evaluation.clinical import clinical_scores
from fl_lightning.evaluation.scoring import mean_on_the_same_images

CLASSES = ["none", "mild", "moderate", "severe"]
FITTED = Calibration(0.7, [0.2, 0.0, -0.1, 0.3], [0.71, 0.45, 0.22])
BOTH_WAYS = pytest.mark.parametrize(
    "score", [clinical_scores, lambda cases: estimates(cases, cases.names())], ids=["whole", "part"]
)


def made_up(count=200, grades=4, seed=0, decimals=7):
    rng = np.random.default_rng(seed)
    labels = rng.integers(grades, size=count)
    logits = rng.normal(size=(count, 4)) - np.abs(labels[:, None] - np.arange(4))
    probabilities = softmax(logits.round(decimals)).astype(np.float32)
    return Cases(labels, probabilities.argmax(1), probabilities, CLASSES, True, FITTED)


def calibration_error(probabilities, labels):
    confidence, right = probabilities.max(1), probabilities.argmax(1) == labels
    bins = {"x": confidence, "statistic": "sum", "bins": np.linspace(0, 1, 16)}
    return np.abs(stats.binned_statistic(values=right - confidence, **bins)[0]).sum() / len(labels)


def by_the_libraries(cases):
    labels, predictions, p = cases.labels, cases.predictions, cases.probabilities.astype(float)
    present = np.unique(labels)
    scores = {
        "auroc": np.mean([sk.roc_auc_score(labels == c, p[:, c]) for c in present]),
        "average_precision": np.mean(
            [sk.average_precision_score(labels == c, p[:, c]) for c in present]
        ),
        "f1": sk.f1_score(labels, predictions, average="macro", zero_division=0),
        "precision": sk.precision_score(labels, predictions, average="macro", zero_division=0),
        "mcc": sk.matthews_corrcoef(labels, predictions),
        "accuracy_within_one": np.mean(np.abs(labels - predictions) <= 1),
    }
    scaled = p ** (1 / FITTED.temperature) * np.exp(FITTED.biases)
    for prefix, q in (("", p), ("calibrated_", scaled / scaled.sum(1, keepdims=True))):
        briers = [sk.brier_score_loss(labels >= k, q[:, k:].sum(1).clip(0, 1)) for k in (1, 2, 3)]
        scores |= {f"{prefix}rps": np.mean(briers), f"{prefix}ece": calibration_error(q, labels)}
    for k in present[1:]:
        positive, tail = labels >= k, p[:, k:].sum(1)
        referred = tail >= FITTED.cutoffs[k - 1]
        found = {
            "auroc": sk.roc_auc_score(positive, tail),
            "average_precision": sk.average_precision_score(positive, tail),
            "sensitivity": sk.recall_score(positive, referred),
            "specificity": sk.recall_score(~positive, ~referred),
            "ppv": sk.precision_score(positive, referred),
            "npv": sk.precision_score(~positive, ~referred),
        }
        scores |= {f"{name}_ge_{CLASSES[k]}": value for name, value in found.items()}
    return scores


@BOTH_WAYS
@pytest.mark.parametrize(
    "cases", [made_up(), made_up(decimals=0), made_up(grades=3)], ids=["plain", "ties", "absent"]
)
def test_each_score_is_that_of_scikit_learn_or_scipy(score, cases):
    expected, found = by_the_libraries(cases), score(cases)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert all(name.endswith("_ge_severe") for name in found.keys() - expected.keys())


@BOTH_WAYS
def test_the_order_of_the_images_changes_no_bit(score):
    cases, rng = made_up(decimals=0), np.random.default_rng(0)
    for _ in range(10):
        assert score(cases.subset(rng.permutation(200))) == score(cases)


@BOTH_WAYS
def test_what_a_site_without_positive_cases_leaves_undefined(score):
    probabilities = np.float32([[0.9, 0.1, 0, 0], [0.8, 0.1, 0.1, 0]])
    scores = score(Cases(np.zeros(2, int), np.zeros(2, int), probabilities, CLASSES, True, FITTED))
    undefined = {name.removesuffix("_ge_mild") for name in scores if math.isnan(scores[name])}
    assert {"auroc", "mcc", "average_precision", "sensitivity", "ppv"} <= undefined
    assert math.isnan(scores["average_precision"])
    assert scores["specificity_ge_mild"] == scores["npv_ge_mild"] == scores["f1"] == 1


@BOTH_WAYS
def test_a_diverged_model_has_only_the_scores_of_its_decisions(score):
    cases = made_up()
    cases.probabilities[:] = np.nan
    assert calibrate(cases.probabilities, cases.labels, True, None) is None
    defined = {name for name, value in score(cases).items() if not math.isnan(value)}
    assert defined == {"f1", "precision", "mcc", "accuracy_within_one"}


def test_a_resample_is_the_score_of_whole_patients_drawn_again():
    cases, patients = made_up(60), np.arange(60) // 3
    names = [*SCORES, *cases.names()]
    draws = resampled(cases, patients, names, 2)
    chosen = np.random.default_rng(0).integers(20, size=20)
    rows = (3 * chosen[:, None] + np.arange(3)).ravel()
    first = {name: draws[name][0] for name in names}
    assert first == pytest.approx(estimates(cases.subset(rows), names), abs=1e-3)


def test_an_interval_is_scipys_and_repeated_images_do_not_narrow_it():
    cases = made_up(150)
    right = (cases.labels == cases.predictions,)
    expected = stats.bootstrap(right, np.mean, method="percentile", random_state=0)
    rows = np.arange(150).repeat(4)
    found = interval(resampled(cases.subset(rows), rows, ["accuracy"], 2000)["accuracy"])
    assert found == pytest.approx(expected.confidence_interval, abs=0.008)


def test_calibration_undoes_a_known_distortion():
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, 3))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    fitted = calibrate(softmax((logits - [0.5, 0, -0.5]) / 3), labels, False, None)
    assert fitted.temperature == pytest.approx(1 / 3, abs=0.01)
    assert fitted.biases == pytest.approx([0.5, 0, -0.5], abs=0.05)
    assert fitted.cutoffs == []


def test_a_few_right_predictions_do_not_make_a_model_certain():
    probabilities = np.array([[0.6, 0.4, 0.0], [0.3, 0.7, 0.0]])
    fitted = calibrate(probabilities, np.array([0, 1]), True, None)
    assert 0.6 < fitted.applied(probabilities)[0, 0] < 0.8
    assert fitted.cutoffs == [pytest.approx(0.55), None]


@pytest.mark.parametrize("target", [None, 0.9, 1.0])
def test_the_operating_point_is_one_of_scikit_learns_roc_curve(target):
    cases = made_up(decimals=0)
    positive, tail = cases.labels >= 2, cases.probabilities[:, 2:].astype(float).sum(1)
    false, found, _ = sk.roc_curve(positive, tail, drop_intermediate=False)
    point = np.argmax(found >= target if target else found - false)
    referred = calibrate(cases.probabilities, cases.labels, True, target).referrals(
        cases.probabilities
    )[2]
    assert (referred[positive].mean(), referred[~positive].mean()) == (found[point], false[point])


def test_a_mean_over_models_leaves_out_none_that_lacks_a_cutoff():
    models = [{"sensitivity_ge_1": one, "kendall_tau_b": one} for one in (0.9, math.nan)]
    means = mean_on_the_same_images(models)
    assert math.isnan(means["sensitivity_ge_1"])
    assert means["kendall_tau_b"] == 0.9
