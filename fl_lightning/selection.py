"""Validating the model after each round, and selecting the best round."""

import math

from fl_lightning.data.prepared import TrainingData
from fl_lightning.data.splitting import members_by_client
from fl_lightning.errors import require, suggestion
from fl_lightning.evaluation import CLIENT_SCORES, evaluate, mean_scores
from fl_lightning.local import Site
from fl_lightning.personal import is_personal_only, score_personal_models
from fl_lightning.scores import LOWER_IS_BETTER, SCORES


def parse_monitor(monitor: str) -> str:
    """The key in `metrics.jsonl` that `monitor` means."""
    key = monitor if "/" in monitor else f"val/{monitor}"
    known = [f"{group}/{name}" for group in ("val", "personal") for name in ("loss", *SCORES)]
    require(
        key in known,
        f"monitor {monitor!r} is not val/ or personal/ with one of loss, {', '.join(SCORES)}"
        f"{suggestion(key, known)}",
    )
    return key


class Selection:
    """Selects the latest round. Stages other than the main one have nothing to validate."""

    def __init__(self) -> None:
        self.best_round = 0
        self.best_value: float | None = None

    def validate(self, round: int) -> dict[str, float]:
        self.best_round = round
        return {}


class ValidationSelection(Selection):
    """Selects the first round with the best score. While it is undefined, the latest round."""

    def __init__(self, site: Site, data: TrainingData, monitor: str) -> None:
        super().__init__()
        self._site, self._data, self._monitor = site, data, monitor
        owners = data.validation_owners
        self._rows = members_by_client(owners, int(owners.max(initial=0)) + 1)

    def validate(self, round: int) -> dict[str, float]:
        metrics = self._scores(round) if len(self._data.validation) else {}
        value = metrics.get(self._monitor, math.nan)
        sign = 1 if self._monitor.partition("/")[2] in LOWER_IS_BETTER else -1
        if self.best_value is None or sign * value < sign * self.best_value:
            self.best_round = round
            self.best_value = value if math.isfinite(value) else None
        return metrics

    def _scores(self, round: int) -> dict[str, float]:
        site = self._site
        personal_only = is_personal_only(site.stage.callbacks)
        metrics = {} if personal_only else self._global_scores()
        if personal_only or self._monitor.startswith("personal/"):
            personal = score_personal_models(site, self._data, round)
            scores = {client: own["val"] for client, own in personal.items() if own}
            means = mean_scores(list(scores.values()))
            metrics |= {f"personal/{name}": value for name, value in means.items()}
            if personal_only:
                metrics |= {f"val/{name}": value for name, value in means.items()}
                for client, own in scores.items():
                    metrics |= {f"client/{client}/val/{name}": own[name] for name in CLIENT_SCORES}
        return metrics

    def _global_scores(self) -> dict[str, float]:
        evaluation = evaluate(self._site.module, self._data.validation, self._site.workers)
        metrics = {f"val/{name}": value for name, value in evaluation.scores().items()}
        for client, rows in enumerate(self._rows):
            if len(rows):
                confusion = evaluation.confusion(rows)
                for name in CLIENT_SCORES:
                    metrics[f"client/{client}/val/{name}"] = SCORES[name](confusion)
        return metrics
