"""The arithmetic of OrdinalPrior's uses of the order."""

import numpy as np
import pytest
import torch

from fl_lightning.callbacks.ordinal_prior.discriminant import FeatureSums, fit_discriminant
from fl_lightning.callbacks.ordinal_prior.order import (
    STRENGTHS,
    difference_loss,
    filled_in,
    likeliest_strength,
    smoothed,
)


@pytest.mark.parametrize(
    ("means", "expected"),
    [([1, None, 3, None], [1, 2, 3, 4]), ([None, 1, 3, 0], [-1, 1, 3, 0]), ([5, 2], [5, 2])],
)
def test_absent_grades_continue_the_line_through_their_neighbours(means, expected):
    held = torch.tensor([mean is not None for mean in means])
    given = torch.tensor([[mean or 0] for mean in means], dtype=torch.float64)
    assert filled_in(given, held).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("counts", "strength", "expected"),
    [
        # The bend of −6 shrinks by 1 + 1·(1/1 + 4/4 + 1/1), and the moves go by 1 / count.
        ([1, 4, 1], 1, [1.5, 2.25, 1.5]),
        ([1, 4, 1], 1e-12, [0, 3, 0]),
        ([1, 4, 1], 1e300, [2, 2, 2]),
        ([1, 4, 0], 5, [0, 3, 6]),
        ([1, 4], 5, [0, 3]),
    ],
)
def test_smoothing_moves_a_mean_the_more_the_fewer_images_it_has(counts, strength, expected):
    means = torch.tensor([[0.0], [3], [0]], dtype=torch.float64)[: len(counts)]
    found = smoothed(means, torch.tensor(counts).double(), strength)
    assert found.flatten().tolist() == pytest.approx(expected, abs=1e-9)


def noisy_means(counts, strength, width):
    """Drawn as the estimate assumes, around a steep line."""
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(len(counts), width)) / strength**0.5
    steps[:2] = 10 * rng.normal(size=(2, width))
    noise = rng.normal(size=steps.shape) / np.sqrt(counts).clip(min=1)[:, None]
    return torch.tensor((steps.cumsum(0).cumsum(0) + noise) * np.sign(counts)[:, None])


@pytest.mark.parametrize("strength", [1, 10, 100])
@pytest.mark.parametrize("counts", [[900, 400, 300, 100, 4], [0, 500, 0, 200, 50, 30]])
def test_the_estimate_finds_the_strength_that_made_the_means_in_any_units(counts, strength):
    scales = torch.linspace(0.1, 30, 1000).double()
    means = noisy_means(counts, strength, len(scales)) * scales
    found = likeliest_strength(means, torch.tensor(counts).double(), scales.square().diag())
    assert found == pytest.approx(strength, rel=0.3)


def test_means_on_a_line_get_the_highest_strength():
    means, counts = torch.arange(4.0)[:, None].double(), torch.full([4], 9.0).double()
    assert likeliest_strength(means, counts, torch.eye(1).double()) == STRENGTHS[-1]


def recalls(centres, counts, smoothing):
    """Of fresh images, for grades that lie at these places along one of 64 features."""
    generator, classes = torch.Generator().manual_seed(0), torch.arange(len(counts))

    def images(counts):
        labels = classes.repeat_interleave(torch.tensor(counts))
        features = torch.randn(len(labels), 64, generator=generator).double()
        features[:, 0] += torch.tensor(centres)[labels]
        return features, labels

    total = FeatureSums.zeros(len(counts), 64, torch.device("cpu"))
    total.add_images(*images(counts))
    prior = torch.ones(len(counts)).double()
    weight, bias, _ = fit_discriminant(total, prior, 0.05, True, smoothing)
    features, labels = images([500] * len(counts))
    return ((features @ weight.T + bias).argmax(1) == labels).view(len(counts), -1).double().mean(1)


def test_a_grade_of_three_images_is_found_through_its_neighbours():
    plain, leaning = (recalls([0, 2, 4, 6], [400, 400, 400, 3], one)[-1] for one in (0, None))
    assert plain < 0.2
    assert leaning > 0.7


def test_grades_that_do_not_lie_in_their_order_keep_their_own_means():
    assert recalls([0, 20, 0.1, 30], [60] * 4, None)[[1, 3]].min() > 0.95
    assert recalls([0, 20, 0.1, 30], [60] * 4, 1e4)[1] < 0.05


@pytest.mark.parametrize("counts", [[5, 5], [0, 5, 0, 5], [5, 0, 5]])
def test_two_grades_with_images_give_the_line_through_them(counts):
    assert recalls(range(len(counts)), counts, None) == pytest.approx(
        recalls(range(len(counts)), counts, 0)
    )


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([0, 1, 3], 0), ([7, 8, 10], 0), ([0.5, 0.5, 3], 0.5 / 3), ([3, 1, 0], 2 * 5 / 3)],
)
def test_the_order_loss_asks_scores_to_differ_as_the_grades_do(scores, expected):
    logits = torch.tensor(scores)[:, None] / 2 + torch.tensor([1.0, -4, 3, 0])
    assert difference_loss(logits, torch.tensor([0, 1, 3])).item() == pytest.approx(expected)


def test_the_order_loss_has_a_bounded_gradient_that_changes_no_probability():
    logits = torch.tensor([[1e6, 0, 0, 0], [0, -1e6, 0, 0]], requires_grad=True)
    difference_loss(logits, torch.tensor([0, 3])).backward()
    assert logits.grad.tolist() == [[0.5] * 4, [-0.5] * 4]
