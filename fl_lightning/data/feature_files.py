"""A frozen backbone's features on disk, in numbered files that any run may write.

All writers of a file write the same bytes, and a reader checks them. So there are no locks, and a
file that is missing, unfinished or damaged is only computed again.
"""

import hashlib
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from fl_lightning.data.cache import NAME_LENGTH, UNUSED_SECONDS

SUFFIX = ".features"
# The run's checkpoints may have to go to the same disk.
BYTES_LEFT_FREE = 2**30


class FeatureFiles:
    """The files of one backbone on one set of images.

    Args:
        key: A hash of all that decides their content.

    Attributes:
        fault: Why a file could not be written.
    """

    def __init__(self, cache_dir: Path, key: str) -> None:
        self.folder = cache_dir / f"{key[:NAME_LENGTH]}{SUFFIX}"
        self.fault: str | None = None
        self._key = key

    def read(self, number: int) -> bytes | None:
        try:
            stored = self._file(number).read_bytes()
        except OSError:
            return None
        content = stored[hashlib.sha256().digest_size :]
        return content if stored.startswith(self._checksum(number, content)) else None

    def write(self, number: int, content: bytes) -> None:
        try:
            usage = shutil.disk_usage(self.folder.parent)
            # Some network file systems report no size at all.
            if usage.total and usage.free < BYTES_LEFT_FREE + len(content):
                self.fault = "the disk is nearly full"
                return
            self.folder.mkdir(exist_ok=True)
            self._file(number).write_bytes(self._checksum(number, content) + content)
        except OSError as error:
            self.fault = error.strerror or str(error)

    def remove_unused(self) -> None:
        """Those of other backbones and images. A run reads its files once, at its start."""
        # A folder's time is that of the last use.
        with suppress(OSError):
            os.utime(self.folder)
        for folder in self.folder.parent.glob("[0-9a-f]" * NAME_LENGTH + SUFFIX):
            with suppress(OSError):
                is_old = time.time() - folder.stat().st_mtime > UNUSED_SECONDS
                if is_old and folder != self.folder:
                    shutil.rmtree(folder)

    def _file(self, number: int) -> Path:
        return self.folder / f"{number}.bin"

    def _checksum(self, number: int, content: bytes) -> bytes:
        return hashlib.sha256(f"{self._key} {number} ".encode() + content).digest()
