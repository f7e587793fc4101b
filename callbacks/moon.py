from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_lightning.errors import require, require_at_least, require_positive
from fl_lightning.hooks import (
    Assumption,
    Callback,
    Local,
    Setup,
    Step,
    Tensors,
    own_parameters,
)

PROJECTION = "moon_projection"


class MOON(Callback):
    """Draws a client's features towards the global model's, and away from its previous model's.

        local loss + μ·ℓ
        ℓ = −log(exp(a/τ) / (exp(a/τ) + exp(b/τ)))
        a = cos(z, z_global),  b = cos(z, z_previous)

    z is an image's features after a projection by two linear layers, under the model in training.
    `z_global` is the same under the global model, and `z_previous` under the client's model from
    the last round in which it trained. Those two models are frozen and in eval mode. cos is the
    cosine similarity, and ℓ is averaged over the batch. In a client's first round the global model
    stands in for its previous one, so ℓ = ln 2.

    Logs each client's `contrastive_loss` (ℓ) and `global_similarity` (a). The previous models are
    kept in the run folder.

    Source: Li et al., 2021. The projection is trained and averaged with the model, so clients send
    its weights too.

    Departures:

    - The projection has no activation, and the head classifies from the backbone's features, as in
      the code of Corbetta et al., 2025. Li et al. put a ReLU in the projection, and classify from
      z.
    - The code of Corbetta et al. leaves the global model in train mode, where it normalises by each
      batch's statistics.

    Args:
        mu: The weight μ of the contrastive loss. At 0 the method is FedAvg.
        temperature: Divides the similarities (τ). The lower it is, the more a small difference
            between them counts.
        projection_size: The length of the projected features z. The layer before them is as wide as
            the backbone's features.

    Examples:
        In the first round no client has a previous model, so the contrastive loss is ln 2.

        >>> import json
        >>> from fl_lightning import Client, FederatedData, FederatedTrainer
        >>> from fl_lightning.callbacks import MOON
        >>> from fl_lightning.data import Phantom
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> trainer = FederatedTrainer(rounds=1, devices=1, callbacks=[MOON()])
        >>> results = trainer.fit(Client(), data)
        >>> row = json.loads((trainer.folder / "metrics.jsonl").read_text())
        >>> round(row["train/contrastive_loss"], 3)
        0.693
    """

    run_order = 90
    assumes = (Assumption.EXCHANGE,)
    dashboard_keys = ("train/contrastive_loss", "train/global_similarity")

    def __init__(
        self, mu: float = 5.0, temperature: float = 0.5, projection_size: int = 1024
    ) -> None:
        require_at_least(0, mu=mu)
        require_positive(temperature=temperature, projection_size=projection_size)
        self.mu = mu
        self.temperature = temperature
        self.projection_size = projection_size

    def setup(self, setup: Setup) -> None:
        width = setup.module.num_features
        require(width, "MOON contrasts features, so the module's forward must end in an nn.Linear")
        if not any(name.startswith("backbone.") for name in own_parameters(setup.module)):
            setup.note("MOON acts on the backbone, and this one is frozen: the run is FedAvg")
        self._projection = setup.add_module(
            PROJECTION,
            lambda: nn.Sequential(nn.Linear(width, width), nn.Linear(width, self.projection_size)),
        )
        self._shared = setup.module.frozen_state()
        # The copies hold the model's own frozen tensors.
        memo = {id(tensor): tensor for tensor in self._shared.values()}
        self._global, self._previous = (
            deepcopy(setup.module, dict(memo)).eval().requires_grad_(False) for _ in range(2)
        )
        self._loaded_round = 0

    def on_client_start(self, local: Local) -> None:
        if self._loaded_round != local.round:
            self._global.load_state_dict(self._representation(local.global_weights), strict=False)
            self._loaded_round = local.round
        self._frozen = [self._global]
        if previous := local.load_state(self):
            self._previous.load_state_dict(previous, strict=False)
            self._frozen.append(self._previous)

    def penalty(self, local: Local, step: Step) -> Tensor:
        with torch.no_grad():
            targets = [
                model.additions[PROJECTION](model.features(step.images)) for model in self._frozen
            ]
        z = self._projection(step.features).float()
        toward, away = (functional.cosine_similarity(z, targets[at].float()) for at in (0, -1))
        loss = functional.softplus((away - toward) / self.temperature).mean()
        local.log("contrastive_loss", loss)
        local.log("global_similarity", toward)
        return self.mu * loss

    def on_client_end(self, local: Local) -> None:
        local.save_state(self, self._representation(local.module.state_dict()))

    def _representation(self, weights: Mapping[str, Tensor]) -> Tensors:
        """The tensors that z depends on, and that are not frozen."""
        parts = ("backbone.", f"additions.{PROJECTION}.")
        return {
            name: tensor
            for name, tensor in weights.items()
            if name.startswith(parts) and name not in self._shared
        }
