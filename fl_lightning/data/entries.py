"""Datasets and transforms of other libraries, as a run's config says them.

Their classes do not remember their arguments. So a config's entry is kept as it was written, and
built only when it is used. An object that was made in Python gets an entry that says so.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pydoc import ErrorDuringImport, locate
from typing import Any, get_origin, get_type_hints

from jsonargparse import ArgumentParser
from jsonargparse.typing import register_type

from fl_lightning._base.configurable import describe
from fl_lightning._base.members import GIVEN, is_users
from fl_lightning._base.seeding import generators_kept, reseed
from fl_lightning.errors import InputError, first_line, require

MADE_IN_PYTHON = "made_in_python"


class ClassPath:
    """To the parser, a name that starts an entry, so that later options can add its arguments."""


def _started(path: object) -> dict[str, str]:
    if not isinstance(path, str):
        raise TypeError("expected an import path")
    return {"class_path": path}


register_type(ClassPath, deserializer=_started)
# The parser must hand on what a config says, and build nothing.
Written = dict | ClassPath | list[dict | ClassPath]


class Entry(Mapping[str, Any]):
    """Runs are named by a mapping's items, so the object behind them is never hashed or stored.

    Args:
        setting: The option that holds it, for messages.
        given: An object, an import path, or a mapping with `class_path` and `init_args`.
        summarise: Gives the items that tell an object from others of its class.
    """

    __slots__ = ("_given", "_kept", "_setting", "_summarise")

    def __init__(
        self, setting: str, given: Any, summarise: Callable[[Any], dict[str, Any]]
    ) -> None:
        self._setting, self._summarise = setting, summarise
        self._kept: Any = None
        self._given = _checked(setting, given) if is_written(given) else given

    def built(self) -> Any:
        """The object that was given, or a new one, whose constructor always draws the same."""
        if not is_written(self._given):
            return self._given
        require(
            MADE_IN_PYTHON not in self._given,
            f"{self._setting} was made in Python, and no config can say how: run its script, or "
            "pass the data as datamodule=",
        )
        with generators_kept():
            reseed("entry")
            return _build(self._setting, self._given)

    def kept(self) -> Any:
        """As `built`, but only once."""
        if self._kept is None:
            self._kept = self.built()
        return self._kept

    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def items(self) -> Any:
        return self._items().items()

    def _items(self) -> dict[str, Any]:
        if is_written(self._given):
            return self._given
        return {MADE_IN_PYTHON: type(self._given)} | self._summarise(self._given)


def is_written(value: object) -> bool:
    """Whether it is a config's way to name an object, or an `Entry` already."""
    return isinstance(value, str | Entry) or (
        isinstance(value, Mapping) and ("class_path" in value or MADE_IN_PYTHON in value)
    )


def stand_in(owner: object, name: str, given: object, entries: Any) -> Any:
    """Let the `owner`'s config say `entries` for an argument, unless a subclass made that up."""
    arguments = vars(owner)[GIVEN]
    if name in arguments and arguments[name] is given:
        arguments[name] = entries
    return entries


def _checked(setting: str, written: Any) -> dict[str, Any]:
    """In full. As on the command line, the arguments may also stand beside the `class_path`."""
    parts: dict[str, Any] = {"class_path": written} if isinstance(written, str) else dict(written)
    if MADE_IN_PYTHON in parts:
        return parts
    path, arguments = parts.pop("class_path"), parts.pop("init_args", None) or {}
    require(isinstance(arguments, Mapping), f"{setting}.init_args must be a mapping")
    arguments = {**arguments, **(parts.pop("dict_kwargs", None) or {}), **parts}
    maker = _imported(setting, path)
    return {
        # A run follows the user's own class or function into its code.
        "class_path": maker if is_users(maker) else describe(path),
        "init_args": {
            name: _nested(lambda inner: _checked(setting, inner), value)
            for name, value in arguments.items()
        },
    }


def _nested(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        if "class_path" in value:
            return change(value)
        return {key: _nested(change, item) for key, item in value.items()}
    return [_nested(change, item) for item in value] if isinstance(value, list) else value


def _imported(setting: str, path: Any) -> Callable[..., Any]:
    try:
        maker = locate(path) if isinstance(path, str) else path
    except ErrorDuringImport as error:
        cause = first_line(error.value or error)
        raise InputError(f"{setting}: cannot import {path} ({cause})") from error
    if not (isinstance(maker, type) or inspect.isroutine(maker)):
        raise InputError(f"{setting}: {path} is not the import path of a class or a function")
    # A checkpoint's config must not be able to call whatever is installed.
    require(
        is_users(maker) or _makes_data_or_transforms(maker),
        f"{setting}: {path} is no Dataset or transform: call it in a function of your own",
    )
    return maker


def _makes_data_or_transforms(maker: Callable[..., Any]) -> bool:
    with suppress(Exception):
        made = maker if isinstance(maker, type) else get_type_hints(maker)["return"]
        cls = get_origin(made) or made
        is_standard = cls.__module__.partition(".")[0] in sys.stdlib_module_names
        return not is_standard and bool({"__getitem__", "__call__"} & {*dir(cls)})
    return False


def _build(setting: str, entry: Mapping[str, Any]) -> Any:
    maker = _imported(setting, entry["class_path"])
    arguments = {}
    for name, written in entry["init_args"].items():
        value = _nested(lambda inner: _build(setting, inner), written)
        arguments[name] = _as_annotated(maker, name, value)
    try:
        return maker(**arguments)
    # It is someone else's code, and may raise anything.
    except Exception as error:
        raise InputError(f"{setting}: {maker.__name__} failed ({first_line(error)})") from error


def _as_annotated(maker: Callable[..., Any], name: str, value: Any) -> Any:
    """A path, a tuple or a choice, where the parameter asks for one. `maker` judges the rest."""
    with suppress(Exception):
        function = maker
        if isinstance(maker, type):
            inits = (vars(cls)["__init__"] for cls in maker.__mro__ if "__init__" in vars(cls))
            function = next(one for one in inits if name in inspect.signature(one).parameters)
        parser = ArgumentParser(exit_on_error=False)
        parser.add_argument("--value", type=get_type_hints(function)[name])
        return parser.parse_object({"value": value}).value
    return value
