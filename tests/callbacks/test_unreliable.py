from functools import partial

import numpy as np
import pytest
import torch
from support import fit, one_weight, results, rows, sites

from fl_lightning import Client, FederatedData, InputError
from fl_lightning.callbacks import (
    CLIMB,
    CUCB,
    ClientDropout,
    LabelNoise,
    ScaledUpdates,
    TrimmedMean,
)
from fl_lightning.data import IID, Phantom
from fl_lightning.hooks import Callback
from fl_lightning.models import SmallNet

pytestmark = pytest.mark.usefixtures("without_figures")


def test_those_who_stay_share_the_weight_and_are_the_same_under_every_method():
    one_weight([[1] * size for size in range(1, 11)], ClientDropout(0.3), rounds=20)
    for row in rows():
        sizes = np.array(row["cohort"]) + 1
        assert [row[f"client/{k}/weight"] for k in row["cohort"]] == pytest.approx(
            sizes / sizes.sum()
        )
    assert 40 < sum(row["clientdropout/dropped"] for row in rows()) < 80
    one_weight([[1], [2]] * 5, CLIMB(), ClientDropout(0.3), rounds=20, run_dir="climb")
    assert [row["cohort"] for row in rows("climb")] == [row["cohort"] for row in rows()]


def test_a_round_that_everyone_misses_changes_nothing():
    assert one_weight([[1], [2]], ClientDropout(1.0), TrimmedMean(), rounds=2) == 0
    assert fit("b", callbacks=[CUCB(), ClientDropout(0.8)], clients_per_round=2)["rounds"] == 3


class Labels(Callback):
    def setup(self, setup):
        self.seen, self.validation = [], setup.validation

    def on_client_start(self, local):
        self.seen.append(torch.cat([labels for _, labels in local.train.batches()]).numpy())


@pytest.mark.parametrize(("direction", "steps"), [("either", {-1, 1}), ("up", {1}), ("down", {-1})])
def test_labels_are_off_by_one_grade_for_the_whole_run(direction, steps):
    data = sites([[0, 1, 2] * 100] * 2, batch_size=300, val_fraction=0.2)
    clean, noisy = Labels(), Labels()
    fit("clean", data=data, callbacks=[clean], rounds=1)
    fit(data=data, callbacks=[LabelNoise(0.5, direction, clients=[1]), noisy], rounds=2)
    assert np.array_equal(noisy.seen[0], clean.seen[0])
    assert np.array_equal(noisy.seen[1], noisy.seen[3])
    assert np.array_equal(noisy.validation.labels, clean.validation.labels)
    change = noisy.seen[1] - clean.seen[1]
    assert set(change) == {0, *steps}
    assert (change != 0).mean() == pytest.approx(0.5 if direction == "either" else 1 / 3, abs=0.08)
    assert f"changes {np.count_nonzero(change)} labels, of clients 1" in results()["notes"][0]


def test_scaled_updates_on_paper():
    assert one_weight([[1], [2]], ScaledUpdates(-10, clients=[1]), lr=1) == (1 - 20) / 2
    with pytest.raises(InputError, match="has the id 2"):
        one_weight([[1], [2]], ScaledUpdates(clients=[2]), run_dir="other")


@pytest.mark.slow
@pytest.mark.thorough
def test_the_trimmed_mean_survives_what_ruins_fedavg():
    def amae(name, *callbacks):
        data = FederatedData(Phantom(3, 800, 300, side=16), IID(), batch_size=16)
        model = Client(SmallNet(8), optimizer=partial(torch.optim.Adam, lr=0.005))
        return fit(name, model, data, callbacks=list(callbacks), rounds=10)["test"]["amae"]

    assert amae("trimmed", TrimmedMean(), ScaledUpdates()) < 0.45
    assert amae("fedavg", ScaledUpdates()) > 0.55
