"""Giving each site a simulated scanner, and each image a site."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fl_lightning._base.configurable import Configurable
from fl_lightning._base.seeding import generator
from fl_lightning._base.spelling import in_natural_order
from fl_lightning.data.catalog import Catalog
from fl_lightning.data.groups import Groups
from fl_lightning.data.partitions import NOBODY
from fl_lightning.data.splitting import Layout
from fl_lightning.errors import require

MAX_STRENGTH = 5


class ScannerShift(Configurable):
    """Each site sees its images through a simulated scanner of its own.

    With s for `strength`, a site draws u₁ and u₂ uniformly from [−1, 1], and u₃ and u₄ from [0, 1].
    An image x with values in [0, 1] then becomes

        clip(blur(clip(c · (x^γ − ½) + ½)) + σ · n)

    where γ = 2^(0.8·s·u₁), c = 2^(0.4·s·u₂) and σ = 0.04·s·u₃. The blur is Gaussian, with a
    standard deviation of s·u₄ pixels at `data.image_size`. The standard normal noise n is fixed for
    each image. Training, validation and test images are treated alike, before any augmentation.

    The sites are the clients. Test images that have no site are dealt to them, so the test scores
    are also given by site.

    Args:
        strength: From 0, which changes no pixel, to 5.
        seed: Draws the scanners, the noise and the test images' sites. By default the run's.

    Examples:
        >>> from fl_lightning import FederatedData
        >>> from fl_lightning.data import IID, ScannerShift
        >>> data = FederatedData(partition=IID(num_clients=4), shift=ScannerShift(strength=0.5))
        >>> data.shift.strength
        0.5
    """

    def __init__(self, strength: float = 1.0, seed: int | None = None) -> None:
        require(
            0 <= strength <= MAX_STRENGTH,
            f"strength must be from 0 to {MAX_STRENGTH}, not {strength}",
        )
        require(
            seed is None or (isinstance(seed, int) and seed >= 0),
            f"seed must be a whole number from 0, not {seed}",
        )
        self.strength = strength
        self.seed = seed


class Scanner(NamedTuple):
    """`blur` and `noise` are standard deviations."""

    gamma: float
    contrast: float
    blur: float
    noise: float


@dataclass(frozen=True)
class Sites:
    """The sites under a shift.

    Attributes:
        names: The clients in their order, and then the sites that only test images come from.
        scanners: One for each name.
        of_image: Each image's position among the names.
        are_clients: Whether a site that has a client's name is that client.
    """

    names: list[str]
    scanners: list[Scanner]
    of_image: NDArray
    strength: float
    seed: int
    are_clients: bool
    notes: list[str]


def assign_sites(
    shift: ScannerShift, catalog: Catalog, layout: Layout, natural: bool, held_out: bool, seed: int
) -> Sites:
    """A source's own sites stand if they make the clients, or if one is held out."""
    seed = seed if shift.seed is None else shift.seed
    clients, is_test = layout.client_names, layout.splits == "test"
    own = {}
    if natural or held_out:
        own = {
            row: site for row in np.flatnonzero(is_test).tolist() if (site := catalog.sites[row])
        }
    number_of = {name: number for number, name in enumerate(clients)} if natural else {}
    others = in_natural_order(set(own.values()) - set(number_of))
    number_of |= {name: number for number, name in enumerate(others, len(clients))}
    of_image = layout.owners.copy()
    of_image[list(own)] = [number_of[site] for site in own.values()]

    notes = [f"Each site has a simulated scanner, at strength {shift.strength:g} (data.shift)"]
    training = np.setdiff1d(layout.owners[layout.splits == "train"], NOBODY)
    if len(rows := np.flatnonzero(is_test & (of_image == NOBODY))) and len(training):
        of_image[rows] = _dealt(catalog, rows, training, generator(seed, "test sites"))
        notes.append(f"{len(rows):,} test images are dealt evenly to the clients, as their sites")
    # A numbered client is not the source's site of that name.
    keys = [name if natural else f"client {name}" for name in clients] + others
    scanners = [_draw(shift.strength, generator(seed, "scanner", key)) for key in keys]
    return Sites(
        [*clients, *others],
        scanners,
        np.maximum(of_image, 0),
        float(shift.strength),
        seed,
        natural or not held_out,
        notes,
    )


def _dealt(catalog: Catalog, rows: NDArray, clients: NDArray, rng: np.random.Generator) -> NDArray:
    """Whole groups, class by class, so that the sites' test images differ by their scanners."""
    groups = Groups(catalog, rows)
    shuffled = rng.permutation(len(groups.labels))
    in_turn = shuffled[np.argsort(groups.labels[shuffled], kind="stable")]
    sites = np.empty(len(in_turn), np.int64)
    sites[in_turn] = np.resize(rng.permutation(clients), len(in_turn))
    return groups.spread(sites, NOBODY)[rows]


def _draw(strength: float, rng: np.random.Generator) -> Scanner:
    gamma, contrast, noise, blur = (strength * rng.uniform([-1, -1, 0, 0], 1)).tolist()
    return Scanner(2 ** (0.8 * gamma), 2 ** (0.4 * contrast), blur, 0.04 * noise)
