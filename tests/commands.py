"""`fl-lightning` as real processes, which are forked so that none has to import Lightning."""

import os
import signal
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from pathlib import Path

import no_figures
from support import free_port

from fl_lightning.__main__ import main
from fl_lightning.runtime.forking import server, start_process, warm_up

PATIENCE = 120
# PyTorch warns so on a host without a network.
NO_NAME_SERVER = "hostname of the client socket cannot be retrieved"


@dataclass
class Command:
    process: BaseProcess
    folder: Path

    @property
    def status(self):
        """Waits for the end."""
        self.process.join(PATIENCE)
        assert self.process.exitcode is not None, f"it has not ended: {self.errors}"
        return self.process.exitcode

    @property
    def output(self):
        return (self.folder / "1").read_text()

    @property
    def errors(self):
        return (self.folder / "2").read_text()

    @property
    def error(self):
        """The one line that it has ended with."""
        assert self.status in (1, 2), self.errors
        lines = [line for line in self.errors.splitlines() if NO_NAME_SERVER not in line]
        assert len(lines) == 1, self.errors
        (line,) = lines
        assert line.startswith("error: ")
        return line


@contextmanager
def running(arguments, *environments):
    """A command for each set of variables, all at once. None outlives the block."""
    warm_up()
    address = server()._forkserver_address
    with ExitStack() as stack:
        commands = []
        for variables in environments or [{}]:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            for stream in "12":
                (folder / stream).touch()
            process = start_process(_run, arguments, os.environ | variables, folder, address)
            stack.callback(process.join)
            stack.callback(process.kill)
            commands.append(Command(process, folder))
        yield commands


def succeed(arguments, *environments):
    """Returns what the first has printed."""
    with running(arguments, *environments) as commands:
        assert {one.status for one in commands} == {0}, [one.errors for one in commands]
        return commands[0].output


def by_hand(nodes=2, **variables):
    """The variables of each node, for a run with `--trainer.num_nodes`."""
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | variables
    return [address | {"NODE_RANK": str(n), "PRETEND_NODE": str(n)} for n in range(nodes)]


def by_srun(tasks=2, nodes=1, step=0, **variables):
    """The variables of each task."""
    each = tasks // nodes
    common = {"JOB_ID": 7, "STEP_ID": step, "STEP_NUM_TASKS": tasks, "STEP_NUM_NODES": nodes}
    own = ({"NTASKS": tasks, "PROCID": task, "LOCALID": task % each} for task in range(tasks))
    return [
        {f"SLURM_{name}": str(value) for name, value in (common | values).items()}
        | {"PRETEND_NODE": str(values["PROCID"] // each), "GLOO_SOCKET_IFNAME": "lo"}
        | variables
        for values in own
    ]


def _run(arguments, environment, folder, address):
    os.environ.clear()
    os.environ.update(environment)
    for stream in (1, 2):
        os.dup2(os.open(folder / str(stream), os.O_WRONLY | os.O_APPEND), stream)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGUSR1})
    # Its own workers come from the same server as it did.
    server()._forkserver_address = address
    server()._forkserver_alive_fd = forkserver._forkserver._forkserver_alive_fd
    server().ensure_running = lambda: None
    no_figures.switch_off()
    sys.argv = ["fl-lightning", *map(str, arguments)]
    main()
