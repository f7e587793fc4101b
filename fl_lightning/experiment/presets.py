"""Finding what `--config` names."""

from importlib.resources import files
from pathlib import Path

from fl_lightning._base.files import absolute, native
from fl_lightning._base.formats import read_stored
from fl_lightning.errors import InputError, require, suggestion
from fl_lightning.experiment.plain_yaml import as_yaml, read_yaml

CONFIGS = Path(str(files("fl_lightning.configs")))


class ConfigText(str):
    """A config's content, where its name could stand.

    Attributes:
        name: The preset's, or the file's as it was given.
        run_folder: The run whose own config it is, if any.
    """

    name = ""
    is_preset = False
    run_folder: Path | None = None


def presets() -> dict[str, Path]:
    return {name: path for name, path in _packaged().items() if not name.startswith("study/")}


def studies() -> dict[str, Path]:
    return {name: path for name, path in _packaged().items() if name.startswith("study/")}


def read_config(name: str) -> ConfigText:
    path = find_config(name)
    content = read_yaml(path)
    require(content and isinstance(content, dict), f"{path} holds no settings")
    require("axes" not in content, f"{path} is a study: run it with `fl-lightning sweep`")
    if path.name != "config.yaml" or not (record := path.with_name("run.json")).is_file():
        text = ConfigText(as_yaml(content))
        preset = next((key for key, own in presets().items() if own == path), None)
        text.name, text.is_preset = preset or name, bool(preset)
        return text
    # The folder may have been moved or copied since it named itself.
    trainer, named = content.get("trainer"), read_stored(record)["config"]["trainer"]["run_dir"]
    if named and isinstance(trainer, dict) and trainer.get("run_dir") == named:
        trainer["run_dir"] = str(absolute(path.parent))
    text = ConfigText(as_yaml(content))
    text.run_folder = absolute(path.parent)
    return text


def with_configs_read(options: list[str]) -> list[str]:
    """Replace each config's name by its text: the parser knows neither presets nor encodings."""
    split = [
        part
        for option in options
        for part in (option.split("=", 1) if option.startswith(("--config=", "-c=")) else [option])
    ]
    return [
        read_config(option)
        if previous in ("--config", "-c") and not isinstance(option, ConfigText)
        else option
        for previous, option in zip(["", *split], split, strict=False)
    ]


def find_config(name: str) -> Path:
    """A file if there is one by that name, or else a packaged preset."""
    path = native(name)
    if path.exists() and not path.is_dir():
        return path
    known = presets()
    if preset := _packaged().get(path.as_posix().removesuffix(".yaml").lower()):
        return preset
    raise InputError(
        f"--config {name}: no such file or preset{suggestion(name, known)}. "
        f"The presets are {', '.join(known)}"
    )


def _packaged() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(CONFIGS.glob("*/*.yaml"))}
