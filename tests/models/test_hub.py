import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from cases import thorough
from hub_models import MEAN, STD, normalised, save_timm, save_transformer
from support import TINY, assert_same_run, cli, fit, results, rows

from fl_lightning import Client, FederatedTrainer, InputError
from fl_lightning.models import Timm, Transformers

pytestmark = pytest.mark.usefixtures("without_figures")

VIT = {"embed_dim": 8, "depth": 1, "num_heads": 2}


def built(backbone, shape=(3, 16, 16), **settings):
    model = Client(backbone, **settings)
    model.build(shape, 5, seed=0)
    return model


@pytest.mark.parametrize("kind", ["ViT", "ResNet", *map(thorough, ["Swin", "ConvNext"])])
def test_a_transformers_features_are_what_its_classifier_reads(kind):
    classifier, images = save_transformer(kind), torch.rand(2, 3, 16, 16)
    features = built(Transformers("hf")).features(images)
    torch.testing.assert_close(
        classifier.classifier(features), classifier(normalised(images)).logits
    )


def test_a_timm_models_features_are_what_its_classifier_reads():
    classifier, images = save_timm(), torch.rand(2, 1, 16, 16)
    features = built(Timm("tm"), (1, 16, 16)).features(images)
    torch.testing.assert_close(classifier.fc(features), classifier(normalised(images)))


@pytest.mark.parametrize("library", ["timm", thorough("transformers")])
def test_a_vit_takes_another_size_and_sees_every_pixel(library):
    if library == "timm":
        save_timm("vit_tiny_patch16_224", **VIT)
    else:
        save_transformer("Dinov2")
    model = built(Timm("tm") if library == "timm" else Transformers("hf"), (1, 22, 39))
    images = torch.rand(1, 1, 22, 39, requires_grad=True)
    model.features(images)[0, 0].backward()
    assert images.grad.ne(0).all()


def test_a_backbones_normalisation_yields_to_the_users():
    def used(model):
        tensors = model.pixel_mean, model.pixel_std
        return [one.double().round(decimals=6).flatten().tolist() for one in tensors]

    save_transformer()
    model = built(Transformers("hf"))
    assert used(model) == [MEAN, STD]
    model.mean = 0.25
    assert used(model) == used(built(Transformers("hf"), mean=0.25)) == [[0.25], [0.5]]
    model.mean = 0.5
    assert used(model) == [MEAN, STD]
    model.backbone = torch.nn.Identity()
    assert used(model) == used(built(Transformers("hf", own_normalization=False))) == [[0.5], [0.5]]
    save_transformer(do_rescale=False, image_mean=[51.0] * 3, image_std=[255.0] * 3)
    assert used(built(Transformers("hf"))) == [[0.2] * 3, [1.0] * 3]


def test_what_cannot_be_loaded_is_refused(monkeypatch):
    def refused(backbone, message, **settings):
        with pytest.raises(InputError, match=message):
            built(backbone, **settings)

    save_transformer()
    refused(Transformers("hf"), r"cannot turn images of shape \(2, 16, 16\)", shape=(2, 16, 16))
    state = safetensors.torch.load_file("hf/model.safetensors")
    del state["vit.layernorm.weight"]
    safetensors.torch.save_file(state, "hf/model.safetensors", {"format": "pt"})
    refused(Transformers("hf"), r"lacks layernorm\.weight")
    Path("hf/preprocessor_config.json").unlink()
    refused(Transformers("hf"), "own_normalization=false")
    Path("hf/config.json").write_text('{"model_type": "gpt2", "n_layer": 1, "n_embd": 12}')
    refused(Transformers("hf"), "GPT2Model, which takes no images")
    refused(Transformers("./absent"), "no folder with a config.json")
    refused(Timm("resnet18x"), r"timm has no model resnet18x \(did you mean")
    for name in ("timm", "transformers", "peft"):
        monkeypatch.setitem(sys.modules, name, None)
    refused(Timm("resnet18"), r"pip install 'fl-lightning\[timm\]'")
    refused(Transformers("hf"), r"pip install 'fl-lightning\[transformers\]'")
    refused(None, r"pip install 'fl-lightning\[peft\]'", lora_rank=2)


@pytest.mark.thorough
def test_a_run_needs_the_pretrained_weights_only_at_its_start():
    def model():
        return Client(Transformers("hf"), lora_rank=2)

    save_transformer()
    fit("whole", model(), rounds=2)
    fit("run", reused := model(), rounds=1)
    assert fit("run", reused, rounds=1) == results()
    shutil.copy("hf/model.safetensors", "weights")
    Path("hf/model.safetensors").write_bytes(b"other weights")
    with pytest.raises(InputError, match=r"differs in the file model\.safetensors in model\.back"):
        fit("run", model(), rounds=2)
    Path("hf/model.safetensors").unlink()
    cli("fit", "--config=run/config.yaml", "--trainer.rounds=2")
    assert_same_run("run", "whole")
    scores = FederatedTrainer(accelerator="cpu").test(ckpt_path="run")
    assert scores["auoc"] == results()["test"]["auoc"]


@pytest.mark.thorough
@pytest.mark.parametrize("backbone", ["Timm", "Transformers"])
def test_the_export_is_the_model_with_its_own_normalisation(backbone):
    pytest.importorskip("peft")
    (save_timm if backbone == "Timm" else save_transformer)(folder="saved")
    options = [one for one in TINY if not one.startswith("--model")]
    options += [
        f"--model.backbone={backbone}",
        "--model.backbone.name=saved",
        "--model.lora_rank=2",
    ]
    cli("fit", *options, "--trainer.run_dir=run", "--trainer.devices=2")
    cli("export", "--ckpt_path=run", "--output=out")
    about = json.loads(Path("out/model.json").read_text())
    assert [about["mean"], about["std"]] == [pytest.approx(MEAN), pytest.approx(STD)]
    Path("saved/config.json").write_text(
        Path("saved/config.json").read_text().replace('"gelu"', '"tanh"').replace("0.25", "0.9")
    )
    Path("saved/preprocessor_config.json").write_text('{"image_mean": 0, "image_std": 1}')
    if backbone == "Transformers":
        with pytest.raises(InputError, match="not the model that was trained"):
            FederatedTrainer(accelerator="cpu").test(ckpt_path="run")


@pytest.mark.thorough
def test_timms_resnet_from_the_hub_is_timms_own(reference_data):
    import timm

    theirs = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    images = torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(theirs.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    for name in ("resnet18.a1_in1k", "timm/resnet18.a1_in1k"):
        ours = built(Timm(name), (3, 32, 32)).features(images)
        torch.testing.assert_close(ours, theirs((images - mean) / std), atol=1e-4, rtol=1e-4)


@pytest.mark.thorough
def test_dinov2_with_lora_sends_its_adapters_and_head_alone(reference_data):
    pytest.importorskip("peft")
    model = Client(Transformers("facebook/dinov2-small"), lora_rank=8)
    fit(model=model, rounds=1)
    # Twelve blocks of four square layers and two wide ones, the patches' layer, and the head.
    adapters = 8 * (12 * (4 * 2 * 384 + 2 * 5 * 384) + 3 * 14 * 14 + 384)
    assert rows()[0]["bytes_up"] == 4 * 4 * (adapters + 385 * 5)
