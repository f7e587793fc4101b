from fl_lightning.errors import require, require_at_least
from fl_lightning.hooks import Callback, Round, Setup


class EarlyStopping(Callback):
    """Stops when the monitored validation score has not improved for some rounds.

    Args:
        patience: How many rounds without improvement end the run.
        warmup: Rounds that do not count against the patience.
    """

    def __init__(self, patience: int = 10, warmup: int = 0) -> None:
        require_at_least(1, patience=patience)
        require_at_least(0, warmup=warmup)
        self.patience = patience
        self.warmup = warmup

    def setup(self, setup: Setup) -> None:
        require(
            len(setup.validation), "EarlyStopping needs validation images: set data.val_fraction"
        )

    def on_round_end(self, round: Round) -> None:
        if round.number - max(round.best_round, self.warmup) >= self.patience:
            round.stop()
