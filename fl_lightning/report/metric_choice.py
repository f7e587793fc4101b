"""Which scores a report shows."""

from fl_lightning._base.scores import NEED_ORDER, SCORES, score_names
from fl_lightning.errors import require
from fl_lightning.report.records import Record
from fl_lightning.report.table import OwnMetric, lower_is_better, plain_metric
from fl_lightning.study.report_settings import declared_metrics, require_scores

ORDINAL_METRICS = ["auoc", "amae", "mae", "kendall_tau_b", "balanced_accuracy"]


def own_scores(runs: list[Record], split: str = "test") -> list[str]:
    """The scores of finished runs that are not shipped."""
    names = (name for run in runs for name in score_names(run.results.get(split, {})))
    return [name for name in dict.fromkeys(names) if name not in SCORES]


def chosen_metrics(given: list[str], runs: list[Record]) -> list[str]:
    found = own_scores(runs)
    require_scores(given, [run.config for run in runs], found)
    metrics = [_with_direction(name, runs) for name in given or _usual(runs, found)]
    for metric in metrics:
        require(
            metric == plain_metric(metric) or lower_is_better(metric) is not None or not found,
            f"report.metrics: {plain_metric(metric)} does not say whether higher is better, so it "
            "has no worst site",
        )
    return metrics


def _usual(runs: list[Record], found: list[str]) -> list[str]:
    """The monitor, those of the publication that selects on its kind, and the user's numbers."""
    monitored = runs[0].config["trainer"]["monitor"].partition("/")[2]
    is_ordinal = monitored in NEED_ORDER or (
        monitored not in ("loss", *SCORES) and any(run.results.get("ordered") for run in runs)
    )
    usual = ORDINAL_METRICS if is_ordinal else ["balanced_accuracy", "accuracy"]
    own = [name for name in declared_metrics(run.config for run in runs) if name in found]
    return [*dict.fromkeys([monitored] * (monitored in (*SCORES, *found)) + usual + own)]


def _with_direction(metric: str, runs: list[Record]) -> str:
    if (name := plain_metric(metric)) in SCORES:
        return metric
    said = {run.results.get("higher_is_better", {}).get(name) for run in runs} - {None}
    return OwnMetric.of(metric, said.pop() if len(said) == 1 else None)
