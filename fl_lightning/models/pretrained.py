"""Pretrained weights by torchvision name, Hugging Face id or file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import torchvision
from torch import Tensor, nn

from fl_lightning._base.storage import load_tensors
from fl_lightning.data.download import download
from fl_lightning.errors import InputError, first_line, listing, require

FILE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
HUB_FILE = "model.safetensors"


def names_a_file(weights: str | Path) -> bool:
    return (
        isinstance(weights, Path)
        or weights.endswith(FILE_SUFFIXES)
        or weights.startswith(("/", ".", "~"))
        or Path(weights).is_file()
    )


def fetch_weights(arch: str, weights: str | Path) -> Mapping[str, Tensor]:
    if isinstance(weights, Path):
        return _read(weights)
    if "/" in weights:
        return _read(hub_file(weights, HUB_FILE, "model.backbone.weights"))
    return _read(_from_torchvision(arch, weights))


def load_weights(module: nn.Module, weights: Mapping[str, Any], complaint: str) -> None:
    """Load every tensor but the classifier's, or refuse."""
    given = {name.removeprefix("module."): tensor for name, tensor in weights.items()}
    given = {name: tensor for name, tensor in given.items() if not name.startswith("fc.")}
    needed = module.state_dict()
    # Older files, torchvision's own among them, lack this counter.
    given = {name: needed[name] for name in needed if name.endswith("num_batches_tracked")} | given
    unfit = [
        name
        for name in needed | given
        if name not in needed or getattr(given.get(name), "shape", None) != needed[name].shape
    ]
    require(not unfit, f"model.backbone.weights {complaint}: {listing(unfit, 3)}")
    module.load_state_dict(given)


def _read(path: Path) -> Mapping[str, Tensor]:
    require(path.is_file(), f"model.backbone.weights is not a file: {path}")
    if path.suffix == ".safetensors":
        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} is not a safetensors file: {error}") from error
    content = load_tensors(path)
    require(isinstance(content, Mapping), f"{path} does not hold a state dict")
    return content.get("state_dict", content)


def _from_torchvision(arch: str, name: str) -> Path:
    known = torchvision.models.get_model_weights(arch).__members__
    chosen = known.get(name.rpartition(".")[2].upper())
    require(
        chosen,
        f"model.backbone.weights {name!r} is not a file, a hub id or one of {', '.join(known)}",
    )
    # The place and name that torchvision uses, so that either finds what the other has fetched.
    target = Path(torch.hub.get_dir()) / "checkpoints" / chosen.url.rpartition("/")[2]
    command = (
        f"python -c \"import torchvision; torchvision.models.{arch}(weights='{chosen.name}')\""
    )
    download(chosen.url, target, "sha256", target.stem.rpartition("-")[2], f"Run `{command}`")
    return target


def cached_file(repository: str, name: str) -> Path | None:
    import huggingface_hub  # Slow to import, and seldom needed.

    cached = huggingface_hub.try_to_load_from_cache(repository, name)
    return Path(cached) if isinstance(cached, str) else None


def hub_file(repository: str, name: str, setting: str) -> Path:
    """The hub is asked only for what is not in its cache."""
    import huggingface_hub

    try:
        cached = cached_file(repository, name)
        return cached or Path(huggingface_hub.hf_hub_download(repository, name))
    # The hub's client raises the errors of whichever HTTP library it is built on.
    except Exception as error:
        raise InputError(
            f"cannot fetch {setting} {repository} ({first_line(error)}). Check the id, or run "
            f"`hf download {repository} {name}` on a machine with internet, such as the login node"
        ) from error
