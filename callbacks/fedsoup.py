from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fl_lightning.errors import require, require_at_least
from fl_lightning.hooks import (
    Assumption,
    Callback,
    Local,
    Setup,
    Tensors,
    mean_loss,
)

START_SHARE = 0.75


class FedSoup(Callback):
    """Lets each client average its trained model with those global models that help it.

    From round `start` on, client k keeps a soup s: the mean of the m global models that it has
    accepted so far. After training it compares two averages on its validation images,

        (m·s + θ_k + θ) / (m + 2)   and   (m·s + θ_k) / (m + 1)

    where `θ_k` is its trained model and θ the round's global model. If the first has the lower
    loss, it accepts θ into the soup. It sends the better of the two, which is also its personal
    model. Running statistics are averaged in the same way. A client without validation images
    accepts no model.

    The run selects and reports the global model, and scores the personal ones under `personal` in
    the results. Logs each client's `soup_size`, m.

    Source: Chen et al., 2023. Clients send nothing more than under FedAvg.

    Departure: models are compared by the head's loss, since accuracy ignores how far a grade is
    off.

    Args:
        start: The first round with a soup. Before it the method is FedAvg, and `EarlyStopping`
            waits for it. By default the round after three quarters of the run, and it stays there
            if the run is extended later.

    Examples:
        >>> import json
        >>> from fl_lightning import Client, FederatedData, FederatedTrainer
        >>> from fl_lightning.callbacks import FedSoup
        >>> from fl_lightning.data import Phantom
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> trainer = FederatedTrainer(rounds=2, devices=1, callbacks=[FedSoup(start=2)])
        >>> results = trainer.fit(Client(), data)
        >>> lines = (trainer.folder / "metrics.jsonl").read_text().splitlines()
        >>> rows = [json.loads(line) for line in lines]
        >>> ["train/soup_size" in row for row in rows]
        [False, True]
    """

    # Clients end in reverse order, so the later methods see the model as it was trained.
    run_order = 30
    assumes = (Assumption.NO_OTHER_PERSONAL_MODELS,)
    dashboard_keys = ("train/soup_size",)

    def __init__(self, start: int | None = None) -> None:
        require_at_least(1, start=start)
        self.start = start

    def setup(self, setup: Setup) -> None:
        require(len(setup.validation), "FedSoup needs validation images: set data.val_fraction")
        self.warmup_rounds = self.start or int(START_SHARE * setup.rounds) + 1
        if self.warmup_rounds > setup.rounds:
            setup.note(
                f"FedSoup starts in round {self.start}, but the run ends after {setup.rounds}: "
                "until then it is FedAvg"
            )

    def on_client_end(self, local: Local) -> None:
        if local.round < self.warmup_rounds:
            return
        module, latest = local.module, local.global_weights
        frozen = module.frozen_state()
        trained = {
            name: tensor.clone()
            for name, tensor in module.state_dict().items()
            if name in latest and name not in frozen and tensor.is_floating_point()
        }
        state = local.load_state(self) or {"soup": {}, "count": 0}
        soup, count = state["soup"] or trained, state["count"]
        adopted = _with_one_more(soup, count, trained)
        widened = _with_one_more(adopted, count + 1, latest)
        accepts = len(local.validation) > 0 and _loss(local, widened) < _loss(local, adopted)
        if accepts:
            adopted, soup, count = widened, _with_one_more(soup, count, latest), count + 1
        module.load_state_dict(adopted, strict=False)
        for name, change in local.update.items():
            change += adopted[name] - trained[name]
        local.save_state(self, {"soup": soup if count else {}, "count": count, "own": adopted})
        local.log("soup_size", count)

    def personalize(self, local: Local) -> None:
        if state := local.load_state(self):
            local.module.load_state_dict(state["own"], strict=False)

    def state_dict(self) -> dict[str, Any]:
        """A run that is given more rounds keeps its start."""
        return {"start": self.warmup_rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.warmup_rounds = state["start"]


def _with_one_more(mean: Tensors, count: int, model: Mapping[str, Tensor]) -> Tensors:
    # A constant mask may hold infinities, between which there is no mean.
    return {
        name: torch.where(old == model[name], old, old.lerp(model[name], 1 / (count + 1)))
        for name, old in mean.items()
    }


def _loss(local: Local, model: Tensors) -> float:
    local.module.load_state_dict(model, strict=False)
    return mean_loss(local, local.validation)
