import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import cli, results, table, write_hospitals, write_image

from fl_lightning import InputError

DATA = [
    "--data.source=ImageTable",
    "--data.source.path=t.csv",
    "--data.source.group_column=patient",
    "--data.source.client_column=site",
    "--data.partition=Natural",
    "--trainer.run_dir=run",
]
FIT = ["fit", *DATA, "--trainer.rounds=1", "--trainer.devices=1", "--trainer.accelerator=cpu"]
PROBLEMS = [
    "row 74: cannot read 'cut.png': image file is truncated",
    "row 75: no image 'gone.png'",
    "row 76: label is empty",
    "row 77: the group 'p0' is in two clients: Rome here, and Malmö in row 2",
]


def spoil():
    os.truncate(write_image("cut.png", size=(64, 64)), 300)
    write_image("blank.png"), write_image("moved.png")
    with Path("t.csv").open("a") as file:
        file.write("\ncut.png,1,a,Oslo\ngone.png,1,b,Oslo\nblank.png,,c,Oslo\nmoved.png,1,p0,Rome")


def test_partition_shows_what_was_read_and_every_problem(capsys):
    write_hospitals()
    spoil()
    Image.fromarray(np.full((5, 7), 3000, np.uint16)).save("scans/5l.png")
    shutil.copy("scans/0l.png", "scans/1l.png")
    text = re.sub(r"/0l.png,\d", "/0l.png,1", Path("t.csv").read_text())
    Path("t.csv").write_text(re.sub(r"/1l.png,\d", "/1l.png,3", text))
    with pytest.raises(InputError, match=r"4 problems, listed above.*data\.skip_bad"):
        cli("partition", *DATA, "--data.augmentation.rotation=20")
    output = " ".join(capsys.readouterr().out.split())
    for expected in (
        "Classes: 1 -> 0, 2 -> 1, 3 -> 2",
        "Files: 73 PNG, 8-bit grey; 1 PNG, 16-bit grey",
        "Sizes: 72 of 8x8, 1 of 5x7, 1 of 64x64",
        "1 as 12-bit",
        "class rank train val test",
        "client train val n0 n1 n2 Malmö",
        "same pixels: 1 row 2 = row 4",
        "labelled 1, 3",
        *PROBLEMS,
    ):
        assert expected in output
    assert len(Path("run/problems.txt").read_text().splitlines()) == 4
    assert Image.open("run/images.png").width > 2000


def test_fit_lists_all_problems_and_skips_only_when_told(capsys, without_figures):
    write_hospitals()
    cli(*FIT, "--trainer.run_dir=clean")
    spoil()
    with pytest.raises(InputError) as refusal:
        cli(*FIT)
    assert [problem for problem in PROBLEMS if problem not in str(refusal.value)] == []
    assert not Path("run").exists()
    cli(*FIT, "--data.skip_bad=true")
    assert "Left out for 4 problems" in capsys.readouterr().out
    assert results()["weights_sha256"] == results("clean")["weights_sha256"]
    assert table("run/predictions.csv") == table("clean/predictions.csv")
    assert len(Path("run/problems.txt").read_text().splitlines()) == results()["problems"] == 4

    predict = ["predict", "--ckpt_path=run", "--images=t.csv"]
    with pytest.raises(InputError, match=r"2 problems: row 74: cannot read.*row 75.*skip_bad"):
        cli(*predict)
    cli(*predict, "--skip_bad=true")
    assert [row["image"] for row in table("predictions.csv")][-3:-1] == [
        "scans/35r.png",
        "blank.png",
    ]
