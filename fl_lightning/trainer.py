"""The Python entry point, whose arguments are also the command line's `--trainer.*` options."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any, Literal

from lightning.fabric.loggers import Logger
from lightning.pytorch import Callback as LightningCallback
from lightning.pytorch import LightningModule

from fl_lightning._base.configurable import construct_again, require_switches
from fl_lightning._base.files import absolute
from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning._base.plain_numbers import plain
from fl_lightning._base.resampling import RESAMPLES
from fl_lightning.client import Client
from fl_lightning.data.labels import Classes
from fl_lightning.data.module import FederatedData, prepare
from fl_lightning.data.prepared import PreparedData
from fl_lightning.errors import listing, require, require_at_least
from fl_lightning.evaluation.clinic import UNCALIBRATED, calibration_in
from fl_lightning.experiment.describing import identify, with_input
from fl_lightning.experiment.identity import Experiment
from fl_lightning.experiment.logger_config import loggers_in
from fl_lightning.experiment.methods import arrange, in_running_order
from fl_lightning.experiment.traces import Trace, process_kept, traced
from fl_lightning.federation.checkpoints import Checkpoint
from fl_lightning.federation.fitting import fit_run
from fl_lightning.federation.lightning.refusals import require_a_module, require_runnable
from fl_lightning.federation.recipe import Recipe
from fl_lightning.federation.run import Run
from fl_lightning.federation.selection import parse_monitor
from fl_lightning.hooks import Callback
from fl_lightning.hooks.wrapped import as_client
from fl_lightning.inference.bundle import export_model
from fl_lightning.inference.checkpoint import load_model_checkpoint
from fl_lightning.inference.cohort import Cohort
from fl_lightning.inference.predicting import NewImages, predict_images
from fl_lightning.inference.rebuilding import is_proven, trained_model
from fl_lightning.inference.score_files import ScoreFiles
from fl_lightning.inference.scoring import Scoring
from fl_lightning.models.options import Options
from fl_lightning.runtime.compiler import require_compiler
from fl_lightning.runtime.hardware import Hardware
from fl_lightning.runtime.placement import find_placement
from fl_lightning.runtime.spares import expect_workers
from fl_lightning.tracking.folder import RunFolder
from fl_lightning.tracking.locating import Request, locate
from fl_lightning.tracking.partition import problems_written, show_partition
from fl_lightning.tracking.tables import Table
from fl_lightning.tracking.wandb_run import WandB

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "auto")
ACCELERATORS = ("auto", "cpu", "cuda", "gpu")
BACKENDS = ("gloo", "nccl")


class FederatedTrainer:
    """Simulates federated training, with the clients spread over parallel workers.

    In each round, the chosen clients (the cohort) train the global model on their own images. The
    server combines their updates, and scores the result on validation images. A worker is a process
    that trains one client at a time. The number of workers does not change the result.

    Args:
        rounds: How many rounds to run. Raising it continues a run.
        local_epochs: A client's passes over its data in each round.
        clients_per_round: How many clients train in a round. By default all.
        callbacks: The federated methods, of which FedAvg is always the first, and your own
            Lightning callbacks.
        monitor: The score that selects the best round, such as val/balanced_accuracy.
        centralized: Train the baseline: all clients' data pooled, with one optimiser throughout.
        run_dir: The run folder. By default one under runs/, named after the settings.
        accelerator: By default CUDA, where there is a GPU.
        devices: Workers per node. By default one per GPU, or up to four for a small model, or else
            what keeps the cores busy. With more workers than GPUs, they share them.
        num_nodes: By default what srun or torchrun says.
        threads: CPU threads per worker. Unlike the number of workers, this changes the rounding.
        precision: Of the forward and backward passes. Weights are always float32. auto is
            bf16-mixed where the hardware computes in it, and 32-true elsewhere.
        deterministic: By default a GPU uses deterministic kernels, so that runs repeat exactly, and
            warns of an operation that has none. true refuses such an operation. false lets cuDNN
            pick its fastest kernels, and runs may differ.
        allow_code_change: Resume a run, or use its checkpoint, although your own code or objects
            have changed.
        wandb: Logging to Weights & Biases.
        tf32: Where a GPU may round float32 factors to TF32's 10 bits: in convolutions, as is
            PyTorch's default; in matrix products too (true); or nowhere (false).
        process_group_backend: How workers exchange each round's sum. The result is the same. nccl
            needs a GPU for each worker.
        local_steps: A client's optimiser steps in each round, in place of local_epochs.
        accumulate_grad_batches: An optimiser step takes the mean gradient of this many batches.
        gradient_clip_val: Clip each step's gradient to this.
        gradient_clip_algorithm: Clip the gradient's L2 norm, or each of its values.
        keep_optimizer_state: Each client keeps its optimiser's state, such as momentum, from round
            to round.
        monitor_mode: Whether a lower or a higher monitor is better, where its metric does not say.
        logger: Lightning loggers, such as CSVLogger, that get each round's row.
        target_sensitivity: Refer from the highest probability that still reaches this sensitivity
            on validation. By default, from the one with the best sensitivity plus specificity.
        compile: Train on full batches through `torch.compile`. This changes the rounding, takes
            a while at the start, and needs a C++ compiler, or Triton on a GPU.
        fast_convolutions: On a CPU, let shipped backbones convolve by faster algorithms, such as
            Winograd's. This changes the rounding.
        keep_freed_memory: Have glibc keep the memory that one step frees for the next. Without it,
            workers are slower and may take less memory. The result is the same.

    Attributes:
        folder: The run folder of the last `fit` or `partition`.

    Examples:
        Train on generated images, then score the selected checkpoint again. Both commands also
        print their progress and scores.

        >>> from fl_lightning import Client, FederatedData, FederatedTrainer
        >>> from fl_lightning.callbacks import FedProx
        >>> from fl_lightning.data import Phantom
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> trainer = FederatedTrainer(rounds=2, devices=1, callbacks=[FedProx(mu=0.1)])
        >>> results = trainer.fit(Client(), data)
        >>> results["rounds"], (trainer.folder / "best.ckpt").exists()
        (2, True)
        >>> scores = trainer.test()
        >>> scores["accuracy"] == results["test"]["accuracy"]
        True
    """

    def __init__(
        self,
        rounds: int = 20,
        local_epochs: int = 1,
        clients_per_round: int | None = None,
        callbacks: list[Callback | LightningCallback] | None = None,
        monitor: str = "val/auoc",
        centralized: bool = False,
        run_dir: str | Path | None = None,
        accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto",
        devices: int | Literal["auto"] = "auto",
        num_nodes: int | None = None,
        threads: int = 1,
        precision: Literal["32-true", "bf16-mixed", "16-mixed", "auto"] = "32-true",
        deterministic: bool | None = None,
        allow_code_change: bool = False,
        wandb: WandB = WandB(),  # noqa: B008  # Copied below. As a type, it gives --trainer.wandb.*.
        tf32: bool | Literal["convolutions"] = "convolutions",
        process_group_backend: Literal["gloo", "nccl"] = "gloo",
        *,
        local_steps: int | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: Literal["norm", "value"] = "norm",
        keep_optimizer_state: bool = False,
        monitor_mode: Literal["min", "max"] | None = None,
        logger: Logger | list[Logger] | None = None,
        target_sensitivity: float | None = None,
        compile: bool = False,
        fast_convolutions: bool = True,
        keep_freed_memory: bool = True,
    ) -> None:
        require(
            devices == "auto" or isinstance(devices, Integral),
            f"devices must be a number of workers or auto, not {devices}. "
            "Choose GPUs with CUDA_VISIBLE_DEVICES",
        )
        require_at_least(
            1,
            rounds=rounds,
            local_epochs=local_epochs,
            clients_per_round=clients_per_round,
            devices=None if devices == "auto" else devices,
            num_nodes=num_nodes,
            threads=threads,
            local_steps=local_steps,
            accumulate_grad_batches=accumulate_grad_batches,
        )
        require(
            local_steps is None or local_epochs == 1,
            f"local_steps takes the place of local_epochs, which is {local_epochs}: set that to 1",
        )
        require_at_least(0, gradient_clip_val=gradient_clip_val)
        require(
            gradient_clip_algorithm in ("norm", "value"),
            f"gradient_clip_algorithm must be norm or value, not {gradient_clip_algorithm!r}",
        )
        require(
            monitor_mode in (None, "min", "max"),
            f"monitor_mode must be min, max or unset, not {monitor_mode!r}",
        )
        require(precision in PRECISIONS, f"precision must be one of {PRECISIONS}, not {precision}")
        require(accelerator in ACCELERATORS, f"accelerator must be one of {ACCELERATORS}")
        require(
            deterministic in (None, True, False),
            f"deterministic must be true, false or unset, not {deterministic!r}",
        )
        require(
            tf32 in (True, False, "convolutions"),
            f"tf32 must be convolutions, true or false, not {tf32!r}",
        )
        require(
            process_group_backend in BACKENDS,
            f"process_group_backend must be gloo or nccl, not {process_group_backend!r}",
        )
        require(
            target_sensitivity is None or 0 < target_sensitivity <= 1,
            f"target_sensitivity must be above 0 and at most 1, not {target_sensitivity}",
        )
        require_switches(FederatedTrainer, locals())
        loggers_in(logger)
        self.rounds = rounds
        self.local_epochs = local_epochs
        self.clients_per_round = clients_per_round
        self.callbacks = arrange(callbacks or [])
        self.monitor = parse_monitor(monitor)
        self.centralized = centralized
        self.run_dir = _if_given(run_dir)
        self.accelerator = accelerator
        self.devices = devices
        self.num_nodes = num_nodes
        self.threads = threads
        self.precision = precision
        self.deterministic = None if deterministic is None else bool(deterministic)
        self.allow_code_change = allow_code_change
        self.wandb = replace(wandb)
        self.tf32 = tf32 if isinstance(tf32, str) else bool(tf32)
        self.process_group_backend = process_group_backend
        self.local_steps = local_steps
        self.accumulate_grad_batches = accumulate_grad_batches
        self.gradient_clip_val = gradient_clip_val
        self.gradient_clip_algorithm = gradient_clip_algorithm
        self.keep_optimizer_state = keep_optimizer_state
        self.monitor_mode = monitor_mode
        self.logger = logger
        self.target_sensitivity = target_sensitivity
        self.compile = bool(compile)
        self.fast_convolutions = bool(fast_convolutions)
        self.keep_freed_memory = bool(keep_freed_memory)
        vars(self).update({name: plain(value) for name, value in vars(self).items()})
        self.folder = self.run_dir
        self._request = Request()

    def fit(
        self, model: LightningModule, datamodule: FederatedData, seed: int | None = None
    ) -> dict[str, Any]:
        """Train, select the best round on validation, and test it. Call it again to resume.

        Args:
            model: A `Client`, or any LightningModule whose `forward` gives a logit for each class.
                Afterwards it holds the selected round's weights. Another
                `fit` of it starts from the weights that it had before, unless you set others.
            datamodule: The images and their partition.
            seed: By default what `lightning.seed_everything` was given, or else 0.

        Returns:
            The content of `results.json`.
        """
        construct_again(self, FederatedTrainer)
        seed = _resolved(seed)
        placement = find_placement(self._devices, self.num_nodes)
        hardware = self._hardware(placement.local_index)
        hardware.require_backend()
        is_serial = self.centralized or self.clients_per_round == 1
        if placement.alone and not is_serial and hardware.local_workers(2) > 1:
            expect_workers()
        if self.compile:
            require_compiler(hardware.uses_cuda)
        with process_kept(), self._traced(model, datamodule) as trace:
            run = self._plan(model, datamodule, seed, processes=placement.count)
            return fit_run(run, trace, hardware, placement)

    def validate(
        self,
        model: LightningModule | None = None,
        datamodule: FederatedData | None = None,
        ckpt_path: str | Path | None = None,
        client: str | int | None = None,
    ) -> dict[str, Any]:
        """Score a checkpoint on the validation split.

        Args:
            model: By default the checkpoint's own.
            datamodule: By default the checkpoint's own.
            ckpt_path: A checkpoint, or a run folder for its best.ckpt. By default run_dir.
            client: The client whose model to use, in a run that has no global one.

        Returns:
            The scores by name, such as `amae` and `confusion_matrix`.
        """
        return self._score("val", model, datamodule, ckpt_path, client)

    def test(
        self,
        model: LightningModule | None = None,
        datamodule: FederatedData | None = None,
        ckpt_path: str | Path | None = None,
        client: str | int | None = None,
        *,
        images: str | Path | None = None,
        output: str | Path | None = None,
        by: list[str] | str | None = None,
        resamples: int = RESAMPLES,
        overwrite: bool = False,
        image_column: str = "image",
        label_column: str = "label",
        group_column: str | None = None,
        client_column: str | None = None,
        classes: Classes | None = None,
        root: str | Path | None = None,
        sheet: str | None = None,
        encoding: str | None = None,
        columns: list[str] | None = None,
        label_columns: Classes | None = None,
        group_pattern: str | None = None,
        ignore_labels: Classes | None = None,
        skip_bad: bool = False,
    ) -> dict[str, Any]:
        """Score a checkpoint on the test split, or on all images of an external cohort.

        Args:
            model: By default the checkpoint's own.
            datamodule: By default the checkpoint's own.
            ckpt_path: A checkpoint, or a run folder for its best.ckpt. By default run_dir.
            client: The client whose model to use, in a run that has no global one.
            images: A labelled table, or a folder with one folder for each class, to score instead.
            output: A folder for the scores, their bootstrap intervals and the predictions.
            by: Columns of the table, such as sex, for each of whose values to score as well.
            resamples: How many the intervals come from. 0 for no intervals.
            overwrite: Replace earlier scores in `output`.
            image_column: In the table of `images`, the column of paths or ids.
            label_column: Its column of labels.
            group_column: Its column of patients, which the intervals resample.
            client_column: Its column of sites.
            classes: The cohort's label for each of the model's classes, if it has others.
            root: The folder that its images are under. By default the table's.
            sheet: The table's sheet, if it is a workbook with several.
            encoding: The table's, such as cp1250. By default UTF-8, UTF-16 or cp1252.
            columns: A name for each column of a table that has no header.
            label_columns: One-hot labels: a column for each of the model's classes.
            group_pattern: A regular expression that finds the patient in an image's name.
            ignore_labels: Labels whose images are left out, such as -1 for ungradable.
            skip_bad: Leave out the cohort's unusable rows and images, instead of refusing them all.

        Returns:
            The scores by name, such as `amae`, `auroc` and `confusion_matrix`. An undefined
            clinical score is None.
        """
        given: dict[str, Any] = locals() | {"images": _if_given(images), "root": _if_given(root)}
        cohort = Cohort(**{field.name: given[field.name] for field in fields(Cohort)})
        files = ScoreFiles(absolute(output), overwrite, resamples) if output else None
        require(files or resamples == RESAMPLES, "resamples is for the intervals: set output too")
        by = [by] if isinstance(by, str) else by or []
        if images is None:
            unused = [name for name in cohort.chosen() if name != "images"]
            require(not unused, f"set images too, or leave out {listing(unused)}")
            return self._score("test", model, datamodule, ckpt_path, client, by, files)
        require(datamodule is None, "give images or a datamodule, but not both")
        with self._scoring(self._checkpoint(ckpt_path, client), model, by, files) as scoring:
            return scoring.of_cohort(cohort)

    def predict(
        self,
        images: str | Path,
        ckpt_path: str | Path | None = None,
        output: str | Path | None = None,
        image_column: str = "image",
        root: str | Path | None = None,
        overwrite: bool = False,
        model: LightningModule | None = None,
        client: str | int | None = None,
        sheet: str | None = None,
        skip_bad: bool = False,
        encoding: str | None = None,
        calibrated: bool = False,
        columns: list[str] | None = None,
    ) -> Table:
        """Grade new images with a checkpoint.

        Args:
            images: A folder, a table that lists images, or one image.
            ckpt_path: A checkpoint, or a run folder for its best.ckpt. By default run_dir.
            output: The CSV file to write.
            image_column: The table's column of paths.
            root: The folder that the table's images are under. By default the table's.
            overwrite: Replace `output` if it exists.
            model: By default the checkpoint's own.
            client: The client whose model to use, in a run that has no global one.
            sheet: The table's sheet, if it is a workbook with several.
            skip_bad: Leave out missing and unreadable images, instead of refusing them all.
            encoding: The table's, such as cp1250. By default UTF-8, UTF-16 or cp1252.
            calibrated: Give calibrated probabilities, and for each grade whether to refer.
            columns: A name for each column of a table that has no header.

        Returns:
            For each image, its name, its prediction and the classes' probabilities.
        """
        new = NewImages(absolute(images), image_column, _if_given(root), sheet, encoding, columns)
        checkpoint, target = self._checkpoint(ckpt_path, client), _if_given(output)
        hardware, fitted = self._hardware(), None
        if calibrated:
            require(fitted := calibration_in(checkpoint, self.target_sensitivity), UNCALIBRATED)
        with self._using(checkpoint, model) as trained:
            return predict_images(
                checkpoint, trained, new, target, overwrite, skip_bad, hardware, fitted
            )

    def export(
        self,
        ckpt_path: str | Path | None = None,
        output: str | Path = "export",
        overwrite: bool = False,
        model: LightningModule | None = None,
        client: str | int | None = None,
    ) -> Path:
        """Write a checkpoint's model as safetensors and as a torch.export program.

        Args:
            ckpt_path: A checkpoint, or a run folder for its best.ckpt. By default run_dir.
            output: The folder to write to.
            overwrite: Replace an earlier export there.
            model: By default the checkpoint's own.
            client: The client whose model to use, in a run that has no global one.

        Returns:
            The folder that was written.
        """
        checkpoint = self._checkpoint(ckpt_path, client)
        fitted = calibration_in(checkpoint, self.target_sensitivity)
        with self._using(checkpoint, model) as trained:
            return export_model(checkpoint, trained, absolute(output), overwrite, fitted)

    def partition(
        self,
        datamodule: FederatedData,
        seed: int | None = None,
        model: LightningModule | None = None,
    ) -> Table:
        """Show the images that are read, their problems, and how they are dealt to clients.

        Args:
            datamodule: The images and their partition.
            seed: By default what `lightning.seed_everything` was given, or else 0.
            model: Used only to name the default run folder.

        Returns:
            The rows of `partition.csv`.
        """
        model = Client() if model is None else model
        with process_kept(), self._traced(model, datamodule, lasting=False):
            seed = _resolved(seed)
            experiment, folder = self._place(model, datamodule, seed)
            with problems_written(folder, experiment):
                data = prepare(
                    datamodule, seed, despite_problems=True, revision=experiment.revision
                )
            experiment = replace(experiment, data_sha256=data.sha256)
            return show_partition(data, experiment, folder, datamodule.skip_bad)

    def _plan(
        self,
        model: LightningModule,
        datamodule: FederatedData,
        seed: int,
        like: PreparedData | None = None,
        processes: int = 1,
    ) -> Run:
        experiment, folder = self._place(model, datamodule, seed, processes)
        methods = [one for one in self.callbacks if isinstance(one, Callback)]
        is_as_first = experiment.revision == FIRST_REVISION and methods == self.callbacks
        if calls_hooks := not (is_as_first and _is_a_released_subclass(model)):
            require_runnable(model, datamodule)
        data = prepare(datamodule, seed, like, revision=experiment.revision)
        experiment = replace(experiment, data_sha256=data.sha256)
        experiment = with_input(experiment, "the test images' sites", data.sites("test"))
        return Run(
            experiment=experiment,
            model=as_client(model),
            data=data,
            callbacks=in_running_order(methods, experiment.revision),
            lightning_callbacks=self._lightning_callbacks,
            folder=folder,
            seed=seed,
            rounds=self.rounds,
            local_epochs=self.local_epochs,
            clients_per_round=self.clients_per_round,
            monitor=self.monitor,
            centralized=self.centralized,
            allow_code_change=self.allow_code_change,
            wandb=self.wandb,
            recipe=Recipe(
                self.local_steps,
                self.accumulate_grad_batches,
                self.gradient_clip_val,
                self.gradient_clip_algorithm,
                self.keep_optimizer_state,
                self.centralized,
                self.monitor,
                calls_hooks,
                self.compile,
            ),
            monitor_mode=self.monitor_mode,
            logger=self.logger,
            target_sensitivity=self.target_sensitivity,
        )

    def _place(
        self, model: LightningModule, datamodule: FederatedData, seed: int, processes: int = 1
    ) -> tuple[Experiment, RunFolder]:
        run_dir = _if_given(self.run_dir)
        experiment = identify(self, model, datamodule, seed)
        experiment, folder = locate(experiment, run_dir, self._request, processes)
        self.folder = folder.path
        return experiment, folder

    def _traced(
        self, model: LightningModule, data: FederatedData, lasting: bool = True
    ) -> AbstractContextManager[Trace]:
        require_a_module(model)
        require(
            isinstance(data, FederatedData),
            f"the data must be a FederatedData, not {type(data).__name__}: give that your Dataset "
            "as its source",
        )
        parts = [*self.callbacks, data.source, data.partition, data.augmentation]
        return traced(model, parts, lasting)

    def _using(
        self, checkpoint: Checkpoint, model: LightningModule | None
    ) -> AbstractContextManager[Client]:
        return trained_model(checkpoint, model, self.allow_code_change, self._lightning_callbacks)

    def _score(
        self,
        split: str,
        model: LightningModule | None,
        datamodule: FederatedData | None,
        ckpt_path: str | Path | None,
        client: str | int | None,
        by: Sequence[str] = (),
        files: ScoreFiles | None = None,
    ) -> dict[str, Any]:
        if not (ckpt_path or self.folder) and model is not None and datamodule is not None:
            with process_kept(), self._traced(model, datamodule, lasting=False):
                ckpt_path = self._place(model, datamodule, _resolved(None))[1].path
            self.folder = None
        checkpoint = self._checkpoint(ckpt_path, client)
        is_checked = self.allow_code_change or is_proven(checkpoint)
        with self._scoring(checkpoint, model, by, files) as scoring:
            return scoring.of_split(datamodule, split, is_checked)

    @contextmanager
    def _scoring(
        self,
        checkpoint: Checkpoint,
        model: LightningModule | None,
        by: Sequence[str],
        files: ScoreFiles | None,
    ) -> Iterator[Scoring]:
        if files:
            files.require_room()
        hardware, fitted = self._hardware(), calibration_in(checkpoint, self.target_sensitivity)
        with self._using(checkpoint, model) as trained, hardware.applied():
            worker, callbacks = hardware.one_worker(), self._lightning_callbacks
            yield Scoring(checkpoint, trained, worker, callbacks, fitted, by, files)

    def _checkpoint(self, path: str | Path | None, client: str | int | None) -> Checkpoint:
        path = path or self.folder
        require(path is not None, "give ckpt_path: a checkpoint, or a run folder")
        return load_model_checkpoint(absolute(str(path)), client)

    @property
    def _lightning_callbacks(self) -> list[LightningCallback]:
        return [one for one in self.callbacks if not isinstance(one, Callback)]

    @property
    def _devices(self) -> int | None:
        return None if self.devices == "auto" else self.devices

    def _hardware(self, local_rank: int = 0) -> Hardware:
        return Hardware(
            self.accelerator,
            self._devices,
            self.num_nodes,
            self.threads,
            self.precision,
            self.deterministic,
            self.tf32,
            self.process_group_backend,
            self.fast_convolutions,
            self.keep_freed_memory,
        ).tried(local_rank)


def _is_a_released_subclass(model: LightningModule) -> bool:
    """Of `Client`, with only the settings that the first revision had."""
    return isinstance(model, Client) and type(model) is not Client and model._options == Options()


def _if_given(path: str | Path | None) -> Path | None:
    return None if path is None else absolute(path)


def _resolved(seed: int | None) -> int:
    seed = int(os.environ.get("PL_GLOBAL_SEED", 0)) if seed is None else seed
    require(0 <= seed < 2**32, f"the seed must be from 0 to 2**32 - 1, not {seed}")
    return seed
