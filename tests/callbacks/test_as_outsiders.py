"""The shipped methods have no means that a user's method lacks."""

import ast
import shutil
import sys
from importlib import import_module
from itertools import combinations
from pathlib import Path

import pytest
from cases import thorough
from method_cases import METHODS, made, model_settings
from support import ROOT, fit, tiny_data, tiny_model

from fl_lightning import InputError, callbacks
from fl_lightning.data import Dirichlet
from fl_lightning.experiment.identity import Experiment
from fl_lightning.hooks import Assumption, Callback

pytestmark = pytest.mark.usefixtures("without_figures")

FOLDER = ROOT / "callbacks"
FILES = [file for file in FOLDER.rglob("*.py") if file != FOLDER / "__init__.py"]
PUBLIC = [f"fl_lightning{name}" for name in ("", ".callbacks", ".errors", ".hooks", ".models")]
SKEW = ["LogitAdjustment", "FedLC", "FedRS", "FedVLS", "OrdinalPrior"]
PERSONAL = ["FedALA", "FedBABU", "FedRep", "FedSoup", "LocalOnly", "Ditto", "FedBN"]
SHARING = ["CLIMB", "CUCB", "FedAdam", "FedFed", "FedProx", "FedVLS", "MOON", "TrimmedMean"]
SHARING += ["SCAFFOLD", "FedNova", "FedNTD", "HeadRefit", "DPFedAvg", "TopK", "Quantize"]
NEVER_PRIVATE = ["CLIMB", "CUCB", "FedFed", "OrdinalPrior", "HeadRefit", "FedProx"]
WEIGHING = ["SCAFFOLD", "FedNova", "TrimmedMean", "ClientDropout"]
RUNNING_THE_GLOBAL_MODEL = [
    "MOON",
    "FedNTD",
    "FedVLS",
    "CLIMB",
    "CUCB",
    "OrdinalPrior",
    "HeadRefit",
]
REFUSED = {
    # FedProx is adaptive here.
    *(frozenset(["DPFedAvg", other]) for other in [*NEVER_PRIVATE, *WEIGHING, "FedBABU", "DPSGD"]),
    *(frozenset(["DPFedAvg", other]) for other in ["FedBN", "FedRep"]),
    *(frozenset(["DPSGD", other]) for other in [*NEVER_PRIVATE, *SKEW, "FedALA"]),
    *(frozenset(["FedBN", other]) for other in RUNNING_THE_GLOBAL_MODEL),
    *(frozenset(["FedRep", other]) for other in ["SCAFFOLD", "FedNTD", "HeadRefit"]),
    *map(frozenset, [*combinations([*SKEW, "FedFed"], 2), *combinations(PERSONAL, 2)]),
    *(frozenset(["LocalOnly", other]) for other in [*SHARING, "OrdinalPrior"]),
    *(frozenset(["FedRep", other]) for other in ["CLIMB", "FedProx", "FedVLS", "OrdinalPrior"]),
    frozenset(["CLIMB", "TrimmedMean"]),
    *(frozenset(["OrdinalPrior", other]) for other in ["FedBABU", "HeadRefit"]),
}


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(FOLDER)))
def test_a_method_imports_public_names_and_its_own_folder_alone(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            assert not any(one.name.startswith("fl_lightning") for one in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level:
            assert (node.level, file.parent.parent) == (1, FOLDER)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("fl_lightning"):
            assert node.module in PUBLIC
            assert {one.name for one in node.names} <= set(import_module(node.module).__all__)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "FedProx",
        "FedVLS",
        "FedRep",
        "OrdinalPrior",
        *map(thorough, ["FedFed", "SCAFFOLD", "DPSGD"]),
    ],
)
@pytest.mark.first_cases(count=2)
def test_a_renamed_copy_gives_the_same_bits(name, tmp_path, monkeypatch):
    # A private method's noise follows from the run's classes too.
    monkeypatch.setattr(Experiment, "digest", lambda *_: "")
    home = getattr(callbacks, name).__module__.split(".")[2]
    if (FOLDER / home).is_dir():
        shutil.copytree(FOLDER / home, "mine", ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(FOLDER / f"{home}.py", "mine.py")
    for file in Path().rglob("*.py"):
        file.write_text(file.read_text("utf-8").replace(name, f"My{name}"), "utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    copy = getattr(import_module("mine"), f"My{name}")
    try:
        # A method's name seeds the layers that it adds.
        copy.__name__ = name
        model = tiny_model(**model_settings(made(name)))
        found = fit("copy", model, callbacks=[copy(**METHODS[name][0])], rounds=2)
    finally:
        copy.__name__ = f"My{name}"
        for module in [module for module in sys.modules if module.partition(".")[0] == "mine"]:
            del sys.modules[module]
    assert found["weights_sha256"] == fit(callbacks=made(name), rounds=2)["weights_sha256"]


class SetUp(Exception):
    """Ends a run that was not refused."""


@pytest.mark.thorough
@pytest.mark.slow
def test_these_pairs_are_refused_and_no_others(monkeypatch):
    def stop(*_):
        raise SetUp

    monkeypatch.setattr("fl_lightning.federation.run.Run._claim", stop)
    reasons = {}
    for pair in combinations(METHODS, 2):
        with pytest.raises((InputError, SetUp)) as end:
            fit(callbacks=made("+".join(pair)))
        if end.type is InputError:
            reasons[frozenset(pair)] = str(end.value)
    assert reasons.keys() == REFUSED
    assert all("cannot be combined" in reason for reason in reasons.values())


def test_a_users_declarations_are_checked_against_the_shipped_ones():
    class OwnHeads(Callback):
        violates = {Assumption.GLOBAL_HEAD: "keeps the heads apart"}  # noqa: RUF012

    class Summing(Callback):
        assumes = (Assumption.WEIGHTED_SUM,)

    with pytest.raises(InputError) as refusal:
        fit(callbacks=[OwnHeads(), callbacks.FedProx()])
    assert str(refusal.value) == (
        "FedProx and OwnHeads cannot be combined: FedProx assumes that all clients share one "
        "head, but OwnHeads keeps the heads apart"
    )
    with pytest.raises(InputError, match="OrdinalPrior and OwnHeads"):
        fit(callbacks=[OwnHeads(), callbacks.OrdinalPrior()])
    with pytest.raises(InputError, match="but TrimmedMean replaces it"):
        fit(callbacks=[Summing(), callbacks.TrimmedMean()])
    assert fit(callbacks=[OwnHeads(), Summing()], rounds=1)["rounds"] == 1


@pytest.mark.parametrize(
    "declared",
    [
        {"assumes": Assumption.EXCHANGE},
        {"assumes": ("EXCHANGE",)},
        {"violates": (Assumption.EXCHANGE,)},
        {"violate": {Assumption.EXCHANGE: "shares nothing"}},
        {"dashboard_keys": "train/x"},
    ],
)
def test_a_declaration_of_the_wrong_form_is_refused(declared):
    with pytest.raises(InputError, match=f"Mine.{next(iter(declared))} (must be|declares nothing)"):
        fit(callbacks=[type("Mine", (Callback,), declared)()])


@pytest.mark.parametrize("name", ["MOON", "FedVLS"])
def test_the_global_copy_is_loaded_once_a_round(name):
    (method,), loads = made(name), []

    class Count(Callback):
        def setup(self, setup):
            copy = getattr(method._global, "module", method._global)
            copy.register_load_state_dict_post_hook(lambda *_: loads.append(1))

    data = tiny_data(partition=Dirichlet(0.1, num_clients=6))
    fit(data=data, callbacks=[method, Count()], rounds=2)
    assert len(loads) == 2
