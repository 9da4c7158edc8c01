"""What `repair` does, on a real dataset with real verdicts. NVSentinel's failures are named by their issues there."""

import contextlib
import itertools
import json
import os
from fractions import Fraction

import pytest

from orchestrator.causes import CAUSES
from orchestrator.errors import UsageError
from orchestrator.fleet.holding import hold_all, hold_expected, hold_surveyed
from orchestrator.fleet.hosts import Host
from orchestrator.model import Incident, Moment, Part
from orchestrator.operate.repair.load_test import LoadTest
from orchestrator.operate.repair.steps import most_out
from orchestrator.operate.scheduler import Node, nodes_by_host
from orchestrator.plan.build import build_plan
from orchestrator.report.prometheus import metrics
from orchestrator.report.status import remarks
from orchestrator.store import holds
from orchestrator.store.dataset import Dataset
from orchestrator.store.repairs import load_repairs, path_of
from tests.incidents.site import DAY, HOUR, RAILS, Site
from tests.operate.cluster import Cluster, Killed
from tests.support import eventually

CARD, OTHER_CARD = "GPU-gpu1-0", "GPU-gpu1-1"
TO_SERVICE = ["drain gpu1", "reboot gpu1", "test gpu1", "resume gpu1"]


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path / "results", monkeypatch, hosts=6)


@pytest.fixture
def cluster(site, monkeypatch):
    return Cluster(site, monkeypatch)


def test_a_host_is_drained_rebooted_once_its_jobs_have_ended_tested_and_resumed(site, cluster, cli):
    cluster.always_measures = True
    cluster.set("gpu1", jobs=("4711",))
    cluster.fail(CARD)
    assert cluster.repair(3) == ["drain gpu1"]
    assert cluster.last_told() == ("wait", "it runs 1 job: 4711")
    assert "Drained by `repair`: gpu1" in remarks(site.status())
    assert 'fleetmark_host_repair{source="status",host="gpu1",step="drain"} 1' in metrics(site.status(), "status")
    cluster.set("gpu1", jobs=())
    assert [cluster.repair() for _ in range(3)] == [["reboot gpu1"], ["test gpu1", "resume gpu1"], []]
    assert site.troubles() == {} and not any(host.repair for host in site.status().hosts)
    stored = cli.json(
        "query", "select step, outcome, cause from repairs join incidents using (incident) order by began_at"
    )
    assert [tuple(row.values()) for row in stored] == [
        (step, "passed" if step == "test" else "done", "xid-79") for step in ("drain", "reboot", "test", "resume")
    ]


def test_a_person_is_told_of_a_job_that_outlasts_a_day_and_the_repair_goes_on_after_it(site, cluster):
    cluster.set("gpu1", jobs=("4711",))
    cluster.fail(CARD)
    assert cluster.repair() == ["drain gpu1"]
    site.wait(23 * HOUR)
    assert cluster.repair() == [] and cluster.last_told()[0] == "wait"
    site.wait(HOUR)
    assert cluster.repair(3) == []
    assert cluster.last_told()[1].startswith("over 24 hours after its drain it still runs 1 job: 4711.")
    assert 'fleetmark_host_repair{source="status",host="gpu1",step="person"} 1' in metrics(site.status(), "status")
    why = "over 24 hours after its drain it still runs 1 job: 4711"
    assert f"Drained, and waiting for a person: gpu1 ({why})" in remarks(site.status())
    assert [each.step for each in load_repairs(site.dataset).actions["gpu1"]] == ["drain", "person"]
    cluster.set("gpu1", jobs=())
    assert cluster.repair(2) == TO_SERVICE[1:]


def backdate(folder, seconds):
    """The store stamps a file by the real clock, and not by the site's."""
    for path in folder.iterdir():
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


@pytest.mark.parametrize(("xid", "cure"), [(79, "reboot"), (119, "reset-gpu")])
def test_a_node_that_a_run_holds_is_drained_but_not_cured_however_long_the_run_takes(site, cluster, xid, cure):
    for card in (CARD, "GPU-gpu2-0"):
        cluster.fail(card, xid)
    with holds.Hold(site.dataset, "by-hand") as hold:
        hold.cover(["GPU1.example.org", "gpu3"])
        assert cluster.repair(2) == ["drain gpu1", "drain gpu2", f"{cure} gpu2"]
        site.wait(900 * DAY)  # or `repair`'s clock is wrong
        assert not any(step.endswith("gpu1") for step in cluster.repair())
        assert ("gpu1", "wait", f"its {cure} follows a run that is using it") in [each[:3] for each in cluster.told]
    assert cluster.repair() == [f"{cure} gpu1"]


def test_a_node_that_has_passed_gets_no_jobs_until_a_killed_runs_hold_has_lapsed(site, cluster):
    cluster.fail(CARD)
    cluster.refuses = ("resume",)
    assert cluster.repair(3) == TO_SERVICE[:3]
    cluster.refuses = ()
    holds.Hold(site.dataset, "killed").cover(["gpu1"])
    assert cluster.repair() == []
    backdate(site.folder / holds.FOLDER, holds.LASTS_S)
    assert cluster.repair() == ["resume gpu1"]


def test_a_run_renews_its_hold(site, monkeypatch):
    monkeypatch.setattr(holds, "RENEW_S", 0.01)
    with holds.Hold(site.dataset, "long") as hold:
        hold.cover(["gpu1"])
        os.utime(site.folder / holds.FOLDER / "_long.txt", (0, 0))
        assert eventually(lambda: holds.held_hosts(site.dataset, HOUR) == {"gpu1"})
    assert not os.listdir(site.folder / holds.FOLDER)


def test_a_run_that_begins_after_the_plan_was_made_is_not_rebooted_under(site, cluster, monkeypatch):
    cluster.fail(CARD)
    assert cluster.repair() == ["drain gpu1"]
    monkeypatch.setattr(cluster, "effect", lambda: holds.Hold(site.dataset, "late").cover(["gpu1"]))
    assert cluster.repair() == [] and cluster.last_told()[0] == "wait"
    assert [each.step for each in load_repairs(site.dataset).actions["gpu1"]] == ["drain"]


@pytest.mark.parametrize(
    ("tags", "waited_s", "held"), [([], 0, {"gpu2"}), (["repair=1"], 0, {"gpu1", "gpu2"}), ([], 1800, {"gpu1", "gpu2"})]
)
def test_a_run_leaves_out_a_host_that_repair_is_at_work_on(site, cluster, tags, waited_s, held):
    cluster.fail(CARD)
    cluster.comes_back = False
    assert cluster.repair(2) == TO_SERVICE[:2]
    site.wait(900 * DAY)  # by the wrong clock of the run's host
    backdate(site.folder / "_repairs", waited_s)
    plan = build_plan(preset="quick", tags=tags, hosts=["gpu[1-3]"], overrides=["expect_hosts=gpu[2-4]"])
    surveyed = [Host(name=name, hostname=name, node_id=name) for name in ("gpu1", "gpu2")]
    with holds.Hold(site.dataset, "night") as hold:
        hold_expected(hold, plan)
        assert holds.held_hosts(site.dataset, 0) == {"gpu2", "gpu3"}
        hosts = hold_surveyed(hold, plan, surveyed, site.dataset)
        assert holds.held_hosts(site.dataset, 0) == held
    untested = {host.name for host in hosts for found in host.devices if "--resume night" in found.problem.message}
    assert untested == {"gpu1", "gpu2"} - held


def test_a_run_whose_driver_has_another_dataset_keeps_off_repairs_too(site, cluster, tmp_path):
    cluster.fail(CARD)
    cluster.comes_back = False
    assert cluster.repair(2) == TO_SERVICE[:2]
    told_of = hold_all(site.dataset, "far")
    cluster.fail("GPU-gpu2-0")
    assert cluster.repair(2) == ["drain gpu2"]
    surveyed = [Host(name=name, hostname=name, node_id=name) for name in ("gpu1", "gpu3")]
    with holds.Hold(heads := Dataset(tmp_path / "head"), "far") as hold:
        hosts = hold_surveyed(hold, build_plan(preset="quick"), surveyed, heads, told_of)
    assert [host.name for host in hosts if host.node_id] == ["gpu3"]


@pytest.mark.parametrize(("state", "step"), [({}, "wait"), ({"is_theirs": True}, "leave")])
def test_a_person_is_no_longer_asked_for_once_the_node_waits_for_something_else(site, cluster, state, step):
    cluster.fail(CARD)
    assert cluster.repair(2, allowed=()) == ["drain gpu1"] and cluster.last_told()[0] == "person"
    cluster.boot("gpu1")
    cluster.set("gpu1", **state)
    with holds.Hold(site.dataset, "night") as hold:
        hold.cover(["gpu1"])
        assert cluster.repair(2) == []
    assert [host.repair["step"] for host in site.status().hosts if host.repair] == [step]
    cluster.set("gpu1", is_theirs=False)
    assert cluster.repair() == TO_SERVICE[2:]


def test_a_reset_that_cures_is_followed_by_no_reboot(cluster):
    cluster.fail(CARD, 119)
    assert cluster.repair(5) == ["drain gpu1", "reset-gpu gpu1", "test gpu1", "resume gpu1"]
    assert cluster.commands[0] == f"nvidia-smi --gpu-reset --id={CARD}"


def test_a_reset_that_cannot_be_made_leads_to_a_reboot(cluster):
    cluster.cured_by = ("reboot",)
    cluster.fail(CARD, 119)
    assert cluster.repair(5) == ["drain gpu1", "reset-gpu gpu1", *TO_SERVICE[1:]]


def test_1543_a_fault_that_nothing_cures_gets_one_reset_and_one_reboot_and_then_a_person(site, cluster):
    cluster.fail(CARD, 119, persists=True)
    assert cluster.repair(7) == ["drain gpu1", "reset-gpu gpu1", "test gpu1", "reboot gpu1", "test gpu1"]
    site.wait(3 * DAY)
    assert cluster.repair(2) == []
    assert cluster.last_told()[0] == "person"
    assert "Drained, and waiting for a person: gpu1 (the reboot did not cure it)" in remarks(site.status())

    cluster.set("gpu1", is_ours=False)  # by hand, and unrepaired
    assert cluster.repair(3) == ["drain gpu1"]


def test_695_a_host_that_looks_well_while_idle_stays_out(site, cluster):
    cluster.fail(CARD, persists=True)
    assert cluster.repair(2) == TO_SERVICE[:2]
    assert not site.check("gpu1").hosts_to_drain()
    assert cluster.repair(3) == ["test gpu1"]
    assert cluster.last_told()[1].startswith("the reboot did not cure it. GPU 0: it fell off the bus")


def test_1280_a_node_that_is_back_in_use_is_not_rebooted_for_an_old_fault(site, cluster):
    cluster.set("gpu1", jobs=("1",))
    cluster.fail(CARD)
    cluster.repair()
    cluster.boot("gpu1")
    site.check("gpu1", active=True)
    cluster.set("gpu1", is_ours=False, jobs=("2",))
    assert cluster.repair(3) == []
    assert [each.step for each in load_repairs(site.dataset).actions["gpu1"]] == ["drain", "release"]


def test_1280_a_fault_that_was_last_seen_long_ago_is_tested_before_any_reboot(site, cluster):
    cluster.fail(CARD)
    cluster.boot("gpu1")
    site.wait(2 * DAY)
    assert cluster.repair(4) == ["drain gpu1", "test gpu1", "resume gpu1"]


def test_1536_a_new_fault_during_a_repair_is_repaired_too(cluster):
    cluster.fail(CARD, 119)
    assert cluster.repair(2) == ["drain gpu1", "reset-gpu gpu1"]
    cluster.fail(OTHER_CARD, 79, persists=True)
    assert cluster.repair(2) == ["test gpu1", "reboot gpu1"]
    cluster.under_load.clear()
    assert cluster.repair(2) == ["test gpu1", "resume gpu1"]


def test_1536_a_fault_that_follows_a_passed_test_voids_it(site, cluster):
    cluster.fail(CARD)
    cluster.refuses = ("resume",)
    assert cluster.repair(3) == TO_SERVICE[:3]
    cluster.refuses = ()
    cluster.fail(OTHER_CARD)
    site.resolve("gpu1")
    assert cluster.repair(2) == ["test gpu1", "resume gpu1"]


def test_1808_a_reboot_that_never_ends_goes_to_a_person_and_a_late_boot_is_still_tested(site, cluster):
    cluster.comes_back = False
    cluster.fail(CARD)
    assert cluster.repair(4) == TO_SERVICE[:2]
    assert cluster.last_told()[0] == "wait"
    site.wait(HOUR)
    assert cluster.repair() == []
    assert cluster.last_told()[1].startswith("the reboot failed, since it was not back after 30 minutes")
    cluster.boot("gpu1")
    assert cluster.repair() == TO_SERVICE[2:]


def test_127_a_third_failure_in_30_days_keeps_a_host_out_until_it_is_resolved(site, cluster):
    for _ in range(2):
        cluster.fail(CARD)
        assert cluster.repair(3) == TO_SERVICE
        site.wait(2 * DAY)
    cluster.fail(CARD)
    assert cluster.repair(3) == ["drain gpu1"]
    cluster.boot("gpu1")
    assert cluster.repair(2) == []
    site.resolve("gpu1")
    assert cluster.repair() == TO_SERVICE[2:]


def test_127_a_host_that_drops_one_card_after_another_is_rebooted_only_twice_in_30_days(site, cluster):
    for card in (CARD, OTHER_CARD):
        cluster.fail(card)
        assert cluster.repair(3) == TO_SERVICE
    cluster.fail(CARD)
    assert cluster.repair(2) == ["drain gpu1"]
    assert cluster.last_told()[1].startswith("it has needed a reset or a reboot twice before in 30 days")
    cluster.boot("gpu1")
    site.resolve("gpu1")
    assert cluster.repair() == TO_SERVICE[2:]
    cluster.fail(OTHER_CARD)
    assert cluster.repair(2) == TO_SERVICE[:2]


def test_a_node_that_each_test_crashes_goes_to_a_person(site, cluster):
    cluster.fail(CARD)
    cluster.repair(2)
    cluster.is_reachable = False
    for _ in range(5):
        cluster.repair()
        cluster.boot("gpu1")
        site.wait(HOUR)
    assert sum(command[0] == "run" for command in cluster.commands) == 3
    assert cluster.last_told()[1].startswith("it has restarted after each of 3 tests")
    cluster.is_reachable = True
    site.resolve("gpu1")
    assert cluster.repair() == TO_SERVICE[2:]


def test_damage_waits_for_a_new_card_which_is_noticed_and_tested(site, cluster):
    site.wrong.add(CARD)
    site.run()
    assert cluster.repair(3) == ["drain gpu1"]
    site.swap("gpu1", 0)
    assert cluster.repair(2) == TO_SERVICE[2:]


@pytest.mark.parametrize("allowed", [(), ("reset-gpu",)])
def test_what_is_not_allowed_waits_for_a_person(cluster, allowed):
    cluster.fail(CARD)
    assert cluster.repair(3, allowed=allowed) == ["drain gpu1"]
    assert cluster.last_told()[1].startswith("--allow does not permit the reboot that it needs")
    cluster.boot("gpu1")
    assert cluster.repair(allowed=allowed) == TO_SERVICE[2:]


def test_a_slow_card_that_a_person_calls_repaired_must_pass_the_case_that_it_failed(site, cluster):
    site.run()
    site.speed[CARD] = 0.7
    site.run()
    assert cluster.repair(3) == ["drain gpu1", "test gpu1"]  # since its cause is unknown
    site.resolve("gpu1")
    assert cluster.repair(3) == ["test gpu1"]
    assert site.troubles() == {"gpu1": "fail"}
    site.speed.clear()
    site.resolve("gpu1")
    assert cluster.repair() == TO_SERVICE[2:]
    assert "--family=gemm" in cluster.commands[-2] and "--active" in cluster.commands[-1]


def test_a_port_that_is_up_again_is_tested_with_partners(site, cluster):
    site.rails_down["gpu1"] = RAILS[:1]
    site.check("gpu1")
    assert cluster.repair(2) == ["drain gpu1"]
    site.rails_down.clear()
    assert cluster.repair() == TO_SERVICE[2:]
    assert cluster.commands[-2][0] == "beside" and "collectives" in cluster.commands[-2]


def test_an_xid_that_only_the_test_of_links_brings_on_is_not_cleared_by_the_check_after_it(site, cluster):
    site.rails_down["gpu1"] = RAILS[:1]
    site.check("gpu1")
    cluster.repair(2)
    site.rails_down.clear()
    cluster.with_partners[CARD] = 119
    assert "resume gpu1" not in cluster.repair(4)
    assert cluster.last_told()[0] == "person"


def test_a_link_that_has_no_partner_is_not_taken_to_have_passed(site, cluster):
    link = CAUSES["port-down"].finding(Part("gpu1", name="network"), "slow", "", family="collectives")
    incident = Incident(id="a", first=link, findings=[], opened=Moment(0, 0, "night"), seen=Moment(0, 0))
    outcome, detail = LoadTest(cluster, site.dataset).test(cluster.state["gpu1"], [incident], [])
    assert outcome == "unclear" and "its links cannot be tested" in detail


def test_a_node_that_cannot_be_reached_is_never_resumed_and_is_tried_again_each_hour(site, cluster):
    cluster.fail(CARD)
    cluster.is_reachable = False
    assert cluster.repair(9) == TO_SERVICE[:2]
    assert sum(command[0] == "run" for command in cluster.commands) == 3
    assert "No route to host" in cluster.last_told()[1]
    cluster.is_reachable = True
    site.wait(HOUR)
    assert cluster.repair() == TO_SERVICE[2:]


def test_a_node_that_a_hook_drained_is_tested_though_the_dataset_knows_no_fault(cluster):
    cluster.set("gpu2", is_ours=True)
    assert cluster.repair(3) == ["test gpu2", "resume gpu2"]


def test_an_acknowledged_fault_is_not_drained_and_does_not_bring_a_node_back(site, cluster):
    cluster.fail(CARD)
    cluster.repair()
    cluster.fail("GPU-gpu2-1")
    site.ack("gpu[1-2]")
    assert cluster.repair(2) == []
    assert cluster.out() == ["gpu1"]


@pytest.mark.parametrize("by_hook", [False, True])
def test_a_fault_that_was_acknowledged_in_service_does_not_keep_a_node_out_after_another(site, cluster, by_hook):
    site.run()
    site.speed[OTHER_CARD] = 0.7
    site.run()
    site.ack("gpu1")
    cluster.fail(CARD)
    cluster.set("gpu1", is_ours=by_hook)
    assert cluster.repair(3) == TO_SERVICE[by_hook:]


def test_a_node_that_a_hook_drained_for_a_fault_that_is_now_acknowledged_stays_out(site, cluster):
    cluster.fail(CARD)
    cluster.set("gpu1", is_ours=True)
    site.ack("gpu1")
    assert cluster.repair(2) == []


def test_a_fault_of_most_hosts_drains_none(site, cluster):
    site.rails_down = dict.fromkeys(site.hosts[:4], RAILS[:1])
    for host in site.hosts:
        site.check(host)
    assert cluster.repair() == []


def test_the_worst_go_first_and_the_rest_only_raise_an_alert(site, cluster):
    site.speed = {CARD: 0.8, "GPU-gpu2-1": 0.5}
    site.run()
    cluster.fail("GPU-gpu3-0")
    one = {"max_out": Fraction(1, 10)}
    assert cluster.repair(**one) == ["drain gpu3"]
    assert [(told.node, told.step) for told in cluster.told if told.is_trouble] == [
        ("gpu2", "alert"),
        ("gpu1", "alert"),
    ]
    assert "Failing and in service, since `repair` is at its limit: gpu[1-2]" in remarks(site.status())
    cluster.refuses = ("resume",)
    assert cluster.repair(3, **one) == ["reboot gpu3", "test gpu3"]
    cluster.refuses = ()
    assert cluster.repair(**one) == ["resume gpu3", "drain gpu2"]
    assert [each.step for each in load_repairs(site.dataset).actions["gpu1"]] == ["alert"]


@pytest.mark.parametrize(
    ("nodes", "percent", "most"), [(400, 10, 40), (19, 10, 1), (5, 10, 1), (100, 29, 29), (9, 0, 0)]
)
def test_the_limit_is_rounded_down_to_no_less_than_one(nodes, percent, most):
    assert most_out(nodes, Fraction(percent, 100)) == most


def test_a_node_that_someone_else_has_taken_out_is_never_touched_even_in_the_middle_of_a_repair(cluster):
    cluster.set("gpu2", is_theirs=True)
    cluster.fail("GPU-gpu2-1")
    cluster.fail(CARD)
    assert cluster.repair() == ["drain gpu1"]
    cluster.set("gpu1", is_ours=False, is_theirs=True)
    assert cluster.repair(2) == []


def test_what_others_drain_during_a_call_is_left_alone_and_counts_towards_the_limit(site, cluster, monkeypatch):
    def drain(node, reason):
        Cluster.drain(cluster, node, reason)
        cluster.set("gpu2", is_theirs=True)
        cluster.set("gpu6", is_ours=True)
        cluster.set("gpu5", is_ours=True)

    for host in site.hosts[:3]:
        cluster.fail(f"GPU-{host}-0")
    monkeypatch.setattr(cluster, "drain", drain)
    assert cluster.repair() == ["drain gpu1"]
    assert [told.step for told in cluster.told] == ["drain", "leave", "alert"]


def test_the_alert_of_the_limit_ends_when_a_person_drains_the_node(site, cluster):
    cluster.fail(CARD)
    cluster.repair(max_out=0)
    cluster.set("gpu1", is_theirs=True)
    assert cluster.repair(2, max_out=0) == []
    assert cluster.last_told()[0] == "leave" and not any(host.repair for host in site.status().hosts)


def test_a_drain_that_is_refused_again_and_again_is_stored_once(site, cluster):
    cluster.fail(CARD)
    cluster.refuses = ("drain",)
    cluster.repair(3)
    assert [(each.step, each.outcome) for each in load_repairs(site.dataset).actions["gpu1"]] == [("drain", "failed")]


def test_no_second_dataset_is_started_when_the_mount_goes(site, cluster, tmp_path):
    repairer = cluster.repairer()
    site.folder.rename(tmp_path / "away")
    with pytest.raises(UsageError, match="mount it"):
        repairer.take_steps()
    assert not site.folder.exists()


def test_a_dry_run_tells_the_plan_and_changes_nothing(site, cluster):
    cluster.fail(CARD)
    cluster.repairer().show_plan()
    assert [(told.node, told.step) for told in cluster.told] == [("gpu1", "drain")]
    assert cluster.done == [] and load_repairs(site.dataset).actions == {}


def test_a_damaged_record_is_named_and_kept_and_its_node_left_alone(site, cluster):
    cluster.fail(CARD)
    cluster.repair()
    site.dataset.write(path_of("gpu1"), json.dumps([{"step": "drain"}]).encode())
    assert cluster.repair() == []
    assert cluster.told[-1].is_trouble and "restore or remove it" in cluster.told[-1].note


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_kill_before_any_write_or_command_changes_nothing_of_the_outcome(tmp_path, monkeypatch):
    for effects in itertools.count():
        cluster = Cluster(Site(tmp_path / str(effects), monkeypatch, hosts=1), monkeypatch)
        cluster.cured_by, cluster.effects_left = ("reboot",), effects
        cluster.fail(CARD, 119)
        began = cluster.site.now
        with contextlib.suppress(Killed):
            cluster.repair(4)
        if cluster.effects_left >= 0:
            break
        cluster.effects_left = float("inf")
        while cluster.repair() or cluster.told:
            assert cluster.site.now < began + HOUR
        steps = [step.split()[0] for step, _ in itertools.groupby(cluster.done)]
        assert steps == ["drain", "reset-gpu", "reboot", "test", "resume"], effects
        assert [cluster.done.count(f"{step} gpu1") for step in ("drain", "reboot", "resume")] == [1, 1, 1], effects
        assert not any(host.repair for host in cluster.site.status().hosts), effects
    assert effects == 16


NODES = [Node(name=name) for name in ("a", "a1", "b.example.org", "d.east", "d.west", "e.east")]


def test_a_host_is_found_with_or_without_its_domain_and_under_its_nodes_host_name():
    found = nodes_by_host(["A.example.org", "b", "c.example.org"], [*NODES, Node(name="n3", hostname="c")])
    assert [node.name for node in found.values()] == ["a", "b.example.org", "n3"]


def test_a_name_that_is_not_plainly_one_nodes_is_none():
    assert nodes_by_host(["ALL", "a[1-2]", "*", ".", "", "d", "e.west", "a1,d.east"], NODES) == {}
