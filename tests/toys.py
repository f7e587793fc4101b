"""What tests name by its import path: callbacks, and the work of their child processes."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from fl_lightning.cli.commands import FederatedCLI
from fl_lightning.data import images
from fl_lightning.data.cache import open_cache
from fl_lightning.data.module import prepare
from fl_lightning.data.survey import ImageSettings
from fl_lightning.hooks import Callback, Phase


class Stateful(Callback):
    """Server momentum and a memory per client: a resume that lost either would change the bits."""

    def setup(self, setup):
        self.velocity = {}

    def on_client_end(self, local):
        previous = local.load_state(self) or {}
        local.save_state(self, dict(local.update))
        for name, change in previous.items():
            local.update[name] += 0.1 * change

    def server_step(self, round, parameters, update):
        self.velocity = {name: update[name] + 0.5 * self.velocity.get(name, 0) for name in update}
        return self.velocity

    def state_dict(self):
        return {"velocity": self.velocity}

    def load_state_dict(self, state):
        self.velocity = state["velocity"]


class Lineage(Callback):
    """Each worker writes its pid, and its parent's, to `lineage-<rank>`."""

    def on_client_start(self, local):
        Path(f"lineage-{_rank()}").write_text(f"{os.getpid()} {os.getppid()}")
        print(f"worker {_rank()} was here")


class RunsOutOfMemoryOnce(Callback):
    """In the second round of the run with seed 2."""

    def setup(self, setup):
        self._is_due = setup.seed == 2 and not Path("ran-out").exists()

    def on_client_start(self, local):
        if self._is_due and local.round == 2:
            Path("ran-out").touch()
            raise torch.OutOfMemoryError("CUDA out of memory")


class Fault(Callback):
    """Acts as the environment says, so that the config is that of the undisturbed run.

    HOLD_ROUND: each worker writes its pid to `held-<rank>` in that round, and trains on forever.
    KILL_WRITING_ROUND: the main worker is killed while it writes that round's checkpoint.
    DISGUISE: a held worker answers a signal's exception with another.
    FAIL_ROUND: that round raises once it is aggregated.
    MISHAP: one of `MISHAPS`, which befalls the worker MISHAP_RANK (1) in the second round.
    """

    def on_client_start(self, local):
        mishap = os.environ.get("MISHAP")
        if mishap and local.round == 2 and _rank() == int(os.environ.get("MISHAP_RANK", 1)):
            MISHAPS[mishap]()
            return
        if os.environ.get("HOLD_ROUND") == str(local.round):
            rank = _rank()
            Path(f"pid-{rank}").write_text(str(os.getpid()))
            Path(f"pid-{rank}").rename(f"held-{rank}")
            local.phases = [Phase(epochs=10**9)]

    def on_batch(self, local, images, labels):
        if os.environ.get("HOLD_ROUND") == str(local.round):
            try:
                time.sleep(0.05)
            except KeyboardInterrupt as interruption:
                if os.environ.get("DISGUISE"):
                    raise ImportError("as a library's import would") from interruption
                raise
        return images, labels

    def on_round_end(self, round):
        if os.environ.get("FAIL_ROUND") == str(round.number):
            raise ConnectionAbortedError("the planned fault")
        if os.environ.get("KILL_WRITING_ROUND") == str(round.number):
            save = torch.save

            def save_and_die(content, file):
                save({"half": 1}, file)
                file.flush()
                os.kill(os.getpid(), signal.SIGKILL)

            torch.save = save_and_die


def _rank():
    return dist.get_rank() if dist.is_initialized() else 0


def _run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def _fail_as_nccl_does(*_, **__):
    raise dist.DistBackendError("NCCL error: unhandled cuda error\nLast error:\nCuda failure 999")


def _die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


MISHAPS = {
    "out of memory": _run_out_of_memory,
    "no host memory": lambda: torch.empty(2**46),
    "no memory for NumPy": lambda: np.empty(2**46),
    "an exit": sys.exit,
    "a bug": lambda: 1 / 0,
    "a broken sum": lambda: setattr(dist, "all_reduce", _fail_as_nccl_does),
    "death in the sum": lambda: setattr(dist, "all_reduce", _die),
}


def run_command(arguments, environment):
    os.environ.update(environment)
    FederatedCLI(arguments)


def read_cold_cache(folder, number, count):
    def load():
        (folder / f"built-{number}").touch()
        for row in np.arange(240, dtype=np.uint8).reshape(15, 1, 4, 4):
            time.sleep(0.005)
            yield row

    (folder / f"ready-{number}").touch()
    while len(list(folder.glob("ready-*"))) < count:
        time.sleep(0.02)
    cache = open_cache(images.ArrayImages(load, 15, "same"), folder / "cache", ImageSettings())
    (folder / f"read-{number}").write_bytes(cache.pixels.tobytes())


def die_while_decoding(data):
    decode = images.decode_file

    def decode_or_die(path, preprocessing):
        if path.name == "train110.png":
            os.kill(os.getpid(), signal.SIGKILL)
        return decode(path, preprocessing)

    images.decode_file = decode_or_die
    prepare(data, 0)
