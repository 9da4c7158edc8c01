"""Processes that borrow a fake GPU between cases, go on into the next family, or are forked."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from dataclasses import replace

import psutil
import pytest

from orchestrator.fleet.hosts import Host
from orchestrator.fleet.work import assign, upcoming
from orchestrator.hardware.found import Found
from orchestrator.plan.build import build_plan
from orchestrator.plan.model import Limits
from orchestrator.worker import standby, start_barrier, supervisor
from orchestrator.worker.fork_server import fork_server
from orchestrator.worker.forks import SERVER_VARIABLE
from orchestrator.worker.jobs import Borrowing, Returned, Upcoming
from orchestrator.worker.processes import Process
from orchestrator.worker.stopping import stopped
from tests.support import H100, PROJECT, eventually, job_for, planned_family, rows_of
from tests.worker.gpus import fake_gpus


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """Two families in a row."""
    monkeypatch.setattr(supervisor, "STANDBYS", standby.Standbys())

    def jobs(shares=False, compute_mode=0, **env):
        (found,) = fake_gpus(monkeypatch, tmp_path, compute_mode=compute_mode)
        (tmp_path / "GPU-0.diary").touch()
        family = planned_family(str(PROJECT / "tests" / "families" / "borrowing.py"))
        later = family.model_copy(update={"family": replace(family.family, name="later")})
        env |= {"FOLDER": str(tmp_path), "WAITS": None if shares else "1"}
        options = {"env": env, "limits": Limits(waiting_processes=1), "shares_process": shares}
        coming = Upcoming(later, found, warms_up=not shares, rehearses=not shares, shares_process=shares)
        return job_for(family, [found], upcoming=((coming,),), **options), job_for(later, [found], **options)

    yield jobs
    supervisor.STANDBYS.give_up()


def test_a_rehearsal_has_the_device_only_between_cases(jobs, tmp_path):
    first, second = (rows_of(job) for job in jobs())
    assert {(row["status"], row["other_processes"]) for row in first + second} == {("ok", 0)}
    assert [row["details"]["rehearsed"] for row in first + second] == [0] * 4 + [1] * 4
    diary = [word for word in (tmp_path / "GPU-0.diary").read_text().split() if word != "warmed"]
    assert set(diary[1::2]) == {"done"}
    steps_before = [diary[:place].count("measures") for place, word in enumerate(diary) if word == "rehearses"]
    assert [steps % 3 for steps in steps_before] == [0, 0] and steps_before[0] < 12
    assert first[-1]["details"]["stopped"] == "[[False], [True], [True]]"  # the first step is not timed


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("bar", [{"compute_mode": 3}, {"PID_OFFSET": "5000000"}], ids=["exclusive", "container"])
def test_no_process_stays_on_a_device_where_a_second_would_do_harm(jobs, bar, shares):
    first, second = (rows_of(job) for job in jobs(shares, **bar))
    assert {(row["status"], row["details"]["rehearsed"]) for row in first + second} == {("ok", 0)}
    assert first[0]["details"]["pid"] != second[0]["details"]["pid"]


def test_a_rehearsal_that_hangs_costs_no_case(jobs, monkeypatch):
    monkeypatch.setattr(standby, "LOAN_LIMIT_S", 0.3)
    rows = [row for job in jobs(TROUBLE="hang") for row in rows_of(job)]
    assert [(row["status"], row["details"]["rehearsed"]) for row in rows] == [("ok", 0)] * 8


@pytest.mark.parametrize(("trouble", "status"), [("ecc", "error"), ("memory", "ok"), ("bug", "ok")])
def test_only_the_devices_fault_in_a_rehearsal_becomes_a_row(jobs, trouble, status):
    reports = [supervisor.run_family(job, lambda result: None) for job in jobs(TROUBLE=trouble)]
    outcomes = [result.outcome for report in reports for result in report.results]
    assert [outcome.status for outcome in outcomes] == ["ok"] * 4 + [status] + ["ok"] * 3
    assert ("uncorrectable ECC" in (outcomes[4].message or "")) == (status == "error")
    assert any("RuntimeError" in log for log in reports[1].logs)


def test_nothing_is_measured_beside_a_borrower_that_cannot_be_killed(jobs, monkeypatch):
    monkeypatch.setattr(standby, "LOAN_LIMIT_S", 0.3)
    job, end, ended = jobs(TROUBLE="hang")[0], Process.end, []
    # No test can put a process into an uninterruptible driver call, so the first to be ended is said to live on.
    monkeypatch.setattr(Process, "end", lambda self: ended.append(end(self)) or len(ended) > 1)
    report = supervisor.run_family(job, lambda result: None)
    assert report.stuck == {"GPU-0"} and report.results[-1].outcome.message == supervisor.STUCK_MESSAGE


class Asker:
    """A process as Standbys sees it, which wants the device whenever it has none, and keeps it for two looks."""

    def __init__(self, diary):
        self.diary, self.looks_left, self.words = diary, 0, [Borrowing()]

    def await_word(self, _):
        self.looks_left -= 1
        if self.looks_left == 0:
            self.diary.append("back")
            self.words = [Returned()] + [Borrowing()] * (self.diary.count("lent") < 4)
        return bool(self.words)

    def next_event(self, _):
        return self.words.pop(0)

    def give_turn(self):
        self.diary.append("lent")
        self.looks_left = 3

    def is_running(self):
        return True

    pid = 0


def two_askers(diary):
    standbys, found = standby.Standbys(), Found(device=H100, resource="GPU")
    coming = tuple((Upcoming(planned_family(name), found),) for name in ("float8", "kernels"))
    job = job_for(planned_family("gemm"), [found], upcoming=coming, limits=Limits(waiting_processes=2))
    standbys.fill(job, lambda _: Asker(diary))
    return standbys


def test_borrowers_open_the_device_together_and_then_take_turns():
    two_askers(diary := []).lend(H100.device_id)
    assert diary[:4] == ["lent", "lent", "back", "back"] and diary[4:] == ["lent", "back"] * (len(diary) // 2 - 2)
    assert len(diary) >= 8


def test_a_pause_for_another_devices_case_stops_no_borrower_that_has_its_device(monkeypatch):
    standbys = two_askers(diary := [])
    monkeypatch.setattr(standby, "stopped", lambda pids: contextlib.nullcontext(diary.extend(["SIGSTOP"] * len(pids))))
    standbys._serve(H100.device_id)
    with standbys.paused():
        assert diary == ["lent", "lent", "back", "back", "SIGSTOP", "SIGSTOP"]


@pytest.mark.parametrize("first", [0, 1])
def test_a_process_that_two_have_stopped_goes_on_only_when_both_let_go(first):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        holders, status = [contextlib.ExitStack(), contextlib.ExitStack()], psutil.Process(process.pid).status
        for holder in holders:
            holder.enter_context(stopped([process.pid]))
        eventually(lambda: status() == psutil.STATUS_STOPPED, 10)
        holders.pop(first).close()
        with holders.pop():
            assert status() == psutil.STATUS_STOPPED
        assert status() != psutil.STATUS_STOPPED
    with stopped([process.pid]):  # which is gone
        assert process.returncode == 0


@pytest.mark.parametrize("trouble", ["", "wrong"])
def test_the_next_family_goes_on_in_a_process_only_if_all_went_well_there(jobs, trouble):
    first, second = (rows_of(job)[0]["details"]["pid"] for job in jobs(shares=True, TROUBLE=trouble))
    assert (first == second) == (not trouble) and not psutil.pid_exists(second)


@pytest.mark.parametrize(
    ("gib", "rehearsing"), [(80, ["kernels", "attention", "float8", "train-torch", "train-jax", "inference"]), (32, [])]
)
def test_families_rehearse_only_where_the_largest_case_leaves_room(gib, rehearsing):
    found = Found(device=replace(H100, memory_bytes=gib * 2**30), resource="GPU")
    coming = upcoming(assign(build_plan(), [Host(name="a", devices=(found,))]), ())
    assert [each.family.family.name for (each,) in coming if each.rehearses] == rehearsing


def test_devices_begin_a_load_together_and_one_that_lags_is_waited_for_once(monkeypatch):
    barrier, order = start_barrier.StartBarrier({"a": "xyz", "b": "xyz", "other model": "w"}), []
    first = threading.Thread(target=lambda: (barrier.reach("a", "x", waits=True), order.append("a")))
    first.start()
    time.sleep(0.1)
    order.append("b")
    barrier.reach("b", "x", waits=True)
    first.join()
    assert order == ["b", "a"]
    for name, wait_s in (("y", 0.01), ("z", 600)):
        monkeypatch.setattr(start_barrier, "WAIT_S", wait_s)
        barrier.reach("a", name, waits=True)


def test_a_fork_behaves_as_a_fresh_process_would_and_one_stands_in_where_there_is_no_server(monkeypatch):
    def start(job, way):
        process = Process("tests.families.telling", job, {**way, "WORD": job}, may_fork=True)
        return process, process.next_event(120)

    path = {"PYTHONPATH": str(PROJECT)}
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))
    with fork_server({}) as socket:
        way = {SERVER_VARIABLE: socket}
        assert eventually(lambda: os.path.exists(way[SERVER_VARIABLE]), 60)
        (crashing, told), (raising, _), (waiting, alive) = (
            start(job, way | path) for job in ("crash", "raise", "wait")
        )
        assert (told["has_torch"], told["word"]) == (True, "crash") and told["group"] == told["pid"]
        assert crashing.next_event(60) is None and signal.SIGSEGV.name in crashing.describe_death()
        assert raising.next_event(60) is None and "KeyError: 'raise'" in raising.last_exception()
        assert all(process.end() for process in (crashing, raising, waiting)) and not psutil.pid_exists(alive["pid"])
    fresh, told = start("wait", way | path)
    assert not told["has_torch"] and fresh.end()


def test_a_process_whose_log_has_moved_takes_a_long_word_whatever_the_programs_socket_timeout(tmp_path):
    process = Process("tests.families.echoing", None, {"PYTHONPATH": str(PROJECT)})
    socket.setdefaulttimeout(30)
    try:
        process.move_output_to((tmp_path / "log").open("a+b"))
        process.give_turn("x" * 2**20)
        assert process.next_event(60) == 2**20
    finally:
        socket.setdefaulttimeout(None)
        process.end()
    assert (tmp_path / "log").read_text().split() == ["after", "before"]
