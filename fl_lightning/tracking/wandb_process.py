"""W&B's client, in a process of its own.

In ours it would set variables, replace `sys.exit` and `sys.excepthook`, keep its first settings for
good, and share a helper process with the user's own runs. Nor could a call be given up on.
"""

import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from fl_lightning.errors import RunError

CLIENT = Path(__file__).with_name("wandb_client.py")
CALL_SECONDS = 120
ERROR_REPORTING = "WANDB_ERROR_REPORTING"
# `wandb.login` and `wandb.setup` keep these in memory alone.
OF_THE_SESSION = ("mode", "base_url", "api_key", "identity_token_file", "entity", "project")
# Under these, W&B ignores the id that it is given, and takes the one that its agent chose.
OF_AN_AGENT = ("WANDB_SWEEP_", "WANDB_LAUNCH")

_early: dict[str, "WandBProcess"] = {}


class SettingError(RunError):
    """W&B objects to a value."""


class WandBProcess:
    """Its calls are the methods of `wandb_client.Calls`."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._calls = 0
        with theirs, ExitStack() as stack:
            stack.enter_context(self._socket)
            self._replies = stack.enter_context(self._socket.makefile("rb"))
            stack.enter_context(running([CLIENT, str(theirs.fileno())], variables, theirs.fileno()))
            self.close = stack.pop_all().close

    def call(self, name: str, *arguments: Any, seconds: float = CALL_SECONDS) -> Any:
        self._calls += 1
        self._socket.settimeout(seconds)
        try:
            self._socket.sendall(pickle.dumps((self._calls, name, arguments)))
            number = None
            # An interrupted call leaves its reply behind.
            while number != self._calls:
                number, result, error = pickle.load(self._replies)
        except TimeoutError:
            raise TimeoutError(f"no answer in {seconds:g} seconds") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            raise RunError("its process ended") from None
        if error:
            message, refused = error
            raise (SettingError if refused else RunError)(message)
        return result


@contextmanager
def started_early(is_wanted: bool) -> Iterator[None]:
    """Let W&B's slow import run beside whatever comes before `client_for`."""
    if is_wanted and not _early and os.environ.get("WANDB_MODE") != "disabled":
        # If it cannot start, the run will find that out again, and say so.
        with suppress(OSError):
            _early[_circumstances()] = WandBProcess(environment())
    try:
        yield
    finally:
        drop_early()


def client_for(variables: Mapping[str, str]) -> WandBProcess:
    """The one that was started early, if that is as good as a new one."""
    early = _early.pop(_circumstances(), None)
    drop_early()
    if early is None:
        return WandBProcess(variables)
    with ExitStack() as on_failure:
        on_failure.callback(early.close)
        early.call("set_variables", dict(variables))
        on_failure.pop_all()
    return early


def drop_early() -> None:
    while _early:
        _early.popitem()[1].close()


def _circumstances() -> str:
    """What W&B may have read as it was imported. The user's code may change it since."""
    own = [item for item in environment().items() if item[0].startswith("WANDB_")]
    return repr((Path.cwd(), sorted(own)))


def environment() -> dict[str, str]:
    """Ours, as W&B is to see it."""
    session = _session()
    dropped = (
        "WANDB_SERVICE",
        *(OF_AN_AGENT if session and session.most_recent_active_run else ()),
    )
    variables = {ERROR_REPORTING: "false"} | {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(dropped) and (value or not name.startswith("WANDB_"))
    }
    if settings := session and session.settings_if_loaded:
        for name in settings.model_fields_set.intersection(OF_THE_SESSION):
            # A session never overrules a later wish to upload nothing.
            if (value := getattr(settings, name)) and (name, value) != ("mode", "online"):
                variables[f"WANDB_{name.upper()}"] = value
    return variables


@contextmanager
def running(
    arguments: list[Any], variables: Mapping[str, str], *inherited: int
) -> Iterator[subprocess.Popen]:
    """A Python program that uses W&B. Neither it, W&B's helper nor their scratch files remain."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        process = subprocess.Popen(
            [sys.executable, "-P", *arguments],
            env={**variables, "TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=inherited,
            # Out of reach of Ctrl-C, and without a terminal at which to ask for a key.
            start_new_session=True,
        )
        try:
            yield process
        finally:
            if process.poll() is None:
                # The helper first: once orphaned, it marks whatever it was sending as uploaded.
                for helper in psutil.Process(process.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        helper.kill()
                process.kill()
                process.wait()


def _session() -> Any:
    """The caller's own, if there is one. W&B's public ways to get it would start one."""
    return getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
