"""Writing files on a thread of their own, while training goes on."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

Job = Callable[[], None]

# Each holds a copy of what it is to write.
MOST_WAITING = 2


class Behind:
    """Runs jobs one after another. After one has failed, no later one runs.

    Outside its `with` block, it runs each at once. At the block's end all have run, even if it
    ends in an error, so a signal loses nothing that was handed over.
    """

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._jobs: deque[tuple[Future[None], Job]] = deque()
        self._failure: BaseException | None = None

    def __enter__(self) -> Self:
        self._thread, self._failure = ThreadPoolExecutor(1, "fl-lightning-writer"), None
        return self

    def __exit__(self, error: object, *_: object) -> None:
        thread, self._thread = self._thread, None
        if thread:
            thread.shutdown()
        try:
            if error is None or self._failure is None:
                self.wait()
        finally:
            self._jobs.clear()

    def submit(self, job: Job, then: Job = lambda: None) -> None:
        """May raise the error of an earlier job.

        Args:
            then: Runs on the caller's thread, in the first call that finds the job done.
        """
        if self._thread is None:
            job()
            then()
        else:
            self.wait(but_for=MOST_WAITING - 1)
            self._jobs.append((self._thread.submit(self._run, job), then))

    def collect(self) -> None:
        """As `wait`, for the jobs that are done."""
        self.wait(but_for=len(self._jobs))

    def wait(self, but_for: int = 0) -> None:
        """Until all jobs have run, but for the last few. Raises the error of one that failed."""
        while len(self._jobs) > but_for or (self._jobs and self._jobs[0][0].done()):
            self._jobs[0][0].result()
            self._jobs.popleft()[1]()

    def _run(self, job: Job) -> None:
        if self._failure:
            raise self._failure
        try:
            job()
        except BaseException as error:
            self._failure = error
            raise
