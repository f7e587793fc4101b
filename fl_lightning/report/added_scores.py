"""Giving runs of the first release the clinical scores that their predictions allow."""

import math
from typing import Any

from fl_lightning._base.clinical import clinical_names
from fl_lightning._base.scores import is_higher_better
from fl_lightning.report.predictions import Predicted, predictions_if_sound
from fl_lightning.report.records import Record


def add_clinical_scores(run: Record) -> None:
    """In memory alone. What a run has stored stays as it is."""
    results = run.results
    possible = clinical_names(results["classes"], run.is_ordered, calibrated=False)
    names = [name for name in possible if name not in results["test"]]
    if not names or not (predicted := predictions_if_sound(run)):
        return
    results["test"] |= _scores(predicted, names)
    by_site = results.get("test_by_site", {})
    for site, scores in by_site.items():
        scores |= _scores(predicted.at(site), names)
    for name in names if by_site else ():
        values = {site: own[name] for site, own in by_site.items() if own[name] is not None}
        worst = (min if is_higher_better(name) else max)(values, key=values.__getitem__, default="")
        found = {"site": worst or None, "value": values.get(worst)}
        results.setdefault("test_worst_site", {})[name] = found


def _scores(predicted: Predicted | None, names: list[str]) -> dict[str, Any]:
    """None where undefined, as in `results.json`."""
    found = predicted.estimates(names).items() if predicted else ()
    return dict.fromkeys(names) | {name: value for name, value in found if math.isfinite(value)}
