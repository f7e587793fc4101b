"""The order in which methods are listed changes nothing."""

from itertools import combinations

import pytest
from method_cases import METHODS
from support import assert_same_run, fit, one_weight, rows, tiny_data

from fl_lightning import FederatedTrainer, InputError, callbacks
from fl_lightning._base.formats import FIRST_REVISION, REVISION
from fl_lightning.callbacks import (
    CLIMB,
    FedAvg,
    FedProx,
    FedSAM,
    LabelNoise,
    OrdinalPrior,
    ScaledUpdates,
    TrimmedMean,
)
from fl_lightning.data import Phantom
from fl_lightning.experiment.methods import in_running_order
from fl_lightning.federation.compatibility import check_compatible
from fl_lightning.hooks import Callback

pytestmark = pytest.mark.usefixtures("without_figures")

CLIENTS = [[8], [3, 4, 5]]
AT_ONCE = {
    "FedALA": {"max_passes": 2},
    "FedSoup": {"start": 1},
    "LabelNoise": {"share": 1.0},
    "ScaledUpdates": {"factor": 0.7, "share": 0.5},
}
# Each of these pairs gives other weights or logs if its two methods change places.
INTERACTING = [
    "FedProx+FedSAM",
    "FedProx+FedSoup",
    "FedProx+ScaledUpdates",
    "MOON+FedSoup",
    "CUCB+FedSoup",
    "FedSoup+ScaledUpdates",
    "CLIMB+ClientDropout",
    "FedALA+OrdinalPrior",
    "CLIMB+OrdinalPrior",
    "TrimmedMean+OrdinalPrior",
    "LabelNoise+OrdinalPrior",
    "ClientDropout+OrdinalPrior",
    "FedSoup+OrdinalPrior",
    "ScaledUpdates+OrdinalPrior",
]


def made(pair):
    return [getattr(callbacks, n)(**METHODS[n][0] | AT_ONCE.get(n, {})) for n in pair.split("+")]


@pytest.mark.parametrize("pair", INTERACTING)
@pytest.mark.first_cases(count=4)
def test_two_methods_give_one_run_in_either_order(pair):
    data = tiny_data(source=Phantom(train_size=60, test_size=10, side=12), augmentation=None)
    for folder, step in (("listed", 1), ("reversed", -1)):
        fit(folder, data=data, callbacks=made(pair)[::step], rounds=3)
    assert_same_run("listed", "reversed")


def test_shipped_methods_that_combine_have_places_of_their_own():
    methods = [getattr(callbacks, name)() for name in callbacks.__all__]
    assert None not in [method.run_order for method in methods]
    for pair in combinations(methods, 2):
        if pair[0].run_order == pair[1].run_order:
            with pytest.raises(InputError, match="cannot be combined"):
                check_compatible(pair)
    assert isinstance(in_running_order(methods, REVISION)[0], FedAvg)


@pytest.mark.parametrize("uniform", [lambda: CLIMB(lr=0), lambda: TrimmedMean(0)])
def test_weights_are_replaced_before_they_are_scaled(uniform):
    fit("plain", callbacks=[FedAvg("uniform"), OrdinalPrior()], rounds=1)
    fit("run", callbacks=[OrdinalPrior(), uniform()], rounds=1)
    weights = [[rows(run)[0][f"client/{k}/weight"] for k in range(4)] for run in ("plain", "run")]
    assert weights[0] == weights[1] != [0.25] * 4


def test_a_users_method_never_sees_the_labels_before_their_noise():
    class Census(Callback):
        def setup(self, setup):
            self.labels = setup.clients[0].train.labels.tolist()

    one_weight(CLIENTS, census := Census(), LabelNoise(1, "down", share=1))
    assert census.labels == [7]


@pytest.mark.parametrize("step", [1, -1])
def test_a_users_method_with_a_number_has_its_place_among_the_shipped(step):
    class Defence(Callback):
        run_order = 5

        def on_client_end(self, local):
            local.update["head.w"].clamp_(max=1)

    assert one_weight(CLIENTS, *[ScaledUpdates(9, share=1), Defence()][::step]) == 1


def test_a_method_without_a_number_follows_those_listed_before_it():
    early, sam, late, prox = Double(), FedSAM(), AddOne(), FedProx()
    assert in_running_order([early, sam, late, prox], REVISION) == [early, prox, sam, late]


class Double(Callback):
    def server_step(self, round, parameters, update):
        return {"head.w": 2 * update["head.w"]}


class AddOne(Callback):
    def __init__(self, run_order: float | None = None):
        self.run_order = run_order

    def server_step(self, round, parameters, update):
        return {"head.w": update["head.w"] + 1}


@pytest.mark.parametrize(
    ("place", "listed_first", "listed_last"), [(-1, 7, 7), (0, 7, 6), (None, 7, 6)]
)
def test_users_methods_run_by_their_numbers_or_else_as_listed(place, listed_first, listed_last):
    assert one_weight(CLIENTS, AddOne(place), Double(), run_dir="first") == listed_first
    assert one_weight(CLIENTS, Double(), AddOne(place), run_dir="last") == listed_last


@pytest.mark.parametrize("place", ["first", float("nan")])
def test_a_place_that_is_no_number_is_refused(place):
    with pytest.raises(InputError, match=r"AddOne\.run_order must be a number"):
        one_weight(CLIENTS, AddOne(place))


def test_the_settings_and_the_first_revision_keep_the_listed_order():
    listed = [FedAvg(), FedProx(), LabelNoise()]
    assert FederatedTrainer(callbacks=listed).callbacks == listed
    assert in_running_order(listed, FIRST_REVISION) == listed
    assert in_running_order(listed, REVISION) == [listed[0], listed[2], listed[1]]
