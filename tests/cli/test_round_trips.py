"""Text stays text, and numbers stay numbers, on every way that a setting travels."""

import io
import json
import math
import re
import sys
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from studies import sweep
from support import cli, results, table, write_image

from fl_lightning import FederatedData, FederatedTrainer, InputError
from fl_lightning.cli.commands import ParsedFit
from fl_lightning.experiment.describing import describe_run
from fl_lightning.experiment.identity import settings_hash
from fl_lightning.experiment.plain_yaml import as_yaml, read_yaml
from fl_lightning.inference.checkpoint import rebuild
from fl_lightning.study.file import read_study
from fl_lightning.study.grid import expand, known_labels
from fl_lightning.study.plan import Plan
from fl_lightning.study.planning import plan_study
from fl_lightning.study.rehearsal import parse

NUMBER_LIKE = ["005", "010", "4E2", "1_000", "1.10", "0x1F", "12:30", "+5", "1e-5", ".inf"]
WORDS = ["no", "True", "null", "~"]
SIGNS = ["#1", "#", "a #b", "*a", "&a", "!x", "-x", "%", "|", "a\\tb", "it's", "Łódź", "🦴", "“a”"]
NEED_QUOTES = ["a: b", "[x", "{x}", "[a]", "a,b", " a ", "", '"null"', "'a'", " null", "a: “b”"]
UNSEEN = ["a\nb", "a\tb", "a\x85b", "a\u2028b", "a\r", "\ufeffa", "a:\xa0b", "\udce9"]
AWKWARD = [*NUMBER_LIKE, *WORDS, *SIGNS, *NEED_QUOTES, *UNSEEN, "-", "--x", "a.help", "c.yaml"]
TEXT = st.text() | st.text("01.eE_x:#-+,[]{}'\"\\ \n") | st.sampled_from(AWKWARD)
TABLE = ["--data.source=ImageTable", "--data.source.path=t.csv"]
OWN = """
from pathlib import Path
from collections import OrderedDict, deque
from typing import Any, NamedTuple
from fl_lightning.hooks import Callback

class Inner:
    def __init__(self, word: str | None = None, **more):
        self.word, self.more = word, dict(more)

class Pair(NamedTuple):
    name: str
    size: int

class Own(Callback):
    def __init__(
        self,
        word: str | None = None,
        either: int | str = 0,
        rate: float | str = 0.0,
        anything: Any = None,
        untyped="a",
        count=1,
        file: Path | None = None,
        by_name: dict[str, str | None] | None = None,
        inner: Inner | None = None,
        part: Inner | str = "",
        pair: Pair | None = None,
        nested: OrderedDict[str, deque[str]] | None = None,
    ):
        vars(self).update({key: value for key, value in locals().items() if key != "self"})
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    Path("own_texts.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda *options: ParsedFit(["--trainer.callbacks+=own_texts.Own", *options]).parts[0]
    sys.modules.pop("own_texts", None)


def data_of(*options):
    return ParsedFit(list(options)).parts[2]


def texts(data):
    return data.held_out_site, data.source.group_column, [*map(str, data.source.classes)]


def typed(text):
    return f'"{text}"' if re.fullmatch(r'("*)null\1', text) else text


def in_json(value):
    """Without the short escapes, which a file refuses as the remains of a Windows path."""
    long = {r"\t": r"\u0009", r"\b": r"\u0008", r"\f": r"\u000c", r"\r": r"\u000d"}
    return re.sub(r"\\.", lambda escape: long.get(escape[0], escape[0]), json.dumps(value))


def printed(*options):
    with redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit, match="0"):
        cli("fit", *options, "--print_config")
    return output.getvalue()


def write(name, text):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.slow
@settings(max_examples=2)
@given(TEXT, TEXT, st.lists(TEXT, min_size=20))
@example("#1", "null", AWKWARD)
def test_any_text_survives_from_the_command_line_to_a_checkpoint(site, column, classes):
    expected = site, column, classes
    options = [
        *TABLE,
        f"--data.held_out_site={typed(site)}",
        f"--data.source.group_column={typed(column)}",
        f"--data.source.classes={json.dumps(classes)}",
    ]
    text = printed(*options)
    assert yaml.safe_load(text)["data"]["source"]["init_args"]["classes"] == classes
    parts = ParsedFit(["--config", write("c.yaml", text)]).parts
    assert texts(parts[2]) == expected
    config = describe_run(*parts, seed=0)
    assert texts(parse(json.loads(json.dumps(config))).parts[2]) == expected
    assert texts(rebuild(FederatedData, {"config": config}, "data")) == expected


@settings(max_examples=25)
@given(TEXT, TEXT, st.lists(TEXT))
def test_any_text_survives_in_a_stored_config(site, column, classes):
    arguments = {"path": "t.csv", "group_column": column, "classes": classes}
    data = {"held_out_site": site, "source": {"class_path": "ImageTable", "init_args": arguments}}
    stored = {"config": {"data": deepcopy(data)}}
    assert texts(rebuild(FederatedData, stored, "data")) == (site, column, classes)
    assert read_yaml(Path(write("c.yaml", as_yaml(data)))) == data


@pytest.mark.parametrize("joined", [True, False])
def test_each_awkward_text_is_the_value_of_an_option(joined):
    write("c.yaml", "a: 1")
    expected = {f"k{n}": text for n, text in enumerate(AWKWARD) if joined or text != "--x"}
    pairs = [(f"--trainer.wandb.labels.{key}", typed(text)) for key, text in expected.items()]
    pairs += [("--data.held_out_site", "#1"), ("--data.source.group_column", "-x")]
    pairs += [("--trainer.wandb.tags+", "a: b"), ("--data.cache_dir", "~")]
    options = [part for pair in pairs for part in (["=".join(pair)] if joined else pair)]
    trainer, _, data = ParsedFit([*TABLE, *options]).parts
    assert trainer.wandb.labels == expected
    assert trainer.wandb.tags == ["a: b"]
    assert (data.held_out_site, data.source.group_column) == ("#1", "-x")
    assert data.cache_dir == Path.home()


def test_items_on_the_command_line_need_no_quotes():
    names = [*NUMBER_LIKE, *WORDS, *SIGNS]
    source = "{class_path: ImageTable, init_args: {path: t.csv, group_column: #, sheet: 1.10}}"
    classes = f"--data.source.classes=[{', '.join(names)}]"
    data = data_of(f"--data.source={source}", classes, "--data={held_out_site: 4E2}")
    assert texts(data) == ("4E2", "#", names)
    assert data.source.sheet == "1.10"


def test_a_file_needs_no_quotes_around_what_looks_like_a_number():
    names = [*NUMBER_LIKE, *WORDS]
    write("source.yaml", "class_path: ImageTable\ninit_args:\n  path: t.csv\n  sheet: 010")
    arguments = f"{{group_column: 1.10, classes: [{', '.join(names)}]}}"
    source = f"{{class_path: ImageTable, init_args: {arguments}}}"
    write("c.yaml", f"data:\n  held_out_site: 4E2\n  source: {source}")
    data = data_of("--data.source=source.yaml", "--config=c.yaml")
    assert texts(data) == ("4E2", "1.10", names)
    assert data.source.sheet == "010"


def test_a_config_that_safe_dump_wrote_keeps_its_meaning_and_its_folder():
    config = describe_run(*ParsedFit([*TABLE, "--model.optimizer.lr=1e-5"]).parts, seed=0)
    config["data"]["held_out_site"] = "4E2"
    config["data"]["source"]["init_args"]["classes"] = [0, 0.5, 1e-5, "1", "#1", "1e3", "08", "no"]
    write("c.yaml", yaml.safe_dump(config, allow_unicode=True))
    again = describe_run(*ParsedFit(["--config=c.yaml"]).parts, seed=0)
    assert again == config
    assert settings_hash(again) == settings_hash(config)


@pytest.mark.parametrize("text", ["#1", "005", "null"])
def test_text_reaches_a_users_class_however_its_type_is_written(own, text):
    keys = ("word", "either", "untyped", "file", "by_name.a", "inner.word")
    options = [f"--trainer.callbacks.Own.{key}={typed(text)}" for key in keys]
    got = own(*options, f"--trainer.callbacks.anything={json.dumps([text])}").callbacks[-1]
    assert [got.word, got.either, got.untyped, got.inner.word, *got.anything] == [text] * 5
    assert (got.file, got.by_name) == (Path(text), {"a": text})


def test_a_setting_that_takes_a_class_or_text_gets_either(own):
    assert own("--trainer.callbacks.part=own_texts.Inner").callbacks[-1].part.word is None
    assert own("--trainer.callbacks.part=#1").callbacks[-1].part == "#1"


def test_text_reaches_a_class_through_kwargs_and_rarer_containers(own):
    inner = "{class_path: own_texts.Inner, dict_kwargs: {a: #1, b: 005, c: 1e-5}}"
    options = [f"inner={inner}", "pair=[1.10,2]", "nested={a: [#1]}"]
    got = own(*(f"--trainer.callbacks.{option}" for option in options)).callbacks[-1]
    assert got.inner.more == {"a": "#1", "b": "005", "c": 1e-5}
    assert (got.pair, [*got.nested["a"]]) == (("1.10", 2), ["#1"])


def test_numbers_stay_numbers_and_null_unsets(own):
    values = {"word": "null", "either": "-5", "rate": "1e-5", "count": "1_000"}
    values |= {"anything": "{1: [1e-05, -.inf, 1.10, null, true]}", "by_name": "{1: null}"}
    options = [
        part for key, text in values.items() for part in (f"--trainer.callbacks.{key}", text)
    ]
    got = own("--trainer.callbacks.word=a", *options).callbacks[-1]
    assert (got.word, got.either, got.rate, got.count) == (None, -5, 1e-5, 1000)
    assert (got.anything, got.by_name) == ({1: [1e-5, -math.inf, 1.1, None, True]}, {"1": None})
    data = data_of(*TABLE, "--data.source.classes=[-1,0,0.5]", "--data.window=[-4E2,1e3]")
    assert (data.source.classes, data.window) == ([-1, 0, 0.5], (-400, 1000))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--config=comment.yaml", "data.held_out_site: to YAML, #1 is no value: put it in quotes"),
        ("--data.folds=#1", "data.folds: expected a whole number, not #1"),
        ("--data.source.classes=[a,[b]", "close each bracket and quote"),
        ("--data.source.classes=[a: b]", "put text with a bracket or a colon in quotes"),
    ],
)
def test_what_cannot_be_read_is_refused(option, message):
    write("comment.yaml", "data:\n  folds: #5\n  held_out_site: #1\n")
    with pytest.raises(InputError, match=re.escape(message)):
        data_of(*TABLE, option)


@pytest.mark.slow
@settings(max_examples=2)
@given(st.lists(TEXT, min_size=3, max_size=3, unique=True), TEXT)
@example(["#1", "null", "~"], "#")
@pytest.mark.thorough
def test_any_two_texts_on_an_axis_give_two_runs(sites, column):
    study = {
        "data.source": {"class_path": "ImageTable", "init_args": {"path": "t", "classes": sites}},
        "axes": {"data.held_out_site": sites},
        "exclude": {"data.held_out_site": sites[2]},
    }
    write("s.yaml", in_json(study))
    plan = plan_study("s.yaml", None, [f"--data.source.group_column={typed(column)}"])
    plan.save()
    runs = Plan.load(plan.folder).runs
    assert len({run.id for run in runs}) == 2
    for run, site in zip(runs, sites[:2], strict=True):
        assert run.labels == {"data.held_out_site": site}
        assert texts(parse(run.config).parts[2]) == (site, column, sites)


def test_an_axis_keeps_the_spelling_of_names_and_the_usual_one_of_numbers():
    axes = "data.held_out_site: [1.1, 1.10, 4E2, null, 'null'], model.optimizer.lr: [1e-5, 0.10]"
    rest = "exclude: {model.optimizer.lr: 1e-1}\nreport: {baseline: {data.held_out_site: 1.10}}"
    plan = plan_study(write("s.yaml", f"axes: {{{axes}}}\n{rest}"), None, [])
    assert plan.axes == {
        "data.held_out_site": ["1.1", "1.10", "4E2", "null", '"null"'],
        "model.optimizer.lr": ["1e-05", "0.1"],
    }
    sites = [run.config["data"]["held_out_site"] for run in plan.runs]
    assert sites == ["1.1", "1.10", "4E2", None, "null"]
    assert plan.report == {"baseline": {"data.held_out_site": "1.10"}}


def test_a_rule_or_filter_picks_the_label_that_it_spells():
    write("s.yaml", "axes:\n site:\n  1.1: #1 of two\n  1.10:\nexclude: {site: 1.10}")
    assert [cell.labels for cell in expand(read_study(Path("s.yaml")))] == [{"site": "1.1"}]
    assert known_labels({"site": ["Malmo\u0308"]}, {"site": ["Malmö"]}, "") == {"site": ["Malmö"]}
    with pytest.raises(InputError, match=r"choose among 05; 005"):
        known_labels({"site": ["5"]}, {"site": ["05", "005"]}, "the filter")


def sited_table():
    lines = ["image,label,site,#"]
    for n in range(24):
        site, label = ["#1", "4E2", "#3"][n % 3], ["005", "010"][n // 3 % 2]
        lines.append(f"{write_image(f'{n}.png')},{label},{site},p{n}")
    write("t.csv", "\n".join(lines))
    return [
        *TABLE,
        *("--data.source.client_column=site", "--data.source.group_column=#"),
        *("--data.source.classes=[005,010]", "--data.partition=Natural", "--trainer.rounds=1"),
        *("--trainer.devices=1", "--trainer.accelerator=cpu", "--model.backbone.width=4"),
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_a_run_is_repeated_tested_and_used_with_the_text_that_it_began_with(capsys):
    local = ["--config=method/localonly", "--trainer.run_dir=run"]
    cli("fit", *sited_table(), *local, "--data.held_out_site=4E2")
    assert results()["classes"] == ["005", "010"]
    stored = Path("run/config.yaml").read_text()
    assert "held_out_site: '4E2'\n" in stored
    assert "client_column: site\n" in stored
    cli("fit", "--config=run/config.yaml")
    assert "complete already" in capsys.readouterr().out
    cli("test", "--ckpt_path=run", "--client=#1")
    assert "not the data" not in capsys.readouterr().out
    scores = FederatedTrainer(accelerator="cpu").test(ckpt_path="run", client="#3")
    assert sum(map(sum, scores["confusion_matrix"])) == 8
    cli("predict", "--ckpt_path=run", "--client", "#1", "--images=t.csv")
    assert {"p_005", "p_010"} < {*table("predictions.csv")[0]}


@pytest.mark.usefixtures("without_figures")
def test_a_sweep_holds_out_each_site(capsys):
    write("s.yaml", "axes: {data.held_out_site: ['#1', '#3']}")
    sweep(*sited_table(), "--index=1")
    (run,) = Path("runs/s").glob("*/predictions.csv")
    assert {row["client"] for row in table(run)} == {"#3"}
    capsys.readouterr()
    sweep("--status", "--only", "data.held_out_site=#1", study="runs/s")
    assert "1 pending" in capsys.readouterr().out
