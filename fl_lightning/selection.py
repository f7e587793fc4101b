"""Validating the model after each round, and selecting the best round."""

import math

from fl_lightning.data.prepared import TrainingData
from fl_lightning.data.samples import Samples
from fl_lightning.data.splitting import members_by_client
from fl_lightning.errors import require, suggestion
from fl_lightning.evaluation import CLIENT_SCORES, evaluate, mean_scores
from fl_lightning.hooks import implementing
from fl_lightning.local import Site, Visit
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
        evaluation = evaluate(site.module, self._data.validation, site.workers)
        metrics = {f"val/{name}": value for name, value in evaluation.scores().items()}
        for client, rows in enumerate(self._rows):
            if len(rows):
                confusion = evaluation.confusion(rows)
                for name in CLIENT_SCORES:
                    metrics[f"client/{client}/val/{name}"] = SCORES[name](confusion)
        if self._monitor.startswith("personal/"):
            personal = score_personal_models(site, self._data, round, {})
            means = mean_scores([scores["val"] for scores in personal.values() if "val" in scores])
            metrics |= {f"personal/{name}": value for name, value in means.items()}
        return metrics


def score_personal_models(
    site: Site, data: TrainingData, round: int, shared_sets: dict[str, Samples]
) -> dict[int, dict[str, dict[str, float]]]:
    """Each client's own model on its validation samples ("val"), and on each of `shared_sets`."""
    own = {}
    for client in site.workers.share({c: len(held.train) for c, held in data.clients.items()}):
        visit = Visit(site, round, client, data.clients[client], "personal", throw_away=True)
        for callback in implementing(site.stage.callbacks, "personalize"):
            callback.personalize(visit)
        own[client] = {
            name: evaluate(site.module, samples, site.workers, shared=False).scores()
            for name, samples in ({"val": visit.validation} | shared_sets).items()
            if len(samples)
        }
    site.weights.reset_module()
    return site.workers.gather(own)
