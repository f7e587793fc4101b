"""The settings that shipped studies have gained. Light to import.

Such a setting changes the ids of some runs. So a study's folder keeps the edition that it began
under: its finished runs stay done, and any that it gains are comparable with them.
"""

from pathlib import Path
from typing import Any

from fl_lightning.experiment.presets import studies

FIRST_EDITION, EDITION = 1, 2
# The edition from which shipped studies turn on each switch, wherever they do.
SINCE = {
    "trainer.callbacks.MOON.batch_statistics": 2,
    # It was the default in the revision of the first edition.
    "trainer.callbacks.OrdinalPrior.feedback": 2,
}


def as_of(edition: int, content: dict[str, Any], path: Path) -> dict[str, Any]:
    """The content of the study file at `path`. A user's own file always counts as it is."""

    def earlier(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return {
            key: earlier(one)
            for key, one in part.items()
            if not (one == "true" and SINCE.get(key, FIRST_EDITION) > edition)
        }

    is_shipped = path.resolve() in {one.resolve() for one in studies().values()}
    return earlier(content) if edition < EDITION and is_shipped else content
