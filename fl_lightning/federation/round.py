"""The round loop of one stage. Every worker runs it, and all hold the same server state."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from fl_lightning._base.seeding import generator, reseed, streams
from fl_lightning._base.transfer import to_host
from fl_lightning.data.samples import ClientData
from fl_lightning.errors import RunError, require
from fl_lightning.federation.compatibility import name_of
from fl_lightning.federation.context import StageContext
from fl_lightning.federation.selection import Selection
from fl_lightning.federation.summation import SentSums, UpdateSum, check_range, check_sent, exchange
from fl_lightning.federation.upload import Traffic
from fl_lightning.federation.visit import Visit
from fl_lightning.hooks import Callback, Local, Round, Tensors
from fl_lightning.hooks.callback import implementing
from fl_lightning.runtime.switches import attribute_set

Result = TypeVar("Result")


class FederatedRound(Round):
    """Select, weigh, train, aggregate, step, validate."""

    def __init__(
        self, context: StageContext, clients: Mapping[int, ClientData], number: int
    ) -> None:
        self.number, self.total, self.clients = number, context.stage.rounds, clients
        self.global_weights = context.global_model.named
        self.weights = {}
        self.reports = {}
        self.buffer_update = {}
        self.metrics = {"round": number, "bytes_up": 0, "bytes_down": 0}
        self.model_bytes = context.global_model.nbytes
        self.best_round = 0
        self.stopped = False
        self._context = context
        self._callbacks = context.stage.callbacks
        self._key = (context.seed, context.stage.name, number, "server")
        self._streams = streams(*self._key)
        self._maps = 0
        self._sums = SentSums()
        self._is_validated = False
        # Of `bytes_up`: what clients removed from their updates, and what methods took off by hand.
        self._savings = {"removed": 0, "claimed": 0}

    def run(self, selection: Selection) -> None:
        started = time.perf_counter()
        reseed(*self._key)
        self.best_round = selection.best_round
        with self._context.global_model.as_trained():
            self.weights = self._weigh(self._select())
            self.log("cohort", list(self.weights))
            total, kept = self._train()
            trained = time.perf_counter()
            if self.weights or any(one.steps_without_clients for one in self._callbacks):
                self._step(total, kept)
                self._revise()
        aggregated = time.perf_counter()
        self.log("train_seconds", aggregated - started)
        self.log("aggregate_seconds", aggregated - trained)
        self.metrics |= selection.validate(self.number)
        self.best_round, self._is_validated = selection.best_round, True
        self._context.trainer.end_round(self.number)
        self.stopped |= self._context.trainer.should_stop
        reseed(*self._key, "end")
        with self._context.global_model.as_trained():
            for callback in implementing(self._callbacks, "on_round_end"):
                callback.on_round_end(self)
        self.log("round_seconds", time.perf_counter() - started)

    def rng(self, purpose: str) -> np.random.Generator:
        return self._streams(purpose)

    def log(self, name: str, value: Any) -> None:
        require(name != "round", "a callback cannot log under the name 'round'")
        self.metrics[name] = value.tolist() if hasattr(value, "tolist") else value

    def count_bytes(self, up: int = 0, down: int = 0) -> None:
        self.metrics["bytes_up"] += max(int(up), 0)
        self.metrics["bytes_down"] += int(down)
        self._save_bytes("claimed", max(-int(up), 0))

    def sum_of(self, owner: Callback) -> Tensors:
        return dict(self._sums.totals.get(name_of(owner), {}))

    def score_with(self, parameters: Mapping[str, Tensor]) -> None:
        require(not self._is_validated, "round.score_with comes too late here: call it from revise")
        self._require_finite(parameters, "a method gave to round.score_with")
        self._context.global_model.score_with(parameters)

    def stop(self) -> None:
        self.stopped = True

    def map_clients(
        self, function: Callable[[Local], Result], clients: Iterable[int] | None = None
    ) -> dict[int, Result]:
        self._maps += 1
        chosen = self.clients if clients is None else self._known(clients, "map_clients")
        return self._visit_all(function, chosen, f"map {self._maps}")

    def _select(self) -> list[int]:
        everyone = list(self.clients)
        count = min(self._context.stage.clients_per_round or len(everyone), len(everyone))
        for callback in implementing(self._callbacks, "select"):
            chosen = callback.select(self, everyone, count)
            return self._known(chosen, f"{name_of(callback)}.select")
        rng = generator(*self._key, "cohort")
        return sorted(rng.choice(everyone, count, replace=False).tolist())

    def _weigh(self, cohort: list[int]) -> dict[int, float]:
        weights = {client: 1 / len(cohort) for client in cohort}
        for callback in implementing(self._callbacks, "weigh"):
            given, hook = callback.weigh(self, weights), f"{name_of(callback)}.weigh"
            require(isinstance(given, Mapping), f"{hook} must return a weight for each client")
            weights = {client: float(given[client]) for client in self._known(given, hook)}
            require(all(map(math.isfinite, weights.values())), f"{hook} gave the weights {weights}")
        return weights

    def _train(self) -> tuple[UpdateSum, dict[int, Tensor]]:
        """Returns this worker's running sum, and its clients' updates if a method wants them."""
        model = self._context.global_model
        sizes = len(model.flat), sum(buffer.numel() for buffer in model.buffers.values())
        total = UpdateSum(self.weights, *sizes, self._context.workers.device)
        kept: dict[int, Tensor] = {}

        def train(visit: Visit) -> tuple[float, dict[str, float], dict[str, Any], Traffic]:
            started = time.perf_counter()
            visit.run()
            update, buffers, traffic = visit.finish()
            if implementing(self._callbacks, "aggregate"):
                kept[visit.client] = update
            peak = total.add(visit.client, update, buffers)
            logged = visit.means() | {"seconds": time.perf_counter() - started}
            return peak, logged, visit.report, traffic

        outcomes = self._visit_all(train, self.weights, "train")
        check_range(self.number, {client: peak for client, (peak, *_) in outcomes.items()})
        for client, (_, logged, report, traffic) in outcomes.items():
            self.reports[client] = {"samples": len(self.clients[client].train)} | logged | report
            self.count_bytes(up=traffic.up + traffic.removed, down=traffic.down)
            self._save_bytes("removed", traffic.removed)
        self._log_clients({client: logged for client, (_, logged, *_) in outcomes.items()})
        return total, kept

    def _step(self, total: UpdateSum, kept: dict[int, Tensor]) -> None:
        model, workers = self._context.global_model, self._context.workers
        update, buffers = total.reduce(workers)
        self.buffer_update = model.unflatten_buffers(buffers)
        for callback in implementing(self._callbacks, "aggregate"):
            rows = exchange(kept, list(self.weights), update, workers)
            updates = {client: model.unflatten(row) for client, row in rows.items()}
            if (combined := callback.aggregate(self, updates)) is not None:
                update = model.flatten(combined)
        for callback in implementing(self._callbacks, "server_step"):
            stepped = callback.server_step(self, dict(model.parameters), model.unflatten(update))
            update = model.flatten(stepped)
        buffers = model.flatten_buffers(self.buffer_update)
        if not (update.sum() + buffers.sum()).isfinite():
            raise RunError(
                f"training diverged in round {self.number}: the server step is not finite"
            )
        model.apply(update, buffers)

    def _revise(self) -> None:
        for callback in implementing(self._callbacks, "revise"):
            values = callback.revise(self) or {}
            self._require_finite(values, f"{name_of(callback)}.revise gave")
            self._context.global_model.replace(values)

    def _require_finite(self, values: Mapping[str, Tensor], origin: str) -> None:
        if not all(value.isfinite().all() for value in values.values()):
            raise RunError(f"training diverged in round {self.number}: what {origin} is not finite")

    def _save_bytes(self, how: str, count: int) -> None:
        """A method may take off by hand what it has removed, which then counts once."""
        before = max(self._savings.values())
        self._savings[how] += count
        self.metrics["bytes_up"] -= max(self._savings.values()) - before

    def _visit_all(
        self, function: Callable[[Visit], Result], clients: Collection[int], purpose: str
    ) -> dict[int, Result]:
        context, trainer, own = self._context, self._context.trainer, {}
        first = min(clients, default=None) if purpose == "train" else None
        for client in context.workers.share({c: len(self.clients[c].train) for c in clients}):
            context.states.writer.collect()
            visit = Visit(
                context, self.number, client, self.clients[client], purpose, sums=self._sums
            )
            with (
                trainer.carried.set_aside() as changes,
                attribute_set(trainer, "should_stop", False),
            ):
                result = to_host(function(visit))
                stops = trainer.should_stop
            if visit.optimizer:
                visit.optimizer.state.clear()
            left = (changes, trainer.global_step) if client == first else None
            own[client] = result, visit.saved, stops, left, (visit.sent_bytes, visit.sent_peak)
        context.states.writer.wait()
        outcomes = context.workers.gather(own)
        for client, (_, saved, stops, left, _) in outcomes.items():
            for owner in saved:
                context.states.record(owner, client, self.number)
            trainer.should_stop |= stops
            if left:
                trainer.carried.adopt(left[0])
                trainer.global_step = left[1]
        self._receive({client: sent for client, (*_, sent) in outcomes.items()})
        # The workers have drawn different numbers, and hold different clients' weights.
        reseed(*self._key, purpose)
        context.global_model.reset_module()
        return {client: result for client, (result, *_) in outcomes.items()}

    def _receive(self, sent: Mapping[int, tuple[int, float]]) -> None:
        """Add up what these clients have sent beside their updates, given its size and its peak."""
        if size := sum(size for size, _ in sent.values()):
            check_sent(self.number, {client: peak for client, (_, peak) in sent.items()})
            self._sums.reduce(self._context.workers)
            self.count_bytes(up=size)

    def _log_clients(self, logged: dict[int, dict[str, float]]) -> None:
        for name in dict.fromkeys(name for values in logged.values() for name in values):
            holders = [client for client, values in logged.items() if name in values]
            sizes = [len(self.clients[client].train) for client in holders]
            if name != "seconds":
                values = [logged[client][name] for client in holders]
                self.log(f"train/{name}", np.average(values, weights=sizes))
        for client, means in logged.items():
            self.log(f"client/{client}/weight", self.weights[client])
            for name, value in means.items():
                self.log(f"client/{client}/{name}", value)

    def _known(self, clients: Iterable[int], origin: str) -> list[int]:
        chosen = sorted(int(client) for client in clients)
        require(
            len(set(chosen)) == len(chosen) and all(client in self.clients for client in chosen),
            f"{origin} must name distinct clients that have training data, not {chosen}",
        )
        return chosen
