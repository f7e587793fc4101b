"""Writing files on a thread of their own, while training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

# Each holds a copy of what it is to write.
MOST_WAITING = 2


class Behind:
    """Runs jobs one after another. After one has failed, no later one runs.

    Outside its `with` block, it runs each at once. At the block's end all have run, even if it
    ends in an error, so a signal loses nothing that was handed over.
    """

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: deque[Future[None]] = deque()
        self.has_failed = False

    def __enter__(self) -> Self:
        self._thread, self.has_failed = ThreadPoolExecutor(1, "fl-lightning-writer"), False
        return self

    def __exit__(self, error: object, *_: object) -> None:
        thread, self._thread = self._thread, None
        if thread:
            thread.shutdown()
        if error is None:
            self.wait()
        self._jobs.clear()

    def submit(self, job: Callable[[], None]) -> None:
        """May raise the error of an earlier job."""
        if self._thread is None:
            return job()
        self.wait(but_for=MOST_WAITING - 1)
        return self._jobs.append(self._thread.submit(self._run, job))

    def wait(self, but_for: int = 0) -> None:
        """Until all jobs have run, but for the last few. Raises the error of one that failed."""
        while len(self._jobs) > but_for:
            self._jobs[0].result()
            self._jobs.popleft()

    def _run(self, job: Callable[[], None]) -> None:
        try:
            if not self.has_failed:
                job()
        except BaseException:
            self.has_failed = True
            raise
