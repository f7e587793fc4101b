"""Warnings about runs that are compared, but differ in more than the method, or in nothing."""

import json
from collections.abc import Callable, Iterable, Iterator

from fl_lightning.errors import listing
from fl_lightning.report.images import told_apart
from fl_lightning.report.layout import Layout, Setting, joined
from fl_lightning.report.records import Record
from fl_lightning.study.grid import shown


def fairness_warnings(layout: Layout, pairs: Iterable[tuple[Setting, Setting]]) -> list[str]:
    """Settings count as compared if they share a block, or one is the other's baseline."""
    places: dict[str, list[str]] = {}

    def name(setting: Setting) -> str:
        return joined(layout.column_of(setting), layout.row_of(setting), by=" ")

    for block in layout.blocks:
        settings = layout.in_block(block)
        names = {setting: name(setting) for setting in settings}
        for warning in _differences(names, {s: layout.column_of(s) for s in settings}):
            places.setdefault(warning, []).append(block)
    for ours, theirs in pairs:
        if layout.block_of(ours) != layout.block_of(theirs):
            names = {setting: layout.block_of(setting) for setting in (ours, theirs)}
            for warning in _differences(names, names):
                places.setdefault(warning, [])
    return [
        warning if blocks in ([], layout.blocks) else f"{warning}, at {listing(blocks, 3, '; ')}"
        for warning, blocks in places.items()
    ] + _mixed_origins(layout.settings)


def _differences(names: dict[Setting, str], columns: dict[Setting, str]) -> Iterator[str]:
    federated = [setting for setting in names if not setting.centralised]
    pooled = [setting for setting in names if setting.centralised]
    checks: list[tuple[list[Setting], Callable[[Record], str]]] = [(federated, _budget)]
    if pooled and len({_epochs(setting.runs[0]) for setting in federated}) == 1:
        checks.append((federated + pooled, _epochs))
    for settings, describe in checks:
        groups: dict[str, list[Setting]] = {}
        for setting in settings:
            groups.setdefault(describe(setting.example), []).append(setting)
        if len(groups) > 1:
            parts = [f"{text} ({_names(own, names, columns)})" for text, own in groups.items()]
            yield f"Budgets differ: {listing(parts, 6, '; ')}"
    by_folders: dict[frozenset, list[Setting]] = {}
    for setting in names:
        by_folders.setdefault(frozenset(run.folder for run in setting.runs), []).append(setting)
    for alike in by_folders.values():
        if len({columns[setting] for setting in alike}) > 1:
            yield f"The settings of {_names(alike, names, columns)} are equal, so they share runs"
    reference: dict[int, Setting] = {}
    odd: dict[str, list[Setting]] = {}
    for setting in names:
        for seed, run in setting.done.items():
            first = reference.setdefault(seed, setting)
            if run.results["data_sha256"] != first.done[seed].results["data_sha256"]:
                what = "partition" if _dealt_otherwise(run, first.done[seed]) else "data"
                text = f"The {what} differs from that of {names[first]}"
                odd.setdefault(text, []).append(setting)
    finished = [setting for setting in names if setting.done]
    for setting in finished[1:]:
        first = finished[0]
        # Without a seed in common, the check above has nothing to go by.
        if not setting.done.keys() & first.done.keys() and told_apart(
            [first.example, setting.example]
        ):
            odd.setdefault(f"The data differs from that of {names[first]}", []).append(setting)
    for text, settings in odd.items():
        yield f"{text} in {_names(settings, names, columns)}"


def _names(settings: list[Setting], names: dict[Setting, str], columns: dict[Setting, str]) -> str:
    """A column's name alone, where all of its settings are meant."""
    partly = {column for setting, column in columns.items() if setting not in settings}
    return listing(
        [*dict.fromkeys(names[s] if columns[s] in partly else columns[s] for s in settings)]
    )


def _budget(run: Record) -> str:
    trainer = run.config["trainer"]
    cohort = trainer["clients_per_round"]
    everyone = cohort in (None, run.settings.get("data.partition.num_clients"))
    steps = trainer.get("local_steps")
    local = f"{steps} steps" if steps else f"{trainer['local_epochs']} epochs"
    earlier = len(run.earlier_stages())
    return joined(
        f"{trainer['rounds']} rounds × {local}",
        "" if everyone else f"{cohort} clients a round",
        f"after {earlier} rounds of an earlier stage" if earlier else "",
    )


def _epochs(run: Record) -> str:
    trainer = run.config["trainer"]
    if trainer.get("local_steps"):
        return _budget(run)
    clients = run.settings.get("data.partition.num_clients")
    cohort = None if trainer["centralized"] else trainer["clients_per_round"]
    share = cohort / clients if cohort and clients else 1
    return f"{trainer['rounds'] * trainer['local_epochs'] * share:g} passes over the data"


def _dealt_otherwise(run: Record, other: Record) -> bool:
    keys = ("partition", "val_fraction")
    ours, theirs = (json.dumps([one.config["data"][key] for key in keys]) for one in (run, other))
    return ours != theirs


def _mixed_origins(settings: list[Setting]) -> list[str]:
    results = [run.results for setting in settings for run in setting.done.values()]
    origins = {
        "devices, so their times do not compare": {result["device"] for result in results},
        "precisions, chosen by auto": {
            run.results["precision"]
            for setting in settings
            for run in setting.done.values()
            if run.config["trainer"]["precision"] == "auto"
        },
        "versions": {
            shown({name: result["versions"][name] for name in ("fl-lightning", "torch")})
            for result in results
        },
    }
    return [
        f"The runs come from different {what}: {listing(sorted(found), 4, '; ')}"
        for what, found in origins.items()
        if len(found) > 1
    ]
