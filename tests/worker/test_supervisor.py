"""A node's supervisor with real processes, and without Ray."""

import itertools
import json
import os
from dataclasses import replace

import psutil

from orchestrator.hardware import cpu
from orchestrator.worker import processes
from orchestrator.worker.inventory import take_inventory
from orchestrator.worker.supervisor import run_family
from tests.support import FAKES, SCRIPTED, as_row, job_for, planned_family, rows_of
from tests.worker.gpus import fake_gpus


def supervise(family, env=None):
    report = run_family(job_for(family, [cpu.discover()], 1.5, env=env or {}), lambda result: None)
    return [as_row(result.outcome) for result in report.results], report


def test_a_process_that_cannot_be_killed_does_not_hold_up_the_run(monkeypatch):
    survivors = []
    monkeypatch.setattr(processes, "KILL_WAIT_S", 0.1)
    # No test can put a process into an uninterruptible driver call, so the signal is withheld instead.
    monkeypatch.setattr(processes.os, "killpg", lambda pid, number: survivors.append(os.dup(_input_of(pid))))
    outcomes, report = supervise(planned_family(SCRIPTED, "steps=hang,ok"))
    for descriptor in survivors:
        os.close(descriptor)
    assert [outcome["status"] for outcome in outcomes] == ["timeout", "unavailable"]
    assert "cannot be killed" in outcomes[1]["message"] and report.stuck == {"cpu"}


def _input_of(pid):
    """Our end of a child's standard input. While a copy is open, the child's guard does not kill it either."""
    pipe = os.readlink(f"/proc/{pid}/fd/0")
    descriptors = (entry for entry in os.scandir("/proc/self/fd"))
    return next(int(entry.name) for entry in descriptors if os.readlink(entry.path) == pipe)


def test_a_device_that_hangs_every_time_is_given_up():
    outcomes, _ = supervise(planned_family(SCRIPTED, "steps=hang,hang,hang,ok"))
    assert [outcome["status"] for outcome in outcomes] == ["timeout"] * 3 + ["unavailable"]


def test_each_family_gets_a_fresh_process_that_is_gone_afterwards():
    pids = {supervise(planned_family(SCRIPTED))[0][0]["details"]["pid"] for _ in range(2)}
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_eight_gpus_that_take_turns_start_together_and_one_that_crashes_costs_only_its_case(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(FAKES))
    monkeypatch.setenv("FAKE_GPUS", json.dumps([{"uuid": f"GPU-{n}"} for n in range(8)]))
    gpus = tuple(found for found in take_inventory(timeout_s=30).devices if found.resource == "GPU")
    job = job_for(planned_family(SCRIPTED, "steps=ok,segfault,ok"), gpus, layout="turns")
    first, *rest = job.queue
    outcomes = rows_of(replace(job, cases={f"GPU-{n}": (first,) for n in range(8)} | {"GPU-1": tuple(rest)}))
    assert [outcome["status"] for outcome in outcomes] == ["ok", "error", *["ok"] * 7]
    turns = [outcome["details"] for outcome in outcomes if outcome["status"] == "ok"]
    assert all(earlier["ended"] < later["began"] for earlier, later in itertools.pairwise(turns))
    assert max(turn["imported"] for turn in turns[2:]) < turns[0]["began"]


def test_a_missing_library_makes_only_its_family_unavailable(tmp_path):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(\"No module named 'torch'\")")
    env = {"PYTHONPATH": str(tmp_path)}
    outcomes, _ = supervise(planned_family("gemm"), env)
    assert {(o["status"], "No module named 'torch'" in o["message"]) for o in outcomes} == {("unavailable", True)}
    assert supervise(planned_family(SCRIPTED), env)[0][0]["status"] == "ok"


def test_discovery_that_blocks_ends_in_a_timeout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(FAKES))
    monkeypatch.setenv("FAKE_GPUS", json.dumps([{"uuid": "GPU-0", "blocks": True}]))
    assert take_inventory(timeout_s=2).problem.status == "timeout"


def test_two_models_of_one_host_do_not_measure_it_side_by_side(monkeypatch, tmp_path):
    first, second = fake_gpus(monkeypatch, tmp_path, 2)
    gpus = [first, replace(second, device=replace(second.device, model="another"))]
    family = planned_family(SCRIPTED, "steps=ok")
    earlier, later = (row["details"] for row in rows_of(job_for(family, gpus, layout="node")))
    assert earlier["ended"] < later["began"]
    assert len({row["details"]["pid"] for row in rows_of(job_for(family, gpus, layout="hosts"))}) == 1
