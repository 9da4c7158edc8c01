"""Kubernetes, through kubectl. A node is held by a taint, and reached by a pod made from a PodTemplate."""

import hashlib
import json
import os
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.operate.commands import Ended, ask, last_line, wait_for
from orchestrator.operate.scheduler import Node
from orchestrator.store.repairs import LIMITS_S

KEY, REASON, TEMPLATE = "fleetmark/failed", "fleetmark/reason", "fleetmark-repair"
_ACCELERATORS = ("nvidia.com/", "amd.com/gpu", "google.com/tpu")  # how their resources' names begin
_POLL_S = 2

Resource = dict[str, Any]  # as the API has it


@dataclass(frozen=True)
class Kubernetes:
    node_selector: str
    head_selector: str

    @classmethod
    def from_environment(cls) -> "Kubernetes":
        nodes = os.environ.get("FLEETMARK_NODE_SELECTOR", "nvidia.com/gpu.present=true")
        return cls(nodes, os.environ.get("FLEETMARK_HEAD_SELECTOR") or "ray.io/node-type=head")

    def nodes(self) -> list[Node]:
        jobs: dict[str, list[str]] = {}
        running = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
        for pod in filter(_is_job, _get("pods", "--all-namespaces", running)["items"]):
            name = f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
            jobs.setdefault(pod["spec"].get("nodeName", ""), []).append(name)
        listed = _get("nodes", f"--selector={self.node_selector}")["items"]
        return [_node(node, jobs.get(node["metadata"]["name"], ())) for node in listed]

    def drain(self, node: Node, reason: str) -> None:
        """The taint comes last both ways, so that the next call completes what was cut short."""
        ask("kubectl", "annotate", "--overwrite", "node", node.name, f"{REASON}={' '.join(reason.split())}")
        ask("kubectl", "label", "--overwrite", "node", node.name, f"{KEY}=true")
        ask("kubectl", "taint", "--overwrite", "node", node.name, f"{KEY}=true:NoSchedule")

    def resume(self, node: Node) -> None:
        _delete_pod(node)
        ask("kubectl", "annotate", "node", node.name, f"{REASON}-")
        ask("kubectl", "label", "node", node.name, f"{KEY}-")
        ask("kubectl", "taint", "node", node.name, f"{KEY}-")

    def reboot(self, node: Node) -> None:
        """A kubelet may start the pod once more after the boot."""
        is_same_boot = f'[ "$(cat /proc/sys/kernel/random/boot_id)" = {shlex.quote(node.boot)} ]'
        _start_pod(node, ["sh", "-c", f"{is_same_boot} && chroot /host systemctl reboot"], LIMITS_S["reboot"])

    def reset_gpus(self, node: Node, command: str, limit_s: float) -> Ended:
        return _run_pod(node, ["sh", "-c", command], limit_s)

    def run_on(self, node: Node, arguments: Sequence[str], limit_s: float) -> Ended:
        of_host = ["--root", "/host"] if arguments[0] == "check" else []
        return _run_pod(node, ["python", "-m", "orchestrator", *arguments, *of_host], limit_s)

    def run_beside(self, node: Node, partners: Sequence[Node], arguments: Sequence[str], limit_s: float) -> Ended:
        """On the Ray cluster that the nightly audit uses."""
        if not (heads := _get("pods", f"--selector={self.head_selector}")["items"]):
            raise UsageError(f"a test of links needs a Ray cluster, and no pod matches {self.head_selector}")
        hosts = ",".join(each.hostname or each.name for each in (node, *partners[:2]))
        run = ["python", "-m", "orchestrator", "run", f"--host={hosts}", f"--set=expect_hosts={hosts}", *arguments]
        return wait_for(["kubectl", "exec", heads[0]["metadata"]["name"], "--", *run], limit_s)


def _get(*what: str) -> Resource:
    return dict(json.loads(ask("kubectl", "get", *what, "--output=json")))


def _node(node: Resource, jobs: Sequence[str]) -> Node:
    spec, status = node.get("spec", {}), node.get("status", {})
    return Node(
        name=node["metadata"]["name"],
        hostname=node["metadata"].get("labels", {}).get("kubernetes.io/hostname", ""),
        is_ours=any(taint["key"] == KEY for taint in spec.get("taints", ())),
        is_theirs=bool(spec.get("unschedulable")),
        is_up=all(each["status"] == "True" for each in status.get("conditions", ()) if each["type"] == "Ready"),
        jobs=tuple(jobs),
        boot=status.get("nodeInfo", {}).get("bootID", ""),
    )


def _is_job(pod: Resource) -> bool:
    """A pod whose work a reboot or a test would harm. One of a Deployment that holds no accelerator starts anew."""
    owners = {owner["kind"] for owner in pod["metadata"].get("ownerReferences", ())}
    if owners & {"DaemonSet", "Node"} or any(each.get("key") == KEY for each in pod["spec"].get("tolerations", ())):
        return False
    limits = [name for each in pod["spec"]["containers"] for name in each.get("resources", {}).get("limits", ())]
    holds_device = any(name.startswith(_ACCELERATORS) for name in limits) or bool(pod["spec"].get("resourceClaims"))
    return holds_device or "ReplicaSet" not in owners


def _pod_name(node: Node) -> str:
    """A node has one at a time. Its own name may be as long as a pod's may be."""
    return f"{TEMPLATE}-{hashlib.sha256(node.name.encode()).hexdigest()[:12]}"


def _delete_pod(node: Node) -> None:
    ask("kubectl", "delete", "pod", _pod_name(node), "--ignore-not-found", "--timeout=50s")


def _start_pod(node: Node, command: Sequence[str], limit_s: float) -> None:
    template = _get("podtemplate", TEMPLATE)["template"]
    spec = template["spec"] | {"nodeName": node.name, "restartPolicy": "Never", "activeDeadlineSeconds": int(limit_s)}
    spec["tolerations"] = [*spec.get("tolerations", ()), {"key": KEY, "operator": "Exists"}]
    spec["containers"][0]["command"] = [word.replace("$(", "$$(") for word in command]  # or the kubelet expands it
    metadata = template.get("metadata", {}) | {"name": _pod_name(node)}
    _delete_pod(node)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    ask("kubectl", "create", "--filename=-", given=json.dumps(pod))


def _run_pod(node: Node, command: Sequence[str], limit_s: float) -> Ended:
    _start_pod(node, command, max(limit_s, 1))
    deadline = time.monotonic() + limit_s
    while (status := _get("pod", _pod_name(node))["status"])["phase"] not in ("Succeeded", "Failed"):
        if time.monotonic() > deadline:
            _delete_pod(node)
            return Ended(None, f"its pod was still {status['phase']} after {limit_s / 60:.0f} minutes")
        time.sleep(_POLL_S)
    _delete_pod(node)
    ending = status["containerStatuses"][0]["state"].get("terminated", {}) if "containerStatuses" in status else {}
    return Ended(ending.get("exitCode"), last_line(ending.get("message") or status.get("message", "")))
