"""Networks as tutorials and libraries hand them over."""

import pytest
import torch
import torchvision
from networks import plain
from support import fit, results, tiny_model
from torch import nn

from fl_lightning import Client, FederatedTrainer, InputError
from fl_lightning.federation.global_model import weights_sha256

pytestmark = pytest.mark.usefixtures("without_figures")


class Tutorial(nn.Module):
    def __init__(self, channels: int = 1):
        super().__init__()
        self.channels, self.conv = channels, nn.Conv2d(channels, 4, 3)

    def forward(self, x):
        return self.conv(x).relu().view(len(x), -1)


class Returning(nn.Conv2d):
    def __init__(self, form):
        super().__init__(3, 4, 3)
        self.form = form

    def forward(self, images):
        return self.form(super().forward(images))


def built(backbone, shape=(1, 12, 12)):
    model = Client(backbone)
    model.build(shape, 5, seed=0)
    return model


@pytest.mark.parametrize("channels", [1, 3])
def test_a_view_after_a_convolution_trains(channels):
    fit(model=Client(Tutorial(channels)), rounds=1)
    scores = FederatedTrainer(accelerator="cpu").test(ckpt_path="run")
    assert scores["auoc"] == results()["test"]["auoc"]
    assert built(plain())._channels_last


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda maps: (maps, maps), "Returning returns a tuple"),
        (lambda maps: {"out": maps}, "Returning returns a dict"),
        (lambda maps: maps.flatten(), "no row for each image"),
        (lambda maps: maps.absent, "no attribute 'absent'.*that its forward takes images"),
    ],
)
def test_the_refusal_names_the_true_cause(form, message):
    with pytest.raises(InputError, match=message):
        built(Returning(form))


@pytest.mark.thorough
def test_torchvisions_classifiers_are_told_from_backbones():
    with pytest.raises(InputError, match="GoogLeNet also returns the logits of its auxiliary"):
        built(torchvision.models.googlenet(init_weights=False), (1, 32, 32))
    with pytest.warns(UserWarning, match=r"replace DenseNet\.classifier by nn\.Identity"):
        built(torchvision.models.densenet121(), (1, 32, 32))


def test_imagenet_logits_as_features_are_pointed_out():
    with pytest.warns(UserWarning, match="1,000 features seem to be the ImageNet logits"):
        built(nn.Sequential(nn.Flatten(), nn.Linear(144, 1000)))


def test_the_default_dtype_changes_no_starting_weight():
    usual = weights_sha256(built(tiny_model().backbone).state_dict())
    torch.set_default_dtype(torch.float64)
    try:
        state = built(tiny_model().backbone).state_dict()
    finally:
        torch.set_default_dtype(torch.float32)
    assert weights_sha256(state | {"backbone._extra_state": {"calls": 1}}) == usual
