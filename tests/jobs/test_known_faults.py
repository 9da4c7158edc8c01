"""A job whose ranks 2 and 3 are stuck in one collective, beside a dataset of its six hosts."""

from datetime import datetime

import pytest

from benchmarks.diagnose import BEGAN_AT, nccl_dump
from orchestrator.store import telemetry
from tests.jobs.made_up import placed, reading, timed_out, write_dumps
from tests.state.nights import Fleet

OFF_THE_BUS = {"status": "error", "message": "it fell off the bus", "severity": "fail", "action": "reboot"}
OFF_THE_BUS |= {"cause": "xid-79"}


@pytest.fixture
def fleet(cli):
    fleet = Fleet(cli.folder / "results", hosts=6, per_host=2, days_ago=5)
    fleet.check()
    fleet.day = 2
    return fleet


def write_job(fleet, finished=39, late_s=0, domain=""):
    (folder := fleet.folder.parent / "job").mkdir()
    clock_s, stuck = fleet.now.timestamp() - BEGAN_AT, finished < 40
    dumps = [
        nccl_dump(rank, 6, 2, 40, finished - (stuck and rank in (2, 3)), late_s * (rank == 2), clock_s)
        for rank in range(6)
    ]
    (folder / "job.out").write_text(
        "\n".join(placed(rank, 6, host + domain, gpu=1) for rank, host in enumerate(fleet.hosts))
    )
    return write_dumps(folder, dumps)


def fail(fleet, card):
    passed = {"family": "health", "case_name": "gpu", "value": float("nan"), "unit": None}
    fleet.store(None, lambda each: passed | (OFF_THE_BUS if each == card else {}))


def test_a_failure_of_one_suspects_gpu_in_the_jobs_time_is_the_cause(cli, fleet):
    job = write_job(fleet)
    fail(fleet, "GPU-gpu003-1")
    found = cli.json("diagnose", job, status=1)
    assert reading(found) == ("hung", "hardware", [2]) and 3 in found["waiting"]
    assert "gpu003 GPU 1: it fell off the bus" in found["suspects"][0]["message"]


@pytest.mark.parametrize(("card", "days_later"), [("GPU-gpu003-0", 0), ("GPU-gpu001-1", 0), ("GPU-gpu003-1", 2)])
def test_a_failure_elsewhere_or_later_is_only_mentioned(cli, fleet, card, days_later):
    job = write_job(fleet)
    fleet.day += days_later
    fail(fleet, card)
    found = cli.json("diagnose", job, status=1)
    assert reading(found) == ("hung", "unknown", [2, 3]) and "There is also incident" in found["evidence"][-1]


@pytest.mark.parametrize("domain", ["", ".example.org"])
def test_a_stragglers_gpu_that_watch_saw_throttled_is_the_cause_and_no_incident_opens(cli, fleet, domain):
    job, at = write_job(fleet, finished=40, late_s=0.05, domain=domain), fleet.now.timestamp()
    for host in fleet.hosts:
        readings = {"sm_clock_mhz": 900, "slowed": 0.8} if host == "gpu003" else {"sm_clock_mhz": 1400, "slowed": 0}
        telemetry.save(fleet.dataset, host, [telemetry.Summary(at - 100, at + 200, {"GPU 1": readings})])
    found = cli.json("diagnose", job, status=1)
    assert reading(found) == ("slow", "hardware", [2]) and found["suspects"][0]["cause"] == "throttled"
    assert not list(fleet.memory().fleet().incidents())


def test_a_failure_a_timeout_before_the_first_line_of_trouble_explains_a_log_alone(cli, fleet):
    printed = datetime.fromtimestamp(fleet.now.timestamp() + 600)
    lines = [placed(rank, 6, host, gpu=1) for rank, host in enumerate(fleet.hosts)]
    lines += [timed_out(rank).replace("1231 08:03:49", f"{printed:%m%d %T}") for rank in range(6)]
    (cli.folder / "job.out").write_text("\n".join(lines).replace("=25000", "=600000"))
    fail(fleet, "GPU-gpu003-1")
    assert reading(cli.json("diagnose", "job.out", status=1)) == ("hung", "hardware", [2])


def test_it_says_which_part_the_suspects_share(cli, fleet):
    racks = 'topology: [{hosts: "gpu[003-004]", rack: r2}, {hosts: "gpu[001-006]", pdu: p1}]'
    (cli.folder / "site.yaml").write_text(racks)
    told = cli.json("diagnose", write_job(fleet), "--config", "site.yaml", status=1)["evidence"][-1]
    assert "share rack r2," in told and "p1" not in told
