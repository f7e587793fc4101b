"""Combining the cohort's updates, with the same bits however they were dealt to workers.

Floating-point addition depends on its order, and integer addition does not. So each weighted
update is rounded to fixed point, and added to a running sum of integers.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from fl_lightning.errors import RunError, require
from fl_lightning.runtime.workers import Workers

SCALE = 2.0**40
RANGE = 2.0**62 / SCALE
# Whole numbers below this add up exactly in float64 too, which is nearly twice as fast on a CPU.
EXACT_AS_FLOATS = 2.0**52
# What a CPU's cache holds, with its temporaries.
VALUES_AT_A_TIME = 2**16


def buffer_weights(weights: Mapping[int, float]) -> dict[int, float]:
    """Running statistics need a true average, whatever a method does to parameters."""
    positive = {client: max(weight, 0.0) for client, weight in weights.items()}
    total = math.fsum(positive.values())
    return {
        client: weight / total if total else 1 / len(weights) for client, weight in positive.items()
    }


class UpdateSum:
    """One worker's part of a round's weighted sum of parameter and buffer changes."""

    def __init__(
        self, weights: Mapping[int, float], parameters: int, buffers: int, device: torch.device
    ) -> None:
        self._weights = weights
        self._buffer_weights = buffer_weights(weights)
        self._sizes = [parameters, buffers]
        dtype = torch.float64 if device.type == "cpu" else torch.int64
        self._total = torch.zeros(parameters + buffers, dtype=dtype, device=device)
        self._bound = 0.0

    def add(self, client: int, parameter_change: Tensor, buffer_change: Tensor) -> float:
        """Returns the most that this client adds to any coordinate, for `check_range`."""
        changes = (parameter_change, buffer_change)
        factors = (self._weights[client] * SCALE, self._buffer_weights[client] * SCALE)
        extremes = [
            (torch.stack(change.aminmax()) * factor).double()
            for change, factor in zip(changes, factors, strict=True)
            if change.numel()
        ]
        peak = torch.cat(extremes).abs().max().item()
        self._bound += peak + 1
        if not self._bound < EXACT_AS_FLOATS:
            self._as_integers()
        for total, change, factor in zip(
            self._total.split(self._sizes), changes, factors, strict=True
        ):
            for some, more in zip(_pieces(total), _pieces(change), strict=True):
                some.add_((more * factor).round_().to(total.dtype))
        return peak / SCALE

    def reduce(self, workers: Workers) -> tuple[Tensor, Tensor]:
        self._as_integers()
        parameters, buffers = workers.sum(self._total).split(self._sizes)
        return parameters.float().div_(SCALE), buffers.double().div_(SCALE)

    def _as_integers(self) -> None:
        """In the same memory."""
        if self._total.is_floating_point():
            for some in _pieces(self._total):
                some.view(torch.int64).copy_(some.long())
            self._total = self._total.view(torch.int64)


def _pieces(flat: Tensor) -> tuple[Tensor, ...]:
    return flat.split(VALUES_AT_A_TIME) if flat.device.type == "cpu" else (flat,)


class SentSums:
    """One worker's part of the plain sums of what clients send beside their updates.

    Attributes:
        totals: By method and name, the sums over all workers up to the last `reduce`.
    """

    def __init__(self) -> None:
        self.totals: dict[str, dict[str, Tensor]] = {}
        self._own: dict[tuple[str, str], Tensor] = {}

    def add(self, owner: str, tensors: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """Returns the most that this adds to any coordinate, for `check_sent`."""
        peaks = [torch.zeros((), dtype=torch.float64, device=device)]
        for name, tensor in tensors.items():
            values = tensor.detach().to(device, torch.float64)
            if (owner, name) not in self._own:
                self._own[owner, name] = values.new_zeros(values.shape, dtype=torch.int64)
            _require_alike(owner, name, self._own[owner, name].shape, values.shape)
            self._own[owner, name] += (values * SCALE).round_().long()
            peaks += [values.abs().max()] if values.numel() else []
        return torch.stack(peaks).max()

    def reduce(self, workers: Workers) -> None:
        """A worker may have had no client that sent anything, so they first agree on the shapes."""
        shapes: dict[tuple[str, str], torch.Size] = {}
        own = {key: part.shape for key, part in self._own.items()}
        for theirs in workers.gather({workers.rank: own}).values():
            for key, shape in theirs.items():
                _require_alike(*key, shapes.setdefault(key, shape), shape)
        keys = sorted(shapes)
        sizes = [shapes[key].numel() for key in keys]
        flat = torch.zeros(sum(sizes), dtype=torch.int64, device=workers.device)
        for key, part in zip(keys, flat.split(sizes), strict=True):
            if key in self._own:
                part.copy_(self._own.pop(key).flatten())
        parts = workers.sum(flat).double().div_(SCALE).split(sizes)
        for (owner, name), part in zip(keys, parts, strict=True):
            totals = self.totals.setdefault(owner, {})
            totals[name] = totals.get(name, 0) + part.view(shapes[owner, name])


def check_sent(round: int, peaks: Mapping[int, float]) -> None:
    if not (total := sum(peaks.values())) < RANGE:
        raise RunError(
            f"in round {round}, what methods gave to local.send adds up to {total:.1e} in size, "
            f"and must stay below {RANGE:.0e}: send it scaled down, unless training has diverged"
        )


def _require_alike(owner: str, name: str, one: torch.Size, other: torch.Size) -> None:
    require(
        one == other,
        f"{owner} sends {name} in the shapes {tuple(one)} and {tuple(other)}, which have no sum",
    )


def check_range(round: int, peaks: Mapping[int, float]) -> None:
    if sum(peaks.values()) < RANGE:
        return
    not_finite = [client for client, peak in peaks.items() if not math.isfinite(peak)]
    client = not_finite[0] if not_finite else max(peaks, key=peaks.__getitem__)
    fault = "is not finite" if not_finite else f"is too large to sum ({peaks[client]:.1e})"
    raise RunError(
        f"training diverged in round {round}: the update of client {client} {fault}. "
        "Try a lower learning rate"
    )


def exchange(
    own: Mapping[int, Tensor], cohort: list[int], like: Tensor, workers: Workers
) -> dict[int, Tensor]:
    """Give every worker all the cohort's flat updates. Adding zero to their bits is exact."""
    rows = like.new_zeros(len(cohort), len(like))
    for row, client in zip(rows, cohort, strict=True):
        if client in own:
            row.copy_(own[client])
    return dict(zip(cohort, workers.sum(rows.view(torch.int32)).view(like.dtype), strict=True))
