"""What `repair` and the nightly scripts refuse, and the services that we ship."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from orchestrator.cli.app import main
from orchestrator.operate.scheduler import Node
from orchestrator.operate.slurm import Slurm
from tests.support import PROJECT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--allow", "reset-gpu, reimage"], "--allow takes reset-gpu and reboot, not 'reimage'"),
        (["--max-out", "10"], "--max-out takes a share of the fleet, such as 10% or 0.1, not '10'"),
        (["--max-out", "101%"], "--max-out takes a share"),
        (["--every", "often"], "--every takes a time"),
        (["--every", "1m", "--dry-run"], "leave out --dry-run"),
        (["--results", "unmounted"], "is not there: mount it"),
        (["--results", ".", "--max-out", " 12.5 %", "--allow", "Reset_GPU"], "cannot run squeue"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(cli, arguments, message):
    cli.env["PATH"] = "/nonexistent"
    (line,) = cli("repair", "--scheduler", "slurm", *arguments, status=2).stderr.splitlines()
    assert message in line
    assert not [path for path in cli.folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("broken", [{"PYTHON": "/bin/false"}, {"RESULTS": ""}, {"MAX_DRAINED_PERCENT": "a tenth"}])
def test_a_nightly_script_that_cannot_call_repair_exits_with_2(tmp_path, broken):
    settings = {"PYTHON": sys.executable, "RESULTS": str(tmp_path)} | broken
    env = {"PATH": os.environ["PATH"]} | {f"FLEETMARK_{name}": value for name, value in settings.items()}
    assert subprocess.run([PROJECT / "clusters/slurm-nightly.sh", "apply"], env=env).returncode == 2


@pytest.mark.parametrize(("results", "audit_status", "status"), [(".", 1, 0), (".", 2, 2), ("unmounted", 0, 2)])
@pytest.mark.parametrize("scheduler", ["slurm", "kubernetes"])
def test_a_nightly_script_exits_with_2_only_if_its_audit_did_not_run(
    tmp_path, scheduler, results, audit_status, status
):
    audit = f'echo "job 7: audit ended with {audit_status}" >"$FLEETMARK_LOG"'
    stand_ins = {
        "sinfo": "echo 'gpu1|gpu1|idle|none'",
        "sbatch": f"{audit}; echo 7",
        "kubectl": '[ "$1" = get ] && echo head || { shift 3; exec "$@"; }',
        "python": f"exit {audit_status}",
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    settings = {"PYTHON": sys.executable, "RESULTS": tmp_path / results, "LOG": tmp_path / "log"}
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": tmp_path}
    env |= {f"FLEETMARK_{name}": value for name, value in settings.items()}
    assert subprocess.run([PROJECT / f"clusters/{scheduler}-nightly.sh", "measure"], env=env).returncode == status


@pytest.mark.parametrize("command", ["watch", "repair"])
def test_a_service_reads_the_file_that_the_manual_writes_and_its_command_takes_those_flags(command):
    unit = (PROJECT / f"clusters/fleetmark-{command}.service").read_text()
    assert f"\nEnvironmentFile=/etc/default/fleetmark-{command}\n" in unit
    manual = (PROJECT / "docs/unattended.md").read_text()
    (options,) = re.findall(rf"FLEETMARK_OPTIONS=\"(.*)\"' > /etc/default/fleetmark-{command}\n", manual)
    words = shlex.split(re.search(r"ExecStart=(.*)", unit)[1].replace("$FLEETMARK_OPTIONS", options))
    assert words[1] == command and main([*words[1:], "--help"]) == 0


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """A Slurm whose node is this machine. What it asks of systemd and of Python is only noted, in `calls`."""
    tools = dict.fromkeys(("systemctl", "python"), f'echo "$@" >>{tmp_path}/calls')
    for name, script in (tools | {"flock": 'shift 2; exec "$@"', "ssh": 'exec sh -c "$2"'}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return Slurm(str(tmp_path / "python"), ssh=[str(tmp_path / "ssh")])


TIMED_OUT = "sh -c 'kill $PPID; exec sleep 2 >&- 2>&-'"  # the shell gets the signal, and the command stays


@pytest.mark.parametrize(("reset", "status"), [("true", 0), ("false", 1), (TIMED_OUT, 124)])
def test_watch_is_stopped_for_a_reset_and_started_again_even_if_that_hangs(stand_in, tmp_path, reset, status):
    assert stand_in.reset_gpus(Node(name="gpu1"), reset, 90).status == status
    calls = [line.split()[-2:] for line in (tmp_path / "calls").read_text().splitlines()]
    assert [verb for verb, _ in calls] == ["is-active", "stop", "start"]
    assert all((PROJECT / f"clusters/{unit}.service").exists() for _, unit in calls)


def test_a_test_waits_until_the_node_has_finished_booting(stand_in, tmp_path):
    assert stand_in.run_on(Node(name="gpu1"), ["run"], 90).status == 0
    assert (tmp_path / "calls").read_text() == "is-system-running --wait\n-m orchestrator run\n"
