"""The workers' server imports this before all else, so that its exit hook is the last to run.

Taking Lightning's modules apart would take a while. The server holds the command's output open for
that long, and whatever reads it through a pipe would wait.
"""

import atexit
import os

_SERVER = os.getpid()


@atexit.register
def _leave() -> None:
    if os.getpid() == _SERVER:
        os._exit(0)
