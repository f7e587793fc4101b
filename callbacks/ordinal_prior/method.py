import math
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fl_lightning import Client
from fl_lightning.callbacks import LogitAdjustment
from fl_lightning.errors import require, require_at_least, require_positive, require_share
from fl_lightning.hooks import (
    Assumption,
    Batch,
    Local,
    Round,
    Setup,
    Step,
    Tensors,
)
from fl_lightning.models import Head

from .checks import note_withheld_grades, require_refittable
from .discriminant import FeatureSums, fit_discriminant, sum_features
from .order import difference_loss

# Each of these clients' sums holds a square matrix, so the cohort is asked in parts.
CLIENTS_AT_A_TIME = 32
MAX_DRAWS = 3.0
SHRINKAGE = 0.05


class OrdinalPrior(LogitAdjustment):
    """Trains a model that predicts all grades well, even where clients lack some of them.

    You choose a target prior t: the shares of the grades that the model should be right for. The
    method then keeps each client's own shares out of the model, and lets the order of the grades
    stand in for the images that are missing.

    **Resampling.** In each round a client draws as many images as it has, so that rare grades come
    up more often. An image of grade c has a chance in proportion to

        (t_c / N_c)^r

    where `N_c` is the number of such images at all clients together. The value is capped at
    `max_draws` times its mean over all images. The client's weight in the average is scaled by the
    mean of this value over its images.

    **Logit adjustment.** The client trains on the logits

        z_c + τ·(log π_c − log t_c)

    where `z_c` is the model's logit of grade c, and `π_c` that grade's expected share of the draw.

    **Order loss.** With C grades, an image's score is `s = Σ z_c / √C`, which the softmax ignores.
    Within a batch, the scores should differ as the grades y do. So the client adds the mean of

        order_loss · 2·Huber(s − y − the batch's mean of s − y)

    **Refit.** After averaging, each of the round's clients runs the new backbone over its training
    images, and sends sums of their features f. From the totals, the server gets each grade's mean
    features `μ_c` and the covariance Σ within grades. The model then predicts with the linear
    discriminant, which up to a term common to all grades is

        z_c = μ_cᵀ·Σ⁻¹·f − ½·μ_cᵀ·Σ⁻¹·μ_c + log t_c

    **Smoothing.** The mean of a few images is mostly noise. So with `n_c` images of grade c in the
    cohort, the head uses in place of μ the means m that minimise

        Σ n_c·‖m_c − μ_c‖² + λ·Σ ‖m_(c−1) − 2·m_c + m_(c+1)‖²

    A grade with far more than λ images keeps its own mean, and one with none is placed by the
    others. The server estimates λ in each round, from how much the means bend beyond their noise.

    A grade that no client at all holds is ruled out. Clients restart the running statistics of
    batch normalisation in each round, so that the head is fitted to up-to-date features.

    It logs the number of grades in the round's sums as `ordinalprior/grades_seen`, an estimated λ
    as `ordinalprior/smoothing`, and the order loss before its weight as `train/order_loss`.

    `fit_smoothing`, `order_loss` and `max_draws` are on by default if the classes are ordered and
    `refit` is true. Otherwise, and in runs of revision 1, they are off by default. So is
    `order_loss` under a `training_step` of your own, which may mix or reorder the batch.

    The refit needs a linear head with a bias, a logit for each grade, and at most 4,096 features.
    The preset `method/ordinalprior` also sets the head `CrossEntropy`, and predicts the median.

    Source: this project's own method. It builds on logit adjustment (Menon et al., 2021) and on
    heads made from feature statistics (Luo et al., 2021; Fanì et al., 2024; Guan et al., 2025).

    Beyond the model, each client sends its count of each grade. For each refit, the round's clients
    receive the model once more. Each returns its sum of features for each grade, and a d×d sum of
    products of its d features. It leaves out its only image of a grade, whose features would be
    that sum, and `ordinalprior/images_withheld` counts these. This is no guarantee of privacy.

    Args:
        target: The prior t. `balanced` counts all grades equally, as the metric `AMAE` does.
            `population` takes their shares at all clients together, as `MAE` does, and so resamples
            nothing.
        tau: The strength τ of the logit adjustment. 0 turns it off.
        resampling: How far the draws are moved towards the target (r), from 0, not at all, to 1,
            fully.
        refit: Whether the server fits the head. Without it, and with `tau` and `resampling` at 0,
            the method is FedAvg.
        feedback: Whether clients train on from the fitted head. If not, they continue from the
            average of their own heads, and the fitted one only predicts. By default false, since
            the fitted weights can be so large that training diverges under them. In runs of
            revision 1, the default is true if the backbone has batch normalisation.
        shrinkage: Steadies the fit. This share of the features' mean variance is added to the
            diagonal of Σ.
        smoothing: A fixed λ, in images. Above 0, it takes the place of `fit_smoothing`.
        min_images: A client's sums leave out each grade of which it has fewer images than this. It
            still trains on them. By default 2, and 1 in runs of revision 1. At 1 it sends all, and
            the head does not depend on which client holds an image.
        fit_smoothing: Whether the server estimates λ. If not, λ is `smoothing`.
        order_loss: The weight of the order loss: 1 if it is on by default, and 0 for none.
        max_draws: Caps an image's chance at this many times the mean over all clients' images, so
            that a grade's few images are not learnt by heart: 3 if it is on by default, and `.inf`
            for no limit. At a client of mostly common grades, a rare image comes up more often
            than this, since the client still draws as many images as it has.

    Examples:
        Here each grade lies at two of the five clients. After one round, the mean error in grades
        is already below FedAvg's.

        >>> from fl_lightning import Client, FederatedData, FederatedTrainer
        >>> from fl_lightning.callbacks import OrdinalPrior
        >>> from fl_lightning.data import LabelSubset, Phantom
        >>> from fl_lightning.models import CrossEntropy
        >>> source = Phantom(train_size=200, test_size=50, side=16)
        >>> data = FederatedData(source, LabelSubset(0.4))
        >>> def amae(*methods):
        ...     trainer = FederatedTrainer(rounds=1, devices=1, callbacks=list(methods))
        ...     model = Client(head=CrossEntropy(), prediction="median")
        ...     return trainer.fit(model, data)["test"]["amae"]
        >>> fedavg, ordinal_prior = amae(), amae(OrdinalPrior())
        >>> ordinal_prior < fedavg
        True
    """

    dashboard_keys = ("ordinalprior/grades_seen",)

    def __init__(
        self,
        target: Literal["balanced", "population"] = "balanced",
        tau: float = 1.0,
        resampling: float = 0.5,
        refit: bool = True,
        feedback: bool | None = None,
        shrinkage: float = SHRINKAGE,
        smoothing: float = 0.0,
        min_images: int | None = None,
        fit_smoothing: bool | None = None,
        order_loss: float | None = None,
        max_draws: float | None = None,
    ) -> None:
        require(
            target in ("balanced", "population"),
            f"target must be balanced or population, not {target}",
        )
        super().__init__(tau)
        require_share(resampling=resampling)
        require_positive(shrinkage=shrinkage)
        require(0 <= smoothing < math.inf, f"smoothing must be 0 or more images, not {smoothing}")
        require(not (smoothing and fit_smoothing), "give smoothing or fit_smoothing=true, not both")
        require(
            0 <= (order_loss or 0) < math.inf, f"order_loss must be 0 or more, not {order_loss}"
        )
        require_at_least(1, min_images=min_images)
        require(
            max_draws is None or max_draws >= 1, f"max_draws must be 1 or more, not {max_draws}"
        )
        require(
            max_draws in (None, math.inf) or (resampling and target == "balanced"),
            "max_draws limits the resampling, and there is none under resampling=0 or "
            "target=population",
        )
        of_refit = {
            "smoothing": smoothing,
            "fit_smoothing": fit_smoothing,
            "min_images": min_images,
        }
        for name, value in of_refit.items():
            require(refit or not value, f"{name} applies to the refit, and refit is false")
        self.target = target
        self.resampling = resampling
        self.refit = refit
        self.feedback = feedback
        self.shrinkage = shrinkage
        self.smoothing = smoothing
        self.min_images = min_images
        self.fit_smoothing = fit_smoothing
        self.order_loss = order_loss
        self.max_draws = max_draws

    def setup(self, setup: Setup) -> None:
        super().setup(setup)
        self._momenta = {
            layer: layer.momentum
            for layer in setup.module.modules()
            if self.refit and isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.momentum
        }
        self._revision, is_first_revision = setup.revision, setup.revision == 1
        by_default = is_first_revision and bool(self._momenta)
        self._feeds_back = by_default if self.feedback is None else self.feedback
        # In revision 1 the fitted head is always the global one. Without feedback, clients add
        # these offsets to it to get the averaged head back.
        self._has_offsets = is_first_revision and not self._feeds_back
        self._offsets: Tensors = {}
        self._min_images = self.min_images or (1 if is_first_revision else 2)
        self._declare()
        if self.refit:
            require_refittable(setup)
            note_withheld_grades(setup, self._min_images)
        elif self.feedback or self.shrinkage != SHRINKAGE:
            setup.note("OrdinalPrior's feedback and shrinkage have no effect, since refit is false")
        self._choose_defaults(setup)
        population = np.sum([data.train.class_counts for data in setup.clients.values()], axis=0)
        target = population if self.target == "population" else np.sign(population)
        chances = (target / population.clip(min=1)) ** self.resampling
        average = np.average(chances, weights=population)
        self._draw_weights = chances.clip(max=self._max_draws * average)
        self._prior = torch.as_tensor(target / target.sum(), device=setup.device)
        self._width, self._ordered = setup.module.num_features, setup.ordered

    def weigh(self, round: Round, weights: dict[int, float]) -> dict[int, float]:
        """A client draws as many images as it has, so its weight has to carry their importance."""
        factors = {k: self._draw_weights[round.clients[k].train.labels].mean() for k in weights}
        total = math.fsum(map(abs, weights.values()))
        weighted = math.fsum(abs(weight) * factors[k] for k, weight in weights.items())
        scale = total / weighted if weighted else 1
        return {k: weight * factors[k] * scale for k, weight in weights.items()}

    def on_client_start(self, local: Local) -> None:
        expected = torch.as_tensor(local.train.class_counts * self._draw_weights).to(self._prior)
        shift = self.prior_logits(expected) - self.prior_logits(self._prior)
        self._shift = self.tau * shift.float()
        chances = self._draw_weights[local.train.labels]
        local.train = local.train.subset(systematic_draw(chances, local.rng("resampling")))
        self._steps = 0
        for name, offset in self._offsets.items():
            local.module.get_parameter(name).data += offset

    def on_batch(self, local: Local, images: Tensor, labels: Tensor) -> Batch:
        """Running statistics start afresh, as the plain mean of the round's first batches.

        The head is fitted to features under them. At clients of a few steps they would lag behind
        the batches' own, under which the backbone was trained.
        """
        self._steps += 1
        for layer, momentum in self._momenta.items():
            layer.momentum = max(momentum, 1 / self._steps)
        return images, labels

    def adjust_logits(self, local: Local, logits: Tensor) -> Tensor:
        return logits + self._shift

    def penalty(self, local: Local, step: Step) -> Tensor | None:
        if not self._order_loss:
            return None
        require(
            "logits" in step.outputs,
            "OrdinalPrior's order_loss needs a row of logits for each image of the batch, in its "
            "order: have training_step call self(images), or leave order_loss out",
        )
        loss = difference_loss(step.logits, step.labels)
        local.log("order_loss", loss)
        return self._order_loss * loss

    def on_client_end(self, local: Local) -> None:
        for layer, momentum in self._momenta.items():
            layer.momentum = momentum
        for name, offset in self._offsets.items():
            local.update[name] -= offset

    def revise(self, round: Round) -> Tensors | None:
        if not self.refit:
            return None
        total = FeatureSums.zeros(len(self._prior), self._width, self._prior.device)
        cohort, send = list(round.weights), partial(sum_features, min_images=self._min_images)
        for start in range(0, len(cohort), CLIENTS_AT_A_TIME):
            some = cohort[start : start + CLIENTS_AT_A_TIME]
            for own in round.map_clients(send, some).values():
                total.add(own)
        round.count_bytes(up=len(cohort) * total.nbytes, down=len(cohort) * round.model_bytes)
        round.log("ordinalprior/grades_seen", (total.counts > 0).sum())
        if self._min_images > 1:
            images = sum(len(round.clients[client].train) for client in cohort)
            round.log("ordinalprior/images_withheld", images - total.counts.sum())
        head = fit_discriminant(
            total, self._prior, self.shrinkage, self._ordered, self._smoothing, self._revision
        )
        if head is None:
            return None
        if self._smoothing is None:
            round.log("ordinalprior/smoothing", head.smoothing)
        fitted = {"head.linear.weight": head.weight.float(), "head.linear.bias": head.bias.float()}
        if self._has_offsets:
            self._offsets = {
                name: round.global_weights[name] + self._offsets.get(name, 0) - value
                for name, value in fitted.items()
            }
        elif not self._feeds_back:
            round.score_with(fitted)
            return None
        return fitted

    def state_dict(self) -> dict[str, Any]:
        return {"offsets": self._offsets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._offsets = state["offsets"]

    def _choose_defaults(self, setup: Setup) -> None:
        for name in ("smoothing", "fit_smoothing", "order_loss"):
            require(
                setup.ordered or not getattr(self, name),
                f"OrdinalPrior's {name} needs the order of the classes: list them from lowest to "
                f"highest in data.source.classes, or leave {name} out",
            )
        require(
            not self.order_loss
            or (type(self._head).forward is Head.forward and not self._by_threshold),
            f"OrdinalPrior's order_loss needs a free logit for each class, which "
            f"{type(self._head).__name__} has not: choose another model.head, or leave it out",
        )
        is_on = setup.ordered and self.refit and setup.revision > 1
        is_fitted = is_on if self.fit_smoothing is None else self.fit_smoothing
        self._smoothing = self.smoothing or (None if is_fitted else 0)
        self._max_draws = self.max_draws or (MAX_DRAWS if is_on else math.inf)
        self._order_loss = float(is_on) if self.order_loss is None else self.order_loss
        has_own_step = type(setup.module).training_step is not Client.training_step
        if is_on and self.order_loss is None and has_own_step:
            self._order_loss = 0
            setup.note(
                "OrdinalPrior's order loss is off, since the module has a training_step of its "
                "own. If that neither mixes nor reorders the batch's images, set order_loss=1"
            )
        if self._order_loss and setup.validation.batch_size == 1:
            setup.note("OrdinalPrior's order loss compares a batch's images, and a batch has one")

    def _declare(self) -> None:
        assumes, violates = set(super().assumes), dict(super().violates)
        violates[Assumption.ONLY_UPDATES] = "uses all clients' counts of the labels"
        if self.refit:
            assumes |= {Assumption.GLOBAL_MODEL, Assumption.GLOBAL_HEAD}
            violates[Assumption.AVERAGED_HEAD] = "fits it anew in each round"
        if self.refit and self._has_offsets:
            violates[Assumption.TRAINABLE_HEAD] = "has them do so only with feedback=true"
        self.assumes, self.violates = assumes, violates


def systematic_draw(chances: NDArray, rng: np.random.Generator) -> NDArray:
    """As many positions as there are, each within one of its expected number of times."""
    ends = chances.cumsum()
    points = (np.arange(len(ends)) + rng.random()) * (ends[-1] / len(ends))
    return np.searchsorted(ends[:-1], points, side="right")
