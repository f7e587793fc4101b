"""The checkpoints of one stage. The rename of `last.ckpt` commits a round."""

import os
import shutil
from pathlib import Path
from typing import Any

from fl_lightning._base.behind import Job
from fl_lightning._base.files import atomic_write, partial_of, writing
from fl_lightning._base.formats import FORMAT_VERSION, require_known_format
from fl_lightning._base.storage import load_tensors, require_intact, save_tensors, saving_tensors
from fl_lightning.errors import require
from fl_lightning.federation.client_state import ClientStates, Manifest, StateFile

Checkpoint = dict[str, Any]

STAMP = {"format_version": FORMAT_VERSION}


def load_checkpoint(path: Path) -> Checkpoint:
    require(path.is_file(), f"there is no checkpoint at {path}")
    require_intact(path)
    checkpoint = load_tensors(path)
    require_known_format(checkpoint, path)
    return checkpoint


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    save_tensors(STAMP | checkpoint, path)


def files_named_by(checkpoint: Checkpoint) -> set[StateFile]:
    manifests: list[Manifest] = [checkpoint["client_state"], checkpoint["best"]["client_state"]]
    return {
        (owner, client, round)
        for manifest in manifests
        for owner, rounds in manifest.items()
        for client, round in rounds.items()
    }


def _is_best(checkpoint: Checkpoint) -> bool:
    return checkpoint["best"]["round"] == checkpoint["round"]


class Checkpoints:
    """Only the main worker calls these methods."""

    def __init__(self, folder: Path, states: ClientStates) -> None:
        self.last = folder / "last.ckpt"
        self.best = folder / "best.ckpt"
        self._states = states
        self._named: set[StateFile] = set()

    def recover(self, checkpoint: Checkpoint | None) -> None:
        """Finish what a kill interrupted after the last commit, and drop what came later."""
        with writing(self.best):
            if checkpoint:
                if _is_best(checkpoint):
                    self._keep_as_best()
                self._named = files_named_by(checkpoint)
            self._states.delete_all_but(self._named)

    def commit(self, checkpoint: Checkpoint) -> None:
        save_checkpoint(checkpoint, self.last)
        self._settle(_is_best(checkpoint), files_named_by(checkpoint))

    def commit_behind(self, checkpoint: Checkpoint, then: Job) -> None:
        """The same steps in the same order, on the thread that writes the clients' states."""
        write = saving_tensors(STAMP | checkpoint, self.last)
        is_best, named = _is_best(checkpoint), files_named_by(checkpoint)

        def commit() -> None:
            write()
            self._settle(is_best, named)

        self._states.writer.submit(commit, then)

    def add_to_best(self, entries: Checkpoint, is_last: bool) -> None:
        checkpoint = load_checkpoint(self.best) | entries
        save_checkpoint(checkpoint, self.last if is_last else self.best)
        if is_last and _is_best(checkpoint):
            with writing(self.best):
                self._keep_as_best()

    def _settle(self, is_best: bool, named: set[StateFile]) -> None:
        with writing(self.best):
            if is_best:
                self._keep_as_best()
            named_before, self._named = self._named, named
            self._states.delete(named_before - named)

    def _keep_as_best(self) -> None:
        link = partial_of(self.best)
        link.unlink(missing_ok=True)
        try:
            os.link(self.last, link)
        except OSError:
            with atomic_write(self.best) as target, self.last.open("rb") as source:
                shutil.copyfileobj(source, target)
        else:
            link.replace(self.best)
            # A rename between two links of one file does nothing, and leaves both.
            link.unlink(missing_ok=True)
