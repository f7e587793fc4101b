from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from fl_lightning.errors import require, require_positive
from fl_lightning.hooks import Assumption, Callback, Local, Round, Setup, Tensors
from fl_lightning.models import Head

MOST_FEATURES = 4096
FLOOR = 1e-8


class HeadRefit(Callback):
    """Predicts with a head that the server fits to the clients' features, on top of any method.

    After each round, clients run the new global backbone over their training images, and send sums
    of the features f. From the totals, the server gets each class's mean `μ_c` and the covariance Σ
    within classes. The model then predicts with the linear discriminant, which up to a term common
    to all classes is

        z_c = μ_cᵀ·Σ⁻¹·f − ½·μ_cᵀ·Σ⁻¹·μ_c + log t_c

    for the prior t. A class that none of those clients holds is ruled out. Validation, the test and
    checkpoints have this head. Clients never train on it, so training has the bits that it would
    have without HeadRefit. Logs `headrefit/classes_seen`.

    It needs a linear head with a logit for each class, and at most 4,096 features.

    Source: FedCGS (Guan et al., 2025) builds a head from the same sums, with the total covariance,
    and CCVR (Luo et al., 2021) trains one on features drawn from such statistics. For each fit, a
    client receives the model once more. It sends its count and its sum of features for each class,
    and a d×d sum of products of its d features, in float64.

    Args:
        target: The prior t. `balanced` counts all classes equally, and `population` takes their
            shares of all clients' images. Or give a positive number for each class.
        clients: Who sends the sums: the round's `cohort`, or `all` clients.
        shrinkage: Steadies the fit. This share of the features' mean variance is added to the
            diagonal of Σ.

    Examples:
        Here each grade lies at two of the five clients. The same training then scores better.

        >>> from fl_lightning import Client, FederatedData, FederatedTrainer
        >>> from fl_lightning.callbacks import HeadRefit
        >>> from fl_lightning.data import LabelSubset, Phantom
        >>> source = Phantom(train_size=200, test_size=50, side=16)
        >>> data = FederatedData(source, LabelSubset(0.4))
        >>> def amae(*methods):
        ...     trainer = FederatedTrainer(rounds=1, devices=1, callbacks=list(methods))
        ...     return trainer.fit(Client(), data)["test"]["amae"]
        >>> plain, refitted = amae(), amae(HeadRefit())
        >>> refitted < plain
        True
    """

    # It fits the model that all other methods have finished.
    run_order = 125
    assumes = (Assumption.GLOBAL_MODEL, Assumption.AVERAGED_HEAD)
    violates = dict.fromkeys(
        (Assumption.ONLY_UPDATES, Assumption.ONLY_GRADIENTS), "sends sums of the images' features"
    )
    dashboard_keys = ("headrefit/classes_seen",)

    def __init__(
        self,
        target: Literal["balanced", "population"] | list[float] = "balanced",
        clients: Literal["cohort", "all"] = "cohort",
        shrinkage: float = 0.05,
    ) -> None:
        require(
            target in ("balanced", "population")
            if isinstance(target, str)
            else all(0 < share < np.inf for share in target),
            f"target must be balanced, population or a list of positive numbers, not {target}",
        )
        require(clients in ("cohort", "all"), f"clients must be cohort or all, not {clients}")
        require_positive(shrinkage=shrinkage)
        self.target = target
        self.clients = clients
        self.shrinkage = shrinkage

    def setup(self, setup: Setup) -> None:
        _require_linear_head(setup)
        counts = np.sum([data.train.class_counts for data in setup.clients.values()], axis=0)
        named = {"balanced": np.ones(setup.num_classes), "population": counts}
        prior = named[self.target] if isinstance(self.target, str) else np.array(self.target)
        require(
            len(prior) == setup.num_classes,
            f"HeadRefit's target has {len(prior)} numbers, but there are {len(counts)} classes",
        )
        self._prior = torch.as_tensor(prior / prior.sum(), device=setup.device)
        self._images = int(counts.sum())

    def revise(self, round: Round) -> None:
        asked = round.weights if self.clients == "cohort" else round.clients
        round.map_clients(self._send_sums, asked)
        round.count_bytes(down=len(asked) * round.model_bytes)
        sums = round.sum_of(self)
        round.log("headrefit/classes_seen", (sums["counts"] > 0).sum())
        round.score_with(discriminant(**sums, prior=self._prior, shrinkage=self.shrinkage))

    @torch.no_grad()
    def _send_sums(self, local: Local) -> None:
        classes, total = torch.arange(len(self._prior), device=self._prior.device), Tensors()
        for images, labels in local.train.batches():
            with local.autocast():
                features = local.module.features(images)
            features, members = features.double(), (labels == classes[:, None]).double()
            own = members.sum(1), members @ features, features.T @ features
            for name, part in zip(("counts", "sums", "products"), own, strict=True):
                total[name] = total.get(name, 0) + part
        # As shares of all images, they stay in the range of the server's sum.
        local.send(self, {name: part / self._images for name, part in total.items()})


def discriminant(
    counts: Tensor, sums: Tensor, products: Tensor, prior: Tensor, shrinkage: float
) -> Tensors:
    """The head whose logits are the classes' log-posteriors. The sums may have a common factor."""
    held, centre = counts > 0, sums.sum(0) / counts.sum()
    offsets = torch.where(held[:, None], sums / counts[:, None] - centre, 0)
    total = products / counts.sum() - centre.outer(centre)
    within = total - (offsets.T * counts / counts.sum()) @ offsets
    within.diagonal().add_(shrinkage * total.diagonal().mean().clamp(min=FLOOR))
    # The solver that checks its result would raise its own error for a run that has diverged.
    weight = torch.linalg.solve_ex(within, offsets.T).result.T
    bias = prior.log() - (weight * (centre + offsets / 2)).sum(1)
    # An absent class has no weight. The others' weights average to none, so one always beats it.
    bias = torch.where(held, bias, bias.where(held, np.inf).min() + np.log(FLOOR))
    return {"head.linear.weight": weight.float(), "head.linear.bias": bias.float()}


def _require_linear_head(setup: Setup) -> None:
    head, width = setup.module.head, setup.module.num_features
    layer = getattr(head, "linear", None) if type(head).forward is Head.forward else None
    require(
        isinstance(layer, nn.Linear) and layer.out_features == setup.num_classes,
        f"HeadRefit fits a linear layer with a logit for each class, which {type(head).__name__} "
        "is not: choose another model.head"
        if width
        else "HeadRefit fits the head, so the module's forward must end in an nn.Linear",
    )
    require(head.linear.bias is not None, "HeadRefit needs a bias in the last layer, for the prior")
    require(
        width <= MOST_FEATURES,
        f"HeadRefit solves a square matrix over at most {MOST_FEATURES:,} features, and the "
        f"backbone gives {width:,}: pool them",
    )
