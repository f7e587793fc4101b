"""The benchmark's tables, as Markdown."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode
from user_code import architecture
from work import WORKS

OURS = "fl-lightning"
ONE_MORE = f"{OURS}, one more worker"
PROBE = "Linear probe"
WITHOUT = {"Direct convolutions": "fast_convolutions", "glibc's defaults": "keep_freed_memory"}
PEERS = ("pfl", "Flower")
BESIDE_PEERS = ("thesis", "thesis-plain", "cross-device", "niid")

Runs = dict[tuple[str, str], list[dict[str, Any]]]


def print_tables(rows: list[dict[str, Any]], matmul_rate: float) -> None:
    runs: Runs = {}
    for row in rows:
        runs.setdefault((row["work"], row["name"]), []).append(row)
    for key, own in runs.items():
        fastest = min(own, key=lambda row: row["round"])["setting"]
        runs[key] = [row for row in own if row["setting"] == fastest]
    header = ["Work", "Contender", "Workers × threads", "Runs", "Round, s", "Range"]
    ordered = sorted(runs.items(), key=lambda item: list(WORKS).index(item[0][0]))
    _print(
        [*header, "To round 2, s", "Evaluation, s", "Peak GB", "Loss"],
        (_line(*key, own) for key, own in ordered),
    )
    _print(["Work", "Ratio", "Measured", "Target"], _ratios(runs))
    parts = ["step", "loading", "summing", "waiting", "checkpoint"]
    _print(
        ["Work", *parts, "All but the step", "Share of the matmul rate"],
        (_shares(work, runs[work, OURS], parts, matmul_rate) for work in (*BESIDE_PEERS, "paper")),
    )


def _line(work: str, name: str, own: list[dict[str, Any]]) -> list[str]:
    workers, threads = own[0]["setting"]
    rounds = [row["round"] for row in own]
    return [
        work,
        name,
        f"{workers} × {threads}" if workers else "Default",
        str(len(own)),
        f"{median(rounds):.2f}",
        f"{min(rounds):.2f}–{max(rounds):.2f}",
        f"{_median(own, 'first'):.0f}",
        f"{_median(own, 'evaluation'):.2f}",
        f"{_median(own, 'memory') / 1e9:.2f}",
        f"{_median(own, 'loss'):.4f}",
    ]


def _ratios(runs: Runs) -> Iterable[list[str]]:
    def of(work: str, *names: str, key: str = "round") -> float:
        return min(_median(runs[work, name], key) for name in names)

    def ratio(work: str, slower: Sequence[str], faster: str, key: str = "round") -> str:
        if not all((work, name) in runs for name in (*slower, faster)):
            return "Not run"
        return f"{of(work, *slower, key=key) / of(work, faster, key=key):.2f}"

    bf16, last = f"{OURS}, bf16", "pfl, channels-last"
    for work, slower, faster, target in (
        ("thesis", PEERS, OURS, "≥ 2.8"),
        ("thesis", PEERS, bf16, "≥ 4"),
        ("thesis-plain", PEERS, OURS, "≥ 1.3"),
        ("cross-device", PEERS, OURS, "≥ 1.3"),
        ("niid", PEERS, OURS, ""),
        ("niid", [*PEERS, last], OURS, "≥ 2.5"),
        *((work, [last], OURS, "") for work in BESIDE_PEERS),
        *((work, ["Plain loop"], OURS, "") for work in BESIDE_PEERS),
        ("thesis", [f"{OURS}, one worker"], OURS, ""),
        ("paper", ["Plain loop"], OURS, "≥ 1.25"),
        ("paper", ["Plain loop"], ONE_MORE, ""),
        ("paper", ["Plain loop"], bf16, "≥ 2.5"),
        ("paper", ["FedProx"], OURS, "≤ 1.05"),
        ("paper", ["MOON"], OURS, "≤ 1.7"),
        ("paper", ["FedALA"], OURS, "≤ 1.35"),
        ("paper-short", [OURS], PROBE, "≥ 20"),
        *(
            (work, [name], OURS, "> 1")
            for work in ("thesis", "niid", "paper-short")
            for name in WITHOUT
        ),
        ("1,000 clients", ["MOON"], OURS, "≤ 2.2"),
    ):
        yield [work, f"{' or '.join(slower)} / {faster}", ratio(work, slower, faster), target]
    for name in (OURS, ONE_MORE):
        memory = ratio("paper", [name], "Plain loop", "memory")
        yield ["paper", f"{name} / Plain loop, memory", memory, "≤ 2.5"]
    for larger, smaller, name, key, target in (
        ("1,000 clients", "10 clients", "MOON", "memory", "≤ 1.2"),
        ("1,000 clients", "10 clients", "SCAFFOLD", "memory", "≤ 1.2"),
        ("1,000 clients", "100 clients", OURS, "round", "≤ 11"),
        ("10 clients, 2,000 images", "10 clients, 200 images", OURS, "round", "≤ 11"),
    ):
        if (larger, name) not in runs or (smaller, name) not in runs:
            continue
        growth = of(larger, name, key=key) / of(smaller, name, key=key)
        yield [f"{larger} / {smaller}", f"{name}, {key}", f"{growth:.2f}", target]


def _shares(name: str, own: list[dict[str, Any]], parts: list[str], rate: float) -> list[str]:
    """The FLOPs are those of direct convolutions, so Winograd's can pass the matmul rate."""
    work = WORKS[name]
    side = 128 if work.is_paper else 32
    with FlopCounterMode(display=False) as counter:
        architecture(work)(torch.zeros(2, 3, side, side)).sum().backward()
    flops = counter.get_total_flops() / 2 * work.cohort * work.images * work.epochs
    shares = [median(row["parts"].get(part, 0) / row["round"] for row in own) for part in parts]
    reached = flops / _median(own, "round") / rate
    return [name, *(f"{share:.1%}" for share in (*shares, 1 - shares[0])), f"{reached:.0%}"]


def _median(rows: list[dict[str, Any]], key: str) -> float:
    return median(row[key] for row in rows)


def _print(header: list[str], lines: Iterable[list[str]]) -> None:
    for cells in (header, ["---"] * len(header), *lines):
        print(f"| {' | '.join(cells)} |")
    print()
