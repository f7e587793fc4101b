"""Whether a report is ready for a paper."""

import io
import warnings

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib.text import Text
from studies import FOLDER, MadeUp, MadeUpClinic, report, report_table

from fl_lightning import report_study
from fl_lightning.report import canvas, processes
from fl_lightning.report.wording import axis_titles
from fl_lightning.tracking import figures, fonts


@pytest.fixture
def installed(monkeypatch):
    """The system's fonts, which are none unless the test adds some."""
    files = []
    monkeypatch.setattr(fonts, "_system_fonts", lambda: files)
    for cached in (fonts._family_with, figures._say_once):
        cached.cache_clear()
    yield files
    fonts._family_with.cache_clear()


def write_font(file, character):
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    pen.lineTo((500, 800))
    pen.lineTo((900, 0))
    pen.closePath()
    names = [".notdef", "own"]
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({ord(character): "own"})
    builder.setupGlyf(dict.fromkeys(names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Made Up", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(file)
    return str(file)


def test_a_runs_figure_uses_a_font_that_has_the_name_or_else_says_so_once(
    installed, tmp_path, capsys
):
    def drawn():
        with figures.saved_figure(image := io.BytesIO(), 1, 1) as figure:
            figure.text(0.2, 0.2, "軽")
        return image.getvalue()

    with warnings.catch_warnings(action="error"):
        boxes, _ = drawn(), drawn()
        assert capsys.readouterr().out == f"{fonts.NO_FONT}\n"
        installed.append(write_font(tmp_path / "own.ttf", "軽"))
        fonts._family_with.cache_clear()
        figures._say_once.cache_clear()
        assert drawn() != boxes
    assert not capsys.readouterr().out


def test_what_the_figures_say(installed, monkeypatch):
    said = {}

    def picture(self, name, caption):
        said[name] = {text.get_text() for text in self.figure.findobj(Text)}
        lacking = fonts.has_boxes(fonts.choose_fonts(self.figure))
        return canvas.Picture(name, caption, b"", b"", lacking)

    monkeypatch.setattr(canvas.Canvas, "picture", picture)
    monkeypatch.setattr(processes, "MAX_PROCESSES", 1)
    study = MadeUpClinic(sites=["=Oslo", "東京"], metrics="auroc", rows=None, heterogeneity=None)
    study.labels[study.sites == "東京"] = 0
    study.add_model({"method": "FedAvg", "data.partition.alpha": "1"}, 0, cohorts=["Bergen"])
    with warnings.catch_warnings(action="error"):
        written = report_study(FOLDER, resamples=20)
    assert written.warnings == [fonts.NO_FONT]
    assert {"=Oslo", "東京", "alpha=1, seed 0", "30", "8", "2"} <= said["partitions"]
    assert {"東京 (n = 30)", "External: Bergen (n = 60)", "n/a"} <= said["forest-1"]
    (run,) = written.runs
    assert f"FedAvg ({run['test/auroc_ge_1']:.3f})" in said["roc-1"]
    assert f"After (ECE {run['test/calibrated_ece']:.3f})" in said["reliability"]
    assert f"Before (ECE {run['external/Bergen/ece']:.3f})" in said["reliability-external1"]
    assert "Validation A_UOC ↓" in said["curves-rounds"]
    assert written.tables["epoch-time"][2]["row"] == "  東京"


def test_tables_for_print_have_plain_names_and_their_own_footnote():
    study = MadeUp(metrics="mae")
    labels = {"method": "FedAvg", "model.head": "CE", "data.partition.alpha": "0.5"}
    for seed in (0, 1):
        study.add(labels, seed, None if seed else [1])
    report("--no_figures")
    assert report_table("mae")[0]["model.head"] == "CE"
    for name in ("report.html", "tables/mae.md", "tables/mae.tex"):
        text = (FOLDER / "report" / name).read_text()
        assert all(part in text for part in ("Head", "alpha=0.5", "(1/2) marks a mean of 1 out"))
        assert not any(part in text for part in ("model.head", "data.partition", "(1/3)"))


def test_axes_that_end_alike_keep_different_names():
    axes = ["trainer.callbacks.MOON.mu", "trainer.callbacks.FedProx.mu", "model.head", "head"]
    assert [*axis_titles(axes).values()] == ["MOON mu", "FedProx mu", "model head", "head"]


def test_a_run_that_predicts_one_class_is_pointed_out():
    study = MadeUp("01")
    study.add({"method": "FedAvg"}, 0, [1])
    study.add({"method": "MOON"}, 0, np.flatnonzero(study.labels))
    (warning,) = report_study(FOLDER, resamples=0, figures=False).warnings
    assert warning == "1 run predicts one class for every image: method=MOON seed 0"
