"""The `export` command, and the folder that it writes."""

import io
import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.export import Dim

from fl_lightning import __version__
from fl_lightning._base import calibration
from fl_lightning._base.calibration import Calibration
from fl_lightning._base.console import say
from fl_lightning._base.files import atomic_write
from fl_lightning._base.formats import FORMAT_VERSION
from fl_lightning.client import Client
from fl_lightning.data import decoding
from fl_lightning.errors import InputError, first_line, listing, require
from fl_lightning.federation.checkpoints import Checkpoint
from fl_lightning.hooks.wrapped import Wrapped, contiguous, unwrapped
from fl_lightning.inference.checkpoint import eval_batch_size

PROMISE = {
    "input": "float32 of shape (N, C, H, W), with values in [0, 1]. The program normalises them",
    "outputs": ["the classes' probabilities, (N, classes)", "the predicted class's position, (N,)"],
}


class Grader(nn.Module):
    def __init__(self, model: Client) -> None:
        super().__init__()
        self.model = unwrapped(model)
        self._probabilities, self._decide = model.head.probabilities, model.decide
        self._channels_last = model._channels_last

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        images = images if self._channels_last else contiguous(images)
        probabilities = self._probabilities(self.model(images))
        return probabilities, self._decide(probabilities)


def export_model(
    checkpoint: Checkpoint, model: Client, folder: Path, overwrite: bool, fitted: Calibration | None
) -> Path:
    """`model` holds the checkpoint's weights, on the CPU."""
    files = _sources()
    names = [*files, "model.pt2", "model.safetensors", "model.json"]
    taken = [name for name in names if (folder / name).exists()]
    require(
        overwrite or not taken,
        f"{folder} holds {listing(taken, 3)}: choose another output, or set overwrite=true",
    )
    mean, std = model._mean_and_std()
    about = {
        "format_version": FORMAT_VERSION,
        "versions": {"fl-lightning": __version__, "torch": torch.__version__},
        "round": checkpoint["round"],
        "classes": checkpoint["classes"],
        "preprocessing": checkpoint["preprocessing"],
        "mean": mean,
        "std": std,
        "backbone": type(model.backbone).__name__,
        "head": type(model.head).__name__,
        "prediction": model.rule,
        "batch_size": eval_batch_size(checkpoint),
        "program": PROMISE,
        "calibration": fitted and asdict(fitted),
    }
    if "privacy" in checkpoint:
        about["privacy"] = checkpoint["privacy"]
    if isinstance(model, Wrapped):
        # Its `forward` does all of these.
        about |= {"mean": 0.0, "std": 1.0, "backbone": type(model.module).__name__, "head": None}
    text = json.dumps(about, indent=2) + "\n"
    # Neither format takes channels-last tensors, and safetensors no shared ones.
    for parameter in model.parameters():
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    state = {
        name: tensor.contiguous().clone()
        for name, tensor in unwrapped(model).state_dict().items()
        if isinstance(tensor, Tensor)
    }
    files["model.pt2"] = _program(model, checkpoint["preprocessing"]["shape"])
    files["model.safetensors"] = safetensors.torch.save(state, {"model.json": text})
    files["model.json"] = text.encode()
    for name, content in files.items():
        with atomic_write(folder / name) as file:
            file.write(content)
    say(f"The model of round {checkpoint['round']} is in {folder}, with predict.py to run it")
    if "privacy" in checkpoint and fitted:
        say("Its calibration, in model.json, is from validation images, which ε does not cover")
    return folder


def _sources() -> dict[str, bytes]:
    """The very code that decoded the training images, and calibrated the test's."""
    script = Path(__file__).with_name("standalone.py").read_text(encoding="utf-8")
    script = script.replace(decoding.__name__, "decoding").replace(
        calibration.__name__, "calibration"
    )
    files = {
        "predict.py": script.encode(),
        "calibration.py": Path(calibration.__file__).read_bytes(),
    }
    return files | {
        f"decoding/{file.name}": file.read_bytes()
        for file in Path(decoding.__file__).parent.glob("*.py")
    }


@torch.no_grad()
def _program(model: Client, shape: tuple[int, ...]) -> bytes:
    grader, saved = Grader(model).eval(), io.BytesIO()
    images = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    try:
        program = _for_any_batch(grader, torch.zeros(2, *shape))
        # A forward pass that depends on the batch in plain Python would export without complaint.
        for batch in (images, images[:1]):
            theirs, ours = program.module()(batch)[0], grader(batch)[0]
            torch.testing.assert_close(theirs, ours, rtol=0, atol=1e-4)
    # Users' modules fail to trace with errors of many types.
    except Exception as error:
        raise InputError(f"torch.export cannot capture the model: {first_line(error)}") from error
    # These name the files that the model's code lay in.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, saved)
    return saved.getvalue()


def _for_any_batch(grader: Grader, images: Tensor) -> torch.export.ExportedProgram:
    from torch._dynamo.exc import UserError  # Slow to import.

    export = partial(torch.export.export, grader, (images,), dynamic_shapes=({0: Dim.DYNAMIC},))
    try:
        return export()
    except UserError:
        # Python's own `len(x)` fixes the batch's size. The strict tracer follows it.
        return export(strict=True)
