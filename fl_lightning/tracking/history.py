"""`metrics.jsonl`, the record of a stage's rounds."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from fl_lightning._base.files import absolute, atomic_write, read_bytes, writing
from fl_lightning._base.hashing import text_hash
from fl_lightning.errors import InputError, require

Row = dict[str, Any]


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, in which an undefined score is null."""
    text = json.dumps(value, default=_plain)
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else json.JSONEncoder().default(value)


def sealed(seal: str, row: Row) -> str:
    """A hash of the rows so far. A checkpoint keeps it, and so fits one history alone."""
    return text_hash(seal + to_json(row))


class History:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"

    def seal(self, rounds: int) -> str:
        """Of the first `rounds` rows, which must all be there."""
        seal, number = "", 0
        for number, row in enumerate(islice(self.rows(), rounds), 1):
            require(
                isinstance(row, dict) and row.get("round") == number,
                f"{self.path} is damaged: line {number} is not that round's",
            )
            seal = sealed(seal, row)
        require(number == rounds, f"{self.path} holds {number} rounds, and {rounds} have run")
        return seal

    def keep(self, rounds: int) -> None:
        """Drop the rows of rounds that were never committed."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            kept = b"".join(islice(file, rounds))
        # An editor may have dropped the last line's end.
        kept += b"\n" * (bool(kept) and not kept.endswith(b"\n"))
        if len(kept) != self.path.stat().st_size:
            with atomic_write(self.path) as target:
                target.write(kept)

    def append(self, row: Row) -> None:
        try:
            line = to_json(row)
        except TypeError as error:
            raise InputError(f"a callback logged a value that is no number: {error}") from error
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
                file.flush()
                os.fsync(file.fileno())

    def rows(self) -> Iterator[Row]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                except ValueError:
                    raise InputError(f"{self.path} is damaged in line {number}") from None
                yield row


def read_history(run: str | Path) -> list[Row]:
    """The rows of a run's `metrics.jsonl`, one for each round. `pandas.DataFrame` takes the list.

    The run may still be going on. An undefined score is None.

    Args:
        run: A run folder, such as `trainer.folder`, or that of an earlier stage in it.

    Examples:
        >>> from fl_lightning import Client, FederatedData, FederatedTrainer, read_history
        >>> from fl_lightning.data import Phantom
        >>> data = FederatedData(Phantom(train_size=200, test_size=50, side=16))
        >>> trainer = FederatedTrainer(rounds=2, devices=1)
        >>> results = trainer.fit(Client(), data)
        >>> [(row["round"], "val/amae" in row) for row in read_history(trainer.folder)]
        [(1, True), (2, True)]
    """
    require(run is not None, "read_history needs a run folder, and a trainer has one after fit")
    history = History(folder := absolute(run))
    if not history.path.is_file():
        require((folder / "run.json").is_file(), f"{folder} is no run folder: it has no run.json")
        return []
    content = read_bytes(history.path)
    # The run may be in the middle of a line.
    is_whole = content.endswith(b"\n") or (folder / "results.json").exists()
    return list(
        islice(history.rows(), len(content.splitlines()) - (not is_whole and bool(content)))
    )
