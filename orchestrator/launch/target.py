"""Decides which cluster a command is meant for."""

import ipaddress
import os
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.fleet.request import ExpectedHosts
from orchestrator.launch.cluster_file import ClusterFile, read_cluster_file
from orchestrator.launch.running import running_rays

DEFAULT_CLUSTER_FILE = Path("cluster.yaml")


@dataclass(frozen=True)
class Target:
    """With neither an address nor a cluster file, an embedded Ray."""

    announcement: str
    address: str | None = None  # of a Ray that this machine is a node of
    through_head_of: ClusterFile | None = None
    expected: ExpectedHosts = ExpectedHosts()  # noqa: RUF009 (frozen)
    options: tuple[str, ...] = ()  # of the command line, that led here


def find_target(address: str | None, cluster_path: Path | None) -> Target:
    given = {"--address": address, "--cluster": cluster_path}
    options = tuple(word for flag, value in given.items() if value for word in (flag, str(value)))
    return replace(_choose(address or os.environ.get("RAY_ADDRESS"), cluster_path), options=options)


def _choose(address: str | None, cluster_path: Path | None) -> Target:
    cluster = read_cluster_file(cluster_path) if cluster_path else None
    if address == "local":
        return Target("Starting an embedded Ray to audit this machine")
    if address and "://" in address:
        raise UsageError(f"{address} is not of the form HOST:PORT: run on a node of that cluster, or use --cluster")

    running, launched_from = running_rays()
    if cluster and not address:
        head = cluster.provider.head_ip
        running = [each for each in running if head and (each.startswith(f"{head}:") or _is_loopback(head))]
        if len(running) != 1:
            return _through_head(cluster)
    if address in (None, "", "auto"):
        if len(running) > 1:
            raise UsageError(f"several Rays run on this machine ({', '.join(running)}): choose one with --address")
        if address and not running:
            raise UsageError("the address is `auto`, but no Ray runs on this machine")
        address = running[0] if running else None
    if address:
        described = cluster or (read_cluster_file(launched_from[address]) if address in launched_from else None)
        where = "the Ray that runs on this machine, at" if address in running else "the Ray cluster at"
        return Target(
            f"Using {where} {address}", address, expected=described.expected() if described else ExpectedHosts()
        )

    if not DEFAULT_CLUSTER_FILE.exists():
        return Target("No cluster found: starting an embedded Ray to audit this machine")
    if (cluster := read_cluster_file(DEFAULT_CLUSTER_FILE)).was_brought_up():
        return _through_head(cluster)
    return Target(f"{cluster.path} has not been brought up from here: starting an embedded Ray to audit this machine")


def _through_head(cluster: ClusterFile) -> Target:
    announcement = f"Using the cluster {cluster.cluster_name!r} of {cluster.path}, through its head"
    return Target(announcement, through_head_of=cluster, expected=cluster.expected())


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
