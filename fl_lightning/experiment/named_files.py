"""The files that a model's or a method's settings name, such as weights. Light to import."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from fl_lightning._base.files import native
from fl_lightning._base.hashing import file_hash
from fl_lightning.experiment.settings import Config, experiment_settings

# The images have a hash of their own.
SECTIONS = ("model.", "trainer.callbacks.", "data.augmentation.")
# What is read in a folder that one of these settings names.
IN_FOLDERS = {
    "model.init_from": ("best.ckpt",),
    "model.backbone.name": ("*config.json", "*.safetensors", "*.bin", "*.pth"),
}


def hash_named_files(config: Config) -> dict[str, str]:
    found = {}
    for key, value in experiment_settings(config).items():
        for where, text in _texts(key, value) if key.startswith(SECTIONS) else ():
            # Most text names no file, and some could not.
            with suppress(OSError, ValueError):
                path = native(text)
                if path.is_file() and not _is_a_log(path):
                    found[f"the file in {where}"] = _hash(path)
                for pattern in IN_FOLDERS.get(key, ()):
                    for file in sorted(path.glob(pattern)):
                        found[f"the file {file.name} in {where}"] = _hash(file)
    return found


def _is_a_log(file: Path) -> bool:
    # Only Linux tells how a file was opened.
    written = [
        one.path for one in psutil.Process().open_files() if getattr(one, "mode", "r") != "r"
    ]
    return file.suffix == ".log" or str(file.resolve()) in written


def _texts(key: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        for part, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(f"{key}[{part}]", item)


def _hash(file: Path) -> str:
    stat = file.stat()
    return _hash_once(
        file.absolute(), (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    )


@cache
def _hash_once(file: Path, version: object) -> str:
    return file_hash(file)
