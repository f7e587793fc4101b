"""Checks fl-lightning on this machine's GPUs, within a time limit, and writes one results file.

    make gpu-check

It runs the checkout as it stands, installs nothing and needs no network. See docs/guides/gpus.md.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from steps import Step, run_part, stop

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
SPEED = ROOT / "benchmarks/speed"
# The parts of a stage run side by side, so those that are timed have one each.
STAGES = (("tests", "bits"), ("protocol",), ("speed",), ("full-size",), ("compile",))
PARTS = [part for parts in STAGES for part in parts]
# A stage must end by this share of the time. What it leaves goes to the next. The tests are no
# smaller in a rehearsal.
SHARES, SHARES_IF_SMALL = (0.2, 0.25, 0.5, 0.75, 1.0), (0.45, 0.5, 0.7, 0.8, 1.0)
SECONDS_TO_WIND_UP = 20
FULL_SIZE = (632, 512)
WORKERS_PER_GPU = (1, 2, 4)
QUIET = {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
# The check starts its own workers, whatever job it is in.
LAUNCHERS = ("SLURM_STEP_ID", "LOCAL_WORLD_SIZE")


def gather_packages(folder: Path, wheels: Path) -> None:
    """The checkout in the layout of an installed package, and the wheels beside it."""
    package = folder / "fl_lightning"
    package.mkdir(parents=True)
    parts = [ROOT / name for name in ("callbacks", "configs", "slurm")]
    for part in [*parts, *(ROOT / "fl_lightning").glob("[!.]*")]:
        if part.name != "__pycache__" and not (package / part.name).exists():
            (package / part.name).symlink_to(part)
    for wheel in sorted(wheels.glob("*.whl")):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder)


def prepare_environment(scratch: Path, given: argparse.Namespace) -> None:
    gather_packages(scratch / "packages", given.wheels)
    paths = [scratch / "packages", ROOT / "tests", HERE, SPEED, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    sys.path.insert(0, str(scratch / "packages"))
    os.environ.update(QUIET, XDG_CACHE_HOME=str(scratch / "cache"))
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(scratch / "compiled")
    for name in LAUNCHERS:
        os.environ.pop(name, None)
    if given.pretend_gpus:
        os.environ["PRETEND_GPUS"] = str(given.pretend_gpus)
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.chdir(scratch)


class Plan:
    """The steps of each part."""

    def __init__(self, given: argparse.Namespace) -> None:
        self.given = given
        self.runner = ["-m", "pretend"] * bool(given.pretend_gpus)
        self.small = ["--small"] * given.small
        self.about: dict[str, Any] = {}

    def script(self, name: str, file: Path, *arguments: object) -> Step:
        return Step(name, [sys.executable, *self.runner, file, *arguments])

    def machine(self) -> list[Step]:
        return [self.script("machine", HERE / "machine.py")]

    def tests(self) -> list[Step]:
        command = [sys.executable, "-m", "pytest", ROOT / "tests", "-m", "gpu", "-v", "--tb=short"]
        command += ["-p", "no:cacheprovider", "--basetemp=tests"]
        if self.given.pretend_gpus:
            command += [f"--pretend-gpus={self.given.pretend_gpus}"]
        if find_spec("xdist"):
            # Each runs up to three workers, and each of those has a CUDA context.
            fitting = min(self.about["cores"] // 2, int(self.about["gpu_memory_gb"] // 5), 8)
            command += ["-n", max(2, fitting), "--dist=worksteal"]
        return [Step("pytest", command)]

    def bits(self) -> list[Step]:
        return [self.script("bits", HERE / "bits.py", *self.small)]

    def protocol(self) -> list[Step]:
        return [self.script("protocol", HERE / "protocol.py", *self.small)]

    def speed(self) -> list[Step]:
        workers = [each * len(self.about["gpus"]) for each in WORKERS_PER_GPU]
        return [
            step
            for work in ("thesis", "paper")
            for step in (self._ours(work, "speed", "--grid", *workers), *self._peers(work, "speed"))
        ]

    def full_size(self) -> list[Step]:
        size = (20, 16) if self.given.small else FULL_SIZE
        return [self._ours("paper", "full", "--size", *size), *self._peers("paper", "full")]

    def compile(self) -> list[Step]:
        bits = self.script("bits", HERE / "bits.py", "--compile", *self.small)
        flags = ["--compile", "--grid", len(self.about["gpus"])]
        return [bits, *(self._ours(work, "speed", *flags) for work in ("thesis", "paper"))]

    def _work(self, work: str, folder: str) -> list[Any]:
        sizes = ["--clients=2", "--images=2"] * self.given.small
        return [Path.cwd() / folder, work, "--device=cuda", *sizes]

    def _ours(self, work: str, folder: str, *flags: object) -> Step:
        """This also writes the images and weights that the peers read."""
        grid = [*self.small, *flags, "--", *self._work(work, folder)]
        return self.script(f"{work}, fl-lightning", HERE / "grid.py", *grid)

    def _peers(self, work: str, folder: str) -> list[Step]:
        common, gpus = self._work(work, folder), len(self.about["gpus"])
        threads = f"--threads={min(self.about['cores'], 8)}"
        loop = self.script(f"{work}, loop", SPEED / "with_loop.py", *common, threads)
        # pfl gives each process a GPU of its own.
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={gpus}"]
        torchrun += ["--master-addr=127.0.0.1"]
        pfl = [sys.executable, *torchrun * (gpus > 1), *self.runner, SPEED / "with_pfl.py", *common]
        return [loop, *[Step(f"{work}, pfl", pfl)] * self.about["pfl"]]


def check(given: argparse.Namespace) -> bool:
    started, plan = time.monotonic(), Plan(given)
    allowed = 60 * given.minutes - SECONDS_TO_WIND_UP
    report: dict[str, Any] = {"pretend": bool(given.pretend_gpus), "small": given.small}

    def run(part: str, share: float) -> dict[str, Any]:
        return run_part(getattr(plan, part.replace("-", "_"))(), started + share * allowed)

    def record(part: str, outcome: dict[str, Any]) -> None:
        report[part] = outcome
        report["seconds"] = round(time.monotonic() - started)
        given.results.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
        print(f"{part}: {outcome['status']}, in {outcome['seconds']} s", flush=True)
        for line in (*map(_in_a_line, outcome["rows"]), *outcome["problems"]):
            print(f"  {line}", flush=True)

    record("machine", machine := run("machine", 1))
    if machine["status"] != "passed":
        return False
    plan.about = machine["rows"][0]
    for parts, share in zip(STAGES, SHARES_IF_SMALL if given.small else SHARES, strict=True):
        chosen = [part for part in parts if part in given.only]
        with ThreadPoolExecutor() as pool:
            outcomes = pool.map(run, chosen, [share if given.only == PARTS else 1] * len(chosen))
            try:
                for part, outcome in zip(chosen, outcomes, strict=True):
                    record(part, outcome)
            except BaseException:
                stop.set()
                raise
    return all(report[part]["status"] == "passed" for part in given.only)


def _in_a_line(row: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in row.items())


def options() -> argparse.Namespace:
    def absolute(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--results", type=absolute, default="gpu-check.json")
    parser.add_argument("--wheels", type=absolute, default=ROOT / "wheels")
    parser.add_argument("--minutes", type=float, default=20, help="The limit for all of it.")
    parser.add_argument("--only", nargs="+", choices=["machine", *PARTS], default=PARTS)
    parser.add_argument("--small", action="store_true", help="Tiny work, for a rehearsal.")
    parser.add_argument("--pretend-gpus", type=int, metavar="N", help="Rehearse on a CPU.")
    given = parser.parse_args()
    if not 60 * given.minutes > SECONDS_TO_WIND_UP:
        parser.error(f"--minutes must leave more than {SECONDS_TO_WIND_UP} seconds")
    if given.wheels != ROOT / "wheels" and not any(given.wheels.glob("*.whl")):
        parser.error(f"there are no wheels in {given.wheels}")
    if broken := [one for one in given.wheels.glob("*.whl") if not zipfile.is_zipfile(one)]:
        parser.error(f"{broken[0]} is damaged: run `make gpu-wheels` again")
    try:
        given.results.parent.mkdir(parents=True, exist_ok=True)
        given.results.open("a").close()
    except OSError as error:
        parser.error(f"cannot write {given.results}: {error.strerror}")
    return given


if __name__ == "__main__":
    chosen = options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        prepare_environment(Path(name), chosen)
        passed = check(chosen)
    print(f"{'Passed' if passed else 'Not passed'}. The results are in {chosen.results}")
    sys.exit(not passed)
