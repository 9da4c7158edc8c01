"""What the cloud and Kubernetes files ask for, and Ray's other ways to name a cluster. Nothing is launched."""

import json
import re
import shlex
import socket
import tomllib

import botocore.session
import pytest
import yaml
from botocore.validate import validate_parameters
from packaging.requirements import Requirement
from ray.autoscaler._private.util import prepare_config, validate_config

from orchestrator.fleet.request import ExpectedHosts
from orchestrator.launch import tunnel
from orchestrator.launch.cluster_file import read_cluster_file
from tests.support import PROJECT

PINS = dict(re.findall(r"^([\w-]+)==(\S+)$", (PROJECT / "constraints.txt").read_text(), re.MULTILINE))


def shipped(name):
    return yaml.safe_load((PROJECT / "clusters" / name).read_text())


def test_a_p5_asks_for_efa_on_every_network_card():
    from ray.autoscaler._private.aws.config import _configure_from_network_interfaces

    config = prepare_config(shipped("aws.yaml"))
    p5 = config["available_node_types"]["h100"]["node_config"]
    places = [
        (each["NetworkCardIndex"], each["DeviceIndex"], each["InterfaceType"]) for each in p5["NetworkInterfaces"]
    ]
    assert places == [(0, 0, "interface"), (0, 1, "efa-only"), *((card, 0, "efa-only") for card in range(1, 32))]
    run_instances = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances")
    validate_parameters(p5 | {"MinCount": 1, "MaxCount": 1}, run_instances.input_shape)
    node_types = _configure_from_network_interfaces(config)["available_node_types"].values()
    assert len({subnet for each in node_types for subnet in each["node_config"]["SubnetIds"]}) == 1
    assert config["provider"]["use_internal_ips"]


def test_every_gcp_node_gets_one_python_and_no_older_google_client():
    config = prepare_config(shipped("gcp.yaml"))
    assert config["head_setup_commands"] == config["worker_setup_commands"]
    assert re.search(r"FLEETMARK_PYTHON=3\.\d+\.\d+ ", config["head_setup_commands"][-1])
    assert "google-api-python-client==" not in json.dumps(config)


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_a_clouds_nodes_start_ray_as_those_of_cluster_yaml_do_and_never_stop_it(name):
    config, ours = prepare_config(shipped(name)), yaml.safe_load((PROJECT / "cluster.yaml").read_text())
    for key in ("head_start_ray_commands", "worker_start_ray_commands"):
        (command,) = config[key]
        assert command.endswith(ours[key][0].partition(" python ")[2])
    assert "~/.fleetmark/src/scripts" in config["file_mounts"] and "ray stop" not in json.dumps(config)


def test_the_head_of_a_coordinators_cluster_is_found(tmp_path, monkeypatch):
    from ray.autoscaler._private.local import node_provider
    from ray.autoscaler._private.local.coordinator_node_provider import CoordinatorSenderNodeProvider
    from ray.autoscaler.local.coordinator_server import OnPremCoordinatorServer

    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    state, own = node_provider.OnPremCoordinatorState, (str(tmp_path / "lock"), str(tmp_path / "state"))  # not /tmp's
    monkeypatch.setattr(node_provider, "OnPremCoordinatorState", lambda lock, path, hosts: state(*own, hosts))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    provider = {"type": "local", "coordinator_address": f"127.0.0.1:{port}"}
    config = {"cluster_name": "c", "provider": provider, "auth": {"ssh_user": "u"}, "min_workers": 2, "max_workers": 3}
    validate_config(prepare_config(config))
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config | {"provider": provider | {"head_ip": "127.0.0.9"}}))
    assert read_cluster_file(tmp_path / "c.yaml").expected() == ExpectedHosts(count=3)

    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    server = OnPremCoordinatorServer(["127.0.0.2"], "127.0.0.1", port)
    try:
        tags = {"ray-node-type": "head", "ray-node-status": "up-to-date"}
        CoordinatorSenderNodeProvider(provider, "c").create_node({}, tags, 1)
        assert tunnel._find_head(read_cluster_file(tmp_path / "c.yaml"))[0] == "127.0.0.2"
    finally:
        server.shutdown()


def test_the_rayjob_runs_a_valid_command_on_the_pinned_ray(cli):
    job = shipped("kuberay.yaml")["spec"]
    assert job["rayClusterSpec"]["rayVersion"] == PINS["ray"]
    _, _, _, *arguments = shlex.split(job["entrypoint"].replace("s3://", ""))
    assert cli.json(*arguments, "--dry-run")["accelerators"] == ["H100-SXM"]


def test_the_image_gets_all_that_ray_up_copies():
    copied = re.findall(r"^COPY (.+) \S+$", (PROJECT / "Dockerfile").read_text(), re.MULTILINE)
    assert set(" ".join(copied).split()) == set(shipped("aws.yaml")["file_mounts"].values())


def test_the_versions_of_ray_that_are_allowed_are_those_in_the_manual_and_include_the_pin():
    needed = map(Requirement, tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = next(each.specifier for each in needed if each.name == "ray")
    oldest, newest = re.search(r"Ray 2\.(\d+) to 2\.(\d+)", (PROJECT / "docs" / "clusters.md").read_text()).groups()
    assert [minor for minor in range(200) if f"2.{minor}.0" in allowed] == list(range(int(oldest), int(newest) + 1))
    assert PINS["ray"] in allowed
