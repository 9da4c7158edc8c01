"""`run` on one machine, where something goes wrong. test_healthy_run.py has the runs that end well."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from orchestrator.fleet.interrupts import Interrupts
from orchestrator.hardware import cpu
from orchestrator.launch import embedded
from orchestrator.store.dataset import Dataset
from orchestrator.store.outcome import Measurement, Outcome
from orchestrator.store.recorder import Recorder
from tasks.spec import Case
from tests.families import TINY_GEMM
from tests.support import eventually, read_until, scripted


@pytest.fixture(autouse=True)
def without_gpus_or_torch(cli):
    cli.env["CUDA_VISIBLE_DEVICES"] = ""
    cli.lacks.append("torch")


FAULTS = {"raise": "error", "segfault": "error", "exit": "error", "hang": "timeout", "wrong": "wrong"}
FAULTS |= {"drift": "wrong", "unsupported": "skipped", "lack": "unavailable"}
STEPS = ["ok", *(step for fault in FAULTS for step in (fault, "ok"))]
CHECKS = """
health: {root: /nonexistent}
expect: [{hosts: '*', memory_gib: 100000}]
checks:
  - {name: scratch, command: exit 1, part: /scratch, verdict: warn}
  - {name: each, command: 'true', per: device}
"""


def test_a_run_gives_each_fault_its_status_and_keeps_the_other_cases_its_checks_and_its_expectation(cli):
    (cli.folder / "c.yaml").write_text(CHECKS)
    options = ["--config=c.yaml", "--family=health", "--set=limits.case_timeout_s=3", "--format=json"]
    done = cli("run", *scripted(*STEPS), *options, status=1)

    rows = cli.rows().query("family == 'scripted'")
    assert list(rows.status) == [FAULTS.get(step, "ok") for step in STEPS]
    assert list(rows.value.notna()) == [step == "ok" for step in STEPS]
    messages = dict(zip(STEPS, rows.message, strict=True))
    assert "illegal memory access" in messages["raise"] and "SIGSEGV" in messages["segfault"]
    assert "a_library_that_is_not_there" in messages["lack"]
    audit = json.loads(done.stdout)
    (device,) = audit["devices"]
    verdicts = {f["kind"]: f["verdict"] for f in device["findings"] if f["family"] == "scripted"}
    assert verdicts == {"error": "fail", "timeout": "fail", "wrong": "fail", "unavailable": "untested"}
    (log,) = cli.results.glob("_runs/*.log")
    assert "noise from 0-ok" in log.read_text() and "noise from 0-ok" not in done.stderr
    assert cli.living_processes() == []

    others = [(f["cause"], f["part"]) for f in device["findings"] if f["family"] != "scripted"]
    assert others == [("memory-size", "CPU"), ("scratch", "/scratch")]
    assert "kernel-log" in {source["case_name"] for source in audit["coverage"]["skipped"]}
    assert cli.rows().query("case_name == 'each'").device_id.tolist() == [device["device_id"]]


@pytest.mark.parametrize(
    ("statuses", "exit_status", "verdict"),
    [
        (("ok", "timeout"), 1, "fail"),
        (("ok", "unavailable"), 3, "untested"),
        (("skipped",), 3, "untested"),
    ],
)
def test_the_exit_status_follows_the_verdict(cli, statuses, exit_status, verdict):
    recorder, found = Recorder(Dataset(str(cli.results)), "r", {}, print), cpu.discover()
    for status in statuses:
        measurement = Measurement(value=1, seconds=0.05) if status == "ok" else None
        outcome = Outcome(status, None if measurement else "as scripted", measurement=measurement)
        recorder.add("h", found, "scripted", 1, Case(name=status, unit="GB/s"), outcome)
    recorder.store_older_than(0)
    audit = cli.json("audit", status=exit_status)
    assert [(device["verdict"], len(device["findings"])) for device in audit["devices"]] == [(verdict, 1)]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_and_sigterm_are_one_request_to_stop_which_waits_while_rows_are_stored(stop):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        Interrupts().listen()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(stop)
        (interrupts := Interrupts()).listen()
        with interrupts.held():
            signal.raise_signal(stop)
        assert interrupts.requested
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def test_a_stopped_run_keeps_its_rows_and_says_how_to_resume(cli):
    process = cli.start("run", *scripted("ok", "wait", "ok"))
    read_until(process, "0-ok")
    process.send_signal(signal.SIGTERM)
    rest, _ = process.communicate(timeout=60)
    assert process.returncode == 3 and f"--resume {cli.rows().run_id[0]}" in rest and "UNTESTED" in rest
    assert eventually(lambda: cli.living_processes() == []) and list(cli.rows().case_name) == ["0-ok"]


@pytest.fixture
def sockets(cli):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # tmp_path is too long for a socket
        cli.env["RAY_TMPDIR"] = folder
        yield Path(folder)


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_run_stopped_while_it_is_planned_leaves_nothing_behind(cli, sockets, stop, status):
    (family := cli.folder / "slow.py").write_text("import time; print('planning', flush=True); time.sleep(60)")
    process = cli.start("run", "--family", family)
    read_until(process, "planning")
    assert len(list(sockets.iterdir())) == 1
    process.send_signal(stop)
    process.communicate(timeout=60)
    assert process.returncode == status
    assert eventually(lambda: cli.living_processes() == []) and list(sockets.iterdir()) == []


def test_a_killed_run_leaves_nothing_behind(cli, sockets):
    cli.lacks.remove("torch")
    process = cli.start("run", *TINY_GEMM, "--set", "gemm.sustained_s=60")
    read_until(process, "FLOP/s")
    assert len(list(sockets.iterdir())) == 2  # Ray's and the fork server's
    process.kill()
    process.communicate(timeout=60)
    assert eventually(lambda: cli.living_processes() == []) and list(sockets.iterdir()) == []


def test_a_folder_that_a_late_worker_makes_again_is_removed_too(sockets):
    program = """
import os, subprocess
from orchestrator.worker.socket_folder import socket_folder
with socket_folder() as path:
    subprocess.Popen(["sh", "-c", 'while [ -d "$0" ]; do sleep 0.1; done; mkdir "$0" && echo made', path])
    os._exit(1)
"""
    environment = os.environ | {"RAY_TMPDIR": str(sockets)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, timeout=30)
    assert done.stdout == "made\n" and list(sockets.iterdir()) == []


def test_a_ray_tmpdir_that_is_not_there_is_named(cli):
    cli.env["RAY_TMPDIR"] = "nowhere"
    (device,) = cli.json("run", *scripted("ok"), status=3)["devices"]
    cause = f"cannot make a folder in {cli.folder}/nowhere (No such file or directory): set RAY_TMPDIR"
    assert cause in device["findings"][0]["message"]


@pytest.mark.parametrize(("name", "cause"), [("x" * 100, " is too long for Ray's sockets"), ("é", "")])
def test_a_ray_tmpdir_that_ray_cannot_use_is_named(cli, name, cause):
    (folder := cli.folder / name).mkdir()
    cli.env["RAY_TMPDIR"] = str(folder)
    program = "from orchestrator.launch.embedded import embedded_ray\nwith embedded_ray(): pass"
    done = subprocess.run([sys.executable, "-c", program], env=cli.env, capture_output=True, text=True, timeout=60)
    last_line = done.stderr.splitlines()[-1]
    assert "UsageError" in last_line and f"{folder}{cause}: set RAY_TMPDIR" in last_line
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize(("message", "tries"), [("The current node timed out during startup.", 2), ("No memory", 1)])
def test_only_a_ray_that_was_too_slow_to_start_is_tried_once_more(monkeypatch, message, tries):
    steps = []

    def init(home):
        steps.append("start")
        raise RuntimeError(message)

    monkeypatch.setattr(embedded, "_init", init)
    monkeypatch.setattr(embedded, "_stop", lambda others: steps.append("stop"))
    with pytest.raises(RuntimeError, match=message), embedded.embedded_ray():
        pass
    assert steps == ["start", "stop"] * tries


def test_the_last_words_of_a_ray_that_dies_as_it_is_imported_are_shown_and_logged(cli):
    (broken := cli.folder / "broken").mkdir()
    (broken / "ray.py").write_text("import os; os.write(2, b'libfoo is too old\\n'); os._exit(127)")
    cli.env["PYTHONPATH"] = str(broken)
    assert "status 127 (libfoo is too old)" in " ".join(cli("run", *scripted("ok"), status=3).stdout.split())
    assert [log.read_text() for log in cli.results.rglob("*.log")] == ["libfoo is too old\n"]


def test_devices_lists_the_cpu_with_an_estimated_peak(cli):
    (device,) = cli.json("devices")
    assert (device["host"], device["peak_is_estimate"]) == (socket.gethostname(), True)
    assert "torch" in device["software"] and not cli.results.exists()
