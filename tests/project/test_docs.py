"""The README and the tutorial run and tell the truth, and other pages' commands at least parse.

`make docs` checks the links within the manual.
"""

import re
import shlex
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import huggingface_hub
import openpyxl
import pytest
from studies import report, sweep
from support import (
    COMMAND,
    ROOT,
    TINY,
    cli,
    finish,
    results,
    rows,
    table,
    write_folders,
    write_hospitals,
)

from fl_lightning import InputError
from fl_lightning.__main__ import STUDY_COMMANDS

README = (ROOT / "README.md").read_text()
WRITING = "docs/guides/writing-a-method.md"
FIGURE = r"\d+\.\d+"
IMBALANCES = ("Quantity",), ("Label",), ("Double",)
LEADERS = "OrdinalPrior", "HeadRefit on LogitAdjustment", "FedLC"
# For each row of figures in the README: the text that their table follows, their column there,
# and the first cells of each one's row.
HEADLINES = {
    "FedAvg, with nearly equal clients": (
        "AMAE, the mean error",
        "FedAvg",
        ("partition=mildest", "Binomial"),
        ("partition=mildest", "CrossEntropy"),
    ),
    "A pretrained ResNet-18 at 128×128": (
        "",
        "AMAE",
        ("The recipe", "Harshest"),
        ("The recipe", "Centralised"),
    ),
    "About five images of one grade": (
        "",
        "AMAE",
        *(("Scarce grade", method) for method in LEADERS),
    ),
    "The same on coffee leaves": (
        "",
        "AMAE",
        *(("Scarce grade", method) for method in LEADERS),
    ),
    "`recipe/imbalance`": ("", "`recipe/imbalance`", *IMBALANCES),
    "CLIMB, as published": ("", "The thesis' best, CLIMB", *IMBALANCES),
    "Seconds per round": (
        "",
        "Round, s",
        *(("thesis", name) for name in ("fl-lightning", "Flower", "pfl", "pfl, channels-last")),
    ),
}
PUBLIC_MODULES = ["", ".callbacks", ".data", ".errors", ".hooks", ".metrics", ".models"]


@pytest.fixture
def own_modules(monkeypatch, tmp_path):
    """Lets the current folder be imported from, as the command does."""
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def recipe(*make):
    done = subprocess.run([*make, "-n", "-s"], cwd=ROOT, capture_output=True, text=True, check=True)
    return done.stdout.splitlines()[-1].split()


def section(link):
    """The text under the heading that a link of the README leads to."""
    page, anchor = link.split("#")
    parts = re.split(r"^#+ (.*)", (ROOT / page).read_text(), flags=re.MULTILINE)
    return dict(zip(map(slug, parts[1::2]), parts[2::2], strict=True))[anchor]


def slug(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def cell(text, row, column):
    """The first figure in the first table cell that has this column and whose row starts so.

    A row is read with the title above it, and with its empty cells filled from the row before.
    """
    for markdown in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        lines = [[one.strip() for one in line.split("|")[1:-1]] for line in markdown.splitlines()]
        header, title, above = lines[0], [], lines[0]
        for cells in lines[2:] if column in header else []:
            if not any(cells[1:]):
                title = [cells[0].strip("*")]
                continue
            above = [one or earlier for one, earlier in zip(cells, above, strict=True)]
            if [*title, *above][: len(row)] == list(row):
                return re.search(FIGURE, cells[header.index(column)])[0]
    raise LookupError(f"no table has the row {row} and the column {column}")


def assert_shown(page, output, tolerance):
    """Each line that the page shows was printed, with figures within the tolerance."""
    printed = output.replace(f"{Path.cwd()}/", "")
    (shown,) = blocks(page, "text")
    for line in shown.splitlines():
        pattern = f"({FIGURE})".join(map(re.escape, re.split(FIGURE, line)))
        pattern = re.sub(r"(?<=of\\ round\\ )\d+", "[0-9]+", pattern)
        found = re.search(f"^{pattern}$", printed, re.MULTILINE)
        assert found, f"{line!r} is not in:\n{printed}"
        expected = [float(figure) for figure in re.findall(FIGURE, line)]
        assert list(map(float, found.groups())) == pytest.approx(expected, abs=tolerance), line


@pytest.mark.thorough
@pytest.mark.slow
def test_the_demo_prints_what_the_readme_shows():
    demo, test = commands("README.md")[:2]
    assert test == ["make", "test"]
    assert recipe(*test)[0] == ".venv/bin/pytest"
    program, *arguments = recipe(*demo)
    assert program == ".venv/bin/fl-lightning"
    done = finish(COMMAND, *arguments, WANDB_MODE="online")
    assert (done.returncode, done.stderr) == (0, "")
    assert "wandb sync" in done.stdout

    # Other CPUs round differently. That moves the scores, and with them the selected round.
    tolerance = float(re.search(rf"differ\s+by\s+up\s+to\s+({FIGURE})", README)[1])
    assert tolerance <= 0.04
    assert_shown("README.md", done.stdout, tolerance)


def test_the_readmes_figures_are_those_of_the_results():
    linked = re.findall(r"^\| \[(.*?)\]\((docs/results/.*#.*?)\) \|(.+)", README, re.MULTILINE)
    quoted = {name: (link, rest) for name, link, rest in linked if re.search(FIGURE, rest)}
    assert quoted.keys() == HEADLINES.keys()
    for name, (link, rest) in quoted.items():
        start, column, *cells = HEADLINES[name]
        text = section(link)
        measured = [cell(text[text.index(start) :], row, column) for row in cells]
        assert re.findall(FIGURE, rest) == measured, name


@pytest.mark.slow
def test_the_readme_on_a_users_images(capsys):
    write_folders("xrays", "012")
    write_folders("new-xrays", ["scans"], splits=[""])
    for program, *arguments in commands("README.md")[2:-3]:
        assert program == "fl-lightning"
        cli(*arguments)
    assert len(table("grades.csv")) == 6
    assert rows("runs/prox-climb")[4].keys() > {"fedprox/mu", "climb/largest_dual"}
    # The example in Python is the same run.
    exec(blocks("docs/api/index.md", "python")[0], {})
    output = capsys.readouterr().out
    assert "complete already" in output
    assert output.endswith(f"{results('runs/xrays')['test']['amae']}\n")


@pytest.mark.slow
def test_the_tutorial(own_modules, capsys):
    page = "docs/tutorial.md"
    install, activate, partition, fit, *studies = commands(page)
    assert install == ["make", "install"]
    assert activate == ["source", ".venv/bin/activate"]
    small = ["--model.backbone=SmallNet", *TINY, "--trainer.rounds=1", "--trainer.devices=1"]
    for _, *arguments in (partition, fit):
        cli(*arguments, *small)
    for name in re.findall(r"`(runs/first/\S+)`", (ROOT / page).read_text()):
        assert Path(name).exists()

    study, addition = blocks(page, "yaml")
    for key, short in (("seeds", "[0]"), ("trainer.rounds", 1), ("data.source.train_size", 150)):
        study, count = re.subn(f"^{key}: .*", f"{key}: {short}", study, flags=re.MULTILINE)
        assert count == 1
    Path("coverage_weights.py").write_text(blocks(page, "python")[0])
    assert studies == [["fl-lightning", name, "gaps.yaml"] for name in ("sweep", "report") * 2]
    for text, runs in ((study, 2), (study + addition, 3)):
        Path("gaps.yaml").write_text(text)
        sweep(study="gaps.yaml")
        report("--no_figures", study="gaps.yaml")
        assert f"{runs} of {runs} runs have" in capsys.readouterr().out
    assert "Mine" in Path("runs/gaps/report/report.html").read_text()
    fedavg, mine = (next(Path("runs/gaps").glob(f"{name}-*")) for name in ("FedAvg", "Mine"))
    assert rows(mine)[0]["client/0/weight"] != rows(fedavg)[0]["client/0/weight"]


@pytest.mark.thorough
@pytest.mark.slow
def test_the_tutorials_recipe_prints_what_it_shows(capsys):
    try:
        huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"Hugging Face cannot be reached, and the weights are not cached: {error}")
    page = "docs/tutorial.md"
    _, *arguments = commands(page)[3]
    cli(*arguments)
    assert_shown(page, capsys.readouterr().out, tolerance=0.05)


@pytest.mark.thorough
@pytest.mark.slow
def test_the_readmes_study():
    write_folders("xrays", "012")
    study = blocks("README.md", "yaml")[0].replace("seeds: [0, 1, 2]", "seeds: [0]")
    Path("heads.yaml").write_text(f"{study}trainer.rounds: 1\n")
    for _, command, *arguments in commands("README.md")[-3:]:
        offline = ["--output=workspace.json"] * (command == "dashboard")
        import_module(STUDY_COMMANDS[command]).main([*arguments, *offline])
    assert "4 of 4 runs have finished" in Path("runs/heads/report/report.html").read_text()
    assert Path("workspace.json").exists()


@pytest.mark.slow
@pytest.mark.thorough
def test_from_a_table_to_a_report(without_figures, capsys):
    page = "docs/guides/your-data.md"
    write_hospitals(patients=8)
    book = openpyxl.Workbook()
    book.active.append(["Scan", "Grade", "Patient", "Hospital"])
    for image, label, *others in (row.values() for row in table("t.csv")):
        book.active.append([Path(image).stem, ["none", "mild", "severe"][int(label) - 1], *others])
    book.save("knees.xlsx")
    for name, text in zip(("knees", "alone", "new-site"), blocks(page, "yaml"), strict=True):
        short = text.replace("seeds: [0, 1, 2]", "seeds: [0]") + "trainer: {rounds: 1, devices: 1}"
        Path(f"{name}.yaml").write_text(short, encoding="utf-8")
    for _, command, *arguments in commands(page):
        if command == "sweep":
            sweep("--index=0", study=arguments[0])
        elif command == "report":
            report("--no_figures", study=arguments[0])
        else:
            cli(command, *arguments)
    output = capsys.readouterr().out
    for expected in ("0 problems", "Worst site", "1 of 9 runs have", "1 of 6 runs have"):
        assert expected in output
    assert len(table("grades.csv")) == 48
    assert Path("knee-model/model.pt2").exists()


def test_the_example_of_a_method_runs_from_outside_the_package(own_modules):
    Path("mine.py").write_text(blocks(WRITING, "python")[0])
    _, *arguments = commands(WRITING)[0]
    cli(*arguments, *TINY, "--trainer.run_dir=whole", "--trainer.devices=1")
    for rounds in (2, 3):
        cli(*arguments, *TINY, "--trainer.run_dir=run", f"--trainer.rounds={rounds}")
    assert results()["weights_sha256"] == results("whole")["weights_sha256"]
    assert rows()[0]["train/update_norm"] > 0.1


def test_the_example_of_copying_a_method(own_modules, without_figures):
    _, (*copy, _, file), (_, *arguments) = commands(WRITING)
    Path(file).write_bytes(subprocess.check_output(copy, cwd=ROOT))
    cli(*arguments, *TINY, "--trainer.run_dir=run", "--trainer.rounds=1", "--trainer.devices=1")
    assert rows()[0]["fedprox/mu"] == 0.1


def test_the_example_of_a_refused_pair(own_modules):
    Path("heads.py").write_text(blocks(WRITING, "python")[1])
    with pytest.raises(InputError) as refusal:
        cli("fit", *TINY, "--config=method/fedprox", "--trainer.callbacks+=heads.LocalHeads")
    assert str(refusal.value).split() == blocks(WRITING, "text")[0].split()


@pytest.mark.parametrize("name", ["configuration", "data", "methods", "models", "ordinalprior"])
def test_commands_and_configs_parse(name, own_modules):
    knees = "class Knees(torch.utils.data.Dataset):\n    def __init__(self, root: str): ..."
    Path("my.py").write_text(f"import torch\n{knees}")
    page = f"docs/reference/{name}.md"
    lines = [line[1:] for line in commands(page) if line[:2] == ["fl-lightning", "fit"]]
    assert lines
    for number, text in enumerate(blocks(page, "yaml")):
        Path(f"{number}.yaml").write_text(text)
        lines.append(["fit", f"--config={number}.yaml"])
    for line in lines:
        with pytest.raises(SystemExit, match="0"):
            cli(*line, "--print_config")


@pytest.mark.parametrize(("page", "runs"), [("studies", 14), ("slurm", 2)])
def test_the_example_studies_are_valid(page, runs, capsys):
    Path("s.yaml").write_text(blocks(f"docs/guides/{page}.md", "yaml")[0])
    sweep("--list")
    assert f"{runs} runs in" in capsys.readouterr().out


def test_the_readmes_links_lead_somewhere():
    for link in re.findall(r"\]\((?!https:)(.*?)\)", README):
        assert section(link) if "#" in link else (ROOT / link).exists()


def test_the_reference_has_every_public_name_and_no_other():
    pages = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.md"))
    entries = re.findall(r"^::: (\S+)", pages, re.MULTILINE)
    modules = [import_module(f"fl_lightning{suffix}") for suffix in PUBLIC_MODULES]
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    # These have their entries under fl_lightning.errors.
    public -= {"fl_lightning.InputError", "fl_lightning.RunError"}
    assert sorted(set(entries) - {module.__name__ for module in modules}) == sorted(public)


def test_the_architecture_has_the_layers_that_are_enforced():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    shown = section("docs/project/architecture.md#folders").split("| Folder |")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", shown, re.MULTILINE)
    assert [" | ".join(re.findall(r"`(\w+)", names)) for names in first_cells] == layers
