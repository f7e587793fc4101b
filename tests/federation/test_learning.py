"""Learning on real images, and the protocols' presets at work."""

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torchvision
from cases import thorough
from support import checkpoint, cli, results, rows, write_csawm

HUB_ID = "timm/resnet18.a1_in1k"
RUN = ["--trainer.run_dir=run", "--trainer.devices=1"]


@pytest.mark.thorough
@pytest.mark.slow
def test_the_default_model_grades_knees(knees):
    cli(
        "fit",
        "--data.source=ImageFolder",
        f"--data.source.path={knees}",
        "--trainer.rounds=14",
        *RUN,
    )
    assert results()["test"]["amae"] <= 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    "head", ["Binomial", thorough("CrossEntropy"), thorough("OrdinalEncoding")]
)
@pytest.mark.thorough
def test_each_head_learns_retinopathy(reference_data, head):
    source = ["--config=data/retinamnist", f"--data.source.path={reference_data}"]
    cli("fit", *source, f"--model.head={head}", "--trainer.rounds=12", *RUN)
    # A model that ignores the image has a kappa of 0.
    assert results()["test"]["quadratic_kappa"] > 0.35


@pytest.mark.slow
@pytest.mark.thorough
def test_the_ordinal_protocol_runs_on_a_csawm_tree():
    weights = torchvision.models.resnet34().state_dict()
    torch.save(weights, "resnet34.pth")
    cli(
        *("fit", "--config=protocol/ordinal", "--model.backbone.weights=resnet34.pth", *RUN),
        *(f"--data.source.path={write_csawm('csawm', per_grade=5)}", "--data.image_size=[40,32]"),
        *("--trainer.rounds=1", "--trainer.local_epochs=2"),
    )
    assert results()["classes"] == list("12345678")
    moved = checkpoint()["state_dict"]["backbone.layers.conv1.weight"] - weights["conv1.weight"]
    assert 0 < moved.abs().max() < 1e-4


@pytest.mark.slow
@pytest.mark.thorough
def test_the_ordinal_protocol_starts_from_weights_on_the_hub(knees):
    """The one test that may fetch something: these weights, once."""
    try:
        weights = huggingface_hub.hf_hub_download(HUB_ID, "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"Hugging Face cannot be reached, and {HUB_ID} is not cached: {error}")
    lines = (knees / "labels.csv").read_text().splitlines()
    few = knees / "few.csv"
    few.write_text("\n".join([lines[0], *lines[1::40]]))
    cli(
        *("fit", "--config=protocol/ordinal", "--data.source=ImageTable", *RUN),
        *(
            f"--data.source.path={few}",
            "--data.source.group_column=patient",
            "--data.image_size=64",
        ),
        *("--model.backbone.arch=resnet18", f"--model.backbone.weights={HUB_ID}"),
        *("--trainer.rounds=2", "--trainer.local_epochs=1"),
    )
    assert len(rows()) == 2
    trained = checkpoint()["state_dict"]["backbone.layers.layer4.1.conv2.weight"]
    start = safetensors.torch.load_file(weights)["layer4.1.conv2.weight"]
    assert 0 < (trained - start).abs().max() < 1e-3
