"""Joins a running Ray cluster as a driver, and ships it the code that this process runs."""

import contextlib
import importlib.util
import os
import socket
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.errors import UsageError
from orchestrator.launch.embedded import SHOW_ACCELERATORS
from orchestrator.worker.processes import OUR_PACKAGES

if TYPE_CHECKING:
    from orchestrator.plan.model import Plan

SHIPPED_VARIABLE = "FLEETMARK_CODE_IS_SHIPPED"  # set in a job, whose runtime environment has the code already
# Ray starts a worker through bash. If that is the first shell of an SSH session, it reads ~/.bashrc, whose PYTHONPATH
# would take the place of the shipped code.
_NO_BASHRC = {"SHLVL": "2"}


class Cluster(NamedTuple):
    """What the driver needs to join one, before it has imported enough to read its request."""

    address: str
    runtime_env: dict[str, Any]
    forks_everywhere: bool  # every node will need a fork server at once


def runtime_environment(plan: "Plan") -> dict[str, Any]:
    """It ships our packages, and those of installed families. A family's file is in the plan."""
    installed = [p.family.module_name.partition(".")[0] for p in plan.families if p.family.source is None]
    paths = []
    for name in dict.fromkeys([*OUR_PACKAGES, *installed]):
        spec = importlib.util.find_spec(name)
        assert spec
        paths.append(str(Path(next(iter(spec.submodule_search_locations or ()), None) or spec.origin or "").absolute()))
    return {"py_modules": paths, "excludes": ["__pycache__"], "env_vars": SHOW_ACCELERATORS | _NO_BASHRC}


def join(cluster: Cluster) -> None:
    """Until this process ends. The cluster then ends the job's workers, and `ray.shutdown` would only take longer."""
    _require_listening(address := cluster.address)
    import ray

    from orchestrator.fleet.nodes import living_node_ids, start_fork_server

    runtime_env = None if SHIPPED_VARIABLE in os.environ else cluster.runtime_env
    try:
        # Ray puts the current folder first on its workers' path, where a user's tasks.py would hide our package.
        with tempfile.TemporaryDirectory() as empty, contextlib.chdir(empty):
            ray.init(address, log_to_driver=False, runtime_env=runtime_env)
    except Exception as error:  # a wrong token, a different version, no node on this machine: each has its own type
        raise UsageError(f"cannot join the Ray cluster at {address}: {' '.join(str(error).split())[:400]}") from None
    for node_id in living_node_ids() if cluster.forks_everywhere else ():
        start_fork_server(node_id)


def _require_listening(address: str) -> None:
    """Ray would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdigit() and int(port) < 2**16):
        raise UsageError(f"the address {address!r} is not of the form HOST:PORT")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=8).close()
    except OSError as error:
        raise UsageError(f"cannot reach the Ray cluster at {address}: {error.strerror or error}") from None
