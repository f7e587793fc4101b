"""Which scores a report shows."""

from fl_lightning._base.clinical import is_clinical
from fl_lightning._base.scores import NEED_ORDER, SCORES, score_names
from fl_lightning.errors import require
from fl_lightning.report.records import Record
from fl_lightning.report.table import OwnMetric, lower_is_better, plain_metric
from fl_lightning.study.report_settings import declared_metrics, require_scores

ORDINAL_METRICS = ["auoc", "amae", "mae", "kendall_tau_b", "balanced_accuracy"]


def further_scores(runs: list[Record], split: str = "test") -> list[str]:
    """The scores of finished runs besides `SCORES`: the clinical ones, and the user's own."""
    names = (name for run in runs for name in score_names(run.results.get(split, {})))
    return [name for name in dict.fromkeys(names) if name not in SCORES]


def chosen_metrics(given: list[str], runs: list[Record]) -> list[str]:
    found = further_scores(runs)
    require_scores(given, [run.config for run in runs], found)
    metrics = [with_own_direction(name, runs) for name in given or _usual(runs, found)]
    has_own = not all(map(is_clinical, found))
    for metric in metrics:
        require(
            metric == plain_metric(metric) or lower_is_better(metric) is not None or not has_own,
            f"report.metrics: {plain_metric(metric)} does not say whether higher is better, so it "
            "has no worst site",
        )
    return metrics


def logged_metric(metrics: list[str], run: Record) -> str:
    """The first that rounds have. Of the clinical scores, they have only the monitored one."""
    monitored = run.config["trainer"]["monitor"].partition("/")[2]
    logged = (
        name
        for name in map(plain_metric, metrics)
        if isinstance(name, OwnMetric) or not is_clinical(name) or name == monitored
    )
    return next(logged, monitored if monitored in SCORES else "balanced_accuracy")


def _usual(runs: list[Record], found: list[str]) -> list[str]:
    """The monitor, those of the publication that selects on its kind, and the user's numbers."""
    monitored = runs[0].config["trainer"]["monitor"].partition("/")[2]
    is_ordinal = monitored in NEED_ORDER or (
        monitored not in ("loss", *SCORES) and any(run.results.get("ordered") for run in runs)
    )
    usual = ORDINAL_METRICS if is_ordinal else ["balanced_accuracy", "accuracy"]
    own = [name for name in declared_metrics(run.config for run in runs) if name in found]
    return [*dict.fromkeys([monitored] * (monitored in (*SCORES, *found)) + usual + own)]


def with_own_direction(metric: str, runs: list[Record]) -> str:
    if (name := plain_metric(metric)) in SCORES:
        return metric
    recorded = [run.results.get("higher_is_better", {}) for run in runs]
    said = {own[name] for own in recorded if name in own}
    if is_clinical(name) and not said:
        return metric
    said -= {None}
    return OwnMetric.of(metric, said.pop() if len(said) == 1 else None)
