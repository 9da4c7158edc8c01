"""A Ray of our own for one run on one machine. It contacts nothing outside, and leaves nothing behind."""

import atexit
import contextlib
import logging
import os
import site
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from orchestrator.errors import UsageError
from orchestrator.hardware import amd
from orchestrator.worker import processes
from orchestrator.worker.socket_folder import socket_folder

# Ray before 2.56 hides every accelerator from a task that reserves none, such as the one that takes the inventory.
SHOW_ACCELERATORS = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# NumPy would add this as it is imported, and a thread of Ray's that reads the environment just then crashes.
NUMPY_VARIABLES = {"OPENBLAS_MAIN_FREE": "1"}

_PRIVACY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray to loopback
    "RAY_AUTH_MODE": "token",  # the machine's other users can reach loopback too
    # Each of these could give the job a runtime environment, whose packages Ray would download.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": "{}",
    "RAY_RUNTIME_ENV_HOOK": None,
}
# On a TPU host, Ray asks Google's metadata service for each of these that is not set.
_TPU_VARIABLES = {"TPU_ACCELERATOR_TYPE": "none", "TPU_NAME": "local", "TPU_WORKER_ID": "0", "TPU_TOPOLOGY": "1x1"}
# These only save time. A version of Ray that does not know one ignores it.
_SPEED = {
    # Even with no dashboard, Ray starts its process and would wait over a second for it.
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "0",
    # Nobody reads Ray's metrics and events, and gathering them would disturb the benchmarks.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_gpu_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": str(24 * 3600 * 1000),
    # A node that looks for its object store too early would sleep for a second. The two make up its patience.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
    # What a worker would import for its first task, one after another.
    "RAY_preload_python_modules": "orchestrator.worker.inventory,pydantic,pyarrow",
}
# The programs of the dashboard, which is also what reports usage, the autoscaler, and the forwarder of logs.
_UNNEEDED = ("/ray/dashboard/dashboard.py", "/ray/autoscaler/_private/monitor.py", "/ray/_private/log_monitor.py")
_SETTINGS = {**_PRIVACY, **_SPEED, **SHOW_ACCELERATORS, **NUMPY_VARIABLES}


def import_ray() -> None:
    """Ahead of `embedded_ray`, and for no other: Ray reads some of its settings as it is imported."""
    with _environment(_SETTINGS | amd.variables_for_ray()):
        import ray  # noqa: F401


@contextlib.contextmanager
def embedded_ray(meanwhile: Callable[[], object] = lambda: None) -> Iterator[Mapping[str, str | None]]:
    """Yields the changes that give a benchmark process the user's own environment back.

    `meanwhile` is called on another thread, while this one waits for Ray's processes. This process can use no Ray
    afterwards.
    """
    with socket_folder() as home:
        # Without this file in its home, Ray asks the clouds' metadata services where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        changes = {
            "HOME": home,  # where Ray also keeps its token
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": processes.environment({})["PYTHONPATH"],
            "PYTHONSAFEPATH": "1",
            **_SETTINGS,
            **amd.variables_for_ray(),
            **{name: os.environ.get(name, value) for name, value in _TPU_VARIABLES.items()},
        }
        original = {name: os.environ.get(name) for name in changes if name != "PYTHONPATH"}
        others = set(psutil.Process().children(recursive=True))
        try:
            # Ray puts the current folder first on its workers' path, where a user's tasks.py would hide our package.
            with _environment(changes), contextlib.chdir(home), _naming_a_bad_path(home):
                _start(home, meanwhile, others)
            yield original
        finally:
            _stop(others)


@contextlib.contextmanager
def _naming_a_bad_path(home: str) -> Iterator[None]:
    if not home.isascii():
        raise UsageError(f"Ray cannot put its sockets in {Path(home).parent}: set RAY_TMPDIR to a path in ASCII")
    try:
        yield
    except OSError as error:
        if "AF_UNIX path length" not in str(error):  # Ray gives it no number
            raise
        raise UsageError(
            f"the path {Path(home).parent} is too long for Ray's sockets: set RAY_TMPDIR to one of at most 24 bytes"
        ) from error


def _start(home: str, meanwhile: Callable[[], object], others: set[psutil.Process]) -> None:
    # Ray takes a dashboard that it has not waited for to have failed, and would fill the run's log with that.
    logging.getLogger("ray._private.services").addFilter(lambda record: "dashboard" not in record.getMessage())
    has_started = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(meanwhile)
        pool.submit(_end_unneeded, others, has_started)
        try:
            _init(home)
        except Exception as error:
            if "timed out during startup" not in str(error):  # Ray gives it no type
                raise
            # A node gives its agents a fixed time to start, which a busy machine or a cold disk can miss.
            _stop(others)
            _init(home)
        finally:
            has_started.set()


def _end_unneeded(others: set[psutil.Process], has_started: threading.Event) -> None:
    """`ray.init` has no option to do without them, and each would take a core for a second to import Ray."""
    while not has_started.wait(0.05):
        for process in set(psutil.Process().children()) - others:
            with contextlib.suppress(psutil.NoSuchProcess):
                if any(word.endswith(_UNNEEDED) for word in process.cmdline()[:3]):
                    process.kill()


def _init(home: str) -> None:
    import ray

    ray.init(
        address="local",
        num_cpus=2,  # Ray starts a worker for each: one for tasks, and the mailbox. Benchmarks use every core.
        object_store_memory=2**27,
        include_dashboard=False,
        log_to_driver=False,
        _temp_dir=home,
    )


def _stop(others: set[psutil.Process]) -> None:
    """Kills Ray's processes, which have nothing to save. `ray.shutdown` would wait over a second for them."""
    import ray

    atexit.unregister(ray.shutdown)
    ours = set(psutil.Process().children(recursive=True)) - others
    for process in ours:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(ours.intersection(psutil.Process().children()), timeout=1)  # the others are not ours to reap


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    _set_variables(changes)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
