"""What the order of the grades gives to training, and to the grades' mean features."""

import torch
from torch import Tensor
from torch.nn import functional

# In images. Below the first, smoothing moves nothing. Above the last, the means lie on a line.
STRENGTHS = torch.logspace(-1, 4, 51, dtype=torch.float64)


def difference_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the images' scores are from differing as their grades do.

    The score is what all logits have in common. A softmax ignores that, so it is free for this use,
    and the model needs no further output. The loss ignores the batch's mean error, which depends on
    the client's mix of grades under batch normalisation.
    """
    errors = logits.float().sum(1) / logits.shape[1] ** 0.5 - labels
    # Linear beyond one grade, so that its gradient is bounded as the cross-entropy's is.
    return 2 * functional.huber_loss(errors, errors.mean().expand_as(errors))


def likeliest_strength(means: Tensor, counts: Tensor, covariance: Tensor) -> float:
    """The strength for `smoothed` under which these means are most likely.

    In units of `covariance`, a mean of n images has the noise 1/n, and the true means' second
    differences are taken to be Gaussian with the variance 1/strength. So means that bend no more
    than their noise explains get a high strength.
    """
    held, strengths = counts > 0, STRENGTHS.to(means)
    basis = _line_and_bends(means)[held]
    # Any line is as likely as any other, so only what is left beside a line is evidence.
    off_line = torch.linalg.qr(basis[:, :2], mode="complete").Q[:, 2:].T
    bends, seen = off_line @ basis[:, 2:], off_line @ means[held]
    scatter = seen @ torch.linalg.solve_ex(covariance, seen.T).result
    expected = off_line / counts[held] @ off_line.T + bends @ bends.T / strengths[:, None, None]
    misfit = torch.linalg.solve_ex(expected, scatter.expand_as(expected)).result
    costs = len(covariance) * expected.logdet() + misfit.diagonal(dim1=1, dim2=2).sum(1)
    return float(strengths[costs.argmin()])


def smoothed(means: Tensor, counts: Tensor, strength: float) -> Tensor:
    """Minimise the rows' squared moves times `counts`, plus `strength` × their squared bends."""
    # With the rows as unknowns, a large strength would drown the counts.
    basis = _line_and_bends(means)
    weighted = basis.T * counts
    system = weighted @ basis
    system.diagonal()[2:] += strength
    return basis @ torch.linalg.solve_ex(system, weighted @ means).result


def filled_in(means: Tensor, held: Tensor) -> Tensor:
    """Interpolate the rows that are not `held`, by minimising the squared second differences."""
    bends = _bends(means)
    free, fixed = bends[:, ~held], bends[:, held]
    filled = means.clone()
    filled[~held] = torch.linalg.solve(free.T @ free, -free.T @ fixed) @ means[held]
    return filled


def _line_and_bends(means: Tensor) -> Tensor:
    """The matrix that gives such rows from a level, a slope and their second differences."""
    grades = torch.arange(len(means)).to(means)[:, None]
    return torch.cat([torch.ones_like(grades), grades, torch.linalg.pinv(_bends(means))], 1)


def _bends(means: Tensor) -> Tensor:
    """The matrix that gives the second differences of these rows."""
    return torch.eye(len(means)).to(means).diff(n=2, dim=0)
