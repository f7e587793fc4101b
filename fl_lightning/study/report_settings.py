"""The `report` section of a study. Light to import."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from fl_lightning._base.clinical import AT_LEAST, OF_RANKING, OF_REFERRAL, OVERALL, is_clinical
from fl_lightning._base.scores import SCORES, WORST_SITE, is_part_of
from fl_lightning.errors import listing, require, suggestion
from fl_lightning.experiment.settings import Config
from fl_lightning.study.file import as_list, as_text
from fl_lightning.study.grid import Axes, Labels, known_labels


@dataclass(frozen=True)
class ReportSettings:
    """How the axes are laid out, and what is compared.

    Attributes:
        columns: The axis across the tables.
        rows: The axis down them. Each combination of the other axes gets a block.
        heterogeneity: The axis along which the figures show the scores.
        metrics: The first is the one that is tuned and compared. Empty for the runs' usual ones.
        baseline: Each entry is the labels that turn a setting into the one it is compared with.
        tune: The axes of which only the best value on validation is reported.
        referral: The grades that the figures and the tables of sites take as thresholds. Empty for
            the middle one.
        by: The columns of the label table whose values make subgroups.
    """

    columns: str | None
    rows: str | None
    heterogeneity: str | None
    metrics: list[str]
    baseline: list[Labels]
    tune: list[str]
    referral: list[str]
    by: list[str]

    @classmethod
    def of(cls, given: Mapping[str, Any], axes: Axes, test_axes: Sequence[str] = ()) -> Self:
        """`test_axes` change the test images, and so get no role that the user did not give."""
        known = [field.name for field in fields(cls)]
        for key in given:
            require(key in known, f"unknown key report.{key}{suggestion(key, known)}")
        tune = _texts(given.get("tune"))
        known_labels(dict.fromkeys(tune, ()), axes, "report.tune")
        shown = {axis: labels for axis, labels in axes.items() if axis not in tune}
        roles = _roles(given, shown, test_axes)
        metrics = _texts(given.get("metrics"))
        columns = roles["columns"]
        default = [{columns: _usual_baseline(axes[columns])}] if columns else []
        baselines = as_list(given.get("baseline", default) or None)
        baseline = [_baseline(entry, shown) for entry in baselines]
        referral, by = (_names(given.get(key), key) for key in ("referral", "by"))
        return cls(**roles, metrics=metrics, baseline=baseline, tune=tune, referral=referral, by=by)


def require_scores(
    metrics: Iterable[str], configs: list[Config], found: Sequence[str] = ()
) -> None:
    """`found` are the further scores of finished runs. Without any, the configs must tell."""
    known, declared = [*SCORES, *found], declared_metrics(configs)
    # What a module's own steps log shows only once it has run, and so do the grades.
    is_open = all(map(is_clinical, found)) and any("class_path" in one["model"] for one in configs)
    if not found:
        known += [*OVERALL, *(f"{kind}{AT_LEAST}GRADE" for kind in OF_RANKING + OF_REFERRAL)]
    awaited = [one for one in declared if not any(is_part_of(key, [one]) for key in found)]
    for metric in metrics:
        name = metric.removeprefix(WORST_SITE)
        is_expected = is_clinical(name) and not found
        require(
            name in known or is_part_of(name, awaited) or is_open or is_expected,
            f"report.metrics: {metric} is not one of {listing([*awaited, *known], 50)}, "
            f"with or without {WORST_SITE} in front",
        )


def declared_metrics(configs: Iterable[Config]) -> list[str]:
    models = (config["model"].get("init_args", config["model"]) for config in configs)
    given = (model.get("metrics") for model in models)
    return [*dict.fromkeys(name for one in given if isinstance(one, dict) for name in one)]


def _roles(given: Mapping[str, Any], axes: Axes, test_axes: Sequence[str]) -> dict[str, str | None]:
    head = "head" if "head" in axes else "model.head"
    usual = {"columns": "method", "rows": head, "heterogeneity": "partition"}
    roles = {role: given[role] and as_text(given[role]) for role in usual if role in given}
    named = [axis for axis in roles.values() if axis]
    known_labels(dict.fromkeys(named, ()), axes, "report")
    require(len(set(named)) == len(named), "report gives one axis two roles")
    for role, axis in usual.items():
        if role not in roles and axis in axes and axis not in roles.values():
            roles[role] = axis
    for role in ("columns", "heterogeneity", "rows"):
        if role not in roles:
            taken = (*roles.values(), *test_axes)
            roles[role] = next((axis for axis in axes if axis not in taken), None)
    return roles


def _usual_baseline(labels: Any) -> str:
    return next((label for label in labels if label.casefold() == "fedavg"), labels[0])


def _baseline(entry: Any, axes: Axes) -> Labels:
    require(
        entry and isinstance(entry, dict),
        f"report.baseline must give axes their labels, such as {{method: FedAvg}}, not {entry}",
    )
    rule = {axis: [as_text(label)] for axis, label in entry.items()}
    return {axis: label for axis, (label,) in known_labels(rule, axes, "report.baseline").items()}


def _names(value: Any, key: str) -> list[str]:
    """Unlike elsewhere, 0 is a name here: that of a grade."""
    names = as_list(value)
    require(
        all(name not in ("", None) and not isinstance(name, dict | list) for name in names),
        f"report.{key} must be a name or a list of names, not {value}",
    )
    return [*dict.fromkeys(map(as_text, names))]


def _texts(value: Any) -> list[str]:
    return [*map(as_text, as_list(value or None))]
