"""The fold on plain data: what opens an incident, and what ends it."""

from dataclasses import replace

import pytest

from orchestrator.causes import CAUSES
from orchestrator.incidents import order, views
from orchestrator.incidents.endings import ends_when
from orchestrator.incidents.fleet import fold
from orchestrator.incidents.named import named
from orchestrator.incidents.pruning import worth_keeping
from orchestrator.judge import rate_findings, row_findings  # noqa: F401  # for the causes that they declare
from orchestrator.model import ANY_RATE, DAY_S, Decision, Device, Ending, Finding, Inventory, Observation, Part

HOUR = 3600
LOG, PORTS, GEMM = "health kernel-log", "health ports", "gemm bf16"
CARD, PORT = Part("a", "GPU-0"), Part("a", name="mlx5_0")


def found(cause, part, source, **more):
    return CAUSES[cause].finding(part, "check", "", sources=frozenset([source]), label=cause, **more)


DOWN = found("port-down", PORT, PORTS)
DROP = found("port-flapping", PORT, PORTS, events=1, verdict="warn")
XID = found("xid-79", CARD, LOG, occurrence="boot-0 9.5")
WRONG = found("wrong", CARD, GEMM)
SLOW = Finding(
    part=CARD,
    cause="slow",
    kind="slow",
    verdict="fail",
    action="inspect",
    ending=Ending.FASTER,
    what="slow",
    sources=frozenset([GEMM]),
    shortfall=0.2,
    to_beat={GEMM: 660},
)


def check(hour, *findings, cards=("GPU-0", "GPU-1"), sources=(LOG,), **more):
    own = {
        "host": "a",
        "run_id": f"at-{hour}",
        "origin": "check",
        "began_at": hour * HOUR,
        "at": hour * HOUR + 1,
        "inventory": Inventory(tuple(Device(card, "H100-SXM", index, "cuda") for index, card in enumerate(cards))),
        "looked": {"": frozenset([LOG, PORTS])} | {card: frozenset(sources) for card in cards},
        "findings": findings,
        "boot_id": "boot-0",
    }
    return Observation(**own | more)


def run(hour, *findings, cards=("GPU-0", "GPU-1"), rate=790):
    loaded = frozenset(cards).difference(finding.part.device_id for finding in findings)
    rates = {card: {GEMM: rate} for card in cards}
    return check(hour, *findings, cards=cards, sources=(LOG, GEMM, ANY_RATE), origin="run", loaded=loaded, rates=rates)


def history(*observations, decisions=(), now=100 * DAY_S):
    return fold({"a": order.added([], observations, now)}, decisions, now)


def verdict(*observations, **options):
    return views.of_fleet(history(*observations, **options), "", 1e9).hosts[0].verdict


def decision(kind, hour, *observations):
    """About all that is open after these."""
    names = [name for each in history(*observations).incidents() if not each.ended for name in named(each)]
    return Decision(type=kind, id=kind, who="root", at=hour * HOUR, incidents=tuple(names), until=200 * DAY_S)


def test_a_state_ends_when_the_same_source_shows_it_gone():
    elsewhere = replace(check(2), looked={"": frozenset([LOG])})
    assert [verdict(check(1, DOWN), later) for later in (elsewhere, check(2))] == ["fail", "pass"]


@pytest.mark.parametrize(("later", "expected"), [(check(2), "fail"), (run(2, rate=640), "fail"), (run(2), "pass")])
def test_a_slow_rate_ends_when_its_case_passes_and_is_faster(later, expected):
    assert verdict(run(1, SLOW, rate=630), later) == expected


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([check(2)], "fail"),  # the log has scrolled
        ([check(2, boot_id="boot-1")], "untested"),
        ([check(2, restarted=("gpus",))], "untested"),
        ([check(2, boot_id="boot-1"), run(3)], "pass"),
        ([run(2), check(3, XID)], "fail"),  # by then its line had left the log, so this is another
        ([replace(run(2), findings=(XID,)), check(3, XID)], "pass"),  # a reset leaves the line where it is
    ],
)
def test_an_event_ends_with_a_test_under_load(later, expected):
    assert verdict(check(1, XID), *later) == expected


def test_no_test_counts_while_the_driver_asks_for_a_reset():
    asks = found("recovery-action", CARD, LOG)
    assert verdict(check(1, XID), replace(run(2), findings=(asks,))) == "fail"


def test_one_drop_warns_three_fail_and_a_quiet_day_ends_them():
    drops = [check(hour, DROP) for hour in (1, 2, 3)]
    assert [verdict(*drops[:1]), verdict(*drops[:2]), verdict(*drops)] == ["warn", "warn", "fail"]
    assert [verdict(*drops, check(hour)) for hour in (26, 28)] == ["fail", "pass"]
    assert verdict(*(check(hour, DROP) for hour in (1, 14, 27))) == "warn"


def test_damage_ends_when_a_new_card_has_passed_the_same_case():
    new = ("GPU-new", "GPU-1")
    assert verdict(run(1, WRONG), run(2), run(3)) == "fail"
    assert verdict(run(1, WRONG), check(2, cards=new)) == "fail"
    fleet = history(run(1, WRONG), check(2, cards=new), run(3, cards=new))
    assert {(each.cause, each.ended_by) for each in fleet.incidents()} == {
        ("wrong", "replacement"),
        ("replaced", "reading"),
    }


@pytest.mark.parametrize(("days", "expected"), [((0, 10, 29), "fail"), ((0, 10, 31), "pass")])
def test_a_third_failure_in_30_days_is_damage(days, expected):
    assert verdict(*(each for day in days for each in (check(24 * day + 1, DOWN), check(24 * day + 2)))) == expected


@pytest.mark.parametrize("finding", [DOWN, XID, WRONG, SLOW])
def test_resolve_ends_any_incident_and_each_says_what_else_would(finding):
    seen = run(1, finding)
    (incident,) = history(seen, decisions=[decision("resolve", 2, seen)]).incidents()
    assert (incident.ended_by, incident.who) == ("resolve", "root")
    assert ends_when(finding).startswith("It ends when ")


def test_an_incident_keeps_its_id_and_a_fault_that_comes_back_is_not_acknowledged():
    ack = decision("ack", 1.5, check(1, DOWN))
    assert verdict(check(1, DOWN), check(2, DOWN), decisions=[ack]) == "pass"
    again = (check(1, DOWN), check(2), check(3, DOWN))
    first, second = history(*again).incidents()
    assert (first.id, verdict(*again, decisions=[ack])) == (ack.incidents[0].incident, "fail")
    assert second.id != first.id


def test_a_pass_that_began_before_the_failure_was_seen_clears_nothing():
    assert verdict(check(2, DOWN), replace(check(3), began_at=1 * HOUR)) == "fail"


def test_a_pass_from_the_future_hides_no_failure():
    assert verdict(check(48), check(2, DOWN), now=3 * HOUR) == "fail"


def test_a_check_whose_clock_is_behind_still_comes_last():
    log = order.added([], [check(10)], now=11 * HOUR)
    late = check(2, DOWN)
    log = order.added(log, [late], now=late.at, live_since=late.began_at)
    assert views.of_fleet(fold({"a": log}, (), 11 * HOUR), "", 1e9).hosts_to_drain() == ["a"]


def test_a_pruned_log_is_short_and_gives_the_same_incidents():
    def incidents(fleet):
        return [(each.id, each.opened.run_id, each.seen.run_id, each.ended_by) for each in fleet.incidents()]

    whole = history(*(check(hour, *[DOWN] * (100 <= hour < 200), *[XID] * (hour >= 300)) for hour in range(1, 400)))
    kept = worth_keeping(whole.hosts["a"])
    assert len(kept) < 10
    assert incidents(history(*kept)) == incidents(whole)
