"""Starting from the weights of an earlier run."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from fl_lightning._base.console import say
from fl_lightning._base.formats import require_known_format
from fl_lightning._base.storage import load_tensors, require_intact
from fl_lightning.errors import listing, require
from fl_lightning.models.lora import BASE, is_an_adapters, merged
from fl_lightning.models.projection import PROJECTION

HEAD = "head."
AFTER_BACKBONE = (f"{PROJECTION}.", HEAD)


def start_from(model: nn.Module, path: Path, num_classes: int, lora_rank: int | None) -> None:
    checkpoint = _read(path)
    settings = checkpoint.get("config", {}).get("model", {})
    settings = settings.get("init_args", settings)
    needed, given = model.state_dict(), checkpoint["state_dict"]
    given = {name: one for name, one in given.items() if not name.startswith("additions.")}
    if (rank := settings.get("lora_rank")) and rank != lora_rank:
        given = merged(given)
    if lora_rank and not any(map(is_an_adapters, given)):
        names = {name.replace(BASE, ""): name for name in needed}
        given = {names.get(name, name): one for name, one in given.items()}
        given |= {name: one for name, one in needed.items() if is_an_adapters(name)}
    unfit = [name for name in needed | given if _shape(needed, name) != _shape(given, name)]
    require(
        not (in_body := [name for name in unfit if not name.startswith(AFTER_BACKBONE)]),
        f"model.init_from: the weights in {path} do not fit this model, at {listing(in_body, 3)}. "
        "Give it that run's model.backbone and model.norm, and images of its channels and size",
    )
    ours = type(model.get_submodule("head")).__name__
    head = settings.get("head")
    theirs = head["class_path"].rpartition(".")[2] if isinstance(head, Mapping) else ours
    count = len(checkpoint.get("classes", range(num_classes)))
    if any(name.startswith(PROJECTION) for name in unfit):
        say(f"Only the backbone starts from {path}, which has another model.projection_size")
        given = {name: one for name, one in given.items() if not name.startswith(AFTER_BACKBONE)}
    elif unfit or (theirs, count) != (ours, num_classes):
        named = f"the head {theirs}" if theirs != ours else "another head"
        reason = f"{count} classes, not {num_classes}" if count != num_classes else named
        kept = "and its projection start" if hasattr(model, PROJECTION) else "starts"
        say(f"Only the backbone {kept} from {path}, which has {reason}")
        given = {name: one for name, one in given.items() if not name.startswith(HEAD)}
    for name in ("mean", "std"):
        if (used := settings.get(name, now := getattr(model, name))) != now:
            say(f"model.{name} is {now}, but {path} was trained with {used}")
    needed.update(given)
    model.load_state_dict(needed)


def _read(path: Path) -> Mapping[str, Any]:
    file = path / "best.ckpt" if path.is_dir() else path
    require(
        file.is_file(),
        f"model.init_from: there is no {file}. Finish that run first, or name a checkpoint",
    )
    if zipfile.is_zipfile(file):
        require_intact(file)
    content = load_tensors(file)
    require(
        isinstance(content, Mapping) and isinstance(content.get("state_dict"), Mapping),
        f"model.init_from: {file} is no checkpoint, since it has no state_dict",
    )
    if "format_version" in content:
        require_known_format(content, file)
    require(
        not content.get("personal_only"),
        f"model.init_from: {path} has a model for each client, and no global one: name one of the "
        f"checkpoints in {file.parent / 'personal'}",
    )
    return content


def _shape(state: Mapping[str, Any], name: str) -> object:
    """What `get_extra_state` gives may have any form."""
    is_free = name.endswith("_extra_state")
    return name in state and (is_free or getattr(state[name], "shape", None))
