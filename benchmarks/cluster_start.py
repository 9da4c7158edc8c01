"""The wall time of a run on a Ray cluster that is already up on this machine, beside the same run on the embedded Ray.

python benchmarks/cluster_start.py PRESET [PAIRS]

The cluster has one node, and keeps to loopback.
"""

import contextlib
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pandas as pd
import product

SETTLE_S = 3  # for the workers that a new node starts
CLUSTER = """
import sys, ray
print(ray.init("local", include_dashboard=False, object_store_memory=2**27).address_info["address"], flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def cluster() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray would ask the clouds' metadata services
        shared = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        env = os.environ | shared | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none", "HOME": home}
        env.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as head:
            if not (address := head.stdout.readline().strip()):
                sys.exit("the cluster did not start")
            time.sleep(SETTLE_S)
            with mock.patch.dict(os.environ, shared, RAY_ADDRESS=address):
                yield


def timed(where: str, preset: str) -> float:
    began = pd.Timestamp.now("UTC")
    rows, wall_s = product.run("--preset", preset)
    rates = rows.dropna(subset="wall_s").query("value.notna()")
    first_s, last_s = ((at - began).total_seconds() for at in rates.measured_at.iloc[[0, -1]])
    print(
        f"{preset} on {rates.accelerator.iloc[0]}, {where:8}: {wall_s:.1f} s, of which {first_s:.1f} before the first "
        f"rate and {wall_s - last_s:.1f} after the last; {rows.status.value_counts().to_dict()}"
    )
    return wall_s


def main(preset: str, pairs: int = 3) -> None:
    embedded_s, cluster_s = [], []
    with cluster():
        for _ in range(pairs):
            with mock.patch.dict(os.environ, RAY_ADDRESS="local"):
                embedded_s.append(timed("embedded", preset))
            cluster_s.append(timed("cluster", preset))
    print(
        f"medians: {statistics.median(cluster_s):.1f} s on the cluster, {statistics.median(embedded_s):.1f} s embedded"
    )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(sys.argv[1], *map(int, sys.argv[2:]))
