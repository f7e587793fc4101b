"""A study's W&B workspace."""

import re
import sys
from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as ws
from wandb_workspaces.expr import And

from fl_lightning._base.console import say
from fl_lightning.errors import first_line
from fl_lightning.experiment.settings import short_name
from fl_lightning.study.plan import Plan
from fl_lightning.study.report_settings import declared_metrics
from fl_lightning.tracking.wandb_run import label_key

LABELS = "trainer.wandb.labels"
METRICS = ("auoc", "amae", "mae", "kendall_tau_b", "balanced_accuracy", "quadratic_kappa")
COSTS = ("train_seconds", "aggregate_seconds", "bytes_up", "bytes_down")
PER_CLIENT = ("loss", "weight", "val/amae", "val/balanced_accuracy", "seconds")


def build_workspace(plan: Plan, entity: str, project: str) -> Any:
    axes = [f"{LABELS}.{label_key(axis)}" for axis in plan.axes]
    groups = sorted({run.config["trainer"]["wandb"]["group"] for run in plan.runs})
    metrics = [*METRICS, *declared_metrics(run.config for run in plan.runs)]
    tests = [f"test/{metric}" for metric in metrics]
    sections = {
        "Summary": [
            *(panels.BarPlot(title=key, metrics=[key], groupby_aggfunc="mean") for key in tests),
            panels.RunComparer(diff_only=True),
        ],
        "Validation": [_curve(f"val/{name}") for name in (*metrics, "loss")],
        "Training and cost": [_curve(key) for key in ("train/loss", *COSTS)],
        "Clients": [
            panels.LinePlot(
                title=f"{name}, by client", x="round", metric_regex=rf"^client/\d+/{name}$"
            )
            for name in PER_CLIENT
        ],
        **{name: [*map(_curve, keys)] for name, keys in _methods_keys(plan).items() if keys},
        "Plots": [
            panels.MediaBrowser(title=name, media_keys=[f"plots/{name}"])
            for name in ("confusion", "partition")
        ],
    }
    return ws.Workspace(
        entity=entity,
        project=project,
        # W&B refuses emoji there.
        name=re.sub(r"[^\w .,()+-]", "", plan.name) or "study",
        sections=[
            ws.Section(name=name, panels=own, is_open=True) for name, own in sections.items()
        ],
        settings=ws.WorkspaceSettings(x_axis="round", max_runs=min(len(plan.runs), 100)),
        runset_settings=ws.RunsetSettings(
            filters=And(ws.Metric("Group").isin(groups)),
            groupby=[ws.Config(axis) for axis in axes],
            pinned_columns=[f"summary:{key}" for key in (*tests, "best_round")],
        ),
    )


def _methods_keys(plan: Plan) -> dict[str, Sequence[str]]:
    """By each of the study's methods, what it asks to have shown."""
    sys.path.append(plan.workdir)
    entries = (entry for run in plan.runs for entry in run.config["trainer"]["callbacks"])
    found = {}
    for path in dict.fromkeys(entry["class_path"] for entry in entries):
        try:
            found[short_name(path)] = getattr(resolve_name(path), "dashboard_keys", ())
        # A user's module can fail to import with any error.
        except Exception as error:
            say(f"{path} gets no section, because it cannot be imported: {first_line(error)}")
    return found


def _curve(key: str) -> Any:
    """An earlier stage logs `<stage>/<group>/<name>`, against rounds of its own."""
    first, *rest = key.split("/")
    x = f"{first}/round" if len(rest) > 1 and first not in ("client", "train") else "round"
    return panels.LinePlot(
        title=key, x=x, y=[key], groupby_aggfunc="mean", groupby_rangefunc="stddev"
    )
