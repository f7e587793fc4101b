"""Taking one stage from its last checkpoint to its last round."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from lightning.fabric.utilities import move_data_to_device

from fl_lightning._base.console import say
from fl_lightning._base.storage import require_storable
from fl_lightning._base.transfer import to_host
from fl_lightning.data.samples import ClientData
from fl_lightning.errors import require
from fl_lightning.evaluation.probe import proof_of
from fl_lightning.experiment.identity import Experiment
from fl_lightning.federation.checkpoints import Checkpoint, Checkpoints
from fl_lightning.federation.compatibility import name_of
from fl_lightning.federation.context import StageContext
from fl_lightning.federation.lightning.saving import model_entries, restore_model
from fl_lightning.federation.privacy import require_no_kept_tensors
from fl_lightning.federation.round import FederatedRound
from fl_lightning.federation.selection import Selection
from fl_lightning.federation.soundness import hash_products, sound_best, sound_checkpoint
from fl_lightning.runtime import slurm
from fl_lightning.runtime.hardware import device_name
from fl_lightning.runtime.kernels import kernels_in_use
from fl_lightning.tracking.history import History, Row, sealed
from fl_lightning.tracking.loggers import RunLoggers
from fl_lightning.tracking.progress import RoundProgress
from fl_lightning.tracking.wandb_run import WandBRun

FOR_RECOVERY = ("round", "best", "client_state")
# A checkpoint is written behind the next round, unless it is too small to matter, or rounds are so
# long that waiting costs nothing.
LEAST_BYTES_BEHIND = 2**20
LONGEST_ROUND_BEHIND_SECONDS = 30


class StageRun:
    """Every worker calls these methods together; the main one alone touches the stage's files.

    Args:
        header: What each checkpoint is to say about the run.
    """

    def __init__(
        self,
        context: StageContext,
        clients: Mapping[int, ClientData],
        selection: Selection,
        folder: Path,
        header: Mapping[str, Any],
    ) -> None:
        self.context, self.selection = context, selection
        self.history = History(folder)
        self.round, self.stopped = 0, False
        self.header, self._clients = header, clients
        self.checkpoints = Checkpoints(folder, context.states)
        self._best_client_state: dict[str, dict[int, int]] = {}
        self.privacy: dict[str, Any] | None = None
        # The hash of the frozen weights whose features the run has kept from its start.
        self.features_of: str | None = None
        self.after_round: Callable[[], None] = lambda: None
        self._folder, self._seal = folder, ""
        self._resumed: Checkpoint | None = None

    @property
    def finished(self) -> bool:
        return self.stopped or self.round >= self.context.stage.rounds

    def restore_last(self, run: Experiment, least_rounds: int) -> None:
        """Take up the last checkpoint, or refuse. This writes nothing."""
        model = self.context.global_model
        if checkpoint := self.context.workers.on_main(partial(self._last, run, least_rounds)):
            self._restore(checkpoint)
            for row in self.context.workers.on_main(self._rows_so_far):
                self.context.trainer.remember(row)
        else:
            # A stage's own module may have been built from other random numbers on each node.
            self.context.workers.copy_from_main([model.flat, *model.buffers.values()])
            model.reset_module()
        self._resumed = checkpoint and {key: checkpoint[key] for key in FOR_RECOVERY}

    def recover(self) -> None:
        """On the main worker, drop what came after the checkpoint that was taken up."""
        self.checkpoints.recover(self._resumed)
        self.history.keep(self.round)
        self._seal = self.history.seal(self.round)

    def run(
        self,
        wandb_run: WandBRun | None,
        loggers: RunLoggers,
        monitor: str,
        on_commit: Callable[[], None],
    ) -> None:
        stage, workers = self.context.stage, self.context.workers
        with ExitStack() as stack:
            ordered = self.header["ordered"]
            progress = RoundProgress(stage.name, self.round, stage.rounds, monitor, ordered)
            loggers.follow(stage.name, self.history)
            if wandb_run:
                wandb_run.follow(stage.name, self.history)
                if self.round and not self.finished:
                    say(f"Resuming the {stage.name} stage after round {self.round}")
                if not self.finished:
                    stack.enter_context(progress)

            def announce(row: Row) -> None:
                loggers.log(stage.name, row)
                if wandb_run:
                    wandb_run.log(stage.name, row)
                    progress.show(row)

            stack.enter_context(self.context.states.writer)
            while not self.finished:
                row = self._next_round()
                workers.on_main(partial(self._commit, row, on_commit, partial(announce, row)))
                self.context.trainer.remember(row)
                slurm.progress.set()

    def restore_best(self, run: Experiment, selected: int) -> None:
        if selected != self.round:
            on_main = self.context.workers.on_main
            self._restore(on_main(partial(sound_best, self._folder, run, selected)))

    def _next_round(self) -> Row:
        round = FederatedRound(self.context, self._clients, self.round + 1)
        round.run(self.selection)
        if self.privacy:
            require_no_kept_tensors(self.context.trainer.carried)
        self.round, self.stopped = round.number, round.stopped
        self.after_round()
        return round.metrics

    def _last(self, run: Experiment, least_rounds: int) -> Checkpoint | None:
        checkpoint = sound_checkpoint(self._folder, run, self.context.states, least_rounds)
        done = checkpoint["round"] if checkpoint else 0
        require(
            done <= self.context.stage.rounds,
            f"{self._folder} has already run {done} rounds, but trainer.rounds is "
            f"{self.context.stage.rounds}. Choose another trainer.run_dir",
        )
        for key, here in self._hardware().items():
            if (
                checkpoint
                and checkpoint.get(key, here) != here
                and done < self.context.stage.rounds
            ):
                say(f"The run moves from {checkpoint[key]} to {here}, which changes its bits")
        return checkpoint

    def _rows_so_far(self) -> list[dict[str, Any]]:
        rows = islice(self.history.rows(), self.round)
        return [{key: row[key] for key in row if not key.startswith("client/")} for row in rows]

    def _hardware(self) -> dict[str, str]:
        workers = self.context.workers
        deterministic = kernels_in_use(workers.device)["deterministic"]
        return {
            "device": device_name(workers.device),
            "precision": workers.precision,
            "kernels": f"{'deterministic' if deterministic else 'autotuned'} kernels",
        }

    def _restore(self, checkpoint: Checkpoint) -> None:
        context = self.context
        restore_model(context.module, context.trainer, checkpoint)
        context.global_model.take_from_module()
        trained = checkpoint.get("trained_parameters", {})
        context.global_model.aside = move_data_to_device(trained, context.workers.device)
        for callback in context.stage.callbacks:
            state = checkpoint["callbacks"][name_of(callback)]
            callback.load_state_dict(move_data_to_device(state, context.workers.device))
        context.states.manifest = deepcopy(checkpoint["client_state"])
        self.round, self.stopped = checkpoint["round"], checkpoint["stopped"]
        self.features_of = checkpoint.get("features_of")
        self.selection.load_state_dict(checkpoint)
        best = checkpoint["best"]
        self.selection.best_round, self.selection.best_value = best["round"], best["value"]
        self._best_client_state = best["client_state"]

    def _commit(self, row: Row, on_commit: Callable[[], None], then: Callable[[], None]) -> None:
        """`then` runs once the round is committed, which may be during the next."""
        context, selection = self.context, self.selection
        context.states.writer.wait()
        callbacks = {
            name_of(callback): callback.state_dict() for callback in context.stage.callbacks
        }
        for name, state in callbacks.items():
            require_storable(state, f"{name}.state_dict()")
        if selection.best_round == self.round:
            self._best_client_state = deepcopy(context.states.manifest)
        # The row goes first: one too many is dropped on resuming, but a missing one would be lost.
        self.history.append(row)
        self._seal = sealed(self._seal, row)
        on_commit()
        aside = context.global_model.aside
        leaves_products = self.finished and context.stage.name != "main"
        checkpoint = {
            **model_entries(context.module, context.trainer),
            **({"trained_parameters": to_host(aside)} if aside else {}),
            **({"features_of": self.features_of} if self.features_of else {}),
            **self.header,
            **self._hardware(),
            "round": self.round,
            "stopped": self.stopped,
            "seal": self._seal,
            "files": hash_products(self._folder) if leaves_products else {},
            **proof_of(context.module, self.header),
            **selection.state_dict(),
            "callbacks": to_host(callbacks),
            "client_state": context.states.manifest,
            "best": {
                "round": selection.best_round,
                "value": selection.best_value,
                "client_state": self._best_client_state,
            },
        }
        is_behind = (
            not self.finished
            and row["round_seconds"] <= LONGEST_ROUND_BEHIND_SECONDS
            and sum(one.nbytes for one in context.global_model.named.values()) >= LEAST_BYTES_BEHIND
        )
        if is_behind:
            self.checkpoints.commit_behind(checkpoint, then)
        else:
            self.checkpoints.commit(checkpoint)
            then()
