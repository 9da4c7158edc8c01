"""Ray's nodes, and the first task on each. The driver has imported little else when it sends that."""

import functools
import os
from typing import Any

import ray

from orchestrator.worker.fork_server import start_own_server
from orchestrator.worker.processes import MARK_VARIABLE


def living_node_ids() -> set[str]:
    return {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def on_node(node_id: str | None) -> dict[str, Any]:
    """The label selector that pins work to it."""
    return {"ray.io/node-id": node_id}


@functools.cache
def start_fork_server(node_id: str) -> Any:
    """Has the node import torch. Ray gives a task that waits for this one the same worker, and so the same server."""
    env = {MARK_VARIABLE: os.environ.get(MARK_VARIABLE)}
    # The task has no arguments, since Ray imports Arrow at both ends before it passes any.
    task = ray.remote(num_cpus=0, max_retries=0, label_selector=on_node(node_id))
    return task(lambda: start_own_server(env)).remote()
