import gc
import importlib.util
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from orchestrator.store.database import Database
from tests.support import Cli

# Wherever libtpu is installed, JAX would start it, and it would ask Google's metadata service about the host.
os.environ |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "HF_HUB_OFFLINE": "1"}
# Threads that spin would take the cores of the other tests.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
# Without bytecode, each of the thousand processes that the tests start would compile our code again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A script's background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Importing and tracing make millions of objects that stay, and by default Python would search them again and again.
gc.set_threshold(100_000)

JEMALLOC = Path(importlib.util.find_spec("ray").origin).parent / "core" / "libjemalloc.so"
if os.environ.get("LD_PRELOAD") == str(JEMALLOC):
    del os.environ["LD_PRELOAD"]  # what the tests start keeps the system's allocator


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """DuckDB plans the tests' many small queries a tenth faster with the allocator that comes with Ray."""
    if JEMALLOC.exists():
        os.environ.setdefault("LD_PRELOAD", str(JEMALLOC))


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        # Each worker that gets some of these would load the frameworks' compilers and models anew.
        if item.path.parent.name in ("tasks", "fleet_kernels") and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("frameworks"))
    if not shutil.which("nvidia-smi"):
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
    # Once this process has opened the card, a command finds it in use. So the GPU tests of commands go first.
    items.sort(key=lambda item: not (item.get_closest_marker("gpu") and "cli" in item.fixturenames))


def pytest_collection_finish():
    gc.freeze()  # the harness collects garbage before each case, which takes long with every framework imported


@pytest.fixture(autouse=True, scope="session")
def duckdb_on_one_thread():
    """Handing a few rows to another thread costs more than the work. Commands keep the default."""
    Database().execute("set global threads = 1")


@pytest.fixture(autouse=True, scope="session")
def own_state_folder(tmp_path_factory):
    os.environ["STATE_DIRECTORY"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def cli(tmp_path, request):
    cli = Cli(tmp_path)
    if not request.node.get_closest_marker("gpu"):
        cli.lacks.append("dashboard")  # test_healthy_run.py has an embedded Ray with all of its parts
    return cli
