"""One `fit`, as each worker lives it: set-up, the stages, then the test."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

from lightning.fabric.loggers import Logger
from lightning.pytorch import Callback as LightningCallback

from fl_lightning._base.configurable import class_path
from fl_lightning._base.console import say
from fl_lightning._base.files import writing
from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning._base.members import gradient_hooks
from fl_lightning._base.scores import NEED_ORDER, SCORES
from fl_lightning._base.seeding import reseed
from fl_lightning.client import Client
from fl_lightning.data.prepared import PreparedData, TrainingData
from fl_lightning.data.problems import in_brief
from fl_lightning.data.seen import image_ids
from fl_lightning.errors import listing, require
from fl_lightning.evaluation.clinic import Clinic, calibration_entries, require_thresholds
from fl_lightning.evaluation.scoring import evaluate
from fl_lightning.experiment.identity import Experiment, config_says_all
from fl_lightning.experiment.settings import VARIABLE, experiment_settings
from fl_lightning.federation.client_state import ClientStates
from fl_lightning.federation.compatibility import check_compatible, check_rebalancing, name_of
from fl_lightning.federation.context import StageContext
from fl_lightning.federation.frozen import send_if_written
from fl_lightning.federation.global_model import GlobalModel, make_resident, weights_sha256
from fl_lightning.federation.keeping import features_kept
from fl_lightning.federation.lightning.evaluating import OwnEvaluation
from fl_lightning.federation.lightning.hosting import hosted, own_validation, rehearse
from fl_lightning.federation.lightning.refusals import with_own_callbacks
from fl_lightning.federation.lightning.stand_in import StandInTrainer
from fl_lightning.federation.own_sites import score_at_own_sites
from fl_lightning.federation.personal import (
    PersonalTest,
    is_personal_only,
    map_personal_models,
    serves_own_site,
)
from fl_lightning.federation.privacy import declared_privacy, spent_privacy
from fl_lightning.federation.recipe import Recipe
from fl_lightning.federation.selection import Selection, ValidationSelection
from fl_lightning.federation.soundness import require_scores_as_logged
from fl_lightning.federation.stage import StageRun
from fl_lightning.federation.start import Start
from fl_lightning.hooks import Callback, Setup, Stage
from fl_lightning.hooks.callback import implementing
from fl_lightning.hooks.setup import stage_folder
from fl_lightning.hooks.wrapped import unwrapped
from fl_lightning.runtime.convolutions import allowed
from fl_lightning.runtime.hardware import device_name
from fl_lightning.runtime.kernels import kernels_in_use
from fl_lightning.runtime.switches import attribute_set
from fl_lightning.runtime.workers import Workers
from fl_lightning.tracking.folder import RunFolder, is_complete
from fl_lightning.tracking.inspection import summary
from fl_lightning.tracking.loggers import RunLoggers, stand_ins
from fl_lightning.tracking.record import Record
from fl_lightning.tracking.results import Outcome, announce, publish
from fl_lightning.tracking.wandb_run import WandB, WandBRun


@dataclass(frozen=True)
class Run:
    """Everything that a worker needs, and is sent."""

    experiment: Experiment
    model: Client
    data: PreparedData
    callbacks: Sequence[Callback]
    folder: RunFolder
    seed: int
    rounds: int
    local_epochs: int
    clients_per_round: int | None
    monitor: str
    centralized: bool
    allow_code_change: bool
    wandb: WandB
    recipe: Recipe
    lightning_callbacks: Sequence[LightningCallback]
    monitor_mode: str | None
    logger: Logger | list[Logger] | None
    target_sensitivity: float | None

    def __post_init__(self) -> None:
        model, data = self.model, self.data
        count = len(data.layout.client_names)
        require(
            self.centralized or (self.clients_per_round or 0) <= count,
            f"trainer.clients_per_round is {self.clients_per_round}, but there are {count} "
            "clients: lower it, or set it to null for all",
        )
        can_list = "classes" in self.experiment.config["data"]["source"]["init_args"]
        listed = "list them from lowest to highest in data.source.classes or, " if can_list else ""
        needs_order = model.head.ordinal or model.prediction != "mode"
        require(
            data.catalog.ordered
            or not (needs_order or self.monitor.partition("/")[2] in NEED_ORDER),
            f"the order of the classes {listing(data.classes, 10)} is unknown: {listed}if they "
            "have no order, set model.head=CrossEntropy, model.prediction=mode and "
            "trainer.monitor=val/balanced_accuracy",
        )
        require_thresholds(data.catalog.ordered, self.target_sensitivity)
        require(
            self.target_sensitivity is None or len(data.rows("val")),
            "trainer.target_sensitivity is reached on validation images, and there are none",
        )

    @property
    def clinic(self) -> Clinic:
        return Clinic(self.data.classes, self.data.catalog.ordered, self.target_sensitivity)

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch pickles a parameter without the hooks on its gradient."""
        hooks = [
            (parameter, register, hook)
            for parameter in self.model.parameters()
            for register, some in gradient_hooks(parameter).items()
            for hook in some.values()
        ]
        return vars(self) | {"hooks": hooks, "logger": stand_ins(self.logger)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for parameter, register, hook in state.pop("hooks"):
            getattr(parameter, register)(hook)
        vars(self).update(state)

    def __call__(self, workers: Workers) -> dict[str, Any]:
        workers.require_alike(self._common_to_all_nodes(), "Give every node the same command")
        start = Start(self.model, self.folder, self.callbacks)
        start.agree(self.experiment, self.allow_code_change, workers)
        with ExitStack() as cleanup:
            is_revised = self.experiment.revision != FIRST_REVISION
            cleanup.enter_context(attribute_set(allowed, "by_processor", is_revised))
            config = self.experiment.config
            loggers = RunLoggers(self.logger, workers.fabric, self.folder.path, config)
            workers.on_main(cleanup.enter_context(loggers).build)
            data, stages, notes = self.set_up(workers, cleanup)
            *earlier, main = stages
            run_id = workers.on_main(lambda: self._claim(cleanup))
            results, stored = workers.on_main(
                lambda: (self.folder.read_results(), self.folder.begun())
            )
            # This needs no last.ckpt, which a finished run may have dropped.
            if results and is_complete(results, self.rounds):
                main.restore_best(self.experiment, selected=results["best_round"])
                self._require_the_stored_model(stored, main, data)
                if workers.is_main:
                    # They may be new to it.
                    loggers.start(run_id)
                    for stage in stages:
                        loggers.follow(stage.context.stage.name, stage.history)
                    loggers.summarise(results)
                    say("This run is complete already")
                    announce(results, self.folder)
                return results
            main.restore_last(self.experiment, least_rounds=results["rounds"] if results else 0)
            for stage in earlier:
                stage.restore_last(self.experiment, least_rounds=min(main.round, 1))
            self._require_the_stored_model(stored, main, data)
            workers.on_main(lambda: loggers.start(run_id))
            wandb_run = self._wandb_run(run_id, cleanup) if workers.is_main else None
            record = Record(self.folder, self.experiment, stored, run_id)
            workers.on_main(lambda: self._begin(record, start, stages, notes))
            if workers.is_main:
                cleanup.callback(record.close)
            cleanup.enter_context(features_kept(main, self.data))
            for stage in stages:
                stage.run(wandb_run, loggers, self.monitor, record.drop_outputs)
            outcome = self._test(stages, notes, data, workers)
            published = workers.on_main(lambda: publish(outcome, self.data, self.folder, wandb_run))
            loggers.summarise(published)
            return published

    def set_up(
        self, workers: Workers, cleanup: ExitStack | None = None
    ) -> tuple[TrainingData, list[StageRun], list[str]]:
        """Everything that can be refused before training. Writes nothing.

        Args:
            cleanup: Ends the modules' fit, and takes their trainer from them.
        """
        if cleanup is None:
            with ExitStack() as at_once:
                return self.set_up(workers, at_once)
        data = self.data.for_training(workers.device, pooled=self.centralized)
        make_resident(self.model, workers.device)
        main = Stage(
            "main",
            self.model,
            self.rounds,
            self.callbacks,
            self.local_epochs,
            self.clients_per_round,
        )
        trainer = self._trainer_of(main, workers, cleanup)
        on_frozen = send_if_written(self.model, [*self.callbacks, *trainer.callbacks])
        setup = self._set_up_methods(data, workers)
        notes = setup.notes + on_frozen
        stages = [
            self._stage_run(stage, self._trainer_of(stage, workers, cleanup), data, workers, notes)
            for stage in setup.stages
        ]
        stages.append(self._stage_run(main, trainer, data, workers, notes))
        stages[-1].privacy = declared_privacy(setup)
        return data, stages, notes

    def _trainer_of(self, stage: Stage, workers: Workers, cleanup: ExitStack) -> StandInTrainer:
        recipe, callbacks = Recipe(centralized=self.centralized), []
        if stage.name == "main":
            recipe = self.recipe
        if stage.name == "main" and recipe.calls_hooks:
            callbacks = with_own_callbacks(unwrapped(self.model), self.lightning_callbacks)
        trainer = StandInTrainer(stage, recipe, self.folder.path, workers.precision, callbacks)
        trainer.loggers = [*workers.fabric.loggers] or stand_ins(self.logger)
        cleanup.enter_context(hosted(trainer, self.seed))
        return trainer

    def _common_to_all_nodes(self) -> dict[str, str]:
        """Paths are left out, since nodes may mount one file in different places."""
        experiment = self.experiment
        settings = {key: str(one) for key, one in experiment_settings(experiment.config).items()}
        # A variable may hold the node's rank, and the first node's weights go to all.
        hashes = {key: one for key, one in experiment.code.items() if not key.startswith(VARIABLE)}
        hashes |= experiment.with_weights({}).objects or {}
        return {key: text for key, text in settings.items() if not text.startswith("/")} | {
            "seed_everything": str(self.seed),
            "a run folder named": self.folder.path.name,
            "data with the hash": experiment.data_sha256[:8],
            **{f"{name} with the hash": digest[:8] for name, digest in hashes.items()},
        }

    def _require_the_stored_model(
        self, stored: Experiment | None, main: StageRun, data: TrainingData
    ) -> None:
        """A run that recorded nothing of its objects can show itself only by its scores."""
        ours = self.experiment
        is_own = ours.objects or ours.assigned or ours.code
        if not (stored and stored.objects is None and is_own and main.round):
            return
        workers = main.context.workers
        if ours.objects and not (self.allow_code_change or is_personal_only(self.callbacks)):
            require_scores_as_logged(self.model, data.validation, workers, main.history, main.round)
        if workers.is_main:
            say(
                f"The run in {self.folder.path} has no record of its layers, starting weights and "
                "variables, or of what was set after construction. It is taken to be this one, as "
                "it began. If any of these has changed, choose another trainer.run_dir"
            )

    def _set_up_methods(self, data: TrainingData, workers: Workers) -> Setup:
        setup = Setup(
            module=self.model,
            clients=data.clients,
            validation=data.validation,
            num_classes=len(self.data.classes),
            ordered=self.data.catalog.ordered,
            image_shape=self.data.cache.shape,
            rounds=self.rounds,
            clients_per_round=min(self.clients_per_round or len(data.clients), len(data.clients)),
            callbacks=self.callbacks,
            folder=self.folder.path,
            device=workers.device,
            seed=self.seed,
            local_epochs=self.local_epochs,
            local_steps=self.recipe.local_steps,
            accumulate_grad_batches=self.recipe.accumulate_grad_batches,
            precision=workers.precision,
            revision=self.experiment.revision,
            _digest=lambda: workers.on_main(
                lambda: self.experiment.digest(weights_sha256(self.model.state_dict()))
            ),
        )
        for callback in self.callbacks:
            reseed(self.seed, "setup", name_of(callback))
            callback.setup(setup)
        require(
            implementing(self.callbacks, "personalize") or not self.monitor.startswith("personal/"),
            f"trainer.monitor is {self.monitor}, but no callback makes personal models",
        )
        require(
            not (self.centralized and is_personal_only(self.callbacks)),
            "trainer.centralized pools the clients, so they can have no models of their own",
        )
        return setup

    def _stage_run(
        self,
        stage: Stage,
        trainer: StandInTrainer,
        data: TrainingData,
        workers: Workers,
        notes: list[str],
    ) -> StageRun:
        check_compatible(stage.callbacks)
        make_resident(stage.module, workers.device)
        folder = stage_folder(self.folder.path, stage.name)
        states = ClientStates(folder / "clients", workers.device)
        context = StageContext(
            stage, GlobalModel(stage.module), states, workers, self.seed, trainer
        )
        selection = Selection()
        if is_main := stage.name == "main":
            weights = self.model._options.class_weights
            check_rebalancing(stage.callbacks, self.data.sampling, weights)
            own, names = own_validation(context, data)
            selection = ValidationSelection(
                context, data, self.clinic, self.monitor, self.monitor_mode, own, names
            )
            given = [f"val/{name}" for name in ("loss", *SCORES, *selection.higher_is_better)]
            keys = [self.monitor, *given, *names] if len(data.validation) else []
            notes += rehearse(context, data, keys, selection.mode)
        header = {
            "stage": stage.name,
            "model_class": class_path(type(unwrapped(self.model))),
            "config": self.experiment.config,
            "data_sha256": self.experiment.data_sha256,
            "revision": self.experiment.revision,
            "config_says_all": not is_main or config_says_all(self.experiment),
            "images": image_ids(self.data) if is_main else {},
            "classes": self.data.classes,
            "ordered": self.data.catalog.ordered,
            "preprocessing": asdict(self.data.cache.preprocessing),
            "personal_only": is_main and is_personal_only(self.callbacks),
            "clients": {self.data.layout.client_names[client]: client for client in data.clients},
        }
        return StageRun(context, data.clients, selection, folder, header)

    def _claim(self, cleanup: ExitStack) -> str:
        cleanup.enter_context(self.folder.locked())
        return self.folder.check(self.experiment, self.allow_code_change)

    def _begin(
        self, record: Record, start: Start, stages: list[StageRun], notes: list[str]
    ) -> None:
        """All refusals come before this."""
        workers = stages[-1].context.workers
        for stage in stages:
            stage.recover()
        # A run that is given more rounds is no longer finished.
        with writing(self.folder.results):
            self.folder.results.unlink(missing_ok=True)
        record.write()
        start.keep()
        self.folder.write_partition(self.data)
        self.folder.write_problems(problems := self.data.problems)
        for line in (*summary(self.data), *notes):
            say(line)
        if problems:
            say(f"Left out for {in_brief(problems)}. See problems.txt")
        say(f"Workers: {workers.count} on {device_name(workers.device)}, in {workers.precision}")
        say(f"Run folder: {self.folder.path}")

    def _wandb_run(self, run_id: str, cleanup: ExitStack) -> WandBRun:
        wandb_run = WandBRun(self.wandb, self.folder.path, run_id, self.experiment.config)
        cleanup.push(lambda error, *_: wandb_run.finish(failed=error is not None))
        wandb_run.start()
        return wandb_run

    def _test(
        self, stages: list[StageRun], notes: list[str], data: TrainingData, workers: Workers
    ) -> Outcome:
        """The one place that reads the test split, once selection is over."""
        main = stages[-1]
        rounds, stopped = main.round, main.stopped
        last_weights = weights_sha256(self.model.state_dict())
        privacy = spent_privacy(main.privacy, main.history, main.context.trainer.carried)
        main.restore_best(self.experiment, selected=main.selection.best_round)
        test, validation, at_own_sites = None, None, None
        personal: dict[int, dict[str, Any]] = {}
        stated = {"privacy": privacy} if privacy else {}
        header = {**main.header, **stated}
        score = PersonalTest(main.context, self.data, self.folder, header, self.clinic)
        if serves_own_site(self.callbacks):
            personal, validation, at_own_sites = score_at_own_sites(score, data, main.round)
        elif implementing(self.callbacks, "personalize"):
            personal = map_personal_models(main.context, data, main.round, score)
        if not is_personal_only(self.callbacks):
            if len(data.validation):
                validation = self.clinic.fitted_on(evaluate(self.model, data.validation, workers))
            if entries := {**calibration_entries(validation), **stated}:
                workers.on_main(lambda: main.checkpoints.add_to_best(entries, main.round == rounds))
            samples = self.data.samples("test", workers.device)
            own = OwnEvaluation("test", self.model, main.context.trainer, samples, workers)
            test = own.added_to(evaluate(self.model, samples, workers), main.round)
            test = self.clinic.added_to(test, validation.calibration if validation else None)
        return Outcome(
            rounds=rounds,
            stopped_early=stopped and rounds < self.rounds,
            best_round=main.round,
            monitor=self.monitor,
            prediction=self.model.rule,
            weights_sha256=last_weights,
            test=test,
            validation=validation,
            personal=personal,
            notes=notes,
            histories=[stage.history for stage in stages],
            device=device_name(workers.device),
            precision=workers.precision,
            kernels=kernels_in_use(workers.device),
            workers=workers.count,
            higher_is_better=main.selection.higher_is_better,
            privacy=privacy,
            at_own_sites=at_own_sites,
        )
