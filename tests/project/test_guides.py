"""The examples in the guides to users' own modules and recipes."""

from pathlib import Path

import pytest
from support import TINY, cli, rows
from test_docs import blocks, commands, own_modules  # noqa: F401

GUIDE = "docs/guides/lightning.md"
SMALL = [option for option in TINY if option.startswith("--data.source")]


@pytest.mark.usefixtures("own_modules", "without_figures")
def test_the_example_of_a_lightning_module(capsys):
    Path("my_model.py").write_text(blocks(GUIDE, "python")[0])
    fit, test = commands(GUIDE)
    cli(*fit[1:], *SMALL, "--trainer.devices=1")
    cli(*test[1:])
    assert capsys.readouterr().out.count("Test scores of round") == 2
    assert rows("runs/grader")[0]["val/val_loss"] == pytest.approx(
        rows("runs/grader")[0]["val/loss"]
    )


@pytest.mark.thorough
def test_the_example_of_a_client_in_lightnings_trainer():
    exec(blocks(GUIDE, "python")[1], names := {})
    assert names["model"].num_features == 64


@pytest.mark.usefixtures("without_figures")
def test_the_example_of_a_schedule():
    (fit,) = commands("docs/guides/recipes.md")
    folder = cli(*fit[1:], *TINY, "--trainer.devices=1").trainer.folder
    assert [row["train/lr"] for row in rows(folder)] == pytest.approx([1e-3 / 3, 2e-3 / 3, 1e-3])
