"""Finds the Rays that run on this machine."""

import os
from pathlib import Path

import psutil

from orchestrator.worker.socket_folder import FOLDER_PREFIX


def running_rays() -> tuple[list[str], dict[str, Path]]:
    """The addresses of running Rays, and by its address the cluster file of each that `ray up` started.

    Ray's own note of its address outlives it, so we look at the processes.
    """
    addresses, launched_from = set(), {}
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or [""]
        flags = dict(word.split("=", 1) for word in words if word.startswith("--") and "=" in word)
        is_embedded = Path(flags.get("--temp_dir", "")).name.startswith(FOLDER_PREFIX)  # in another run of ours
        if words[0].endswith("/raylet") and "--gcs-address" in flags and not is_embedded:
            addresses.add(flags["--gcs-address"])
        if "--autoscaling-config" in flags and "--gcs-address" in flags:
            path = Path(flags["--autoscaling-config"]).expanduser()
            if os.access(path, os.R_OK):  # it may be in a container
                launched_from[flags["--gcs-address"]] = path
    return sorted(addresses), launched_from
