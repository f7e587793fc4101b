"""Whether ResNet-18 under MOON ends with the same bits on several workers, and after a kill.

With --compile it is SmallNet, which compiles sooner, and has dropout.
"""

import os
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from precisions import precisions
from steps import report

from fl_lightning import Client, FederatedData, FederatedTrainer
from fl_lightning.callbacks import MOON
from fl_lightning.data import IID, Augmentation, Phantom
from fl_lightning.hooks import Callback, Local
from fl_lightning.models import ResNet, SmallNet
from fl_lightning.runtime.forking import start_process, warm_up


class Kill(Callback):
    """In the middle of the second round, and only in the process that is told to."""

    def on_client_end(self, local: Local) -> None:
        if "KILL_THIS_RUN" in os.environ and local.round == 2:
            os.kill(os.getpid(), signal.SIGKILL)


def fit(folder: str, small: bool, **settings: Any) -> str:
    source = Phantom(3, 12, 4, side=8) if small else Phantom(5, 400, 64, side=96)
    augmentation = Augmentation(0.5, 0.5, 2, 10, brightness=0.2, contrast=0.2)
    data = FederatedData(source, IID(2 if small else 5), augmentation, 4 if small else 16)
    trainer = FederatedTrainer(
        2, callbacks=[MOON(), Kill()], run_dir=folder, accelerator="cuda", **settings
    )
    backbone = SmallNet(dropout=0.2) if trainer.compile else ResNet()
    return trainer.fit(Client(backbone), data, 0)["weights_sha256"]


def fit_and_die(folder: str, small: bool, settings: dict[str, Any]) -> None:
    os.environ["KILL_THIS_RUN"] = "1"
    fit(folder, small, devices=1, **settings)


def compare(case: str, settings: dict[str, Any], small: bool, hashes: set[str]) -> dict[str, Any]:
    folder, gpus = tempfile.mkdtemp(prefix="bits-", dir="."), torch.cuda.device_count()
    if settings["compile"] and case == "several workers":
        # The new workers compile for themselves, and the killed run takes up what they made.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(prefix="cold-", dir=Path.cwd())
    if case == "killed":
        process = start_process(fit_and_die, folder, small, settings)
        process.join()
        if process.exitcode != -signal.SIGKILL:
            raise RuntimeError(f"the run ended with {process.exitcode} before it was killed")
    workers = {"one worker": 1, "nccl": min(gpus, 4)}.get(case, 2 if small else 3)
    backend = "nccl" if case == "nccl" else "gloo"
    found = fit(folder, small, devices=workers, process_group_backend=backend, **settings)
    row = {"workers": workers, "weights_sha256": found[:12]}
    if hashes and found not in hashes:
        return row | {"error": "other bits than in the first case"}
    hashes.add(found)
    return row


def main(small: bool, compiles: bool) -> None:
    warm_up()
    cases = ["one worker", "several workers", "killed", *["nccl"] * (torch.cuda.device_count() > 1)]
    for precision in precisions():
        hashes: set[str] = set()
        for case in cases:
            settings = {"precision": precision, "compile": compiles}
            report(settings | {"case": case}, partial(compare, case, settings, small, hashes))


if __name__ == "__main__":
    # Under its own name, by which other processes can import it.
    import bits

    bits.main("--small" in sys.argv, "--compile" in sys.argv)
