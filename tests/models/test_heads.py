import math
from copy import deepcopy
from functools import partial

import pytest
import torch
from dlordinal.losses import WKLoss
from support import checkpoint, cli, fit, results, rows, tiny_data, tiny_model
from torch.nn import functional

from fl_lightning import Client, FederatedTrainer, InputError
from fl_lightning._base.scores import SCORES, confusion_matrix
from fl_lightning.callbacks import FedRep
from fl_lightning.data import IID
from fl_lightning.inference.bundle import Grader
from fl_lightning.models import (
    Beta,
    Binomial,
    CrossEntropy,
    CumulativeLink,
    Exponential,
    Head,
    OrdinalEncoding,
    Triangular,
    WeightedKappa,
)
from fl_lightning.models.heads import Focal

pytestmark = pytest.mark.usefixtures("without_figures")


def soft_target(head, label, classes):
    """At equal logits the gradient of cross-entropy is 1/C minus the target."""
    head.build(1, classes)
    logits = torch.zeros(1, classes, requires_grad=True)
    head.loss(logits, torch.tensor([label])).backward()
    return (1 / classes - logits.grad[0]).tolist()


def test_binomial_targets():
    assert soft_target(Binomial(), 0, 8)[:3] == pytest.approx([0.4783, 0.3720, 0.1240], abs=1e-4)
    assert soft_target(Binomial(eta=0.5), 1, 3) == pytest.approx([0.125, 0.75, 0.125])
    assert soft_target(CrossEntropy(), 1, 3) == pytest.approx([0, 1, 0], abs=1e-6)


def test_binomial_warns_where_its_targets_miss_the_true_class():
    with pytest.warns(UserWarning, match="do not peak"):
        Binomial().build(4, 10)


def test_ordinal_encoding():
    head = OrdinalEncoding()
    head.build(4, 3)
    assert head(torch.zeros(1, 4)).shape == (1, 2)
    logits = torch.tensor([[0.9, 0.2], [0.2, 0.7]]).logit()
    expected = -(math.log(0.9) + math.log(0.8) + math.log(0.2) + math.log(0.7)) / 4
    assert head.loss(logits, torch.tensor([1, 2])).item() == pytest.approx(expected)
    clamped = torch.tensor([[0.1, 0.7, 0.2], [0.8 / 1.5, 0, 0.7 / 1.5]])
    torch.testing.assert_close(head.probabilities(logits), clamped)


def test_mode_and_median():
    probabilities = torch.tensor([[0.4, 0.25, 0.35], [0.6, 0.1, 0.3], [0.0, 0.1, 0.9]])
    assert Client(prediction="mode").decide(probabilities).tolist() == [0, 0, 2]
    assert Client(prediction="median").decide(probabilities).tolist() == [1, 0, 2]


def test_the_other_soft_targets():
    # The first of three grades has Beta(1, 4), whose distribution function is 1 − (1 − x)⁴.
    assert soft_target(Beta(), 0, 3) == pytest.approx([65 / 81, 15 / 81, 1 / 81], abs=1e-6)
    assert soft_target(Triangular(spill=0.1), 2, 5) == pytest.approx(
        [0, 0.1, 0.8, 0.1, 0], abs=1e-6
    )
    halving = Exponential(power=2, temperature=1 / math.log(2))
    assert soft_target(halving, 0, 3) == pytest.approx([16 / 25, 8 / 25, 1 / 25], abs=1e-6)


@pytest.mark.parametrize("classes", [2, 3, 8, 14])
@pytest.mark.parametrize("spill", [1e-3, 2 / 9])
def test_triangular_targets_are_distributions_that_peak_at_the_label(classes, spill):
    targets = torch.tensor(
        [soft_target(Triangular(spill=spill), c, classes) for c in range(classes)]
    )
    assert (targets > -1e-6).all()
    assert targets.sum(1) == pytest.approx(1, abs=1e-5)
    assert targets.argmax(1).tolist() == list(range(classes))


@pytest.mark.parametrize(
    "head", [CrossEntropy(), Binomial(0.3), Beta(), Triangular(), Exponential()]
)
def test_target_mass_sums_the_targets_of_the_loss(head):
    expected = sum(torch.tensor(soft_target(head, label, 4)) for label in (0, 0, 0, 2))
    assert head.target_mass(torch.tensor([3.0, 0, 1, 0])) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("link", "below"),
    [
        ("logit", lambda x: 1 / (1 + math.exp(-x))),
        ("probit", lambda x: (1 + math.erf(x / 2**0.5)) / 2),
        ("cloglog", lambda x: 1 - math.exp(-math.exp(x))),
    ],
)
def test_the_cumulative_link_cuts_one_score_at_its_thresholds(link, below):
    head = CumulativeLink(link)
    head.build(1, 3)
    head.linear.weight.data.fill_(1)
    low, high = below(-0.5), below(0.5)
    found = head.probabilities(head(torch.zeros(1, 1)))[0].tolist()
    assert found == pytest.approx([low, high - low, 1 - high])
    loss = head.loss(head(torch.tensor([[-100.0], [100.0]])), torch.tensor([2, 0]))
    loss.backward()
    assert loss.isfinite()
    assert all(tensor.grad.isfinite().all() for tensor in head.parameters())


def test_weighted_kappa_of_sure_predictions_is_one_minus_the_metric():
    predictions, labels = torch.tensor([0, 1, 1, 3, 2, 0]), torch.tensor([0, 0, 1, 2, 3, 1])
    kappa = SCORES["quadratic_kappa"](confusion_matrix(predictions.numpy(), labels.numpy(), 4))
    assert WeightedKappa().loss(50 * torch.eye(4)[predictions], labels) == pytest.approx(1 - kappa)
    assert WeightedKappa().loss(torch.full((6, 4), 0.25), labels) == pytest.approx(1)


@pytest.mark.parametrize("weights", ["quadratic", "linear"])
def test_weighted_kappa_is_dlordinals(weights):
    logits, labels = torch.randn(9, 5, generator=torch.manual_seed(0)), torch.arange(9) % 4
    expected = WKLoss(5, weights, use_logits=True)(logits.log_softmax(1), labels)
    assert WeightedKappa(weights).loss(logits, labels) == expected


@pytest.mark.parametrize(
    "head", [Beta(), Triangular(), Exponential(), CumulativeLink("probit"), WeightedKappa()]
)
@pytest.mark.first_cases(count=2)
def test_each_further_head_learns_and_is_rebuilt_from_its_checkpoint(head):
    model = tiny_model(head=head, optimizer=partial(torch.optim.Adam, lr=0.01))
    found = fit(model=model, data=tiny_data(partition=IID(2)), rounds=4, precision="bf16-mixed")
    assert rows()[-1]["train/loss"] < rows()[0]["train/loss"]
    again = FederatedTrainer(accelerator="cpu", precision="bf16-mixed").test(ckpt_path="run")
    assert again["confusion_matrix"] == found["test"]["confusion_matrix"]


@pytest.mark.parametrize("link", ["logit", "probit"])
@pytest.mark.first_cases
def test_the_cumulative_link_exports(link):
    model = tiny_model(head=CumulativeLink(link))
    fit(model=model, rounds=1)
    program = torch.export.load(FederatedTrainer().export("run") / "model.pt2").module()
    images = torch.rand(5, 1, 12, 12)
    torch.testing.assert_close(program(images), Grader(model)(images))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Beta().build(1, 2), "3 to 14 classes, and the data has 2"),
        (lambda: Focal(gamma=-1), "gamma must be at least 0"),
        (lambda: Triangular(spill=0.3), "at most 2/9"),
        (lambda: Exponential(temperature=0), "temperature"),
        (lambda: CumulativeLink("log"), "logit, probit, cloglog"),
        (lambda: WeightedKappa("cubic"), "quadratic or linear"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("methods", [[], [FedRep()]])
@pytest.mark.first_cases
def test_auto_takes_the_rule_that_is_better_on_validation_in_each_round(methods):
    for rule in ("mode", "median", "auto"):
        fit(rule, tiny_model(prediction=rule), callbacks=methods, monitor="val/amae")
    for mode, median, auto in zip(*map(rows, ("mode", "median", "auto")), strict=True):
        assert auto["predicts_median"] == (median["val/amae"] < mode["val/amae"])
        assert auto["val/amae"] == min(mode["val/amae"], median["val/amae"])
    assert results("auto")["prediction"] == "median"
    assert results("auto")["test"] == results("median")["test"] != results("mode")["test"]


def test_the_validated_rule_stays_with_its_checkpoint(capsys):
    found = fit(model=tiny_model(prediction="auto"), monitor="val/amae")
    assert checkpoint(name="best")["prediction"] == "median"
    trainer, model = FederatedTrainer(accelerator="cpu"), tiny_model(prediction="auto")
    assert trainer.test(ckpt_path="run")["amae"] == found["test"]["amae"]
    assert '"prediction": "median"' in (trainer.export("run") / "model.json").read_text()
    fit(model=model, monitor="val/amae")
    assert model.rule == "median"
    capsys.readouterr()
    cli("test", "--ckpt_path=run", "--model.prediction=mode", "--trainer.accelerator=cpu")
    assert f"amae               {found['test']['amae']:.3f}" not in capsys.readouterr().out


LOGITS = torch.randn(7, 4, generator=torch.Generator().manual_seed(0)) * 2
LABELS = torch.tensor([0, 0, 0, 1, 3, 3, 2])
WEIGHTS = torch.tensor([0.5, 4.0, 0.0, 2.0])


def test_focal_loss():
    logits = torch.tensor([[0.9, 0.1], [0.8, 0.2]]).log()
    expected = -(0.1**2 * math.log(0.9) + 0.8**2 * math.log(0.2)) / 2
    assert Focal().loss(logits, torch.tensor([0, 1])).item() == pytest.approx(expected)
    torch.testing.assert_close(Focal(0).loss(LOGITS, LABELS), CrossEntropy().loss(LOGITS, LABELS))


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_gradients_are_finite_where_the_model_is_sure(gamma):
    logits = torch.tensor([[200.0, 0, -math.inf], [0, 200.0, -math.inf]], requires_grad=True)
    Focal(gamma).loss(logits, torch.tensor([0, 0])).backward()
    torch.testing.assert_close(logits.grad, torch.tensor([[0, 0, 0], [-0.5, 0.5, 0]]))


class ExpectedError(Head):
    def loss(self, logits, labels):
        return (logits.softmax(1) * (torch.arange(4) - labels[:, None]).abs()).sum(1).mean()


class Smoothed(CrossEntropy):
    def loss(self, logits, labels):
        return functional.cross_entropy(logits, labels, label_smoothing=0.5)


class SelfWeighted(Head):
    def loss(self, logits, labels):
        return functional.cross_entropy(logits, labels, weight=torch.tensor([1.0, 9, 1, 1]))


def test_class_weights_are_normalised_as_pytorchs():
    expected = functional.cross_entropy(LOGITS, LABELS, weight=WEIGHTS)
    torch.testing.assert_close(CrossEntropy().weighted_loss(LOGITS, LABELS, WEIGHTS), expected)


SHIPPED = [Focal(), OrdinalEncoding(), Binomial(0.3), Beta(), Triangular(), CumulativeLink()]


@pytest.mark.parametrize("head", [*SHIPPED, ExpectedError(), Smoothed()])
def test_a_class_weight_counts_like_that_many_copies_of_its_images(head):
    head.build(4, 4)
    logits = head(LOGITS).detach().requires_grad_()
    copies = torch.arange(7).repeat_interleave((2 * WEIGHTS).long()[LABELS])
    losses = head.weighted_loss(logits, LABELS, WEIGHTS), head.loss(logits[copies], LABELS[copies])
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in losses))
    nothing = head.weighted_loss(logits[-1:], LABELS[-1:], WEIGHTS)
    assert nothing == 0
    assert not torch.autograd.grad(nothing, logits)[0].any()


@pytest.mark.parametrize("head", SHIPPED)
def test_shipped_heads_weigh_without_reading_a_value(head):
    head.build(4, 4)
    logits, labels, weights = (one.to("meta") for one in (head(LOGITS), LABELS, WEIGHTS))
    assert deepcopy(head).to("meta").weighted_loss(logits, labels, weights).shape == ()


@pytest.mark.parametrize("head", [WeightedKappa(), SelfWeighted()])
def test_class_weights_are_refused_where_the_loss_is_no_mean_over_images(head):
    with pytest.raises(InputError, match="need a loss for each image"):
        head.weighted_loss(LOGITS, LABELS, WEIGHTS)
