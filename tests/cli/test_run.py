"""`run` on one machine, as a subprocess with a real embedded Ray."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import PROJECT, eventually, read_until, scripted, variables_set_by_imports_beside_ray

TINY_GEMM = ["--family", "gemm", "--set", "gemm.sizes=64", "--set", "gemm.large_size=128"]
TINY_GEMM += ["--set", "gemm.sustained_s=0.2"]


@pytest.fixture(autouse=True)
def without_gpus(cli):
    cli.env["CUDA_VISIBLE_DEVICES"] = ""


def test_a_cpu_machine_is_audited_from_a_folder_with_its_own_tasks_module(cli):
    (cli.folder / "tasks.py").write_text("raise SystemExit('the wrong tasks.py')")
    done = cli("run", *TINY_GEMM, "--tag", "rack=007")
    assert "embedded Ray" in done.stdout.splitlines()[0] and "PASS" in done.stdout
    assert done.stderr == "" and cli.living_processes() == []

    rows = cli.rows()
    measured = rows[rows.status == "ok"]
    assert set(rows.host) == {socket.gethostname()} and set(rows.status) == {"ok", "skipped"}
    assert {"fp32", "fp64"} <= set(measured.dtype) and set(measured.timing) == {"burst", "sustained"}
    assert list(measured.value) == pytest.approx(
        list(2 * measured.m * measured.n * measured.k / measured.seconds / 1e12)
    )
    assert rows[rows.status != "ok"].value.isna().all() and "torch" in json.loads(measured.software.iloc[0])
    (run,) = cli.json("runs")
    assert (run["run_id"], run["tags"], run["finished"]) == (rows.run_id[0], {"rack": "007"}, True)
    others = [path for path in cli.results.rglob("*") if path.is_file() and path.suffix != ".parquet"]
    assert others and all(path.name.startswith("_") for path in others)


def test_each_fault_gets_its_status_and_the_cases_around_it_are_kept(cli):
    expected = {"raise": "error", "segfault": "error", "exit": "error", "hang": "timeout", "wrong": "wrong"}
    expected |= {"drift": "wrong", "unsupported": "skipped", "lack": "unavailable"}
    steps = ["ok", *(step for fault in expected for step in (fault, "ok"))]
    done = cli("run", *scripted(*steps), "--set", "limits.case_timeout_s=3", "--format", "json", status=1)

    rows = cli.rows()
    assert list(rows.status) == [expected.get(step, "ok") for step in steps]
    assert list(rows.value.notna()) == [step == "ok" for step in steps]
    messages = dict(zip(steps, rows.message, strict=True))
    assert "illegal memory access" in messages["raise"] and "SIGSEGV" in messages["segfault"]
    assert "a_library_that_is_not_there" in messages["lack"]
    (device,) = json.loads(done.stdout)["devices"]
    verdicts = {finding["kind"]: finding["verdict"] for finding in device["findings"]}
    assert verdicts == {"error": "fail", "timeout": "fail", "wrong": "fail", "unavailable": "untested"}
    (log,) = cli.results.glob("_runs/*.log")
    assert "noise from 0-ok" in log.read_text() and "noise from 0-ok" not in done.stderr
    assert cli.living_processes() == []


@pytest.mark.parametrize(
    ("steps", "status", "verdict"),
    [
        (("ok", "hang"), 1, "fail"),
        (("ok", "lack"), 3, "untested"),
        (("unsupported",), 3, "untested"),
    ],
)
def test_the_exit_status_follows_the_verdict(cli, steps, status, verdict):
    audit = cli.json("run", *scripted(*steps), "--set", "limits.case_timeout_s=2", status=status)
    assert [(device["verdict"], len(device["findings"])) for device in audit["devices"]] == [(verdict, 1)]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_keeps_its_rows_and_says_how_to_resume(cli, stop):
    process = cli.start("run", *scripted("ok", "wait", "ok"))
    read_until(process, "0-ok")
    process.send_signal(stop)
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
    process = cli.start("run", *TINY_GEMM, "--set", "gemm.sustained_s=60")
    read_until(process, "FLOP/s")
    assert len(list(sockets.iterdir())) == 2  # Ray's and the fork server's
    process.kill()
    process.communicate(timeout=60)
    assert eventually(lambda: cli.living_processes() == []) and list(sockets.iterdir()) == []


def test_a_folder_that_a_late_worker_makes_again_is_removed_too(sockets):
    program = """
import os, subprocess
from orchestrator.launch.socket_folder import socket_folder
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
    (device,) = cli.json("run", *scripted("ok"), status=3)["devices"]
    assert f"{folder}{cause}: set RAY_TMPDIR" in device["findings"][0]["message"]
    assert list(folder.iterdir()) == []


def test_slowness_that_does_not_repeat_keeps_both_attempts_and_is_no_failure(cli):
    gate = cli.folder / "gate"
    arguments = ["run", *scripted("stumble", speed=()), "--set", f"scripted.gate={gate}"]
    gate.touch()
    cli(*arguments)
    gate.unlink()
    assert "once more" in cli(*arguments).stdout
    rows = cli.rows()
    latest = rows[rows.run_id == rows.run_id.iloc[-1]]
    assert list(zip(latest.case_name, latest.attempt, strict=True)) == [("0-stumble", 1), ("0-stumble", 2)]
    assert latest.value.iloc[1] > 2 * latest.value.iloc[0]


def test_no_worker_of_ray_is_still_starting_when_the_first_case_begins(cli):
    cli("run", "--family", PROJECT / "tests" / "families" / "looking.py")
    workers = json.loads(cli.rows().query("family == 'looking'").details.item())["workers"].split()
    assert {"ray::looking", "ray::Mailbox"} <= {title.removesuffix(".collect") for title in workers}
    assert all(title.startswith("ray::") for title in workers)


def test_two_runs_share_a_dataset_at_once(cli):
    processes = [cli.start("run", *scripted("ok", "ok")) for _ in range(2)]
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0, 0]
    assert list(cli.rows().groupby("run_id").size()) == [2, 2]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_embedded_ray_contacts_nothing_outside(cli):
    trace = cli.folder / "trace"
    cli.env = {name: value for name, value in cli.env.items() if "USAGE_STATS" not in name} | {"HOME": str(cli.folder)}
    cli.prefix = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg", "-s0", "-o", trace]
    cli("run", *scripted("ok"))
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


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


def test_no_import_sets_a_variable_while_the_embedded_ray_starts_or_runs(cli):
    assert variables_set_by_imports_beside_ray(cli, "run", *scripted("ok")) == []
