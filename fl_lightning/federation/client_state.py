"""Callbacks' per-client state, on disk so that memory does not grow with the clients."""

from pathlib import Path
from typing import Any

import torch

from fl_lightning._base.behind import Behind
from fl_lightning._base.storage import load_tensors, require_storable, saving_tensors
from fl_lightning._base.transfer import to_host

Manifest = dict[str, dict[int, int]]
"""By callback and client, the round whose file is the current one."""
StateFile = tuple[str, int, int]
"""A callback, a client and a round."""


class ClientStates:
    """A file is named by its round, so a round that is never committed spoils nothing.

    Attributes:
        writer: Writes the files, which other workers may rely on only after its `wait`.
    """

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder = folder
        self.device = device
        self.manifest: Manifest = {}
        self.writer = Behind()
        self._last_saved: int | None = None

    def load(self, owner: str, client: int) -> Any:
        round = self.manifest.get(owner, {}).get(client)
        if round is None:
            return None
        # A client has one turn at a time, and the writer is waited for after each set of turns.
        if client == self._last_saved:
            self.writer.wait()
        return load_tensors(self.path(owner, client, round), self.device)

    def save(self, owner: str, client: int, round: int, state: Any) -> None:
        require_storable(state, f"{owner}'s client state")
        self.writer.submit(saving_tensors(to_host(state), self.path(owner, client, round)))
        self._last_saved = client
        self.record(owner, client, round)

    def record(self, owner: str, client: int, round: int) -> None:
        self.manifest.setdefault(owner, {})[client] = round

    def delete(self, files: set[StateFile]) -> None:
        for file in files:
            self.path(*file).unlink(missing_ok=True)

    def delete_all_but(self, files: set[StateFile]) -> None:
        for path in set(self.folder.glob("*/*")) - {self.path(*file) for file in files}:
            path.unlink()

    def path(self, owner: str, client: int, round: int) -> Path:
        return self.folder / owner / f"client{client}-round{round}.pt"
