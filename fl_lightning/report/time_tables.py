"""Like tables 3 and 4 of Corbetta et al. (2025): the time of an epoch and of aggregation."""

import re
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from fl_lightning.report.layout import Layout, joined
from fl_lightning.report.records import Record
from fl_lightning.report.table import Row, Stat, Table

MAX_CLIENTS_SHOWN = 10
CLIENT_SECONDS = re.compile(r"client/(\d+)/(\w+_)?seconds")
ONE_SEED = "From one seed, since the clients' sizes change with it."


@dataclass(frozen=True)
class Times:
    """Seconds, for each round."""

    epochs: dict[int, list[float]]
    aggregation: list[float]


def read_times(run: Record) -> Times:
    """What a method logs as a client's `<name>_seconds` counts as aggregation."""
    epochs, aggregation = defaultdict(list), []
    for row in run.rounds():
        own: dict[int, float] = defaultdict(float)
        aggregation.append(row["aggregate_seconds"])
        for key in row:
            if key.endswith("seconds") and (found := CLIENT_SECONDS.fullmatch(key)):
                own[int(found[1])] += -row[key] if found[2] else row[key]
                aggregation[-1] += row[key] if found[2] else 0
        for client, seconds in own.items():
            epochs[client].append(seconds / run.config["trainer"]["local_epochs"])
    return Times(epochs, aggregation)


def time_tables(layout: Layout) -> list[Table]:
    epochs: list[tuple[str, list[Row]]] = []
    aggregation: list[tuple[str, list[Row]]] = []
    for block in layout.blocks:
        seeds = [seed for setting in layout.in_block(block) for seed in setting.done]
        if not seeds:
            continue
        seed = max(dict.fromkeys(seeds), key=seeds.count)
        heading = joined(block, f"seed {seed}")
        epochs.append((heading, epoch_rows := []))
        aggregation.append((heading, aggregation_rows := []))
        for row in layout.rows:
            settings = [layout.at(block, row, column) for column in layout.columns]
            times = [
                (read_times(s.done[seed]) if seed in s.done else Times({}, [])) if s else None
                for s in settings
            ]
            runs = [s.done[seed] for s in settings if s and seed in s.done]
            names = max((run.client_names() for run in runs), key=len, default=[])
            epoch_rows += _epoch_rows(row, times, names)
            aggregation_rows.append([row, *(Stat.of(t.aggregation, 4) if t else "" for t in times)])
    header = [layout.roles.rows or "", *layout.columns]
    epoch_note = "Mean ± standard deviation over clients, and for each client over rounds."
    if any(one.example.config["trainer"].get("local_steps") for one in layout.settings):
        epoch_note += " Under local_steps, a round's steps count as one epoch."
    aggregation_note = (
        "Mean ± standard deviation over rounds. It includes what clients do to take the global "
        "model on, such as FedALA's blending, summed over them."
    )
    return [
        Table("epoch-time", "Seconds for a client's epoch", header, epochs, [epoch_note, ONE_SEED]),
        Table(
            "aggregation-time", "Seconds for aggregation", header, aggregation, [aggregation_note]
        ),
    ]


def _epoch_rows(label: str, times: list[Times | None], names: list[str]) -> list[Row]:
    means = [[float(np.mean(own)) for own in t.epochs.values()] if t else None for t in times]
    rows: list[Row] = [
        [label or "All clients", *("" if m is None else Stat.of(m, 3) for m in means)]
    ]
    clients = sorted({client for t in times if t for client in t.epochs})
    for client in clients if len(clients) <= MAX_CLIENTS_SHOWN else []:
        own = [t.epochs.get(client) if t and len(t.epochs) > 1 else None for t in times]
        name = names[client] if client < len(names) else str(client)
        title = f"client {name}" if name.isdecimal() else name
        rows.append([f"  {title}", *(Stat.of(s, 3) if s else "" for s in own)])
    return rows
