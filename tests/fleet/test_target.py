"""Which cluster a command goes to, and the cluster files that we ship."""

import json
import re
import socket
import subprocess
import sys

import pytest
import yaml

from orchestrator.errors import UsageError
from orchestrator.fleet.request import ExpectedHosts
from orchestrator.launch import target
from orchestrator.launch.cluster_file import read_cluster_file
from orchestrator.launch.target import find_target
from tests.support import PROJECT

SHIPPED = (PROJECT / "cluster.yaml").read_text()
EDITED = SHIPPED.replace("127.0.0.1", "127.0.0.2").replace("worker_ips: []", "worker_ips: [127.0.0.3, gpu-4]")


@pytest.fixture
def running(monkeypatch, tmp_path):
    """The addresses of the Rays on this machine."""
    addresses = []
    monkeypatch.setattr(target, "running_rays", lambda: (addresses, {}))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return addresses


def test_each_way_of_naming_a_cluster_goes_before_the_next(running, tmp_path, monkeypatch):
    def chosen(address=None, cluster=None):
        found = find_target(address, cluster)
        return found.address or (found.through_head_of and found.through_head_of.path.name)

    def set_head_state(state):
        (tmp_path / "ray" / "cluster-fleetmark.state").write_text(json.dumps({"127.0.0.2": {"state": state}}))

    (tmp_path / "ray").mkdir()
    (tmp_path / "cluster.yaml").write_text(EDITED)
    (other := tmp_path / "other.yaml").write_text(SHIPPED.replace("127.0.0.1", "elsewhere"))
    assert chosen() is None
    set_head_state("terminated")
    assert chosen() is None
    set_head_state("running")
    assert chosen() == "cluster.yaml"
    running.append("127.0.0.9:6379")
    assert (chosen(), chosen("auto"), chosen(cluster=other)) == ("127.0.0.9:6379", "127.0.0.9:6379", "other.yaml")
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.8:1")
    assert (chosen(cluster=other), chosen("127.0.0.7:1"), chosen("local")) == ("127.0.0.8:1", "127.0.0.7:1", None)


@pytest.mark.parametrize(("address", "message"), [("auto", "no Ray runs"), ("ray://head:10001", "HOST:PORT")])
def test_a_cluster_that_was_meant_never_becomes_the_embedded_ray(running, address, message):
    with pytest.raises(UsageError, match=message):
        find_target(address, None)


def test_only_the_ray_at_the_address_says_which_hosts_to_expect(tmp_path):
    (tmp_path / "c.yaml").write_text(EDITED)
    flags = ["--gcs-address=127.0.0.77:1", f"--autoscaling-config={tmp_path / 'c.yaml'}"]  # as on Ray's autoscaler
    program = [sys.executable, "-c", "import sys; print(flush=True); sys.stdin.read()", *flags]
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert find_target("127.0.0.77:1", None).expected == ExpectedHosts(names=("127.0.0.3", "gpu-4"))
        assert (
            find_target("127.0.0.77:2", None).expected == find_target("127.0.0.78:1", None).expected == ExpectedHosts()
        )


def test_an_address_where_nothing_listens_is_exit_2(cli):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = cli("run", "--address", f"127.0.0.1:{unused.getsockname()[1]}", status=2)
    assert "cannot reach the Ray cluster" in done.stderr and not list(cli.results.rglob("*.parquet"))


@pytest.mark.parametrize("content", [EDITED.encode(), EDITED.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_cluster_file_names_the_workers_to_wait_for(tmp_path, content):
    (tmp_path / "c.yaml").write_bytes(content)
    assert read_cluster_file(tmp_path / "c.yaml").expected() == ExpectedHosts(names=("127.0.0.3", "gpu-4"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "provider: Field required"),
        (EDITED.replace("worker_ips", "Worker_IPs"), "needs head_ip and worker_ips"),
        (EDITED.replace("  ssh_user", "\tssh_user"), "line 15: .* tab"),
        (EDITED.replace("  type: local", "  type: local\n  worker_ips: []"), "already set on line 11"),
    ],
    ids=range(4),
)
def test_a_bad_cluster_file_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "c.yaml").write_text(content)
    with pytest.raises(UsageError, match=message):
        read_cluster_file(tmp_path / "c.yaml")


@pytest.mark.parametrize(("name", "nodes"), [("cluster.yaml", 0), ("clusters/aws.yaml", 5), ("clusters/gcp.yaml", 4)])
def test_the_shipped_cluster_files_fit_rays_schema(name, nodes):
    from ray.autoscaler._private.util import prepare_config, validate_config

    text = (PROJECT / name).read_text()
    config = yaml.safe_load(text)
    validate_config(prepare_config(config))
    assert all((PROJECT / source).exists() for source in config["file_mounts"].values())
    assert "auth_mode" not in config and "RAY_USAGE_STATS_REPORT_URL=none" in config["head_start_ray_commands"][-1]
    assert set(re.findall(r"\d+\.\d+\.\d+\.\d+", text)) <= {"127.0.0.1"}
    assert read_cluster_file(PROJECT / name).expected() == ExpectedHosts(count=nodes)
