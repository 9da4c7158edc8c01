"""The two commands as typed, from a laptop, on a head and two workers that `ray up` starts over SSH."""

import json
import re
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from tests import hosts
from tests.families import TINY_GEMM
from tests.support import ANY_SPEED, PROJECT, SCRIPTED, eventually, read_until, scripted

NODES = {"head", "worker-1", "worker-2"}

pytestmark = hosts.SECOND_QUEUE


@pytest.fixture(scope="module")
def site():
    hosts.require("sshd", "ssh", "rsync")
    with hosts.Network() as network:
        head, *workers = (network.add(name) for name in ("head", "worker-1", "worker-2"))
        network.lacks.append("torch")
        laptop = network.add("laptop")
        for node in (head, *workers):
            node.start_sshd()
        with open(workers[0].home / ".bashrc", "a") as bashrc:  # which must not cost it the shipped code
            bashrc.write("export PYTHONPATH=/opt/tools\n")
        shutil.copy(network.ssh_key(), laptop.home / ".ssh" / "id_ed25519")

        cli = laptop.cli()
        config = yaml.safe_load((PROJECT / "cluster.yaml").read_text())
        for source in config["file_mounts"].values():
            (shutil.copytree if (PROJECT / source).is_dir() else shutil.copy)(PROJECT / source, cli.folder / source)
        config["provider"] |= {"head_ip": head.address, "worker_ips": [worker.address for worker in workers]}
        config["auth"]["ssh_user"] = "root"
        config["setup_commands"] = []  # the hosts share this environment
        (cli.folder / "cluster.yaml").write_text(yaml.safe_dump(config))
        laptop.run("ray up --yes cluster.yaml", cli.folder)
        yield cli, laptop, head, workers


def test_the_laptop_gets_the_rows_of_all_three_hosts_also_of_a_family_that_is_installed_only_there(site):
    cli, *_ = site
    packages = cli.folder / "site"
    for path, text in {
        "mine/__init__.py": "",
        "mine/family.py": Path(SCRIPTED).read_text(),
        "mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
        "mine-1.dist-info/entry_points.txt": "[fleetmark.families]\ninstalled = mine.family\n",
    }.items():
        (packages / path).parent.mkdir(parents=True, exist_ok=True)
        (packages / path).write_text(text)
    cli.env["PYTHONPATH"] += f":{packages}"
    health = ["--family", "health", "--set", "health.root=/nonexistent"]  # this machine may be ill
    gemm = [*TINY_GEMM, "--set", "gemm.dtypes=fp32"]
    done = cli("run", "--preset", "quick", *gemm, "--family", "installed", *health, *ANY_SPEED)
    assert "cluster.yaml" in done.stdout.splitlines()[0] and "worker-2 CPU  gemm" in done.stdout
    assert done.stderr == ""
    rows = cli.rows()
    for family in ("gemm", "installed"):
        assert set(rows[(rows.status == "ok") & (rows.family == family)].host) == set(rows.host) == NODES
    assert not rows.duplicated(["device_id", "family", "case_name", "attempt"]).any()


def test_devices_works_from_the_laptop_and_a_run_on_the_head(site):
    cli, _, head, _ = site
    assert [device["host"] for device in cli.json("devices", "--host", "worker-1")] == ["worker-1"]
    on_head = head.cli()
    done = on_head("run", *scripted("ok"), "--host", "worker-2")
    assert "runs on this machine" in done.stdout.splitlines()[0]
    assert on_head.rows()[["host", "status"]].to_numpy().tolist() == [["worker-2", "ok"]]


def test_the_audit_goes_on_without_the_laptop_and_keeps_its_exit_status(site):
    cli, laptop, head, _ = site
    gate = head.home / "gate"
    steps = [*scripted("ok", "wait", "wrong"), "--set", f"scripted.gate={gate}"]
    process = cli.start("run", *steps, "--host", "head", "--results", "r2")
    read_until(process, "0-ok")
    laptop.processes("-m orchestrator run")[-1].kill()
    process.communicate()
    assert eventually(lambda: not laptop.processes("ssh -o"))

    process = cli.start("run", "--resume", "--family", SCRIPTED, "--results", "r2")
    read_until(process, "attaching")
    laptop.processes("-m orchestrator run")[-1].send_signal(signal.SIGINT)
    assert "--resume" in process.communicate()[0] and process.returncode == 3
    assert head.benchmark_processes_end()

    gate.touch()
    (holds := cli.folder / "r2" / "_holds").mkdir(exist_ok=True)
    (record,) = cli.folder.glob("r2/_runs/_*.json")
    (holds / f"{record.stem}.txt").write_text("head")  # as a longer run would have fetched
    audit = cli.json("run", "--resume", "--family", SCRIPTED, "--results", "r2", status=1)
    assert {device["host"]: device["verdict"] for device in audit["devices"]} == {"head": "fail"}
    rows = cli.rows("r2")
    assert (list(rows.case_name), rows.run_id.nunique()) == (["0-ok", "1-wait", "2-wrong"], 1)
    assert not any(holds.iterdir())


def test_a_head_with_another_host_key_gets_no_token(site):
    cli, laptop, head, _ = site
    known, settings = laptop.home / ".ssh" / "known_hosts", laptop.home / ".ssh" / "config"
    saved = known.read_text()
    assert saved
    laptop.run("ssh-keygen -q -t ed25519 -N '' -f other", laptop.home)
    known.write_text(f"{head.address} {(laptop.home / 'other.pub').read_text()}")
    settings.write_text("StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n")
    try:
        assert re.search("host key has changed.*ssh-keygen .*-R", cli("devices", status=2).stderr)
        known.unlink()
        settings.write_text("StrictHostKeyChecking yes\n")
        assert "does not trust its host key" in cli("devices", status=2).stderr
    finally:
        known.write_text(saved)
        settings.unlink()


def test_ray_up_ends_its_own_earlier_ray_and_no_other(site):
    cli, laptop, head, workers = site
    worker = workers[0]
    raylets = [node.processes("/raylet ")[0] for node in (head, worker)]
    start = "python ~/.fleetmark/src/scripts/start-ray"
    assert "another Ray is running on worker-1" in worker.run(f"! {start} --address=10.77.0.99:6379")
    rival = {"cluster_name": "rival", "provider": {"worker_ips": []}, "auth": {}}
    (head.home / "rival.json").write_text(json.dumps(rival))
    assert "another Ray is running on head" in head.run(f"! {start} --head --autoscaling-config=~/rival.json")
    assert all(raylet.is_running() for raylet in raylets)

    for node in workers:  # or the head would start them again, for no test
        node.power_off()
    config = yaml.safe_load((cli.folder / "cluster.yaml").read_text())
    config["provider"]["worker_ips"] = []
    (cli.folder / "cluster.yaml").write_text(yaml.safe_dump(config))
    laptop.run("ray up --yes cluster.yaml", cli.folder)
    assert not raylets[0].is_running() and len(head.processes("/raylet ")) == 1


def test_a_head_out_of_reach_is_exit_2_and_the_laptop_is_not_audited(site):
    cli, laptop, head, _ = site
    head.unplug()
    laptop.run("ip neighbour flush all")  # so that it finds out in seconds
    assert "cannot reach the head" in cli("run", "--results", "r3", status=2).stderr
    assert not list((cli.folder / "r3").rglob("*.parquet"))
