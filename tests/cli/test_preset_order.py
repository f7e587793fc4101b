from pathlib import Path

import pytest
from studies import write_study
from support import cli

from fl_lightning.cli.commands import ParsedFit
from fl_lightning.experiment.masks import with_values_masked
from fl_lightning.experiment.preset_order import undone_by_presets
from fl_lightning.experiment.presets import presets, studies, with_configs_read
from fl_lightning.study.file import read_study
from fl_lightning.study.grid import expand
from fl_lightning.study.planning import plan_study


def notes(*options):
    return list(undone_by_presets(with_configs_read(with_values_masked(list(options)))))


@pytest.mark.parametrize(
    ("earlier", "source", "lost"),
    [
        (["--config=method/fedprox"], "method/fedprox", "the methods"),
        (["--trainer.callbacks+=FedProx"], "your own settings", "the methods"),
        (["--trainer.rounds", "2"], "your own settings", "trainer.rounds"),
        (["--model.optimizer=Adam"], "your own settings", "model.optimizer"),
        (["--model.optimizer.init_args.lr=1"], "your own settings", "model.optimizer.lr"),
        (["--config", "own.yaml"], "own.yaml", "trainer.rounds, data.batch_size"),
    ],
)
def test_a_preset_that_comes_too_late_is_named_with_what_it_undoes(earlier, source, lost):
    Path("own.yaml").write_text("trainer.rounds: 2\ndata: {batch_size: 4, val_fraction: 0.3}\n")
    assert notes(*earlier, "--config=recipe/imbalance") == [
        f"recipe/imbalance comes after {source}, and so replaces what was given there for {lost}. "
        "To keep that, give recipe/imbalance first"
    ]
    assert notes("--config=recipe/imbalance", *earlier) == []


def test_a_recipe_goes_over_a_protocol_and_not_the_other_way_round():
    assert notes("--config=protocol/imbalance", "--config=recipe/imbalance") == []
    (note,) = notes("--config=recipe/imbalance", "--config=protocol/imbalance")
    assert "for trainer.clients_per_round, data.augmentation.rotation" in note


def test_a_value_that_stays_as_it_was_is_not_undone():
    same = ["--model.optimizer=SGD", "--model.optimizer.lr=1e-1", "--trainer.rounds=500"]
    assert notes(*same, "--config=recipe/imbalance") == []
    assert notes("--trainer.rounds=2", "--config=recipe/imbalance", "--trainer.rounds=3") == []


def test_every_preset_has_its_place_and_no_shipped_study_gives_one_too_late():
    assert [note for name in presets() for note in notes("--config", name)] == []
    cells = [cell for path in studies().values() for cell in expand(read_study(path))]
    assert {note for cell in cells for note in notes(*cell.options)} == set()


def test_fit_warns_without_spoiling_the_printed_config(capsys):
    with pytest.warns(UserWarning, match="comes after method/fedprox"), pytest.raises(SystemExit):
        cli("fit", "--config=method/fedprox", "--config=recipe/imbalance", "--print_config")
    assert "comes after" not in capsys.readouterr().out


@pytest.mark.parametrize(("rounds", "count"), [(500, 0), (2, 1)])
def test_the_command_line_compares_the_values_that_were_typed(rounds, count):
    parsed = ParsedFit([f"--trainer.rounds={rounds}", "--config=recipe/imbalance"])
    assert len(parsed.order_notes) == count


def test_a_sweep_says_it_once(capsys):
    write_study({"config": ["recipe/imbalance"], "data.val_fraction": [0.1, 0.2]})
    plan_study("s.yaml", None, [])
    assert capsys.readouterr().out.count("recipe/imbalance comes after your own settings") == 1
