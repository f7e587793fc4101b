"""Adding the clinical scores to an evaluation, and keeping their calibration in a checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from fl_lightning._base.calibration import Calibration
from fl_lightning._base.clinical import Cases, clinical_names
from fl_lightning.errors import require
from fl_lightning.evaluation.calibrating import calibrate
from fl_lightning.evaluation.scoring import Evaluation

UNCALIBRATED = (
    "the checkpoint has no calibration. A run adds one to best.ckpt when it finishes, if it has "
    "validation images"
)


@dataclass(frozen=True)
class Clinic:
    """What the clinical scores need to know besides a model's outputs."""

    classes: Sequence[str]
    ordered: bool
    target_sensitivity: float | None = None

    def names(self) -> list[str]:
        return clinical_names(self.classes, self.ordered)

    def fitted_on(self, validation: Evaluation) -> Evaluation:
        outputs = validation.probabilities, validation.labels
        return self.added_to(validation, calibrate(*outputs, self.ordered, self.target_sensitivity))

    def added_to(self, evaluation: Evaluation, calibration: Calibration | None) -> Evaluation:
        outputs = evaluation.labels, evaluation.predictions, evaluation.probabilities
        return replace(evaluation, cases=Cases(*outputs, self.classes, self.ordered, calibration))


def calibration_entries(validation: Evaluation | None) -> dict[str, Any]:
    """For a checkpoint. The outputs allow another operating point without the images."""
    if not (validation and validation.calibration):
        return {}
    outputs = torch.tensor(validation.probabilities), torch.tensor(validation.labels)
    return {"calibration": asdict(validation.calibration), "validation_outputs": outputs}


def calibration_in(
    checkpoint: Mapping[str, Any], target_sensitivity: float | None
) -> Calibration | None:
    """The run's own, unless another target is given."""
    if target_sensitivity is None:
        return Calibration.restore(checkpoint.get("calibration"))
    require("calibration" in checkpoint, f"trainer.target_sensitivity is set, but {UNCALIBRATED}")
    require_thresholds(checkpoint["ordered"], target_sensitivity)
    probabilities, labels = checkpoint["validation_outputs"]
    return calibrate(probabilities.numpy(), labels.numpy(), True, target_sensitivity)


def require_thresholds(ordered: bool, target_sensitivity: float | None) -> None:
    require(
        ordered or target_sensitivity is None,
        "trainer.target_sensitivity is for referring the higher grades, but the classes have no "
        "order: list them from lowest to highest in data.source.classes",
    )
