"""Tiny models in the folders that timm and transformers read."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.25]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
ARCHITECTURES = {
    "ViT": SIZES | {"intermediate_size": 8, "image_size": 16, "patch_size": 4},
    "Dinov2": SIZES | {"image_size": 20, "patch_size": 5},
    "Swin": {"embed_dim": 8, "depths": [1], "num_heads": [2], "patch_size": 2, "window_size": 2},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
    "ConvNext": {"num_stages": 1, "hidden_sizes": [8], "depths": [1]},
}


def save_transformer(kind="ViT", folder="hf", **processor):
    """Returns the classifier that was saved."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**ARCHITECTURES[kind])
    model = transformers.AutoModelForImageClassification.from_config(config).eval()
    model.save_pretrained(folder)
    settings = {"image_mean": MEAN, "image_std": STD} | processor
    Path(folder, "preprocessor_config.json").write_text(json.dumps(settings))
    return model


def save_timm(name="resnet10t", folder="tm", **arguments):
    import timm

    torch.manual_seed(0)
    arguments = arguments or {"channels": [4, 4, 8, 8], "stem_width": 4}
    model = timm.create_model(name, **arguments).eval()
    settings = {"mean": MEAN, "std": STD}
    for key in ("input_size", "num_classes", "first_conv", "classifier", "fixed_input_size"):
        settings[key] = model.pretrained_cfg[key]
    Path(folder).mkdir()
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": settings}
    Path(folder, "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), Path(folder, "model.safetensors"))
    return model


def normalised(images):
    mean, std = (torch.tensor(one).view(3, 1, 1) for one in (MEAN, STD))
    return (images - mean) / std
