"""Who is waited for, and what a resumed run makes of hosts and devices that have come since."""

import time
from dataclasses import replace

import pytest

from orchestrator.deadline import within
from orchestrator.errors import UsageError
from orchestrator.fleet import hosts, resume, survey
from orchestrator.fleet.hosts import Host
from orchestrator.fleet.request import ExpectedHosts
from orchestrator.fleet.run import record_intent
from orchestrator.hardware.found import Found, Problem, unidentified
from orchestrator.plan.build import build_plan
from orchestrator.store.manifest import new_manifest
from orchestrator.store.recorder import Recorder
from tests.support import H100

AWAY = Problem("unavailable", "away")


def joined(name, gpus=1, address="127.0.0.1"):
    devices = tuple(Found(device=replace(H100, device_id=f"{name}-{n}"), resource="GPU") for n in range(gpus))
    return Host(name=name, hostname=name, address=address, node_id=name, devices=devices)


@pytest.mark.parametrize(
    ("globs", "expected", "absent"),
    [
        ([], ExpectedHosts(names=("localhost", "127.0.0.5")), ["127.0.0.5"]),
        (["gpu-*"], ExpectedHosts(names=("127.0.0.5",)), ["127.0.0.5"]),
        (["gpu-1"], ExpectedHosts(names=("127.0.0.5",)), []),
        (["gpu-*"], ExpectedHosts(count=2), ["expected-node-2-of-2"]),
    ],
)
def test_an_absent_host_that_a_filter_may_mean_is_reported(monkeypatch, globs, expected, absent):
    monkeypatch.setattr(survey, "_joined_hosts", lambda: [joined("gpu-1")])
    plan = build_plan(families=["gemm"], hosts=globs, overrides=["limits.join_wait_s=0"])
    assert survey._wait_for_hosts(plan, expected, print)[1] == absent


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"accelerators": ["B200"]}, "--accelerator 'B200' matches none of: H100-SXM"),
        ({"devices": ["gpu-1:7"]}, "'gpu-1:7' is no UUID"),
    ],
)
def test_a_filter_must_match_a_device(monkeypatch, filters, message):
    monkeypatch.setattr(survey, "_joined_hosts", lambda: [replace(joined("gpu-1"), withheld=0)])
    monkeypatch.setattr(survey, "_take_inventories", lambda hosts, *_: hosts)
    with pytest.raises(UsageError, match=message):
        survey.survey(build_plan(families=["gemm"], **filters), ExpectedHosts(), print)


def first_run(*fleet):
    manifest, new_rows = new_manifest("r", {}), []
    record_intent(manifest, fleet, [])
    recorder = Recorder(None, "r", {}, new_rows.append)
    for device_id, device in manifest.devices.items():
        ((family, (name,)),) = manifest.worklists[device["worklist"]].items() or [("gemm", ["x"])]
        status = "unavailable" if family == "inventory" else "ok"
        recorder.recall([{"device_id": device_id, "family": family, "case_name": name, "attempt": 1, "status": status}])
    return manifest, recorder, new_rows


def test_a_cloud_worker_that_came_late_takes_one_open_place():
    places = (hosts.unreachable(Host(name=f"expected-node-{n}-of-3"), AWAY) for n in (2, 3))
    manifest, recorder, rows = first_run(joined("head"), *places)
    kept = resume.hosts_of_the_run([joined("head"), joined("late")], manifest, recorder)
    assert [host.name for host in kept] == ["head", "late"]
    assert [(row["host"], row["status"]) for row in rows] == [("expected-node-2-of-3", "skipped")]


@pytest.mark.parametrize(("gpus_now", "retired"), [(2, ["a:gpu-1"]), (1, [])])
def test_a_lost_gpus_stand_in_is_retired_only_when_the_gpu_is_back(gpus_now, retired):
    before = joined("a")
    manifest, recorder, rows = first_run(
        replace(before, devices=(*before.devices, unidentified("a:gpu-1", "GPU", AWAY)))
    )
    record_intent(manifest, [joined("a", gpus_now)], [])
    resume.retire_unplanned([joined("a", gpus_now)], manifest, recorder)
    assert [row["device_id"] for row in rows] == retired


def test_a_call_that_never_answers_is_left_behind():
    with pytest.raises(TimeoutError, match="no answer"):
        within(0.05, lambda: time.sleep(30))
