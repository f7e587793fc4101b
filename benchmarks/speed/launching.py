"""Starting a contender where only loopback exists, and measuring it from outside."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from work import RESULT

HERE = Path(__file__).parent
PEERS = ("flwr[simulation]==1.42.0", "pfl==0.6.0")
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
    "GLOO_SOCKET_IFNAME": "lo",
}
SIOCSIFFLAGS, IFF_UP_LOOPBACK_RUNNING = 0x8914, 0x49
SAMPLE_SECONDS = 1


def install_peers(home: Path) -> None:
    """Their packages come first there. PyTorch is this environment's, so all use one build."""
    if (home / "installed").exists():
        return
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "project.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([home / "bin/pip", "install", "--quiet", *PEERS], check=True)
    (home / "installed").touch()


def leave_the_network() -> None:
    """Runs this program again in a network namespace of its own, unless it is in one."""
    if not os.environ.get("FL_LIGHTNING_ISOLATED"):
        as_root = ["--map-root-user"] * (os.geteuid() != 0)
        command = ["unshare", "--net", *as_root, sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {"FL_LIGHTNING_ISOLATED": "1"})
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP_LOOPBACK_RUNNING))


def measure(command: list[Any], variables: dict[str, str]) -> dict[str, Any]:
    environment = os.environ | QUIET | {"PYTHONPATH": str(HERE)} | variables
    began, peak, seen = time.time(), 0, set()
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen([*map(str, command)], env=environment, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with suppress(psutil.Error):
                    seen |= {process, *process.children(recursive=True)}
                peak = max(peak, sum(map(_proportional_bytes, seen)))
                with suppress(psutil.TimeoutExpired):
                    process.wait(SAMPLE_SECONDS)
        finally:
            for member in seen:
                with suppress(psutil.Error):
                    member.kill()
        log.seek(0)
        output = log.read()
    if RESULT not in output:
        sys.exit(f"{command} failed:\n{output[-3000:]}")
    result = json.loads(output.partition(RESULT)[2].splitlines()[0])
    first, *_ = ends = result.pop("round_ends")
    return result | {"first": first - began, "round": ends[-1] - ends[-2], "memory": peak}


def _proportional_bytes(process: psutil.Process) -> int:
    """Pages that processes share count once in their sum."""
    with suppress(psutil.Error, OSError, StopIteration):
        if process.is_running():
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return 0
