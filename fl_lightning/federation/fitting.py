"""The `fit` command."""

from dataclasses import replace
from typing import Any

import cloudpickle

from fl_lightning._base.console import say
from fl_lightning.experiment.traces import Trace
from fl_lightning.federation.load import load_of
from fl_lightning.federation.run import Run
from fl_lightning.federation.start import build
from fl_lightning.runtime.hardware import Hardware
from fl_lightning.runtime.launch import launch
from fl_lightning.runtime.placement import Placement
from fl_lightning.runtime.sharing import may_share, sharing_workers
from fl_lightning.tracking.locating import mention_siblings
from fl_lightning.tracking.wandb_process import started_early


def fit_run(run: Run, trace: Trace, hardware: Hardware, placement: Placement) -> dict[str, Any]:
    data, folder = run.data, run.folder
    # Other nodes may have drawn other weights, and hear the first one's verdict once they meet.
    if placement.count == 1:
        folder.check(run.experiment, run.allow_code_change)
    if placement.index == 0:
        mention_siblings(run.experiment, folder)
        for note in trace.notes:
            say(note)
    cohort = 1 if run.centralized else run.clients_per_round or len(data.layout.client_names)
    logs = placement.index == 0 and run.wandb.mode != "disabled"
    with hardware.applied(), started_early(logs):
        is_resuming = folder.begun() is not None
        built = build(run.model, run.experiment, data.cache.shape, len(data.classes), is_resuming)
        run = replace(run, experiment=built)
        with trace.training():
            if placement.alone:
                hardware = _with_gpus_shared(hardware, run, cohort, placement.count)
            return launch(run, hardware, placement, cohort, folder.path)


def _with_gpus_shared(hardware: Hardware, run: Run, cohort: int, nodes: int) -> Hardware:
    """With more workers than GPUs, if that is left open and promises to pay."""
    per_node = -(-cohort // nodes)
    if not (may_share(hardware, per_node) and (load := load_of(run, cohort))):
        return hardware
    workers = sharing_workers(hardware, per_node, load)
    return replace(hardware, devices=workers) if workers and _can_be_sent(run) else hardware


def _can_be_sent(run: Run) -> bool:
    """On one GPU, it need not be."""
    try:
        cloudpickle.dumps(run)
    except Exception:
        return False
    return True
