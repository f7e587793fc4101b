"""A module's own validation and test steps, with their hooks."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from fl_lightning._base.scores import SCORES
from fl_lightning._base.seeding import generators_kept, reseed
from fl_lightning.data.samples import Samples
from fl_lightning.evaluation.scoring import Evaluation
from fl_lightning.federation.lightning.logs import Logs
from fl_lightning.federation.lightning.stand_in import StandInTrainer, with_index
from fl_lightning.hooks.wrapped import laid_out, overrides
from fl_lightning.models.network import freshly_evaluating
from fl_lightning.models.options import Options
from fl_lightning.runtime.switches import attribute_set
from fl_lightning.runtime.workers import Workers

SANITY_BATCHES = 2
TAKEN = ("loss", "seconds", "per_class_recall", "confusion_matrix")
GROUPS = {"validation": "val", "test": "test"}


class OwnEvaluation:
    """The main worker takes all batches, since a hook at their end may expect to have seen them.

    Args:
        kind: validation or test.
    """

    def __init__(
        self, kind: str, module: Any, trainer: StandInTrainer, samples: Samples, workers: Workers
    ) -> None:
        self._kind, self._module, self._trainer = kind, module, trainer
        self._samples, self._workers = samples, workers
        self._of_batches = trainer.has(
            f"{kind}_step", f"on_{kind}_batch_start", f"on_{kind}_batch_end"
        )
        moments = ("start", "epoch_start", "epoch_end", "end", "model_eval")
        is_heard = self._of_batches or trainer.has(*(f"on_{kind}_{one}" for one in moments))
        self.is_wanted = is_heard and len(samples) > 0

    def names(self) -> list[str]:
        """What it will log, from Lightning's sanity check on a few batches."""
        if not self.is_wanted:
            return []
        with attribute_set(self._trainer, "sanity_checking", True):
            return list(self._workers.on_main(self._sanity_check))

    def __call__(self, round: int, scores: Mapping[str, float]) -> dict[str, float]:
        """What the module logs. Its hooks find `scores` in `trainer.callback_metrics`."""
        if not self.is_wanted:
            return {}
        trainer = self._trainer
        self._trainer.end_round(round)

        def run() -> tuple[dict[str, float], dict[str, Any], bool]:
            with trainer.carried.set_aside() as changes:
                logged = self._run(scores, None)
            return logged, changes, trainer.should_stop

        logged, changes, trainer.should_stop = self._workers.on_main(run)
        trainer.carried.adopt(changes)
        return logged

    def alone(self, round: int) -> dict[str, float]:
        """On this worker, for a client's own model. What the hooks change is undone."""
        self._trainer.end_round(round)
        trainer = self._trainer
        with trainer.carried.set_aside(), attribute_set(trainer, "should_stop", False):
            return self._run({}, None) if self.is_wanted else {}

    def added_to(self, evaluation: Evaluation, round: int) -> Evaluation:
        return with_logged(evaluation, self(round, {}))

    def _sanity_check(self) -> dict[str, float]:
        with self._trainer.carried.set_aside():
            self._trainer.call("on_sanity_check_start")
            logged = self._run({}, SANITY_BATCHES)
            self._trainer.call("on_sanity_check_end")
        return logged

    @torch.no_grad()
    def _run(self, scores: Mapping[str, float], most_batches: int | None) -> dict[str, float]:
        trainer, kind, group = self._trainer, self._kind, GROUPS[self._kind]
        trainer.num_val_batches = [-(-len(self._samples) // self._samples.eval_batch_size)]
        mode = "testing" if kind == "test" else "validating"
        with ExitStack() as stack:
            stack.enter_context(generators_kept())
            stack.enter_context(attribute_set(trainer, mode, not trainer.sanity_checking))
            logs = stack.enter_context(trainer.logging_to(Logs()))
            logs.latest |= {key: torch.tensor(one) for key, one in scores.items() if "/" in key}
            reseed(kind, trainer.round)
            freshly_evaluating(self._module)
            for moment in ("model_zero_grad", "model_eval", "start", "epoch_start"):
                trainer.call(f"on_{kind}_{moment}")
            if self._of_batches:
                self._batches(logs, most_batches)
            logs.sum_up()
            trainer.call(f"on_{kind}_epoch_end")
            logs.end_epoch()
            trainer.call(f"on_{kind}_end")
            trainer.call(f"on_{kind}_model_train")
            self._module.eval()
        # Reports compare runs by the shipped scores, so these keep their meaning.
        taken = {*SCORES, *TAKEN, *(getattr(self._module, "_options", Options()).metrics or ())}
        return {
            f"{group}/{'own_' * (name in taken)}{name}": value
            for name, value in logs.means(group).items()
        }

    def _batches(self, logs: Logs, most: int | None) -> None:
        trainer, kind, own = self._trainer, self._kind, self._trainer.lightning_module
        has_step = overrides(own, f"{kind}_step")
        step = with_index(getattr(own, f"{kind}_step")) if has_step else lambda *_: None
        batches = self._samples.batches(self._samples.eval_batch_size)
        for index, batch in enumerate(islice(batches, most)):
            self._workers.check_alive()
            batch = laid_out(self._module, batch)
            logs.batch_size = len(batch[1])
            trainer.call(f"on_{kind}_batch_start", batch, index)
            with self._workers.fabric.autocast():
                output = step(batch, index)
            trainer.call(f"on_{kind}_batch_end", output, batch, index)


def with_logged(evaluation: Evaluation, logged: Mapping[str, float]) -> Evaluation:
    return replace(evaluation, logged={key.partition("/")[2]: logged[key] for key in logged})
