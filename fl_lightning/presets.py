"""Finding what `--config` names."""

from importlib.resources import files
from pathlib import Path

from fl_lightning.errors import InputError, suggestion


def presets() -> dict[str, Path]:
    root = Path(str(files("fl_lightning.configs")))
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(root.glob("*/*.yaml"))}


def find_config(name: str) -> Path:
    """A file if there is one by that name, or else a packaged preset."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    known = presets()
    if preset := known.get(name.removesuffix(".yaml").lower()):
        return preset
    raise InputError(
        f"--config {name}: no such file or preset{suggestion(name, known)}. "
        f"The presets are {', '.join(known)}"
    )
