import json
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import checkpoint, cli, finish, fit, table, tiny_data, tiny_model
from torch import nn

from fl_lightning import FederatedTrainer, InputError
from fl_lightning.callbacks import MOON
from fl_lightning.data import IID, ImageFolder
from fl_lightning.models import CrossEntropy, OrdinalEncoding, ResNet

pytestmark = pytest.mark.usefixtures("without_figures")

WITHOUT_US = """
import runpy, sys
sys.modules["fl_lightning"] = sys.modules["lightning"] = sys.modules["dlordinal"] = None
sys.path.insert(0, "export")
sys.argv = ["predict.py", "new"]
runpy.run_path("export/predict.py", run_name="__main__")
"""


@pytest.mark.slow
def test_predict_and_a_script_without_this_project_preprocess_as_training_did():
    """Taken alone, the dark class's 12-bit files would pass for 8-bit ones."""
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        for name, level in {"none": 100, "mild": 700, "=severe": 3000}.items():
            Path("set", split, name).mkdir(parents=True)
            for number in range(11):
                pixels = (level + rng.integers(0, 100, (20, 14))).astype(np.uint16)
                Image.fromarray(pixels).save(f"set/{split}/{name}/{number}.png")
    source = ImageFolder("set", ["none", "mild", "=severe"])
    data = tiny_data(source=source, partition=IID(2), image_size=(9, 11))
    model = tiny_model(head=OrdinalEncoding(), prediction="median", mean=[0.1, 0.2, 0.3])
    fit(model=model, data=data, callbacks=[MOON(projection_size=4)])
    Path("set/test").rename("new")
    Path("set").rename("gone")
    expected = table("run/predictions.csv")

    dark = FederatedTrainer().predict("new/none", "run")
    assert [row["p_mild"] for row in dark] == pytest.approx(
        [float(row["p_mild"]) for row in expected[22:]], abs=1e-6
    )

    cli("export", "--ckpt_path=run")
    done = finish(sys.executable, "-c", WITHOUT_US)
    assert done.returncode == 0, done.stderr
    Path("theirs.csv").write_text(done.stdout)
    for theirs, ours in zip(table("theirs.csv"), expected, strict=True):
        assert theirs.pop("image")[4:] == ours["image"][5:]
        assert theirs.pop("prediction") == ours["prediction"]
        for key, value in theirs.items():
            assert float(value) == pytest.approx(float(ours[key]), abs=1e-6)

    state = checkpoint(name="best")["state_dict"]
    own = {name: tensor for name, tensor in state.items() if not name.startswith("additions.")}
    torch.testing.assert_close(safetensors.torch.load_file("export/model.safetensors"), own)
    assert json.loads(Path("export/model.json").read_text())["classes"] == source.classes
    with pytest.raises(InputError, match=r"export holds predict\.py.*overwrite"):
        cli("export", "--ckpt_path=run")


@pytest.mark.thorough
def test_a_resnet_exports_for_any_batch():
    model = tiny_model(backbone=ResNet(), head=CrossEntropy())
    fit(model=model, data=tiny_data(partition=IID(1), batch_size=150), rounds=1)
    program = torch.export.load(FederatedTrainer().export("run") / "model.pt2").module()
    for images in (torch.rand(1, 1, 12, 12), torch.rand(5, 1, 12, 12)):
        torch.testing.assert_close(program(images)[0], model(images).softmax(1))


def test_a_model_that_cannot_be_captured_is_refused_and_nothing_is_written():
    class Moody(nn.Flatten):
        def forward(self, images):
            return super().forward(images) * (2 if images.mean() > 0 else 1)

    model = tiny_model(backbone=Moody())
    fit(model=model, rounds=1)
    with pytest.raises(InputError, match="cannot capture the model"):
        FederatedTrainer().export("run", model=model)
    assert not Path("export").exists()
