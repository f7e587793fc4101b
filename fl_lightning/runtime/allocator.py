"""Keeping the memory that one step frees for the next.

glibc hands large blocks back to the system at once, and each step would fault them in again.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
# The most that glibc accepts.
LARGEST_KEPT_BLOCK = 32 * 2**20
MOST_KEPT = 2**30
USERS_CHOICES = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES")


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "gnu_get_libc_version") or os.environ.keys() & USERS_CHOICES:
        yield
        return
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
    libc.mallopt(M_TRIM_THRESHOLD, MOST_KEPT)
    try:
        yield
    finally:
        # The nearest to its own setting, which rises to this once large blocks have been freed.
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_KEPT_BLOCK)
        libc.malloc_trim(0)
