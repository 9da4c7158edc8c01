"""A Ray of our own for one run on one machine. It contacts nothing outside, and leaves nothing behind."""

import contextlib
import os
import site
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from orchestrator.errors import UsageError
from orchestrator.launch.socket_folder import socket_folder
from orchestrator.worker import processes

# A node would wait two seconds for its agents to start and name their ports. They serve the dashboard and runtime
# environments, and we use neither. It ends when they do, so a shell waits in the place of each. Their port is one on
# loopback where nothing listens, and which only root could take.
_IDLE = 'sh -c "while kill -0 $PPID; do sleep 1; done"'
_PORTS = ("--metrics-agent-port", "--metrics_export_port", "--runtime_env_agent_port", "--dashboard_agent_listen_port")
_WITHOUT_AGENTS = {"--dashboard_agent_command": _IDLE, "--runtime_env_agent_command": _IDLE} | dict.fromkeys(
    _PORTS, "1"
)
_TWO_WORKERS = {"--num_prestart_python_workers": "2", "--maximum_startup_concurrency": "2"}  # for tasks and mailbox
_TPU_VARIABLES = {"TPU_ACCELERATOR_TYPE": "none", "TPU_NAME": "local", "TPU_WORKER_ID": "0", "TPU_TOPOLOGY": "1x1"}
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "none",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this keeps Ray to loopback
    # There will be no agent to take metrics and events, or to set up an environment.
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_open_telemetry": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_JOB_CONFIG_JSON_ENV_VAR": "{}",
    # A node that looks for its object store too early would sleep for a second. The two make up its patience.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
    # NumPy would add this as it is imported, and a thread of Ray's that reads the environment just then crashes.
    "OPENBLAS_MAIN_FREE": "1",
    # What a worker would import for its first task, one after another.
    "RAY_preload_python_modules": "orchestrator.worker.inventory,ray._common.pydantic_compat,pyarrow",
}


def import_ray() -> None:
    """Ahead of `embedded_ray`, and for no other: Ray reads some of its settings as it is imported."""
    with _environment(_SETTINGS):
        import ray  # noqa: F401


@contextlib.contextmanager
def embedded_ray(meanwhile: Callable[[], object] = lambda: None) -> Iterator[Mapping[str, str | None]]:
    """Yields the changes that give a benchmark process the user's own environment back.

    `meanwhile` is called on another thread, while this one waits for Ray's processes.
    """
    with socket_folder() as home:
        changes = {
            "HOME": home,  # where Ray keeps its token
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": processes.environment({})["PYTHONPATH"],
            "PYTHONSAFEPATH": "1",
            **_SETTINGS,
            # On a TPU host, Ray asks Google's metadata service for each of these that is not set.
            **{name: os.environ.get(name, value) for name, value in _TPU_VARIABLES.items()},
        }
        original = {name: os.environ.get(name) for name in changes if name != "PYTHONPATH"}
        others = set(psutil.Process().children(recursive=True))
        try:
            # Ray puts the current folder first on its workers' path, where a user's tasks.py would hide our package.
            with _environment(changes), contextlib.chdir(home), _naming_a_bad_path(home):
                _start(home, meanwhile)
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


def _start(home: str, meanwhile: Callable[[], object]) -> None:
    import ray
    from ray._private import node, services, utils

    # Even with no dashboard, Ray starts its process and waits two seconds for it, only to gather usage statistics.
    # That process is also the one that asks the clouds' metadata services where it runs. The autoscaler and the
    # forwarder of logs would have nothing to do, and each takes a second of CPU time to start.
    unwanted = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), mock.DEFAULT)
    if gone := [name for name in unwanted if not hasattr(node.Node, name)]:
        raise UsageError(
            f"Ray {ray.__version__} has no Node.{gone[0]}, so an embedded Ray might contact the outside: "
            "install the version of Ray that Fleetmark requires, or give --address"
        )
    start_process = services.start_ray_process

    def start_without_agents(command: list[str], *arguments: Any, **options: Any) -> Any:
        if Path(command[0]).name != "raylet":
            return start_process(command, *arguments, **options)
        flags = _WITHOUT_AGENTS | _TWO_WORKERS
        # Of a flag's two values, the later counts.
        started = start_process([*command, *map("=".join, flags.items())], *arguments, **options)
        deadline = time.monotonic() + 1  # for which Ray would sleep if it looked for the node too early
        while not any(Path(home).glob("*/sockets/raylet")) and time.monotonic() < deadline:
            time.sleep(0.01)
        return started

    with (
        mock.patch.multiple(node.Node, **unwanted),
        mock.patch.object(services, "start_ray_process", start_without_agents),
        # To choose a flag for an agent, Ray would import a web server.
        mock.patch.object(utils, "get_dashboard_dependency_error", return_value=None, create=True),
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(meanwhile)
        ray.init(
            address="local",
            num_cpus=1,  # the benchmarks' own processes use every core
            object_store_memory=2**27,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=home,
            _skip_env_hook=True,
        )


def _stop(others: set[psutil.Process]) -> None:
    import ray
    from ray._private import node

    ours = set(psutil.Process().children(recursive=True)) - others
    with mock.patch.object(node.Node, "kill_all_processes"):  # which would give each a second to end in good order
        ray.shutdown()
    for process in ours:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(ours.intersection(psutil.Process().children()), timeout=1)  # the others are not ours to reap


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            if name in before:
                os.environ[name] = before[name]
            else:
                del os.environ[name]
