from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import table

from fl_lightning import InputError
from fl_lightning.data import (
    IID,
    BernoulliDirichlet,
    CappedDirichlet,
    Catalog,
    Dirichlet,
    LabelSubset,
    LongTail,
    MinorityClasses,
    Natural,
)
from fl_lightning.data.splitting import Splitting, lay_out

CSAWM_COUNTS = [708, 1191, 1274, 1811, 1750, 1024, 811, 954]
CIFAR_LABELS = np.arange(50_000) % 10


def counts(partition, labels, seed=0):
    classes = labels.max() + 1
    owners = partition.assign(labels, classes, np.random.RandomState(seed))
    held = [labels[owners == client] for client in range(partition.num_clients)]
    return np.array([np.bincount(part, minlength=classes) for part in held])


def layout(labels, partition, val_fraction=None, seed=0, splitting=None, **columns):
    catalog = Catalog(["x"] * len(labels), labels, range(max(labels) + 1), **columns)
    return lay_out(catalog, partition, splitting or Splitting(val_fraction), seed)


def test_bernoulli_dirichlet_gives_the_papers_45_tables(reference_data):
    tables = defaultdict(list)
    for row in table(reference_data / "csawm_partitions.csv"):
        key = float(row["alpha"]), float(row["p"]), float(row["decay"]), int(row["seed"])
        tables[key].append([int(row[f"n{label}"]) for label in range(8)])
    assert len(tables) == 45
    labels = np.repeat(range(8), CSAWM_COUNTS)
    for (alpha, p, decay, seed), expected in tables.items():
        assert counts(BernoulliDirichlet(alpha, p, decay), labels, seed).tolist() == expected


class Recording(np.random.RandomState):
    """Keeps what a partition drew, whichever way it then rounds that."""

    def __init__(self, seed):
        super().__init__(seed)
        self.shares, self.holders, self.holds = [], [], None

    def dirichlet(self, alpha):
        self.shares.append(super().dirichlet(alpha))
        return self.shares[-1]

    def binomial(self, *arguments, **keywords):
        self.holds = super().binomial(*arguments, **keywords)
        return self.holds

    def choice(self, *arguments, **keywords):
        self.holders.append(super().choice(*arguments, **keywords))
        return self.holders[-1]


def dealt_and_drawn(partition, sizes, seed=0):
    """Images by class and client: those that were dealt, and the shares' exact amounts."""
    labels, rng = np.repeat(range(len(sizes)), sizes), Recording(seed)
    owners = partition.assign(labels, len(sizes), rng)
    dealt, shares = np.zeros((2, len(sizes), partition.num_clients))
    np.add.at(dealt, (labels[owners >= 0], owners[owners >= 0]), 1)
    for label, drawn in enumerate(rng.shares):
        shares[label, slice(None) if rng.holds is None else rng.holds[:, label] > 0] = drawn
    for label, holders in enumerate(rng.holders):
        shares[label, holders] = 1 / len(holders)
    return dealt, shares * np.array(sizes)[:, None]


KNEE_COUNTS = [2286, 1046, 1516, 757, 173]
FEDERATIONS = [
    (5, CSAWM_COUNTS),
    (50, [2] * 100),
    (50, [20] * 100),
    (500, KNEE_COUNTS),
    (500, [100] * 5),
    (1000, [int(500 * 0.955**label) for label in range(100)]),
    (5000, [60] * 100),
    (5000, [500] * 100),
]
at_every_scale = pytest.mark.parametrize(
    ("clients", "sizes"), FEDERATIONS, ids=[f"{k}x{len(n)}x{n[0]}" for k, n in FEDERATIONS]
)


@at_every_scale
@pytest.mark.parametrize(
    "make",
    [
        partial(BernoulliDirichlet),
        partial(BernoulliDirichlet, 0.9, 0.8, 0.551),
        partial(Dirichlet, 0.5),
        partial(Dirichlet, 1000),
        partial(LabelSubset, 0.5),
        partial(LabelSubset, 1),
    ],
    ids=lambda make: f"{make.func.__name__}{make.args}",
)
def test_clients_get_the_shares_that_they_drew(make, clients, sizes):
    partition = make(num_clients=clients)
    dealt, drawn = dealt_and_drawn(partition, sizes)
    assert dealt.sum(1).tolist() == sizes
    assert not dealt[drawn == 0].any()
    assert np.abs(dealt - drawn).max() <= (2.5 if isinstance(partition, BernoulliDirichlet) else 1)
    if len(sizes) * clients > 1000:
        # Rounding that favours nobody errs independently from class to class.
        errors = dealt - drawn
        assert np.square(errors.sum(0)).sum() < 1.6 * np.square(errors).sum()


@pytest.mark.parametrize("kind", [Dirichlet, BernoulliDirichlet])
def test_no_stretch_of_the_clients_is_favoured(kind):
    dealt, drawn = dealt_and_drawn(kind(0.5, num_clients=5000), [20] * 100)
    surplus = (dealt - drawn).sum(0).reshape(50, 100).sum(1)
    # Each hundred clients drew about 40 images.
    assert np.abs(surplus).max() < 4 * 40**0.5


@at_every_scale
def test_equal_shares_are_equal_at_every_scale(clients, sizes):
    thinned = [round(0.3 * sizes[0]), *sizes[1:]]
    for partition, kept in [
        (IID(clients), sizes),
        *((MinorityClasses([0], 0.3, m, num_clients=clients), thinned) for m in (0, 0.2, 1)),
    ]:
        dealt, _ = dealt_and_drawn(partition, sizes)
        assert dealt.sum(1).tolist() == kept
        assert np.ptp(dealt.sum(0)) <= 1
        if getattr(partition, "mixed", 1) == 1:
            first_half = dealt[:, : clients // 2].sum(1)
            expected = dealt.sum(1) * first_half.sum() / dealt.sum()
            assert (np.abs(first_half - expected) < 2.5 * np.sqrt(kept)).all()


def test_natural_keeps_5000_sites_whole():
    sites = np.random.default_rng(0).integers(5000, size=20_000)
    splits = ["train"] * 19_999 + ["test"]
    dealt = layout(np.arange(20_000) % 100, Natural(), 0, splits=splits, sites=sites)
    assert (np.array(dealt.client_names, int)[dealt.owners] == sites)[:-1].all()


def test_the_remainder_goes_to_the_largest_remainders():
    dealt, drawn = dealt_and_drawn(BernoulliDirichlet(num_clients=500), KNEE_COUNTS)
    raised = dealt[4] > drawn[4]
    assert (drawn[4] % 1)[raised].min() > (drawn[4] % 1)[~raised].max()


def test_a_run_deals_the_papers_table_by_its_seed_unless_the_partition_has_one():
    labels = [*np.repeat(range(8), CSAWM_COUNTS), 0]
    splits = ["train"] * 9523 + ["test"]
    for run_seed, own_seed in ((0, None), (5, 0)):
        partition = BernoulliDirichlet(0.9, 0.8, seed=own_seed)
        owners = layout(labels, partition, seed=run_seed, splits=splits).owners
        first = np.bincount(np.array(labels)[owners == 0], minlength=8)
        assert first.tolist() == [98, 456, 285, 298, 426, 263, 90, 0]


@given(
    labels=st.lists(st.integers(0, 4), min_size=1, max_size=80).map(np.array),
    clients=st.integers(1, 12),
    alpha=st.sampled_from([1e-6, 0.001, 0.5, 100]),
    share=st.floats(0.01, 1),
    seed=st.integers(0, 1000),
)
def test_every_sample_has_one_client_decided_by_the_seed(labels, clients, alpha, share, seed):
    for partition in (
        IID(clients),
        Dirichlet(alpha, num_clients=clients),
        BernoulliDirichlet(alpha, share, 1 - share, num_clients=clients),
        CappedDirichlet(alpha, 0, num_clients=clients),
        LabelSubset(share, num_clients=clients),
        MinorityClasses([0], 1.0, share, num_clients=clients),
    ):
        first, again = (partition.assign(labels, 5, np.random.RandomState(seed)) for _ in range(2))
        assert first.tolist() == again.tolist()
        assert first.shape == labels.shape
        assert set(first) <= set(range(clients))


@pytest.mark.parametrize("seed", range(3))
def test_capped_dirichlet_shares_each_class_among_the_clients_that_have_room(seed):
    rng = Recording(seed)
    owners = CappedDirichlet(num_clients=10).assign(CIFAR_LABELS, 10, rng)
    held = np.array([np.bincount(owners[label::10], minlength=10) for label in range(10)])
    has_room = held.cumsum(0) - held < 5000
    assert not has_room.all()
    shares = np.array(rng.shares) * has_room
    assert np.abs(held - 5000 * shares / shares.sum(1, keepdims=True)).max() <= 1


def test_capped_dirichlet_deals_again_until_no_client_is_too_small():
    def smallest(**settings):
        return counts(CappedDirichlet(**settings), np.arange(100) % 3).sum(1).min()

    assert smallest(alpha=0.1, min_size=0) < 15 <= smallest(alpha=0.1, min_size=15)
    with pytest.raises(InputError, match=r"each of 5 clients 21 of the 100 .* num_clients$"):
        smallest(min_size=21)
    with pytest.raises(InputError, match="or raise alpha"):
        smallest(alpha=1e-6)


def test_label_subset_of_the_thesis():
    held = counts(LabelSubset(0.5, num_clients=50), CIFAR_LABELS)
    assert set(held.ravel()) == {0, 200}
    assert (held > 0).sum(0).tolist() == [25] * 10


@pytest.mark.parametrize(("mixed", "fewest", "most"), [(1.0, 8, 10), (0.0, 1, 2)])
def test_minority_classes_thins_out_and_deals_equal_shards(mixed, fewest, most):
    held = counts(MinorityClasses([0, 1, 2], 0.1, mixed, num_clients=100), CIFAR_LABELS)
    assert held.sum(0).tolist() == [500] * 3 + [5000] * 7
    assert set(held.sum(1)) == {365}
    assert fewest <= (held > 0).sum(1).min() <= (held > 0).sum(1).max() <= most


@pytest.mark.parametrize(
    ("sizes", "ratio", "kept"),
    [
        ([5000] * 10, 100, [5000, 2997, 1797, 1077, 646, 387, 232, 139, 83, 50]),
        ([40, 400, 90], 9, [40, 133, 10]),
        ([9, 0, 3, 3], 1000, [9, 0, 1, 1]),
        ([7], 10, [7]),
    ],
)
def test_long_tail_keeps_a_falling_share_of_each_class(sizes, ratio, kept):
    labels = np.repeat(range(len(sizes)), sizes)
    assert counts(LongTail(ratio, num_clients=7), labels).sum(0).tolist() == kept


def test_long_tail_is_seeded_and_deals_by_alpha():
    def owners(partition, seed=0):
        return partition.assign(CIFAR_LABELS, 10, np.random.RandomState(seed))

    assert (owners(LongTail(1, 0.3)) == owners(Dirichlet(0.3))).all()
    assert (owners(LongTail()) == owners(LongTail())).all()
    assert ((owners(LongTail()) < 0) != (owners(LongTail(), seed=1) < 0)).any()
    even, skewed = (counts(LongTail(10, alpha), CIFAR_LABELS) for alpha in (1000, 0.01))
    assert (even.max(0) / even.sum(0)).mean() < 0.25 < 0.8 < (skewed.max(0) / skewed.sum(0)).mean()


@pytest.mark.parametrize("given", ["train", "val"])
def test_long_tail_drops_whole_patients_and_spares_the_test_images_alone(given):
    patients = np.repeat(range(300), 2)
    labels = patients % 3
    splits = np.repeat(["train", given, "test"], 200)
    columns = {"groups": [f"p{one}" for one in patients], "splits": splits.tolist()}
    dealt = layout(labels, LongTail(9, num_clients=3), **columns)
    assert (dealt.owners[::2] == dealt.owners[1::2]).all()
    assert (dealt.splits[::2] == dealt.splits[1::2]).all()
    assert np.bincount(labels[dealt.owners >= 0]).tolist() == [134, 44, 14]
    assert ((dealt.splits == "test") == (splits == "test")).all()
    validated = np.bincount(labels[(dealt.splits == "val") & (dealt.owners >= 0)], minlength=3)
    assert validated[0] > 3 * validated[2]
    assert dealt.notes == ["The partition leaves out 208 of the images. The test set stays whole"]
    assert layout(labels, LongTail(1), **columns).notes == []


@pytest.mark.parametrize(
    "settings", [{"ratio": 0.01}, {"ratio": np.inf}, {"ratio": np.nan}, {"alpha": 0}]
)
def test_long_tail_refuses(settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))} must be"):
        LongTail(**settings)


def test_dirichlet_skew_follows_alpha():
    def largest_share(alpha):
        return counts(Dirichlet(alpha, num_clients=10), CIFAR_LABELS).max(0).mean() / 5000

    assert largest_share(1000) < 0.12 < largest_share(0.5) < 0.6 < largest_share(0.001)


def test_tiny_alpha_with_more_clients_than_it_can_fill():
    assert (
        counts(Dirichlet(0.001, num_clients=200), np.arange(300) % 3).sum(0).tolist() == [100] * 3
    )


def test_the_largest_alpha_deals_evenly():
    assert (counts(Dirichlet(1e308, num_clients=4), np.arange(24) % 3) == 2).all()


def test_validation_is_a_stratified_share_of_each_client():
    labels = np.repeat([0, 1, 2], [600, 300, 100])
    dealt = layout(labels, Dirichlet(5, num_clients=4), val_fraction=0.25)
    assert np.bincount(labels[dealt.splits == "test"]).tolist() == [120, 60, 20]
    assert "stratified 20%" in dealt.notes[0]
    for client in range(4):
        own = dealt.owners == client
        held_out = np.bincount(labels[own & (dealt.splits == "val")], minlength=3)
        assert np.abs(held_out - np.bincount(labels[own]) / 4).max() < 1.5


def test_the_test_split_does_not_move_with_the_runs_seed():
    one, other = (layout(np.arange(100) % 3, IID(), seed=seed) for seed in (0, 1))
    assert ((one.splits == "test") == (other.splits == "test")).all()
    assert (one.owners != other.owners).any()


def test_a_given_validation_split_holds_unless_a_fraction_is_set():
    splits = ["train"] * 36 + ["val"] * 4 + ["test"] * 5
    assert layout(np.arange(45) % 2, IID(2), splits=splits).splits.tolist() == splits
    redrawn = layout(np.arange(45) % 2, IID(2), val_fraction=0.5, splits=splits)
    assert (redrawn.splits == "val").sum() == 20


@pytest.mark.parametrize("seed", range(8))
def test_a_class_with_one_sample_is_trained_on(seed):
    assert layout([0, 1] * 10 + [2], IID(2), val_fraction=0.5, seed=seed).splits[-1] == "train"


@given(st.lists(st.integers(0, 30), min_size=30, max_size=120), st.integers(0, 99))
def test_groups_stay_in_one_client_and_one_split(more, seed):
    groups = [*range(31), *more]
    dealt = layout(np.arange(len(groups)) % 3, Dirichlet(num_clients=3), seed=seed, groups=groups)
    assert len(set(zip(groups, dealt.owners, dealt.splits, strict=True))) == 31


PATIENTS = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3)), min_size=24, max_size=60)
PARTITIONS = [IID(3), Dirichlet(0.1), BernoulliDirichlet(1, 0.5), LabelSubset(), Natural()]


def hospital(patients):
    """Each patient has a grade and a number of images, and is at one of three sites."""
    groups = [number for number, (_, count) in enumerate(patients) for _ in range(count)]
    labels = [1, *(patients[group][0] for group in groups[1:])]
    return labels, {"groups": groups, "sites": [group % 3 for group in groups]}


@given(PATIENTS, st.sampled_from(PARTITIONS), st.integers(2, 5), st.integers(0, 99))
def test_folds_test_each_patient_once_and_train_on_all_others(patients, partition, folds, seed):
    labels, columns = hospital(patients)
    tested = []
    for fold in range(folds):
        splitting = Splitting(folds=folds, fold=fold)
        dealt = layout(labels, partition, seed=seed + fold, splitting=splitting, **columns)
        places = set(zip(columns["groups"], dealt.owners, dealt.splits, strict=True))
        assert len(places) == len(patients)
        assert ((dealt.owners == -1) == (dealt.splits == "test")).all()
        tested.append([group for group, _, split in places if split == "test"])
    assert sorted(group for fold in tested for group in fold) == list(range(len(patients)))
    assert np.ptp([len(fold) for fold in tested]) <= 1


@given(PATIENTS, st.sampled_from(PARTITIONS), st.integers(0, 2))
def test_a_held_out_site_is_the_whole_test_set(patients, partition, site):
    labels, columns = hospital(patients)
    dealt = layout(labels, partition, splitting=Splitting(held_out_site=site), **columns)
    away = np.array(columns["sites"]) == site
    assert ((dealt.splits == "test") == away).all()
    assert ((dealt.owners == -1) == away).all()


@given(PATIENTS)
def test_a_drawn_test_split_has_images_of_every_site(patients):
    labels, columns = hospital(patients)
    dealt = layout(labels, Natural(), **columns)
    assert set(np.array(columns["sites"])[dealt.splits == "test"]) == {0, 1, 2}


@pytest.mark.parametrize("splitting", [Splitting(folds=2), Splitting(held_out_site="B")])
def test_the_sources_own_test_images_are_never_trained_on(splitting):
    splits = ["train"] * 8 + ["test"] * 2
    dealt = layout([0, 1] * 5, Natural(), splitting=splitting, splits=splits, sites="aaaabbbbaa")
    assert (dealt.splits[8:].tolist(), dealt.owners[8:].tolist()) == (["", ""], [-1, -1])
    assert any(note.startswith("2 of the source's own test images") for note in dealt.notes)


def test_a_group_in_two_splits_or_clients_is_kept_in_one():
    columns = {"groups": "abbcda", "sites": "xxyyyx", "splits": ["train"] * 5 + ["test"]}
    dealt = layout([0, 1] * 3, Natural(), 0, **columns)
    assert dealt.problems == [
        "0: the group 'a' is in two splits: train here, and test in 5",
        "2: the group 'b' is in two clients: y here, and x in 1",
    ]
    assert dealt.splits.tolist() == ["", "train", "", "train", "train", "test"]
    assert dealt.owners.tolist() == [-1, 0, -1, 1, 1, -1]


def test_natural_clients_are_in_numeric_order():
    splits = ["train"] * 3 + ["test"]
    dealt = layout([0, 1, 0, 1], Natural(), splits=splits, sites=["10", "2", "Oslo", "Rome"])
    assert dealt.client_names == ["2", "10", "Oslo"]
    assert dealt.owners.tolist() == [1, 0, 2, -1]


@pytest.mark.parametrize(
    ("partition", "columns", "message"),
    [
        (IID(4), {}, "num_clients is 4, but there are only 3 images"),
        (Natural(), {}, "needs data.source.client_column"),
        (MinorityClasses([2], num_clients=2), {}, "ranks from 0 to 1"),
        (IID(2), {"splitting": Splitting(held_out_site="x")}, "needs data.source.client_column"),
        (IID(2), {"splitting": Splitting(held_out_site="z"), "sites": "xxyy"}, "not one of x, y"),
        (IID(2), {"splitting": Splitting(held_out_site="x"), "sites": "xxxx"}, "the only site"),
        (IID(2), {"splitting": Splitting(folds=4)}, "folds is 4, with only 3"),
    ],
)
def test_impossible_partitions_are_refused(partition, columns, message):
    with pytest.raises(InputError, match=message):
        layout([0, 1, 0, 1], partition, splits=["train"] * 3 + ["test"], **columns)
