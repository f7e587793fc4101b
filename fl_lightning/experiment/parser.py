"""A jsonargparse parser under which text stays text.

jsonargparse has no public hook between a value and its type, so this wraps the methods of each
option that read a value. It makes the parsers of nested classes from this class too.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial, wraps
from pathlib import Path, PurePath
from types import MappingProxyType
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader, set_dumper, set_loader
from lightning.fabric.loggers import Logger
from torchmetrics import Metric

from fl_lightning._base.configurable import remember
from fl_lightning.errors import InputError, require
from fl_lightning.experiment.by_type import WORD, Takes, read_setting
from fl_lightning.experiment.logger_config import PlannedLogger, full_logger_path, required_folders
from fl_lightning.experiment.masks import MASK, unmasked, without_masks
from fl_lightning.experiment.plain_yaml import as_yaml, load_collection
from fl_lightning.experiment.scalars import BARE, NULL, Bare
from fl_lightning.models.schedules import needs_python

MODE = "fl-lightning"


class TextParser(ArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["parser_mode"] = MODE
        super().__init__(*args, **kwargs)

    def add_class_arguments(self, *args: Any, **kwargs: Any) -> list[str]:
        added = self._wrap_new(super().add_class_arguments(*args, **kwargs))
        if args and isinstance(args[0], type) and issubclass(args[0], Logger):
            self._let_folder_default(args[0])
        return added

    def add_method_arguments(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._wrap_new(super().add_method_arguments(*args, **kwargs))

    def add_function_arguments(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._wrap_new(super().add_function_arguments(*args, **kwargs))

    def parse_string(self, *args: Any, **kwargs: Any) -> Namespace:
        parsed = super().parse_string(*args, **kwargs)
        for action in self._actions:
            # Lightning reads an empty trainer section as one without settings.
            is_section = hasattr(action, "_load_config") and action.dest != "trainer"
            if is_section and parsed.get(action.dest, ...) is None:
                _refuse_section(action.dest, "is empty")
        return parsed

    def dump(self, *args: Any, **kwargs: Any) -> str:
        if kwargs.get("with_comments"):
            return super().dump(*args, **kwargs | {"format": "yaml"})
        header = "".join(f"# {line}\n" for line in self.dump_header or [])
        return header + super().dump(*args, **kwargs)

    def _let_folder_default(self, logger: type) -> None:
        for action in self._actions:
            if action.dest in required_folders(logger):
                action.required, action.default = False, ""
                # Where jsonargparse keeps them depends on its version.
                getattr(self, "required_args", set()).discard(action.dest)

    def _wrap_new(self, added: list[str]) -> list[str]:
        actions: list[Any] = self._actions
        for action in actions:
            if hasattr(action, "_typehint") and hasattr(action, "serialize"):
                for name in {"_check_type", "serialize", "instantiate_classes"} - {*vars(action)}:
                    method = getattr(action, name)
                    # jsonargparse passes only the arguments that the signature shows.
                    setattr(action, name, wraps(method)(partial(_by_type, action, method)))
            elif hasattr(action, "_load_config") and "_load_config" not in vars(action):
                action._load_config = partial(_as_section, action.dest, action._load_config)
        return added


def _by_type(action: Any, method: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    takes = Takes.setting(action._typehint, action.default)
    is_logger, is_building = (
        action.dest == "trainer.logger",
        method.__name__ == "instantiate_classes",
    )
    if is_logger and is_building:
        return _planned_loggers(_revealed(value))
    if kwargs.get("append"):
        takes = Takes(takes.item().kinds + takes.kinds)
    try:
        read = _read(value, takes)
        # When a class is built, its extra arguments reach it unread.
        if not is_building:
            read = _with_extras_read(_with_logger_paths(read) if is_logger else read)
        if action.dest.endswith("scheduler") and not is_building:
            read = _with_scheduler_path(read, action.dest)
    except ValueError as error:
        raise TypeError(f'Parser key "{action.dest}":\n{error}') from error
    if read is None and value is not None:
        return None
    # jsonargparse builds them in place.
    entries = _revealed(deepcopy(read)) if is_building and action.dest == "model.metrics" else None
    try:
        result = _revealed(method(read, *args, **kwargs))
    except TypeError as error:
        error.args = (without_masks(str(error)),)
        raise
    for name, entry in entries.items() if isinstance(entries, dict) else ():
        if isinstance(entry, Namespace) and isinstance(result[name], Metric):
            # A user's own class may keep an argument under another name.
            remember(result[name], entry.as_dict().get("init_args", {}))
    return result


def _planned_loggers(value: Any) -> Any:
    if isinstance(value, list):
        return [_planned_loggers(item) for item in value]
    return PlannedLogger(**value.as_dict()) if isinstance(value, Namespace) else value


def _with_logger_paths(value: Any) -> Any:
    """As for Lightning's `Trainer`, true stands for a default logger, and false for none."""
    if value in (True, False, "true", "false"):
        return full_logger_path("CSVLogger") if value in (True, "true") else None
    if getattr(value, "key", None) == "class_path":
        return value._replace(val=_with_logger_paths(unmasked(value.val)))
    if isinstance(value, list):
        return [_with_logger_paths(item) for item in value]
    if isinstance(value, dict) and isinstance(value.get("class_path"), str):
        return value | {"class_path": full_logger_path(value["class_path"])}
    return full_logger_path(value) if isinstance(value, str) else value


def _with_scheduler_path(value: Any, key: str) -> Any:
    """Lightning has a `ReduceLROnPlateau` too, so PyTorch's needs its full name."""
    entry = value if isinstance(value, dict) else {"class_path": value}
    if not isinstance(path := entry.get("class_path"), str):
        return value
    if key == "model.lr_scheduler":
        require(
            not needs_python(entry) and not path.endswith(("SequentialLR", "ChainedScheduler")),
            f"{key}: only Python can give a scheduler that holds others, or a lambda. For a "
            "warm-up, set model.warmup_rounds",
        )
    if path != "ReduceLROnPlateau":
        return value
    full = f"torch.optim.lr_scheduler.{path}"
    return value | {"class_path": full} if isinstance(value, dict) else full


def _read(value: Any, takes: Takes) -> Any:
    if getattr(value, "_fields", None) != ("key", "val"):
        return read_setting(unmasked(value), takes)
    # One entry of the setting, as in `--labels.site=a`.
    entry = Takes.of(Any) if value.key.startswith("dict_kwargs.") else takes.entry(value.key)
    return value._replace(val=_read(value.val, entry)) if entry.kinds else value


def _with_extras_read(value: Any) -> Any:
    """What a class takes through `**kwargs` has no parser of its own."""
    if isinstance(value, list):
        return [_with_extras_read(item) for item in value]
    if isinstance(value, dict | Namespace) and isinstance(value.get("dict_kwargs"), dict):
        value = value.clone() if isinstance(value, Namespace) else dict(value)
        value["dict_kwargs"] = read_setting(value["dict_kwargs"], Takes.of(dict))
    return value


def _refuse_section(key: str, fault: str) -> NoReturn:
    """Whoever writes `wandb: null` may mean to turn it off, so it cannot pass for the defaults."""
    off = ". To turn W&B off, set trainer.wandb.mode=disabled" * (key == "trainer.wandb")
    raise InputError(f"{key} {fault}: give settings under it, or remove it{off}")


def _as_section(key: str, method: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
    given = unmasked(value)
    if isinstance(given, str) and NULL.fullmatch(given):
        _refuse_section(key, "is empty")
    if isinstance(given, str) and WORD.fullmatch(given) and not Path(given).exists():
        _refuse_section(key, f"is a section, and {given} is no file")
    return method(str(given) if isinstance(given, str) else as_yaml(given), *args, **kwargs)


def _revealed(value: Any) -> Any:
    if isinstance(value, Bare):
        return value.usual
    if isinstance(value, str) and MASK.fullmatch(value):
        return without_masks(value)
    if isinstance(value, PurePath) and MASK.fullmatch(str(value)):
        return type(value)(without_masks(str(value)))
    if type(value) in (list, tuple, set, frozenset, deque):
        return type(value)(map(_revealed, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_revealed, value))
    if type(value) in (dict, OrderedDict, MappingProxyType):
        return type(value)({_revealed(key): _revealed(item) for key, item in value.items()})
    if isinstance(value, Namespace):
        vars(value).update({key: _revealed(item) for key, item in vars(value).items()})
    return value


def _load(text: str) -> Any:
    if WORD.fullmatch(text) and not BARE.match(text):
        return text
    try:
        if (collection := load_collection(text)) is not None:
            return collection
    except ValueError as error:
        raise yaml.YAMLError(str(error)) from error
    with suppress(yaml.YAMLError, ValueError):
        if isinstance(number := get_loader("yaml")(text), int | float):
            return number
    return text


# Under a name of our own, so other parsers in the process are as they were.
set_loader(MODE, _load, (yaml.YAMLError,))
set_dumper(MODE, as_yaml)
