"""What makes two runs the same experiment: their settings, their data, and the user's code."""

import hashlib
import inspect
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from pydoc import locate
from typing import Any

from fl_lightning.client import Client
from fl_lightning.configurable import attributes_of, class_path, components, defaults_of, describe
from fl_lightning.errors import listing
from fl_lightning.models.optimizers import describe_optimizer

Config = dict[str, Any]

LIBRARIES = {
    "fl_lightning",
    "torch",
    "torchvision",
    "lightning",
    "dlordinal",
    "lightning_utilities",
}
# Where and how fast a run goes, and who watches it, change nothing in its result.
CIRCUMSTANCES = (
    "trainer.run_dir",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.allow_code_change",
    "trainer.wandb",
    "data.cache_dir",
)
# Data may move between machines: its content is compared instead.
LOCATIONS = ("data.source.path", "data.source.root", "data.source.split_file")
SECTIONS = {"trainer": "FederatedTrainer", "model": "Client", "data": "FederatedData"}


def describe_run(trainer: object, model: Client, data: object, seed: int) -> Config:
    """The config that repeats the run."""
    model_settings = attributes_of(model, Client) | {
        "optimizer": describe_optimizer(model.optimizer)
    }
    return {
        "seed_everything": seed,
        "trainer": describe(attributes_of(trainer)),
        "model": describe(model_settings),
        "data": describe(attributes_of(data)),
    }


def default_folder(config: Config) -> Path:
    """A name that the same command finds again, and that settings added later do not change."""
    chosen = {
        key: float(value) if type(value) is int else value
        for key, value, is_default in _leaves(config)
        if not is_default and not key.startswith(CIRCUMSTANCES)
    }
    digest = hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()
    source = config["data"]["source"]["class_path"].rpartition(".")[2].lower()
    return Path("runs", f"{source}-{digest[:8]}").absolute()


def hash_user_code(*roots: object) -> dict[str, str]:
    """A hash for each of the user's own classes among the run's objects."""
    classes = {cls for part in components(roots) for cls in type(part).__mro__}
    return {
        class_path(cls): hashlib.sha256(_source_of(cls).encode()).hexdigest()
        for cls in classes
        if cls.__module__.partition(".")[0] not in LIBRARIES | sys.stdlib_module_names
    }


@dataclass(frozen=True)
class Experiment:
    config: Config
    data_sha256: str
    code: dict[str, str]

    def differences(self, stored: "Experiment", sections: tuple[str, ...] = ("",)) -> list[str]:
        """The settings and data in which this is another experiment than `stored`."""
        ours = {key: (value, is_default) for key, value, is_default in _leaves(self.config)}
        theirs = {key: value for key, value, _ in _leaves(stored.config)}
        same_data = self.data_sha256 == stored.data_sha256
        ignored = (*CIRCUMSTANCES, "trainer.rounds", *(LOCATIONS if same_data else ()))
        found: list[str] = []
        differing: list[str] = []
        for key in ours | theirs:
            value, is_default = ours.get(key, (None, False))
            # A setting that a later release has added is no difference until someone uses it.
            same = value == theirs[key] if key in theirs else is_default
            if same or key.startswith((*ignored, *differing)) or not key.startswith(sections):
                continue
            found.append(f"{key} ({_shown(theirs.get(key))} there, {_shown(value)} here)")
            # The settings of two different classes need no listing.
            differing.append(f"{key}.")
        if not found and not same_data:
            found.append("the images or their labels have changed")
        return found

    def edited_classes(self, stored: "Experiment") -> str:
        names = sorted(self.code | stored.code)
        return listing([name for name in names if self.code.get(name) != stored.code.get(name)])


def _leaves(config: Config) -> Iterator[tuple[str, Any, bool]]:
    """Each setting's dotted key, its value, and whether that is the default."""
    yield "seed_everything", config["seed_everything"], False
    for section, name in SECTIONS.items():
        yield from _arguments(section, config[section], f"fl_lightning.{name}")


def _arguments(
    prefix: str, arguments: Mapping[str, Any], of: str
) -> Iterator[tuple[str, Any, bool]]:
    # Only what is imported already: comparing configs must not run the code that they name.
    cls = locate(of) if of.rpartition(".")[0] in sys.modules else None
    defaults = describe(defaults_of(cls)) if isinstance(cls, type) else {}
    for name, value in arguments.items():
        key = f"{prefix}.{name}"
        if key == "trainer.callbacks":
            yield key, [entry["class_path"].rpartition(".")[2] for entry in value], False
            for entry in value:
                yield from _component(f"{key}.{entry['class_path'].rpartition('.')[2]}", entry)
        elif isinstance(value, Mapping) and "class_path" in value:
            yield from _component(key, value)
        else:
            yield key, value, name in defaults and value == defaults[name]


def _component(key: str, entry: Mapping[str, Any]) -> Iterator[tuple[str, Any, bool]]:
    yield key, entry["class_path"], False
    yield from _arguments(key, entry["init_args"], entry["class_path"])


def _shown(value: Any) -> str:
    is_shipped_class = isinstance(value, str) and value.startswith(("fl_lightning.", "torch."))
    return value.rpartition(".")[2] if is_shipped_class else str(value)


def _source_of(cls: type) -> str:
    """A class's whole file, helpers included. In a script, which also holds settings, the class."""
    with suppress(OSError, TypeError, KeyError):
        return inspect.getsource(
            cls if cls.__module__ == "__main__" else sys.modules[cls.__module__]
        )
    # Classes from notebooks and prompts have no file.
    functions = [value for value in vars(cls).values() if inspect.isfunction(value)]
    return repr([_bytecode(function.__code__) for function in functions])


def _bytecode(code: Any) -> Any:
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    if not inspect.iscode(code):
        return code
    return code.co_code, code.co_names, [_bytecode(constant) for constant in code.co_consts]
