from functools import partial

import numpy as np
import pytest
import torch
from support import checkpoint, fit, one_weight, results, rows, tiny_data

from fl_lightning import Client, InputError
from fl_lightning.callbacks import CUCB, EarlyStopping
from fl_lightning.callbacks.cucb import (
    balanced_cohort,
    estimated_mix,
    exploration_bonus,
    imbalance,
)
from fl_lightning.data import Dirichlet, Phantom
from fl_lightning.models import Binomial, CrossEntropy, OrdinalEncoding

pytestmark = pytest.mark.usefixtures("without_figures")

# Half of each client goes to validation, which so has the classes 1, 2 and 4.
CLIENTS = [[1, 1], [2, 2], [4, 4]] * 2 + [[1, 1]]


def test_the_formulas():
    mix = estimated_mix(np.array([1.0, 2, 4]))
    assert mix == pytest.approx([4 / 7, 2 / 7, 1 / 7])
    assert 1 / imbalance(mix) == pytest.approx(0.7982, abs=1e-4)
    assert exploration_bonus(0.8, 10, np.array(2)) == pytest.approx(1.0513, abs=1e-4)
    mixes = np.array([[0.9, 0.1], [0.8, 0.2], [0.1, 0.9]])
    assert balanced_cohort(mixes, [0], [0, 1, 2], 2) == [0, 2]
    assert np.isfinite(imbalance(estimated_mix(np.array([0.0, 1.0]))))


def test_the_mix_is_estimated_from_the_returned_model():
    # Client 0 returns w = 0.5, whose gradients on the three classes are 0.5, 1.5 and 3.5.
    one_weight(CLIENTS, CUCB(), val_fraction=0.5)
    inverse = np.array([0, 0.5**-2, 1.5**-2, 0, 3.5**-2, 0, 0, 0, 0])
    assert rows()[0]["client/0/estimated_mix"] == pytest.approx(inverse / inverse.sum())
    assert rows()[0]["client/0/true_mix"] == [0, 1, 0, 0, 0, 0, 0, 0, 0]
    assert "CUCB has no choice" in results()["notes"][0]


def test_everyone_is_visited_and_then_the_bandit_picks():
    run = partial(one_weight, CLIENTS, val_fraction=0.5, clients_per_round=3, lr=0.3)
    run(CUCB(), rounds=3)
    assert [len(row["cohort"]) for row in rows()] == [3, 3, 3]
    assert {client for row in rows() for client in row["cohort"]} == set(range(7))
    state = {name: value.numpy() for name, value in checkpoint()["callbacks"]["CUCB"].items()}
    assert state["visits"].sum() == 9
    first = np.argmax(state["rewards"] + 0.8 * np.sqrt(3 * np.log(4) / (2 * state["visits"])))
    run(CUCB(), rounds=4)
    assert rows()[3]["cohort"] == sorted(balanced_cohort(state["mixes"], [first], range(7), 3))


def test_patience_starts_after_the_first_visits():
    callbacks = EarlyStopping(patience=1), CUCB()
    one_weight(CLIENTS, *callbacks, val_fraction=0.5, clients_per_round=2, lr=0, rounds=9)
    assert len(rows()) == 4 + 1


@pytest.mark.slow
@pytest.mark.parametrize("head", [Binomial, CrossEntropy, OrdinalEncoding])
@pytest.mark.first_cases
def test_estimates_follow_the_true_mixes_under_every_head(head):
    source = Phantom(train_size=1500, test_size=10, side=12)
    data = tiny_data(source=source, partition=Dirichlet(0.3, num_clients=6))
    model = Client(head=head(), optimizer=partial(torch.optim.Adam, lr=0.003))
    fit(model=model, data=data, callbacks=[CUCB()], rounds=2)
    assert rows()[-1]["cucb/mix_correlation"] > 0.4


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "raise data.val_fraction"), ({"centralized": True, "val_fraction": 0.5}, "only one")],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        one_weight(CLIENTS, CUCB(), **settings)
