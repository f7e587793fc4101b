"""The report's statistics against SciPy's."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from studies import FOLDER, MadeUp, report, report_table

from fl_lightning._base.scores import auoc, auoc_of_many
from fl_lightning.report.bootstrap import Bootstrap
from fl_lightning.report.records import read_records
from fl_lightning.report.statistics import Paired, holm


@given(st.integers(2, 30), st.integers(0, 2**16))
def test_the_paired_test_is_scipys(count, seed):
    ours, theirs = np.random.default_rng(seed).normal([[0.3], [0]], size=(2, count))
    found, reference = Paired.of(ours - theirs), stats.ttest_rel(ours, theirs)
    assert found.p == pytest.approx(reference.pvalue)
    assert (found.low, found.high) == pytest.approx(tuple(reference.confidence_interval()))


@pytest.mark.parametrize("differences", [[], [0.1], [0.1, 0.1, 0.1]])
def test_differences_without_spread_prove_nothing(differences):
    assert math.isnan(Paired.of(differences).p)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_is_the_closure_of_bonferroni(p):
    """Each value is the largest Bonferroni p of any set of hypotheses that holds it."""
    subsets = [[i for i in range(len(p)) if mask >> i & 1] for mask in range(1, 2 ** len(p))]
    closed = [
        max(min(1, len(chosen) * min(p[j] for j in chosen)) for chosen in subsets if i in chosen)
        for i in range(len(p))
    ]
    *corrected, undefined = holm([*p, math.nan])
    assert corrected == pytest.approx(closed)
    assert math.isnan(undefined)


@given(st.integers(2, 8).flatmap(lambda c: arrays(int, (3, c, c), elements=st.integers(0, 40))))
def test_auoc_of_many(confusions):
    confusions[:, 0, 0] += 1
    assert auoc_of_many(confusions) == pytest.approx([*map(auoc, confusions)], abs=1e-3)


@pytest.mark.parametrize("per_patient", [1, 6])
def test_the_bootstrap_is_scipys_over_patients(per_patient):
    patients = np.arange(60) // per_patient
    ours, theirs = np.arange(60) < 12, (np.arange(60) >= 6) & (np.arange(60) < 36)
    study = MadeUp()
    for name, wrong in (("a", ours), ("b", theirs)):
        study.add({"method": name}, 0, wrong, groups=patients if per_patient > 1 else None)
    found = Bootstrap("mae", 4000).interval([tuple(read_records([FOLDER]).runs)])
    errors = [np.bincount(patients, wrong) / per_patient for wrong in (ours, theirs)]
    reference = stats.bootstrap(
        errors,
        lambda a, b, axis: (a - b).mean(axis),
        paired=True,
        method="percentile",
        random_state=0,
    ).confidence_interval
    assert found == pytest.approx(tuple(reference), abs=1.01 * per_patient / 60)
    assert (found[1] < 0) == (per_patient == 1)


def test_the_table_pairs_by_seed_and_corrects_over_its_rows():
    errors = {
        "FedAvg": [30, 10, 50, 20, 40, 5],
        "better": [24, 5, 43, 14, 35],
        "alike": [31, 8, 52, 19, 40],
        "few": [20, 1],
    }
    study = MadeUp(metrics="mae")
    for name, counts in errors.items():
        for seed, count in reversed(list(enumerate(counts))):
            study.add({"method": name}, seed, slice(count))
    report("--no_figures")
    better, alike, few = report_table("difference-1")
    reference = stats.ttest_rel(np.array(errors["alike"]) / 60, np.array(errors["FedAvg"][:5]) / 60)
    low, high = reference.confidence_interval()
    assert alike["95% over seeds"] == f"[{low:+.3f}, {high:+.3f}]"
    assert (better["Seeds"], better["Difference"]) == ("5", f"{-5.8 / 60:+.3f}")
    second_smallest = stats.ttest_rel(errors["few"], errors["FedAvg"][:2]).pvalue
    assert (few["p"], few["Holm p"]) == (f"{second_smallest:.3f}", f"{2 * second_smallest:.3f}")
    verdicts = [row["Verdict"] for row in (better, alike, few)]
    assert verdicts == ["better", "no clear difference", "too few seeds to tell"]
    assert better["95% over the test set"].startswith("[-")
