"""The area under the heaviest chain of cells, whose weights fall linearly with β. For A_UOC.

In a chain, neither rows nor columns ever decrease. Its weight is a line in β, and the heaviest
chain's is the upper envelope of those lines. Where the best lines of an interval's two ends cross,
either no chain is heavier or the interval splits there.

The envelope has about as many corners as the matrix has rows, so a pass over all cells for each
would take cubic time. But the narrower an interval is, the fewer cells can still change sides in
it, and it keeps only those. So a cell is visited a few times, unless the counts follow a formula
so smooth that nearly all chains tie.
"""

from array import array
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROUNDING = 1e-15


class Cells(NamedTuple):
    """Row by row, and from left to right. A cell weighs `gains - β * losses`."""

    columns: NDArray
    gains: NDArray
    losses: NDArray

    def weights(self, beta: float) -> NDArray:
        return self.gains - beta * self.losses

    def only(self, kept: NDArray) -> "Cells":
        return Cells(self.columns[kept], self.gains[kept], self.losses[kept])


class _Best(NamedTuple):
    """The heaviest chain at one β, and by how much at least any chain through a cell is lighter."""

    beta: float
    chain: NDArray
    shortfalls: NDArray

    def only(self, kept: NDArray) -> "_Best":
        return _Best(self.beta, self.chain[kept], self.shortfalls[kept])


def area_under_heaviest(cells: Cells) -> float:
    """For β from 0 to 1."""
    area = 0.0
    pending = [(cells, _best_at(cells, 0.0), _best_at(cells, 1.0))]
    while pending:
        cells, left, right = pending.pop()
        kept = np.flatnonzero(_may_be_chosen(cells, left, right))
        alone = _has_no_rival(cells.columns[kept])
        area += _area_above_zero(cells.only(kept[alone]), left.beta, right.beta)
        rivals = kept[~alone]
        cells, left, right = cells.only(rivals), left.only(rivals), right.only(rivals)
        cross = _crossing(cells, left, right)
        middle, weights = _best_at(cells, cross), cells.weights(cross)
        known = max(weights[left.chain].sum(), weights[right.chain].sum())
        if left.beta < cross < right.beta and weights[middle.chain].sum() > known + ROUNDING:
            pending += [(cells, left, middle), (cells, middle, right)]
        else:
            for end in (left, right):
                area += (
                    abs(cross - end.beta) * cells.weights((cross + end.beta) / 2)[end.chain].sum()
                )
    return float(area)


def _crossing(cells: Cells, left: _Best, right: _Best) -> float:
    signs = left.chain.astype(np.int8) - right.chain
    ahead, steeper = (signs * cells.gains).sum(), (signs * cells.losses).sum()
    return min(max(ahead / steeper, left.beta), right.beta) if steeper > 0 else right.beta


def _may_be_chosen(cells: Cells, left: _Best, right: _Best) -> NDArray:
    """The heaviest chain through a cell is convex in β, so it lies below its chord.

    If that chord passes below the crossing of the two known chains, the cell never beats them.
    """
    share = (_crossing(cells, left, right) - left.beta) / (right.beta - left.beta)
    last = cells.weights(right.beta)
    room = share * (last[right.chain].sum() - last[left.chain].sum())
    is_close = (1 - share) * left.shortfalls + share * right.shortfalls < room
    return left.chain | right.chain | (is_close & (cells.weights(left.beta) > 0))


def _has_no_rival(columns: NDArray) -> NDArray:
    """Such a cell fits into every chain, so it counts for as long as its weight is positive."""
    highest_before = np.maximum.accumulate(columns)
    lowest_after = np.minimum.accumulate(columns[::-1])[::-1]
    return highest_before == lowest_after


def _area_above_zero(cells: Cells, start: float, end: float) -> float:
    with np.errstate(divide="ignore"):
        ends = np.clip(cells.gains / cells.losses, start, end)
    return ((ends - start) * (cells.gains - (start + ends) / 2 * cells.losses)).sum()


def _best_at(cells: Cells, beta: float) -> _Best:
    weights = cells.weights(beta)
    before, previous, last = _heaviest_before(cells.columns, weights)
    after = _heaviest_before(-cells.columns[::-1], weights[::-1])[0][::-1]
    chain = np.zeros(len(weights), bool)
    while last >= 0:
        chain[last], last = True, previous[last]
    return _Best(beta, chain, weights[chain].sum() - (before + weights + after))


def _heaviest_before(columns: NDArray, weights: NDArray) -> tuple[NDArray, array, int]:
    """For each cell, the weight and last cell of the heaviest chain that it can follow.

    The third result is the last cell of the heaviest chain of all. -1 stands for none.
    """
    # The chains so far that no other beats both in weight and in ending further left.
    ends, totals, lasts = [-np.inf], [0.0], [-1]
    # Lists of a million numbers would not stay in the processor's cache.
    before, previous = array("d"), array("q")
    for cell, (column, weight) in enumerate(zip(columns.data, weights.data, strict=True)):
        place = bisect_right(ends, column)
        before.append(total := totals[place - 1])
        previous.append(lasts[place - 1])
        if weight > 0:
            beaten = slice(bisect_left(ends, column), bisect_right(totals, total + weight, place))
            ends[beaten], totals[beaten], lasts[beaten] = [column], [total + weight], [cell]
    return np.array(before), previous, lasts[-1]
