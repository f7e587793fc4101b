"""The commands, on LightningCLI."""

import logging
import re
import warnings
from pydoc import locate
from typing import Any, cast

from jsonargparse import ArgumentError, Namespace
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from torch import nn

from fl_lightning import __version__, data, models
from fl_lightning._base.configurable import (
    Configurable,
    class_path,
    given_arguments,
    parameters_of,
    remember,
)
from fl_lightning._base.files import absolute
from fl_lightning.cli.help import EPILOG, ShortHelp
from fl_lightning.cli.model_class import with_model_class, without_model_class
from fl_lightning.cli.parse_errors import one_line
from fl_lightning.client import Client
from fl_lightning.data.module import FederatedData
from fl_lightning.errors import InputError, require, suggestion
from fl_lightning.experiment.describing import inherited_settings
from fl_lightning.experiment.masks import with_values_masked
from fl_lightning.experiment.methods import merge_settings, shipped
from fl_lightning.experiment.parser import TextParser
from fl_lightning.experiment.plain_yaml import as_yaml
from fl_lightning.experiment.preset_order import undone_by_presets
from fl_lightning.experiment.presets import ConfigText, with_configs_read
from fl_lightning.hooks import Callback
from fl_lightning.inference.checkpoint import load_model_checkpoint
from fl_lightning.tracking.locating import Request
from fl_lightning.trainer import FederatedTrainer

DEFAULT_CLASSES = {
    "model.backbone": "fl_lightning.models.SmallNet",
    "model.head": "fl_lightning.models.Binomial",
    "model.optimizer": "torch.optim.Adam",
    "data.source": "fl_lightning.data.Phantom",
    "data.partition": "fl_lightning.data.BernoulliDirichlet",
    "data.augmentation": "fl_lightning.data.Augmentation",
}
CHOICES: dict[str, tuple[Any, tuple[type, ...]]] = {
    "model.backbone": (models, (models.Backbone,)),
    "model.head": (models, (models.Head,)),
    "data.source": (data, (data.Source,)),
    "data.partition": (data, (data.Partition, data.Natural)),
    "data.shift": (data, (data.ScannerShift,)),
    "trainer.callbacks": (shipped, (Callback,)),
}
USE_CHECKPOINT = ("validate", "test", "predict", "export")
DECIDE_THE_BITS = ("precision", "threads", "deterministic", "tf32", "fast_convolutions")
ADDRESSED = re.compile(r"--trainer\.callbacks\.(_*[A-Z]\w*)\.([^=]+)(?:=(.*))?", re.DOTALL)


class Parser(TextParser, LightningArgumentParser):
    model_class: type[LightningModule] = Client

    def dump(self, *args: Any, **kwargs: Any) -> str:
        text = super().dump(*args, **kwargs)
        if self.model_class is Client:
            return text
        return with_model_class(text, class_path(self.model_class))


class FederatedCLI(LightningCLI):
    """Runs one command. Bad input raises `InputError`."""

    def __init__(self, arguments: list[str]) -> None:
        self._command, *self._options = arguments
        logging.getLogger("lightning.fabric.utilities.seed").setLevel(logging.WARNING)
        common = {
            "exit_on_error": False,
            # An abbreviation would hide a misspelling, and break once a similar option is added.
            "allow_abbrev": False,
            "formatter_class": ShortHelp,
            "dump_header": [f"fl-lightning {__version__}"],
        }
        super().__init__(
            Client,
            FederatedData,
            trainer_class=cast(Any, FederatedTrainer),
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": "fl-lightning", **common}
            | {self._command: dict(common, epilog=EPILOG)},
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for, since each has a parser that is slow to build."""
        return {self._command: {"model", "datamodule", "seed"}}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        parser = Parser(**kwargs)
        parser.add_argument("-c", "--config", action="config")
        return parser

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--seed_everything", type=int, default=0, help="Every random draw derives from it."
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(
            FederatedTrainer, "trainer", instantiate=False, fail_untyped=False, sub_configs=True
        )
        cast(Parser, parser).model_class = cls = cast(type[Client], self._model_class)
        parser.add_lightning_class_args(cls, "model")
        parser.add_lightning_class_args(FederatedData, "data")
        # So that `--model.head.eta=0.5` works without naming the default class.
        inherited = [f"model.{name}" for name in inherited_settings(cls)]
        for key, path in DEFAULT_CLASSES.items():
            if cls is Client or key in inherited or not key.startswith("model."):
                parser.set_defaults({key: {"class_path": path}})

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        options = with_configs_read(with_values_masked(self._options))
        self._note_order(list(undone_by_presets(options)))
        folders = [option.run_folder for option in options if isinstance(option, ConfigText)]
        self._repeats = next(filter(None, reversed(folders)), None)
        given, addressed = _split_addressed(options)
        options = self._with_model_settled(given)
        for key in CHOICES:
            if options[-1:] == [f"--{key}.help"]:
                raise InputError(f"--{key}.help needs a class: {', '.join(self._classes()[key])}")
        if any(option in ("-h", "--help") or option.endswith(".help") for option in options):
            groups: Any = self._parser(self._command)._action_groups
            # The command's own options were added last, and should be read first.
            if self._subcommand_method_arguments[self._command]:
                groups.insert(0, groups.pop())
            self._parse(options)
        printing = [option for option in options if option.startswith("--print_config")]
        options = _without_printing(options)
        if self._command in USE_CHECKPOINT:
            chosen = self._parse(_without_parts(options), defaults=False)[self._command]
            require(
                not (self._command == "test" and chosen.get("images"))
                or not any(option.startswith("--data.") for option in options),
                "the --data options do not apply to --images, which has its own: see test --help",
            )
            stored = _checkpoint_options(self._command, chosen)
            options = self._with_model_settled([*stored, *_without_printing(given)])
        # Until classes are settled and callbacks merged, a default would pass for a choice.
        chosen = self._parse(options, defaults=False)[self._command]
        if reaching := self._reaching(addressed, chosen):
            chosen = self._parse([*options, *reaching], defaults=False)[self._command]
        _, settled = without_model_class(["--config", self._settled(chosen)])
        self.config = self._parse([*settled, *printing])
        seed = self.config[self._command].seed_everything
        require(0 <= seed < 2**32, f"seed_everything must be from 0 to 2**32 - 1, not {seed}")

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ArgumentError, ValueError, TypeError) as error:
            raise self._refusal(error) from error
        # The user's own module cannot tell what it was built with, but the config can.
        backbone = given_arguments(self.model).get("backbone")
        if isinstance(backbone, nn.Module) and not isinstance(backbone, Configurable):
            entry = self._get(self.config, "model.backbone") or Namespace()
            remember(backbone, entry.as_dict().get("init_args", {}))
        if not isinstance(self.model, Client):
            remember(self.model, (self._get(self.config, "model") or Namespace()).as_dict())
        entries = self._get(self.config, "trainer.callbacks")
        for entry, callback in zip(entries, cast(Any, self.trainer).callbacks, strict=True):
            if not isinstance(callback, Callback):
                remember(callback, entry.as_dict().get("init_args", {}))
        request = Request(from_config=True, repeats=self._repeats)
        cast(FederatedTrainer, self.trainer)._request = request

    def test(self, datamodule: FederatedData, **arguments: Any) -> None:
        own = None if arguments.get("images") else datamodule
        cast(FederatedTrainer, self.trainer).test(datamodule=own, **arguments)

    def predict(self, datamodule: FederatedData, **arguments: Any) -> None:
        cast(FederatedTrainer, self.trainer).predict(**arguments)

    def export(self, datamodule: FederatedData, **arguments: Any) -> None:
        cast(FederatedTrainer, self.trainer).export(**arguments)

    def _parse_ckpt_path(self) -> None:
        """`_checkpoint_options` has done this, and lets the command line win."""

    def _with_model_settled(self, options: list[str]) -> list[str]:
        """Make the parser that of the model's class."""
        cls, options = without_model_class(options)
        if cls and cls is not self._model_class:
            self._model_class = cls
            self.setup_parser(True, *self._setup_parser_kwargs(self.parser_kwargs))
        if self._command == "predict":
            self._parser("predict").set_defaults({"output": "predictions.csv"})
        return options

    def _parse(self, options: list[str], **settings: Any) -> Namespace:
        try:
            return self.parser.parse_args([self._command, *options], **settings)
        except ArgumentError as error:
            raise self._refusal(error) from error

    def _reaching(self, addressed: list[tuple[str, str, str]], chosen: Namespace) -> list[str]:
        """Options that name each addressed callback again, which then merges with itself."""
        paths = {cls.__name__: class_path(cls) for cls in _callbacks(chosen)}
        options = []
        for name, setting, value in addressed:
            if name in paths:
                options += [f"--trainer.callbacks+={paths[name]}"]
                options += [f"--trainer.callbacks.{setting}={value}"]
            else:
                self._on_absent_callback(name, setting, list(paths))
        return options

    def _note_order(self, notes: list[str]) -> None:
        for note in notes:
            warnings.warn(note, stacklevel=1)

    def _on_absent_callback(self, name: str, setting: str, present: list[str]) -> None:
        raise InputError(
            f"trainer.callbacks.{name}.{setting}: the run has no callback {name}"
            f"{suggestion(name, present)}, only {', '.join(present)}"
        )

    def _settled(self, chosen: Namespace) -> str:
        """What the user chose, as one config. A chosen class inherits no other's defaults."""
        parser = self._parser(self._command)
        for key in DEFAULT_CLASSES:
            if isinstance(entry := chosen.get(key), Namespace):
                parser.set_defaults({key: {"class_path": entry.class_path}})
        chosen["trainer.callbacks"] = [
            Namespace(class_path=class_path(cls), init_args=Namespace(**settings))
            for cls, settings in _callbacks(chosen).items()
        ]
        return parser.dump(chosen, skip_unset=False, skip_validation=True)

    def _refusal(self, error: Exception) -> InputError:
        keys = [action.dest for action in self._parser(self._command)._actions]
        message = one_line(error, keys, self._classes())
        found = re.match(r"unknown option model\.(\w+)", message)
        if found and found[1] in parameters_of(Client) and f"model.{found[1]}" not in keys:
            message = (
                f"model.{found[1]} is a setting of Client that your model's class does not take. "
                "If a preset sets it, name the preset's methods instead, each as "
                "--trainer.callbacks+=NAME"
            )
        return InputError(message)

    def _classes(self) -> dict[str, list[str]]:
        return {
            key: [name for name in package.__all__ if _is_choice(getattr(package, name), kinds)]
            for key, (package, kinds) in CHOICES.items()
        }


class ParsedFit(FederatedCLI):
    """The objects that `fit` would use. Settings for a callback that it lacks are passed over."""

    def __init__(self, options: list[str]) -> None:
        super().__init__(["fit", *options])

    @property
    def parts(self) -> tuple[FederatedTrainer, Client, FederatedData]:
        return cast(Any, (self.trainer, self.model, self.datamodule))

    def _on_absent_callback(self, name: str, setting: str, present: list[str]) -> None:
        pass

    def _note_order(self, notes: list[str]) -> None:
        """A study says each note once, for all its runs."""
        self.order_notes = notes

    def _run_subcommand(self, subcommand: str) -> None:
        pass


def _callbacks(chosen: Namespace) -> dict[type, dict[str, Any]]:
    entries = chosen.get("trainer.callbacks") or []
    for entry in entries:
        require(
            not entry.get("dict_kwargs"),
            f"{entry.class_path} cannot be given dict_kwargs: name its settings in its constructor",
        )
    return merge_settings(
        (cast(type, locate(entry.class_path)), vars(entry.get("init_args", Namespace())))
        for entry in entries
    )


def _is_choice(cls: type, kinds: tuple[type, ...]) -> bool:
    return issubclass(cls, kinds) and cls is not kinds[0]


def _without_printing(options: list[str]) -> list[str]:
    return [option for option in options if not option.startswith("--print_config")]


def _without_parts(options: list[str]) -> list[str]:
    """The model's and the data's options make sense only once the checkpoint has named classes."""
    kept = [option for option in options if not option.startswith(("--model.", "--data."))]
    return ["--seed_everything=0", *kept]


def _checkpoint_options(command: str, chosen: Namespace) -> list[str]:
    """The run's own settings, for the user's options to go over."""
    if not (path := chosen.get("ckpt_path") or chosen.get("trainer.run_dir")):
        return []
    stored = load_model_checkpoint(absolute(path), chosen.get("client"))["config"]
    trainer = {key: value for key, value in stored["trainer"].items() if key in DECIDE_THE_BITS}
    config = stored | {"trainer": trainer}
    if command in ("predict", "export") or chosen.get("images"):
        del config["data"]
    return ["--config", as_yaml(config)]


def _split_addressed(options: list[str]) -> tuple[list[str], list[tuple[str, str, str]]]:
    """Take out the options that name a callback's class, as (class, setting, value)."""
    plain, addressed = [], []
    for option in options:
        if found := ADDRESSED.fullmatch(option):
            require(found[3] is not None, f"{option} needs a value")
            addressed.append((found[1], found[2], found[3]))
        else:
            # The YAML parser takes no subclass of str.
            plain.append(str(option))
    return plain, addressed
