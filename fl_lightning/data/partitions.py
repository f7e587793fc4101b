"""Ways to deal samples to clients: always disjoint, seeded, and complete unless they say not."""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from fl_lightning._base.configurable import Configurable
from fl_lightning.data import first_release
from fl_lightning.errors import InputError, require, require_at_least, require_share

NOBODY = -1
# The most samples by which five rounded shares can miss their total.
ROUNDING_SLACK = 2
MOST_DEALINGS = 1000


class Partition(Configurable, ABC):
    """Deals samples to clients.

    To write your own, subclass it and implement `assign`. That gets the N labels as ranks from 0,
    in an array of shape (N,), and returns each sample's client in one of the same shape. The test
    images have been set aside before. Where the source has groups, such as patients, a sample is a
    whole group, under its highest grade.

    Args:
        num_clients: The number of clients.
        seed: By default the run's.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import Partition
        >>> class ByGrade(Partition):
        ...     def assign(self, labels, num_classes, rng):
        ...         return labels * self.num_clients // num_classes
        >>> ByGrade(num_clients=2).assign(np.array([0, 1, 2, 3]), 4, np.random.RandomState(0))
        array([0, 0, 1, 1])
    """

    def __init__(self, num_clients: int = 5, seed: int | None = None) -> None:
        require_at_least(1, num_clients=num_clients)
        require(seed is None or 0 <= seed < 2**32, f"seed must be from 0 to 2**32 - 1, not {seed}")
        self.num_clients = num_clients
        self.seed = seed

    @abstractmethod
    def assign(self, labels: NDArray, num_classes: int, rng: RandomState) -> NDArray:
        """Each sample's client, from 0, or -1 to leave it out. Draw from `rng` alone."""


class Natural(Configurable):
    """One client for each value in the source's own client column.

    Use it where the data comes from real sites, such as hospitals. Nothing is drawn at random, and
    the clients take the sites' names. The source must fill `Catalog.sites`, as `ImageTable` and
    `CSAWM` do when they are given `client_column`, and `Datasets` with a Dataset for each site.

    Examples:
        >>> from fl_lightning import FederatedData
        >>> from fl_lightning.data import ImageTable, Natural
        >>> data = FederatedData(ImageTable("labels.csv", client_column="hospital"), Natural())
    """


class IID(Partition):
    """Equal shares, drawn at random.

    The samples are shuffled and dealt in turn, so the clients' sizes differ by one at most, and
    their mixes of classes only by chance. IID stands for independent and identically distributed.

    Args:
        num_clients: The number of clients.
        seed: By default the run's.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import IID
        >>> labels = np.repeat([0, 1, 2], 100)
        >>> partition = IID(num_clients=3)
        >>> owners = partition.assign(labels, 3, np.random.RandomState(0))
        >>> for client in range(partition.num_clients):  # Its images of each class.
        ...     print(np.bincount(labels[owners == client], minlength=3).tolist())
        [34, 28, 38]
        [31, 33, 36]
        [35, 39, 26]
    """

    def assign(self, labels: NDArray, num_classes: int, rng: RandomState) -> NDArray:
        return rng.permutation(len(labels)) % self.num_clients


class Dirichlet(Partition):
    """Each class is divided among all clients by one draw from Dirichlet(α).

    For each class c with `n_c` samples, and K clients:

        (q_1, …, q_K) ~ Dirichlet(α, …, α)
        client k gets about q_k · n_c samples of c

    So clients differ both in size and in their mix of classes. A large α gives nearly equal shares,
    and an α near 0 gives each class to one client.

    The running sums of the shares are rounded. Where the draw moves a share by less than a sample,
    that favours the same clients in class after class. If such classes leave a client more than two
    samples from what it drew, they are rounded by largest remainders instead.

    Args:
        alpha: The smaller, the more unequal the shares.
        num_clients: The number of clients.
        seed: By default the run's.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import Dirichlet
        >>> labels = np.repeat([0, 1, 2], 100)
        >>> partition = Dirichlet(alpha=0.5, num_clients=3)
        >>> owners = partition.assign(labels, 3, np.random.RandomState(0))
        >>> for client in range(partition.num_clients):  # Its images of each class.
        ...     print(np.bincount(labels[owners == client], minlength=3).tolist())
        [2, 38, 73]
        [35, 14, 22]
        [63, 48, 5]
    """

    def __init__(
        self, alpha: float = 0.5, *, num_clients: int = 5, seed: int | None = None
    ) -> None:
        super().__init__(num_clients, seed)
        self.alpha = _checked_alpha(alpha)

    def assign(self, labels: NDArray, num_classes: int, rng: RandomState) -> NDArray:
        members, shares = [], []
        for label in range(num_classes):
            members.append(rng.permutation(np.flatnonzero(labels == label)))
            shares.append(_dirichlet(self.alpha, self.num_clients, rng))
        sizes = np.array([len(own) for own in members])
        drawn = np.array(shares) * sizes[:, None]
        counts = np.diff(np.round(np.cumsum(shares, axis=1) * sizes[:, None]), prepend=0)
        count = self.num_clients
        share_deviation = math.sqrt((count - 1) / (count * self.alpha + 1)) / count
        small = np.flatnonzero(sizes * share_deviation < 1)
        favour = np.abs((counts - drawn)[small].sum(0)).max()
        if favour > ROUNDING_SLACK and not first_release.applies():
            counts[small] = [_by_largest_remainders(drawn[label], sizes[label]) for label in small]
        owners = np.empty(len(labels), dtype=np.int64)
        for own, row in zip(members, counts, strict=True):
            owners[own] = np.repeat(np.arange(count), row.astype(np.int64))
        return owners


class CappedDirichlet(Partition):
    """As `Dirichlet`, but a client that holds its even share of all samples gets no further class.

    For each class c in turn, with `n_c` of all N samples, and K clients:

        (q_1, …, q_K) ~ Dirichlet(α, …, α)
        q_k ← 0 if client k holds N / K samples or more, and the others are scaled up to a sum of 1
        client k gets about q_k · n_c samples of c

    So the clients' sizes are nearer to each other than under `Dirichlet`, and the last classes go
    to fewer clients than the first. If a client ends with fewer than `min_size` samples, all are
    dealt again. After 1,000 tries the partition is refused.

    Source: NIID-Bench (Li et al., 2022). The draws come in its order, and the running sums of the
    shares are rounded down, as there. That gives the first client half a sample too few of each
    class on average, and the last one half a sample too many.

    Args:
        alpha: The smaller, the more unequal the shares.
        min_size: The fewest samples that a client may have.
        num_clients: The number of clients.
        seed: By default the run's.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import CappedDirichlet
        >>> labels = np.repeat([0, 1, 2], 100)
        >>> partition = CappedDirichlet(alpha=0.5, num_clients=3)
        >>> owners = partition.assign(labels, 3, np.random.RandomState(0))
        >>> for client in range(partition.num_clients):  # Its images of each class.
        ...     print(np.bincount(labels[owners == client], minlength=3).tolist())
        [1, 38, 76]
        [36, 14, 24]
        [63, 48, 0]
    """

    def __init__(
        self,
        alpha: float = 0.5,
        min_size: int = 10,
        *,
        num_clients: int = 5,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_clients, seed)
        require_at_least(0, min_size=min_size)
        self.alpha = _checked_alpha(alpha)
        self.min_size = min_size

    def assign(self, labels: NDArray, num_classes: int, rng: RandomState) -> NDArray:
        classes = [np.flatnonzero(labels == label) for label in range(num_classes)]
        is_possible = self.min_size * self.num_clients <= len(labels)
        for _ in range(MOST_DEALINGS if is_possible else 0):
            owners = self._dealt(classes, len(labels), rng)
            if np.bincount(owners, minlength=self.num_clients).min() >= self.min_size:
                return owners
        raise InputError(
            f"CappedDirichlet finds no way to give each of {self.num_clients} clients "
            f"{self.min_size} of the {len(labels)} samples: lower data.partition.min_size or "
            "num_clients" + ", or raise alpha" * is_possible
        )

    def _dealt(self, classes: list[NDArray], total: int, rng: RandomState) -> NDArray:
        owners, held = np.empty(total, dtype=np.int64), np.zeros(self.num_clients)
        for members in filter(len, classes):
            shuffled, has_room = rng.permutation(members), held < total / self.num_clients
            shares = _dirichlet(self.alpha, self.num_clients, rng) * has_room
            # At a tiny α, the full clients may have drawn everything.
            if not shares.any():
                shares[has_room] = _dirichlet(self.alpha, has_room.sum(), rng)
            ends = np.floor(np.cumsum(shares / shares.sum())[:-1] * len(members))
            owners[shuffled] = np.searchsorted(ends, np.arange(len(members)), side="right")
            held += np.bincount(owners[members], minlength=self.num_clients)
        return owners


class BernoulliDirichlet(Partition):
    """A client holds class c with probability p·(1 − decay·c/C), and a Dirichlet(α) share of it.

    For each class c from 0 to C − 1, with `n_c` samples:

        client k holds c with probability p · (1 − decay · c / C)
        q ~ Dirichlet(α, …, α), over the clients that hold c
        client k gets round(q_k · n_c) samples of c

    The last holder makes up what rounding leaves, if that is two samples at most, as it always is
    among five. Otherwise the class is rounded by largest remainders. So are all classes, if their
    small remainders lean to one side by more than three standard deviations.

    A class that nobody holds goes to one client at random. The draws come in the order that
    reproduces the partitions of Corbetta et al., "Understanding the Impact of Client Heterogeneity
    on Ordinal Classification in Federated Medical Image Analysis" (MIDL 2025).

    Args:
        alpha: The smaller, the more unequal the shares.
        p: The smaller, the more classes a client lacks.
        decay: How much more often the higher grades are lacking.
        num_clients: The number of clients.
        seed: By default the run's.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import BernoulliDirichlet
        >>> labels = np.repeat([0, 1, 2], 100)
        >>> partition = BernoulliDirichlet(alpha=2, p=0.7, num_clients=3)
        >>> owners = partition.assign(labels, 3, np.random.RandomState(0))
        >>> for client in range(partition.num_clients):  # Its images of each class.
        ...     print(np.bincount(labels[owners == client], minlength=3).tolist())
        [30, 0, 16]
        [39, 100, 84]
        [31, 0, 0]
    """

    def __init__(
        self,
        alpha: float = 10.0,
        p: float = 0.99,
        decay: float = 0.0,
        *,
        num_clients: int = 5,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_clients, seed)
        require_share(p=p, decay=decay)
        self.alpha = _checked_alpha(alpha)
        self.p = p
        self.decay = decay

    def assign(self, labels: NDArray, num_classes: int, rng: RandomState) -> NDArray:
        chances = self.p * (1 - self.decay * np.arange(num_classes) / num_classes)
        holds = rng.binomial(1, chances, size=(self.num_clients, num_classes))
        for label in np.flatnonzero(holds.sum(0) == 0).tolist():
            holds[rng.randint(self.num_clients), label] = 1
        draws = []
        for label, column in enumerate(holds.T):
            members = rng.permutation(np.flatnonzero(labels == label))
            holders = np.flatnonzero(column)
            amounts = _dirichlet(self.alpha, len(holders), rng) * len(members)
            draws.append((members, holders, amounts))
        left = np.array([len(members) - np.round(amounts).sum() for members, _, amounts in draws])
        owners = np.empty(len(labels), dtype=np.int64)
        for (members, holders, amounts), unfair in zip(draws, _unfair(left), strict=True):
            counts = _by_largest_remainders(amounts, len(members)) if unfair else np.round(amounts)
            # The last holder takes the remainder; an excess comes off the holders before it.
            ends = np.append(counts.cumsum()[:-1], len(members))
            owners[members] = holders[np.searchsorted(ends, np.arange(len(members)), side="right")]
        return owners


class LabelSubset(Partition):
    """Each class is split evenly among a random fraction of the clients.

    Of K clients, `max(1, round(fraction · K))` are drawn anew for each class, with halves rounded
    up. The others get none of that class. This is the label imbalance of Durán
    González, "A Comparative Analysis of Algorithms to Address the Imbalanced Dataset Problem in
    Federated Learning" (master's thesis, 2025).

    Args:
        fraction: The share of the clients that hold each class; one client at least.
        num_clients: The number of clients.
        seed: By default the run's.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import LabelSubset
        >>> labels = np.repeat([0, 1, 2], 100)
        >>> partition = LabelSubset(fraction=0.5, num_clients=4)
        >>> owners = partition.assign(labels, 3, np.random.RandomState(0))
        >>> for client in range(partition.num_clients):  # Its images of each class.
        ...     print(np.bincount(labels[owners == client], minlength=3).tolist())
        [0, 0, 50]
        [50, 0, 0]
        [0, 50, 50]
        [50, 50, 0]
    """

    def __init__(
        self, fraction: float = 0.5, *, num_clients: int = 5, seed: int | None = None
    ) -> None:
        super().__init__(num_clients, seed)
        require(0 < fraction <= 1, f"fraction must be above 0 and at most 1, not {fraction}")
        self.fraction = fraction

    def assign(self, labels: NDArray, num_classes: int, rng: RandomState) -> NDArray:
        count = max(1, math.floor(self.fraction * self.num_clients + 0.5))
        owners = np.empty(len(labels), dtype=np.int64)
        for label in range(num_classes):
            members = rng.permutation(np.flatnonzero(labels == label))
            holders = rng.choice(self.num_clients, count, replace=False)
            owners[members] = holders[np.arange(len(members)) % count]
        return owners


class MinorityClasses(Partition):
    """Thins out some classes, then deals equal shards: partly at random, partly sorted by label.

    Of a class in `classes` with n samples, `round(keep · n)` stay, and the others go unused. With
    `mixed=1`, those classes are rare at every client. With `mixed=0`, each client gets one stretch
    of the samples in the order of their labels, and so few classes. The test images are not thinned
    out.

    Args:
        classes: The classes to thin out, as ranks from 0.
        keep: The share of their samples that is kept.
        mixed: The share of all remaining samples that is dealt at random.
        num_clients: The number of clients.
        seed: By default the run's.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import MinorityClasses
        >>> labels = np.repeat([0, 1, 2], 100)
        >>> partition = MinorityClasses(classes=[0], keep=0.1, num_clients=3)
        >>> owners = partition.assign(labels, 3, np.random.RandomState(0))
        >>> for client in range(partition.num_clients):  # Its images of each class.
        ...     print(np.bincount(labels[owners == client], minlength=3).tolist())
        [4, 34, 32]
        [3, 34, 33]
        [3, 32, 35]
    """

    def __init__(
        self,
        classes: list[int] | tuple[int, ...] = (0, 1, 2),
        keep: float = 0.1,
        mixed: float = 1.0,
        *,
        num_clients: int = 5,
        seed: int | None = None,
    ) -> None:
        super().__init__(num_clients, seed)
        require_share(keep=keep, mixed=mixed)
        self.classes = classes
        self.keep = keep
        self.mixed = mixed

    def assign(self, labels: NDArray, num_classes: int, rng: RandomState) -> NDArray:
        require(
            all(0 <= label < num_classes for label in self.classes),
            f"data.partition.classes must be ranks from 0 to {num_classes - 1}, not {self.classes}",
        )
        kept = np.ones(len(labels), dtype=bool)
        for label in sorted(set(self.classes)):
            members = rng.permutation(np.flatnonzero(labels == label))
            kept[members[round(self.keep * len(members)) :]] = False
        shuffled = rng.permutation(np.flatnonzero(kept))
        at_random, rest = np.split(shuffled, [round(self.mixed * len(shuffled))])
        turns = np.arange(len(shuffled)) % self.num_clients
        owners = np.full(len(labels), NOBODY)
        owners[at_random] = turns[: len(at_random)]
        owners[rest[np.argsort(labels[rest], kind="stable")]] = np.sort(turns[len(at_random) :])
        return owners


class LongTail(Dirichlet):
    """Thins the classes out more and more, and deals what is left as `Dirichlet` does.

    For each class c from 0 to C − 1, with `n_c` samples:

        round(n_c · ratio^(−c / (C − 1))) samples stay, and one at least

    So the first class stays whole, and the last keeps one sample in `ratio`. The others go unused.
    If the classes were equally large, the first ends up `ratio` times as large as the last.
    Validation images are thinned out too, but the test images are not.

    Args:
        ratio: The larger, the rarer the last classes. At 1 this is `Dirichlet`.
        alpha: The smaller, the more unequal the clients' shares.
        num_clients: The number of clients.
        seed: By default the run's.

    Examples:
        >>> import numpy as np
        >>> from fl_lightning.data import LongTail
        >>> labels = np.repeat([0, 1, 2], 100)
        >>> partition = LongTail(ratio=25, num_clients=3)
        >>> owners = partition.assign(labels, 3, np.random.RandomState(0))
        >>> np.bincount(labels[owners >= 0]).tolist()  # What stays of each class.
        [100, 20, 4]
    """

    def __init__(
        self,
        ratio: float = 100.0,
        alpha: float = 0.5,
        *,
        num_clients: int = 5,
        seed: int | None = None,
    ) -> None:
        super().__init__(alpha, num_clients=num_clients, seed=seed)
        require(1 <= ratio < math.inf, f"ratio must be a finite number of 1 or more, not {ratio}")
        self.ratio = ratio

    def assign(self, labels: NDArray, num_classes: int, rng: RandomState) -> NDArray:
        kept = np.ones(len(labels), dtype=bool)
        for label in range(1, num_classes):
            members = np.flatnonzero(labels == label)
            count = max(1, round(len(members) / self.ratio ** (label / (num_classes - 1))))
            # Without a draw for a whole class, a ratio of 1 deals exactly as Dirichlet does.
            if count < len(members):
                kept[rng.permutation(members)[count:]] = False
        owners = np.full(len(labels), NOBODY)
        owners[kept] = super().assign(labels[kept], num_classes, rng)
        return owners


def _checked_alpha(alpha: float) -> float:
    require(0 < alpha < math.inf, f"alpha must be a positive number, not {alpha}")
    return alpha


def _unfair(remainders: NDArray) -> NDArray:
    """Which classes' remainders are not to be left to their last holders."""
    large = np.abs(remainders) > ROUNDING_SLACK
    small = remainders[~large]
    # Those of chance cancel. Where most shares round to 0, they add up from class to class.
    one_sided = abs(small.sum()) > 3 * np.linalg.norm(small)
    return (large | one_sided) & (not first_release.applies())


def _by_largest_remainders(amounts: NDArray, total: int) -> NDArray:
    """Round down, and then up wherever that cut off most, until the sum is `total`."""
    counts = np.floor(amounts)
    counts[np.argsort(counts - amounts, kind="stable")[: total - int(counts.sum())]] += 1
    return counts


def _dirichlet(alpha: float, count: int, rng: RandomState) -> NDArray:
    # The shares are even to the last bit long before the sum of their gamma draws overflows.
    shares = rng.dirichlet([min(alpha, 1e100)] * count)
    if np.isfinite(shares).all():
        return shares
    # At a tiny α every gamma draw underflows. The limit there is that one holder takes all.
    return (np.arange(count) == rng.randint(count)).astype(np.float64)
