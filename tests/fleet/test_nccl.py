"""Real NCCL through `run`, with several ranks on one card."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ANY_SPEED, FAKES, PROJECT

pytestmark = pytest.mark.gpu

FAULTY = PROJECT / "tests" / "families" / "faulty_rank.py"
SLOWED = PROJECT / "benchmarks" / "slowed_training.py"
NO_PEAK = "--set=audit.suspect_above_peak=99"  # a copy within one card is faster than any link
CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for number, aliases in enumerate(sys.argv[1:]):
    os.environ["CARD_ALIASES"] = aliases
    cluster.add_node(num_cpus=1, num_gpus=aliases.count(",") + 1, object_store_memory=2**27, include_dashboard=False)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def run(cli):
    """Starts a Ray node on loopback for each list of the card's aliases, and gives the run's rows."""
    (cli.folder / "ray_bootstrap_config.yaml").write_text("{}")  # or a head would ask the clouds' metadata services
    cli.env |= {"HOME": str(cli.folder), "RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none"}
    cli.env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "NCCL_SOCKET_IFNAME": "lo"}
    cli.env.pop("CUDA_VISIBLE_DEVICES", None)
    path = os.pathsep.join([str(FAKES / "one_card"), str(PROJECT), cli.env.get("PYTHONPATH", "")])

    def run(nodes, family, *settings, status=0, **env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        env = cli.env | env | {"PYTHONPATH": path}
        with subprocess.Popen([sys.executable, "-c", CLUSTER, *nodes], env=env, **pipes) as cluster:
            address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]
            name = getattr(family, "stem", family)
            options = [
                f"--set={name}.{setting}" for setting in (*(() if family == SLOWED else ["buffer_mib=16"]), *settings)
            ]
            print(
                cli(
                    "run", "--address", address, "--family", family, *options, *ANY_SPEED, NO_PEAK, status=status
                ).stdout
            )
            assert not [command for command in cli.living_processes() if "benchmark_process" in " ".join(command)]
        rows = cli.rows().query("status != 'skipped'")
        return rows.assign(details=rows.details.fillna("{}").map(json.loads))

    return run


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_collective_and_the_copies_run_and_the_transport_is_recorded(run, ranks):
    rows = run([",".join("abcd"[:ranks])], "collectives")
    collectives, copies = rows[rows.subject == "host"], rows[rows.subject == "link"]
    assert set(rows.status) == {"ok"} and (len(collectives), len(copies)) == (5 * ranks, ranks * (ranks - 1))
    assert {(d["transport"], *d["ports"], d["ranks"]) for d in collectives.details} == {("Socket", "lo", ranks)}
    assert next(d for d in collectives.details if d["rank"] == 0)["algorithm"] in ("RING", "TREE")


def test_rails_pairs_and_the_fleet_run_between_nodes(run):
    rows = run(["a", "b", "c", "d"], "collectives")
    assert set(rows.status) == {"ok"} and rows.case_name.nunique() == 4
    rails = rows.dropna(subset="port")
    assert {d.get("algorithm") for d in rails.details if d["rank"] == 0} == {"RING"} and set(rails.port) == {"lo"}


@pytest.mark.parametrize("ranks", [2, 4])
def test_ddp_and_fsdp_train_and_a_rank_that_is_slowed_down_is_named(run, ranks):
    rows = run(
        [",".join("abcd"[:ranks])], SLOWED, "modes=[]", "parallel=ddp,fsdp", "shapes=4x512", "steps=3", "warmup_steps=1"
    )
    assert set(rows.status) == {"ok"} and rows.efficiency.notna().sum() == 2 * ranks
    slowed = rows[(rows.implementation == "fsdp") & (rows.cause == "slow-rank")]
    assert {details["rank"] for details in slowed.details} == {1}


def test_two_hosts_train_together(run):
    rows = run(["a", "b"], SLOWED, "modes=[]", "parallel=fsdp", "shapes=4x512", "steps=3", "warmup_steps=1")
    assert set(rows.status) == {"ok"} and rows.dropna(subset="efficiency").host.nunique() == 2
    assert {details["rank"] for details in rows[rows.cause == "slow-rank"].details} == {1}


def test_gpus_copy_from_the_host_at_once(run):
    rows = run(["a,b"], "host-link", "directions=h2d")
    assert list(rows[rows.case_name == "h2d-2-at-once-16MiB"].status) == ["ok", "ok"]


def test_a_corrupted_rank_is_wrong_in_every_collective(run):
    rows = run(["a,b"], FAULTY, "parts=host", status=1, FAULT="corrupt")
    assert list(rows[rows.unit == "GB/s"].status) == ["wrong"] * 8


def test_a_killed_rank_ends_all(run):
    rows = run(["a,b,c,d"], FAULTY, "parts=host", status=1, KILLED_IN="all-gather")
    gather = rows[rows.case_name.str.startswith("all-gather")]
    assert dict(zip(gather.device_id, gather.status, strict=True)) == dict.fromkeys("acd", "unavailable") | {
        "b": "error"
    }


def test_a_hung_rank_is_a_timeout_on_all(run):
    rows = run(["a,b,c,d"], FAULTY, "parts=host", "timeout_s=10", status=1, FAULT="hang")
    assert list(rows[rows.case_name.str.startswith("all-reduce")].status) == ["timeout"] * 4
