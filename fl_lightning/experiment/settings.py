"""A run's config as a flat list of settings. Light to import."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Config = dict[str, Any]
Leaf = tuple[str, Any, bool]
Defaults = Callable[[str], Mapping[str, Any]]

# Where and how fast a run goes, and who watches it, change nothing in its result.
CIRCUMSTANCES = (
    "trainer.run_dir",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.process_group_backend",
    "trainer.keep_freed_memory",
    "trainer.allow_code_change",
    "trainer.wandb",
    "trainer.logger",
    "data.cache_dir",
    "data.on_device",
)
# Data may move between machines: its content is compared instead.
LOCATIONS: tuple[str, ...] = ("data.source.path", "data.source.root", "data.source.split_file")
LOCATIONS += tuple(f"data.source.{s}_{what}" for s in ("val", "test") for what in ("path", "root"))
# What a run had that was stored before these settings existed.
ADDED_LATER = {
    "trainer.tf32": "convolutions",
    "data.source.encoding": None,
    **dict.fromkeys(
        f"data.source.{split}_{what}"
        for split in ("val", "test")
        for what in ("path", "root", "values")
    ),
    **dict.fromkeys(
        f"data.source.{name}"
        for name in ("columns", "label_columns", "group_pattern", "ignore_labels")
    ),
    "data.sampling": "shuffled",
    "trainer.target_sensitivity": None,
    "data.shift": None,
    "model.warmup_rounds": 0,
    "trainer.accumulate_grad_batches": 1,
    "trainer.gradient_clip_algorithm": "norm",
    "trainer.keep_optimizer_state": False,
    **dict.fromkeys(
        f"trainer.{name}" for name in ("local_steps", "gradient_clip_val", "monitor_mode")
    ),
    **dict.fromkeys(
        f"model.{name}"
        for name in ("lr_scheduler", "head_lr", "class_weights", "init_from", "metrics")
    ),
    **dict.fromkeys(f"model.{name}" for name in ("freeze", "lora_rank", "norm")),
    "model.projection_size": None,
    "trainer.compile": False,
    "trainer.fast_convolutions": True,
    "data.eval_batch_size": None,
    "data.keep_features": True,
    "data.augmentation.fill": "black",
}
# The same for settings that a run has only if it has their method.
ADDED_TO_METHODS: dict[str, dict[str, Any]] = {
    "CLIMB": {"measure_before": False},
    "FedFed": {"warm_up": False, "adaptive_weights": False},
    "FedProx": {"mu_step": 0.1},
    "MOON": {"batch_statistics": False},
    "OrdinalPrior": {"smoothing": 0.0}
    | dict.fromkeys(("min_images", "fit_smoothing", "order_loss", "max_draws")),
}
# Starts the names of what a user's class reaches. Each counts only if the run has recorded it.
REACHED = "the "
HELPER = f"{REACHED}module "
VARIABLE = f"{REACHED}variable "
# Stands before the hash of a variable that holds a float.
FRACTION = "float "
WEIGHTS = "the starting weights"
SECTIONS = {"trainer": "FederatedTrainer", "model": "Client", "data": "FederatedData"}


def short_name(class_path: str) -> str:
    return class_path.rpartition(".")[2]


def short_if_shipped(text: str) -> str:
    return short_name(text) if text.startswith(("fl_lightning.", "torch.")) else text


def callback_names(configs: Iterable[Config]) -> set[str]:
    entries = (entry for config in configs for entry in config["trainer"]["callbacks"])
    return {short_name(entry["class_path"]) for entry in entries}


def edited_code(now: Mapping[str, str], recorded: Mapping[str, str]) -> list[str]:
    return sorted(
        name
        for name in {*now, *recorded}
        if now.get(name) != recorded.get(name)
        and (not name.startswith(REACHED) or (name in now and name in recorded))
    )


def changed_inputs(now: Mapping[str, str], recorded: Mapping[str, str]) -> list[str]:
    """A file that is gone contradicts nothing."""
    return [name for name in recorded if now.get(name, recorded[name]) != recorded[name]]


def leaves(config: Config, defaults: Defaults) -> Iterator[Leaf]:
    """Each setting's dotted key, its value, and whether that is among its class's `defaults`."""
    yield "seed_everything", config["seed_everything"], False
    for section, name in SECTIONS.items():
        if "class_path" in config[section]:
            yield from _component(section, config[section], defaults)
        else:
            yield from _arguments(section, config[section], f"fl_lightning.{name}", defaults)


def experiment_settings(config: Config) -> dict[str, Any]:
    """The settings that bear on the result, by dotted key, apart from the seed."""
    settings: dict[str, Any] = ADDED_LATER | {
        key: value
        for key, value, _ in leaves(config, lambda _: {})
        if not key.startswith((*CIRCUMSTANCES, "seed_everything"))
    }
    for method in settings.get("trainer.callbacks", ()):
        for name, value in ADDED_TO_METHODS.get(method, {}).items():
            settings.setdefault(f"trainer.callbacks.{method}.{name}", value)
    return settings


def _arguments(
    prefix: str, arguments: Mapping[str, Any], of: str, defaults: Defaults
) -> Iterator[Leaf]:
    known = defaults(of)
    for name, value in arguments.items():
        key = f"{prefix}.{name}"
        if key == "trainer.callbacks":
            yield key, [short_name(entry["class_path"]) for entry in value], False
            for entry in value:
                yield from _component(f"{key}.{short_name(entry['class_path'])}", entry, defaults)
        elif key == "trainer.deterministic":
            # Stored runs say false where it was left unset, so the two name one run. Like the
            # device, what was really used stands in its checkpoints and results.
            yield key, bool(value), not value
        elif key == "data.eval_batch_size" and value == arguments.get("batch_size"):
            yield key, None, True
        elif isinstance(value, Mapping) and "class_path" in value:
            yield from _component(key, value, defaults)
        else:
            yield key, value, name in known and value == known[name]


def _component(key: str, entry: Mapping[str, Any], defaults: Defaults) -> Iterator[Leaf]:
    yield key, entry["class_path"], False
    yield from _arguments(key, entry["init_args"], entry["class_path"], defaults)
