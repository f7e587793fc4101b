"""The program that calls W&B's client for `WandBProcess`. It imports nothing else of ours."""

import io
import os
import pickle
import signal
import socket
import sys
from typing import Any

# W&B would otherwise record the host, the command line, the console and paths.
DISCREET = {
    "console": "off",
    "silent": True,
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "host": "",
    "program": "fl-lightning",
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class Calls:
    def __init__(self) -> None:
        import wandb  # Once signals are ignored, since it takes a second.

        self._wandb: Any = wandb
        self._run: Any = None

    def set_variables(self, variables: dict[str, str]) -> None:
        """For a process that was started before they were settled. Its scratch folder stays."""
        scratch = os.environ["TMPDIR"]
        os.environ.clear()
        os.environ.update(variables, TMPDIR=scratch)

    def settings(self) -> dict[str, Any]:
        """What W&B makes of its variables and settings files."""
        own = self._wandb.setup().settings
        names = ("mode", "entity", "project", "run_name", "init_timeout", "finish_timeout")
        return {name: getattr(own, name) for name in names}

    def has_key(self) -> bool:
        return self._wandb.login(prompt=False, verify=False)

    def open(self, arguments: dict[str, Any]) -> dict[str, Any]:
        own = self._wandb.Settings(**DISCREET, x_stats_pid=os.getppid(), finish_timeout_raises=True)
        run = self._run = self._wandb.init(**arguments, settings=own)
        run.define_metric("round")
        run.define_metric("*", step_metric="round")
        summary = dict(run.summary.items())
        rounds = {key: summary[key] for key in summary if key.rpartition("/")[2] == "round"}
        rows = summary.get("_step", -1) + 1
        return {"record": run.settings.sync_file, "rows": rows, "rounds": rounds}

    def add_stage(self, stage: str) -> None:
        self._run.define_metric(f"{stage}/*", step_metric=f"{stage}/round")

    def log(self, row: dict[str, Any]) -> None:
        self._run.log(row)

    def summarise(self, summary: dict[str, Any], plots: dict[str, bytes], round: int) -> None:
        from PIL import Image

        images = {key: self._wandb.Image(Image.open(io.BytesIO(png))) for key, png in plots.items()}
        self._run.log({"round": round} | images)
        self._run.summary.update(summary)

    def finish(self, failed: bool, preempted: bool) -> bool:
        """Whether W&B was done in time."""
        if preempted:
            self._run.mark_preempting()
        try:
            self._run.finish(exit_code=int(failed))
        except TimeoutError:
            return False
        finally:
            # Only this makes sure that the record and the log are on disk.
            self._wandb.teardown()
        return True


def serve(channel: io.BufferedRWPair) -> None:
    calls = Calls()
    while True:
        try:
            number, name, arguments = pickle.load(channel)
        except EOFError:
            return
        try:
            reply: tuple[Any, ...] = (number, getattr(calls, name)(*arguments), None)
        # W&B raises errors of many types, and not all of them can be pickled.
        except Exception as error:
            refused = isinstance(error, ValueError) or type(error).__name__ == "UsageError"
            reply = (number, None, (_one_line(error), refused))
        pickle.dump(reply, channel)
        channel.flush()


def _one_line(error: Exception) -> str:
    """Less the internals that pydantic appends."""
    text = str(error).partition("[type=")[0]
    return " ".join(text.split()) or type(error).__name__


if __name__ == "__main__":
    # SLURM signals every process of a job, and this one has yet to close the run.
    for ending in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(ending, signal.SIG_IGN)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.setblocking(True)
    try:
        serve(connection.makefile("rwb"))
    finally:
        # If the caller was killed, W&B's exit hook would report its run as a success.
        os._exit(0)
