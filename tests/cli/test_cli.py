import inspect
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from cases import thorough_but
from support import (
    COMMAND,
    TINY,
    assert_same_run,
    cli,
    finish,
    fit,
    results,
    snapshot,
    table,
    write_folders,
    write_image,
)

from fl_lightning import Client, FederatedData, FederatedTrainer, InputError
from fl_lightning.cli.commands import ParsedFit
from fl_lightning.experiment.presets import presets

QUICK = ["--trainer.devices=1", "--trainer.rounds=1", "--trainer.run_dir=run"]
FOLDER = ["--data.source=ImageFolder", "--data.source.path=set", "--data.partition=IID"]


@pytest.fixture
def printed(capsys):
    def print_config(*options):
        with pytest.raises(SystemExit, match="0"):
            cli("fit", *options, "--print_config")
        return yaml.safe_load(capsys.readouterr().out)

    return print_config


def test_help_and_version_do_not_import_lightning():
    for option, expected in (("--help", "protocol/ordinal"), ("--version", "fl-lightning 0.")):
        done = finish(sys.executable, "-X", "importtime", "-m", "fl_lightning", option)
        assert expected in done.stdout
        assert " torch" not in done.stderr


@pytest.mark.parametrize("command", ["fit", "validate", "test", "predict", "export", "partition"])
def test_each_command_has_a_short_help_with_the_options_that_it_uses(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    output = capsys.readouterr().out
    assert len(output.splitlines()) <= 250
    assert "ReLU" not in output
    assert "Default: SmallNet" in " ".join(output.split())
    assert output.splitlines()[2][:20] == getattr(FederatedTrainer, command).__doc__[:20]
    if command not in ("fit", "partition"):
        assert output.index("  --ckpt_path") < output.index("--trainer.accelerator")
        assert "--trainer.rounds" not in output
        return
    for section, cls in (("trainer", FederatedTrainer), ("model", Client), ("data", FederatedData)):
        for name in inspect.signature(cls).parameters:
            assert f"--{section}.{name}" in output


def test_a_class_has_help_of_its_own(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli("fit", "--trainer.callbacks.help=FedProx")
    assert "adaptive" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"model\.head: unknown class beta\. Give .*Beta"):
        cli("fit", "--model.head.help=beta")
    with pytest.raises(InputError, match=r"needs a class: .*Beta"):
        cli("fit", "--model.head.help")


@pytest.mark.slow
@pytest.mark.parametrize(
    "preset",
    thorough_but(["protocol/ordinal", "recipe/finetune", "method/ordinalprior"], presets()),
)
def test_each_preset_prints_a_config_that_reads_back_the_same(printed, preset):
    config = printed("--config", preset)
    Path("printed.yaml").write_text(yaml.safe_dump(config))
    assert printed("--config=printed.yaml") == config


def test_the_imbalance_recipe_runs_its_whole_schedule_on_the_protocols_network_and_data(printed):
    protocol = printed("--config=protocol/imbalance")
    config = printed("--config=protocol/imbalance", "--config=recipe/imbalance")
    assert config["model"]["backbone"] == protocol["model"]["backbone"]
    for key in ("source", "partition", "val_fraction"):
        assert config["data"][key] == protocol["data"][key]
    schedule = config["model"]["lr_scheduler"]["init_args"]
    assert schedule["T_max"] == config["trainer"]["rounds"] == protocol["trainer"]["rounds"]
    methods = {one["class_path"].rpartition(".")[2] for one in config["trainer"]["callbacks"]}
    assert methods - {"FedAvg"} == {"LogitAdjustment", "FedAdam"}
    alone = printed("--config=recipe/imbalance")
    assert config["model"] == alone["model"]
    assert config["data"]["augmentation"] == alone["data"]["augmentation"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_configs_stack_and_later_settings_win(printed, encoding):
    text = "trainer:\r\n  rounds: 7\r\nmodel:\r\n  optimizer:\r\n    init_args: {lr: 1e-5}\r\n"
    Path("mine.yaml").write_bytes(text.encode(encoding))
    config = printed("--config", "protocol/imbalance", "-c", "mine.yaml", "--data.batch_size=4")
    assert config["trainer"]["rounds"] == 7
    assert config["trainer"]["clients_per_round"] == 20
    assert config["model"]["optimizer"]["init_args"]["lr"] == 1e-5
    assert config["data"]["batch_size"] == 4


WINDOWS = """\
trainer: {deterministic: yes}
model:
  optimizer: {init_args: {lr: 1e-5}}
data:
  source:
    class_path: ImageTable
    init_args:
      path: tables\\Malmö.csv
      classes: [no, 010, 1:30, yes]
"""


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows(encoding):
    Path("my").mkdir()
    Path("my/c.yaml").write_bytes(WINDOWS.replace("\n", "\r\n").encode(encoding))
    trainer, model, data = ParsedFit(["--config", "my\\c.yaml"]).parts
    assert trainer.deterministic is True
    assert model.optimizer([torch.zeros(1)]).defaults["lr"] == 1e-5
    assert data.source.path == Path("tables/Malmö.csv").absolute()
    assert [*map(str, data.source.classes)] == ["no", "010", "1:30", "yes"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("\trounds: 3", "line 2.*indent with spaces"),
        ("  rounds:\xa03", "line 2: replace the no-break space"),
        ("  run_dir: “a”", "line 2: replace the curly quotes"),
        ('  run_dir: "runs\\try"', "line 2: within double quotes a backslash"),
        ('  run_dir: "C:\\Users"', "within double quotes a backslash"),
        ("  rounds: 3\n  rounds: 4", "line 3: rounds is given twice"),
    ],
)
def test_slips_in_a_config_are_named(line, message):
    Path("c.yaml").write_text(f"trainer:\n{line}", encoding="utf-8")
    with pytest.raises(InputError, match=message):
        cli("fit", "--config=c.yaml")


def test_a_chosen_class_has_its_own_defaults(printed):
    assert printed("--data.partition=Dirichlet")["data"]["partition"]["init_args"]["alpha"] == 0.5


def test_callbacks_of_one_class_merge_and_fedavg_is_first(printed):
    add = "--trainer.callbacks+=EarlyStopping"
    config = printed(add, "--trainer.callbacks.patience=3", add, "--trainer.callbacks.warmup=2")
    assert [entry["init_args"] for entry in config["trainer"]["callbacks"]] == [
        {"weighting": "samples"},
        {"patience": 3, "warmup": 2},
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("without_figures")
def test_python_the_command_line_and_the_stored_config_give_one_run():
    fit("python")
    cli("fit", *TINY, "--trainer.run_dir=line", "--trainer.devices=1")
    cli("fit", "--config", "python/config.yaml", "--trainer.run_dir=repeat")
    assert_same_run("line", "python")
    assert_same_run("repeat", "python")
    cli("fit", *TINY, "--trainer.run_dir=python", "--trainer.rounds=4")
    assert results("python")["rounds"] == 4


def test_the_run_folder():
    cli("fit", *TINY, *QUICK, "--seed_everything=3")
    assert {path.name for path in Path("run").glob("[!.]*")} == {
        *("config.yaml", "run.json", "metrics.jsonl", "results.json", "predictions.csv"),
        *(
            "partition.csv",
            "partition.png",
            "curves.png",
            "confusion.png",
            "best.ckpt",
            "last.ckpt",
        ),
    }
    assert yaml.safe_load(Path("run/config.yaml").read_text())["seed_everything"] == 3
    partition = table("run/partition.csv")
    assert list(partition[0]) == ["client", "n0", "n1", "n2", "n3", "n4"]
    assert sum(int(row[f"n{label}"]) for row in partition for label in range(5)) == 150
    predictions = table("run/predictions.csv")
    errors = [abs(int(row["label"]) - int(row["prediction"])) for row in predictions]
    assert results()["test"]["mae"] == sum(errors) / 30
    assert sum(float(predictions[0][f"p_{label}"]) for label in range(5)) == pytest.approx(1)
    assert results()["format_version"] == 1


@pytest.mark.usefixtures("without_figures")
def test_without_a_run_dir_the_same_command_finds_its_folder(capsys):
    options = [*TINY, "--trainer.rounds=1", "--trainer.devices=1"]
    cli("fit", *options)
    cli("fit", *options, "--trainer.devices=2")
    assert "complete already" in capsys.readouterr().out
    cli("test", *options)
    assert "Test scores of round 1" in capsys.readouterr().out
    cli("fit", *options, "--seed_everything=1")
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [["--ckpt_path=run/best.ckpt"], ["--trainer.run_dir=run"], ["-c", "run/config.yaml"]]
)
@pytest.mark.usefixtures("without_figures")
@pytest.mark.first_cases
def test_validate_and_test_repeat_the_runs_scores(options, capsys):
    scores, before = fit(seed=4), snapshot("run")
    for command, split in (("validate", "val"), ("test", "test")):
        capsys.readouterr()
        cli(command, *options)
        output = capsys.readouterr().out
        assert f"auoc               {scores[split]['auoc']:.3f}" in output
        assert "not the data" not in output
    assert snapshot("run") == before


@pytest.mark.usefixtures("without_figures")
def test_predict_repeats_the_test_predictions_in_the_users_labels():
    write_folders("set", ["none", "mild", "=severe"])
    cli("fit", *FOLDER, *QUICK, "--data.source.classes=[none,mild,=severe]", "--data.image_size=6")
    Path("set/test").rename("new")
    expected = table("run/predictions.csv")
    assert [row["label"] for row in expected[::6]] == ["'=severe", "mild", "none"]
    Path("list.csv").write_text("\n".join(["scan", *(row["image"][5:-4] for row in expected)]))
    cli("predict", "--ckpt_path=run/best.ckpt", "--images=new")
    from_table = ["--images=list.csv", "--image_column=scan", "--root=new"]
    with pytest.raises(InputError, match=r"predictions\.csv exists"):
        cli("predict", "--ckpt_path=run", *from_table)
    cli("predict", "--ckpt_path=run", *from_table, "--output=listed.csv")
    write_image("Łódź.png")
    Path("polish.csv").write_text("image\nŁódź.png", encoding="cp1250")
    cli("predict", "--ckpt_path=run", "--images=polish.csv", "--encoding=cp1250", "--output=p.csv")
    assert [row["image"] for row in table("p.csv")] == ["Łódź.png"]
    in_python = FederatedTrainer().predict("new", "run")
    for key in ("prediction", "p_none", "p_=severe"):
        column = [row[key] for row in expected]
        assert [row[key] for row in table("predictions.csv")] == column
        assert [row[key] for row in table("listed.csv")] == column
    assert [str(row["p_mild"]) for row in in_python] == [row["p_mild"] for row in expected]


@pytest.mark.usefixtures("without_figures")
def test_sites_and_groups_reach_the_results():
    lines = ["image,label,split,site,patient"]
    for number in range(16):
        split, site = "test" if number > 11 else "train", ["$a_$", "@b"][number % 2]
        lines.append(f"{write_image(f'{number}.png')},{number // 2 % 2},{split},{site},p{number}")
    Path("t.csv").write_text("\n".join(lines))
    columns = ["--data.source.client_column=site", "--data.source.group_column=patient"]
    source = ["--data.source=ImageTable", "--data.source.path=t.csv", *columns]
    cli("fit", *source, "--data.partition=Natural", *QUICK)
    assert [row["client"] for row in table("run/partition.csv")] == ["$a_$", "'@b"]
    assert [(row["client"], row["group"]) for row in table("run/predictions.csv")][:2] == [
        ("$a_$", "p12"),
        ("'@b", "p13"),
    ]
    assert sum(map(sum, results()["test_by_site"]["@b"]["confusion_matrix"])) == 2


def test_partition_trains_nothing_and_overwrites_no_run(capsys):
    cli("partition", *TINY, *QUICK)
    shown = table("run/partition.csv")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert list(shown[-1].values()) in [cells[:1] + cells[3:] for cells in lines]
    written = {path.name for path in Path("run").glob("[!.]*")}
    assert written == {"partition.csv", "partition.png", "images.png"}
    cli("fit", *TINY, *QUICK)
    assert table("run/partition.csv") == shown
    with pytest.raises(InputError, match=r"data\.partition\.num_clients"):
        cli("partition", *TINY, *QUICK, "--data.partition.num_clients=2")


@pytest.mark.usefixtures("without_figures")
def test_named_classes_need_an_order_only_where_it_matters():
    write_folders("set", ["mild", "none", "severe"])
    nominal = ["--model.head=CrossEntropy", "--trainer.monitor=balanced_accuracy"]
    for half in nominal:
        with pytest.raises(InputError, match=r"data\.source\.classes"):
            cli("fit", *FOLDER, *QUICK, half)
    cli("fit", *FOLDER, *QUICK, *nominal)
    assert results()["classes"] == ["mild", "none", "severe"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--trainer.roundz=3", "unknown option trainer.roundz (did you mean trainer.rounds?)"),
        ("--config typo.yaml", "unknown option trainer.rouns"),
        ("--config broken.yaml", "broken.yaml is not valid YAML"),
        ("--config empty.yaml", "empty.yaml holds no settings"),
        ("--config protocol/ordnal", "did you mean protocol/ordinal?"),
        ("--trainer.rounds=0", "rounds must be at least 1, not 0"),
        ("--trainer.rounds=many", "trainer.rounds: expected a whole number, not many"),
        ("--trainer.precision=8", "trainer.precision: expected one of '32-true'"),
        ("--trainer.monitor=val/ame", "did you mean val/amae?"),
        ("--trainer.monitor=personal/mae", "no callback makes personal models"),
        ("--trainer.clients_per_round=9", "clients_per_round is 9, but there are 4 clients"),
        ("--trainer.callbacks+=Nothing", "trainer.callbacks: unknown class Nothing. Give "),
        ("--trainer.run_dir=typo.yaml", "trainer.run_dir is not a folder"),
        ("--seed_everything=-1", "seed_everything must be from 0"),
        ("--model.head=Ordinal", "OrdinalEncoding, Triangular, WeightedKappa, or an import path"),
        ("--model.optimizer=ADAM", "unknown class ADAM. Give an import path"),
        ("--model.head.eta=2", "eta must be from 0 to 1"),
        ("--model.backbone=absent.Net", "model.backbone: No module named 'absent'"),
        ("--model.optimizer.lr=-1", "model.optimizer: Invalid learning rate"),
        ("--model.optimizer.rate=1", "model.optimizer.rate: Adam has no such setting"),
        ("--data.source=ImageFolder", "data.source.path is required"),
        ("--data.source=ImageFolder --data.source.path=absent", "is not a folder"),
        ("--data.source=ImageFolder --data.source.classes=[a,[b]]", "in quotes"),
        ("--data.source=CSAWM", "is not a CSAW-M folder"),
        ("--data.source=MedMNIST --data.source.path=absent.npz", "does not exist"),
        ("--data.partition.num_clients=151", "only 150 images"),
        ("--data.partition.alpha=0", "alpha must be a positive number"),
        ("--data.fold=1", "fold needs data.folds"),
        ("--data.folds=3 --data.fold=3", "fold must be from 0 to 2"),
        ("--data.folds=3 --data.held_out_site=a", "set only one"),
        ("--data.window=[40,0]", "a width above 0"),
        ("--config method/localonly --config method/centralized", "no models of their own"),
        ("--data.val_fraction=1", "val_fraction must be"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(options, message):
    Path("typo.yaml").write_text("trainer: {rouns: 3}")
    Path("empty.yaml").touch()
    Path("broken.yaml").write_text("trainer: {rounds: 3")
    with pytest.raises(InputError) as refusal:
        cli("fit", *TINY, *QUICK, *options.split())
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_process_prints_that_line_alone_and_fails():
    done = finish(COMMAND, "fit", "--trainer.devices=1", "--data.partition.alhpa=1")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        "error: unknown option data.partition.alhpa: BernoulliDirichlet has no such setting\n"
    )
    assert finish(COMMAND, "fti").stderr.startswith("error: unknown command 'fti'")


@pytest.mark.slow
@pytest.mark.thorough
def test_on_a_terminal_with_a_backbone_from_the_current_folder(monkeypatch, tmp_path):
    Path("own_net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def __init__(self, hidden: int = 2):\n"
        "        super().__init__(nn.Flatten(), nn.Linear(144, hidden))\n"
    )
    backbone = ["--model.backbone=own_net.Net", "--model.backbone.hidden=5"]
    ours, theirs = pty.openpty()
    command = [COMMAND, "fit", *TINY, *QUICK, *backbone, "--trainer.devices=2"]
    subprocess.run(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    os.write(theirs, b"END")
    screen = b""
    while not screen.endswith(b"END"):
        screen += os.read(ours, 4096)
    os.close(ours), os.close(theirs)
    for expected in ("━", "Round 1/1", "val/auoc", "0:00:00 left"):
        assert expected in screen.decode()
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        FederatedTrainer(accelerator="cpu").test(ckpt_path="run")["auoc"]
        == results()["test"]["auoc"]
    )
