import os
import tarfile
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pretend
import pytest

from fl_lightning.cli import import_engine

import_engine()

LAUNCHER_VARIABLES = ("SLURM_", "WANDB_", "MASTER_", "NODE_RANK", "LOCAL_WORLD_SIZE")


def pytest_addoption(parser):
    parser.addoption(
        "--pretend-gpus", type=int, metavar="N", help="Run the gpu tests alone, on N pretend GPUs."
    )


def pytest_configure(config):
    if count := config.option.pretend_gpus:
        pretend.switch_on(count)
    if not _only_gpu_tests(config):
        from hypothesis import settings

        settings.register_profile(
            "seeded", derandomize=True, max_examples=60, deadline=None, database=None
        )
        settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """The other tests import packages that a GPU node may lack."""
    if _only_gpu_tests(config) and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text(encoding="utf-8") or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        usual = item.get_closest_marker("first_cases")
        if usual and not item.get_closest_marker("thorough"):
            seen[item.function] += 1
            if seen[item.function] > usual.kwargs.get("count", 1):
                item.add_marker("thorough")


def pytest_runtest_setup(item):
    import torch  # After the engine, whose import is quicker.

    needed = max((mark.kwargs.get("count", 1) for mark in item.iter_markers("gpu")), default=0)
    if needed > torch.cuda.device_count():
        pytest.skip(f"needs {needed} CUDA device(s), or --pretend-gpus")
    if item.get_closest_marker("pretend") and not pretend.is_on():
        pytest.skip("needs --pretend-gpus")
    if not needed and pretend.is_on():
        pytest.skip("is not for pretend GPUs")


def _only_gpu_tests(config):
    return config.option.pretend_gpus or config.option.markexpr.split()[:1] == ["gpu"]


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keep the tests away from the user's caches, keys and cluster."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(LAUNCHER_VARIABLES):
                patch.delenv(name)
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_CONFIG_DIR", str(home / "wandb"))
        patch.setenv("WANDB_DATA_DIR", str(home / "wandb"))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        yield


@pytest.fixture(autouse=True)
def own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("FL_LIGHTNING_TEST_DATA")
    if not folder:
        pytest.skip("FL_LIGHTNING_TEST_DATA does not name the folder of reference data")
    return Path(folder)


@pytest.fixture(scope="session")
def knees(reference_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("knees")
    with tarfile.open(reference_data / "knee64.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "knee64"


@pytest.fixture
def served(tmp_path):
    """A folder, and the loopback address that serves it."""
    folder = tmp_path / "served"
    folder.mkdir()
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    )
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield folder, f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


@pytest.fixture
def without_figures(monkeypatch):
    """In this process, and in those of a sweep's runs."""
    import no_figures  # After the engine, whose import is quicker.

    no_figures.switch_off(monkeypatch.setattr)
    for module in ("pool", "estimate"):
        name = f"fl_lightning.study.{module}.start_process"
        monkeypatch.setattr(name, no_figures.start_process_without)
