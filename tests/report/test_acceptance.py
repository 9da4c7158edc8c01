"""The verdict that a buyer signs for."""

import csv
import math
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.incidents import views
from orchestrator.incidents.delivery import BURN_IN, Tried, of_delivery
from orchestrator.incidents.fleet import FoldSettings, fold
from orchestrator.model import ANY_RATE, Device, Ending, Finding, Inventory, Observation, Part
from orchestrator.plan.expect import Expected
from orchestrator.plan.overrides import Overrides
from orchestrator.state.delivery import open_delivery
from orchestrator.state.review import review_run
from orchestrator.store.dataset import Dataset
from tests.judge.fleets import fleet, rail, row, store
from tests.state.nights import Fleet

HOSTS, TESTS = ("a", "b", "c", "d"), ("gemm", BURN_IN)
CARDS = [(host, f"GPU-{host}{index}") for host in HOSTS for index in range(2)]
FAULTS = {
    "slow": ("fail", Ending.READING),
    "wrong": ("fail", Ending.REPLACEMENT),
    "unavailable": ("untested", Ending.READING),
    "unsteady": ("warn", Ending.READING),
}
_outcomes = st.sampled_from([*FAULTS, "skipped", "absent"])
_for_all = _outcomes.map(lambda outcome: dict.fromkeys(CARDS, outcome))
_run = st.tuples(st.sampled_from(TESTS), st.dictionaries(st.sampled_from(CARDS), _outcomes, max_size=3) | _for_all)


def observed(host, number, test, outcomes):
    own = {card: outcomes.get((home, card), "ok") for home, card in CARDS if home == host}
    ran = [card for card, outcome in own.items() if outcome in ("ok", "slow", "unsteady")]
    findings = [
        Finding(part=Part(host, card), cause=kind, kind=kind, verdict=FAULTS[kind][0], ending=FAULTS[kind][1], **more)
        for card, kind in own.items()
        if kind in FAULTS
        for more in [{"action": "retest", "what": kind, "sources": frozenset([test])}]
    ]
    devices = tuple(Device(card, "H100-SXM", int(card[-1]), "cuda") for card in own if own[card] != "absent")
    seen = Observation(host=host, run_id=str(number), origin="run", began_at=100 * number, at=100 * number + 1)
    return replace(
        seen,
        order=seen.at,
        inventory=Inventory(devices or (Device(f"{host}:host", is_stand_in=True),)),
        looked=dict.fromkeys(ran, frozenset([test, ANY_RATE])),
        loaded=frozenset(card for card in ran if own[card] != "slow"),
        findings=tuple(findings),
    )


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(_run, min_size=1, max_size=4), st.booleans())
def test_no_host_with_an_open_failure_or_an_untested_part_is_ever_accepted(runs, is_acknowledged):
    logs = {host: [observed(host, n, *run) for n, run in enumerate(runs, 1)] for host in HOSTS}
    folded = fold(logs, [], 1000, FoldSettings(lambda host: {"devices": 2}, max_age_s=math.inf))
    for incident in folded.incidents() if is_acknowledged else ():
        incident.acknowledged_by = "an ack"
    tried = [
        Tried(host, card, test, [seen.run_id for seen in logs[host] if test in seen.looked.get(card, ())])
        for host, card in CARDS
        for test in TESTS
    ]
    whole = {seen.run_id: True for seen in logs["a"]}
    judged = of_delivery(list(folded.hosts.values()), views.of_fleet(folded, "", math.inf), tried, whole, {})

    def outcomes_of(card, test):
        return [outcomes.get(card, "ok") for its, outcomes in runs if test in (its, None)]

    def is_sound(card):
        for test in TESTS:
            said = [outcome for outcome in outcomes_of(card, test) if outcome not in ("skipped", "absent")]
            had = sum(bool({"ok", "unsteady"} & {*outcomes_of(other, test)}) for other in CARDS)
            if "wrong" in said or said[-1:] in (["slow"], ["unavailable"]) or (not said and had > len(CARDS) / 2):
                return False
        return bool({"ok", "unsteady"} & {*outcomes_of(card, None)})

    assert [each.host for each in judged] == list(HOSTS)
    for each in judged:
        own = [card for card in CARDS if card[0] == each.host]
        if not all(map(is_sound, own)) or [runs[-1][1].get(card) for card in own].count("absent") == 1:
            assert each.verdict != "accepted"
        if all({*outcomes_of(card, None)} == {"ok"} for card in own):
            assert (each.verdict, each.needs_decision) == ("accepted", False)


def test_each_host_has_one_verdict_from_all_runs_in_a_csv_of_all_cards(cli):
    def burn_in(card, rates):
        own = {"family": "integrity", "run": 1, "per_host": 2}
        return [row(card, rate, case_name=f"burn-in-{n}", elapsed_s=60.0 * n, **own) for n, rate in enumerate(rates, 1)]

    rates = {0: [660, 660, 600, 540, 500, 480], 6: [660, 660], 8: [], 9: []}
    rows = [each for card in range(14) for each in burn_in(card, rates.get(card, [660] * 6))]
    rows += fleet([790, 790, 648, 790, 735, *[790] * 9], run=2, per_host=2)
    rows += fleet([None] * 14, run=2, per_host=2, family="collectives", status="skipped", message="no NVLink")
    store(cli.results, [r | {"serial": f"=S{r['device_id'][4:]}", "firmware_version": "96.1"} for r in rows])
    (cli.folder / "c.yaml").write_text('expect: [{hosts: "gpu-[0-5,7]", devices: 2, at_least: {"gemm/*": 600}}]')
    said = cli("report", "--acceptance", "--config", "c.yaml", "--output", "a.csv").stdout
    assert "7 hosts: 2 rejected, 3 not tested, 2 accepted (1 for a decision)" in said
    assert re.search("Not tested on any host: collectives, .*links between hosts", said)

    cards = list(csv.DictReader((cli.folder / "a.csv").read_text().splitlines()))
    hosts = {card["host"]: card for card in cards}
    for host, verdict, reason in [
        ("gpu-0", "rejected", "fell by 27%"),
        ("gpu-1", "rejected", "18% below"),
        ("gpu-2", "accepted", "7.0% below"),
        ("gpu-3", "not tested", "GPU-6: no result of burn-in"),
        ("gpu-4", "not tested", "host: no result of burn-in"),
        ("gpu-5", "accepted", "Not tested: collectives."),
        ("gpu-7", "not tested", "took no part"),
    ]:
        assert hosts[host]["verdict"] == verdict and reason in hosts[host]["reason"], hosts[host]
    assert [host for host, card in hosts.items() if card["needs_decision"] == "True"] == ["gpu-2"]
    assert {"collectives", "memory", "links between hosts"} <= {*hosts["gpu-5"]["not_tested"].split(", ")}
    assert len(cards) == 14 and [cards[0][name] for name in ("serial", "device_id", "firmware")] == [
        "'=S0",
        "GPU-0",
        "96.1",
    ]


def test_a_decision_or_a_key_that_nothing_tells_of_accepts_no_host(tmp_path):
    site = Fleet(tmp_path, hosts=5, per_host=2)
    site.speed = {"GPU-gpu001-0": 0.8, "GPU-gpu002-0": 0.8, "GPU-gpu003-0": 0.8}
    site.run()
    site.speed, site.day = {}, 1
    site.run(["gpu003", "gpu004", "gpu005"])
    site.day = 2
    site.ack("gpu001", days=3000)
    site.resolve("gpu002")
    expect = [Expected(hosts="gpu*", devices=2), Expected(hosts="gpu005", ports=8)]
    hosts = open_delivery(site.dataset, Overrides(expect=expect)).hosts
    verdicts = [(host.verdict, host.needs_decision) for host in hosts]
    assert verdicts == [("rejected", 0), ("not tested", 0), ("accepted", 1), ("accepted", 0), ("not tested", 0)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [([], "needs --config"), (["--run", "r1"], "leave out --run"), (["--config", "c.yaml"], "names none of the hosts")],
)
def test_an_acceptance_that_cannot_be_made_is_refused(cli, arguments, words):
    store(cli.results, fleet([790]))
    (cli.folder / "c.yaml").write_text('expect: [{hosts: "other*", devices: 2}]')
    assert words in cli("report", "--acceptance", "--output", "a.html", *arguments, status=2).stderr


def test_a_host_whose_file_is_damaged_is_not_accepted(tmp_path):
    site = Fleet(tmp_path, hosts=2, per_host=1)
    site.run()
    (tmp_path / "host=gpu002" / "accelerator=H100-SXM" / "later.parquet").write_text("cut short")
    delivery = open_delivery(site.dataset, Overrides(expect=[Expected(hosts="gpu*")]))
    assert [host.verdict for host in delivery.hosts] == ["accepted", "not tested"] and delivery.damaged_files


def test_a_host_that_met_no_other_is_not_tested_though_its_family_ran(tmp_path):
    own = {"family": "collectives", "case_name": "all-gather", "unit": "GB/s", "per_host": 1}
    links = rail(0, 1, 47, family="collectives") + rail(1, 2, 47, family="collectives")
    store(tmp_path, fleet([440] * 4, **own) + links)
    hosts = open_delivery(Dataset(tmp_path), Overrides(expect=[Expected(hosts="gpu*")])).hosts
    assert [host.verdict for host in hosts] == ["accepted"] * 3 + ["not tested"]
    assert "no result of links between hosts" in hosts[3].reasons[0].text


def verdicts_of(folder, **entry):
    hosts = open_delivery(Dataset(folder), Overrides(expect=[Expected(hosts="gpu*", **entry)])).hosts
    for host in hosts:
        assert host.verdict != "accepted" or {verdict for _, verdict in host.cards} <= {"pass", "warn"}
    return {host.host: f"{host.verdict}: {' '.join(reason.text for reason in host.reasons)}" for host in hosts}


_GEMM = fleet([790] * 3, per_host=1)
_LINKS = rail(0, 1, 47) + rail(1, 2, 47)
_SKIPPED_RAIL = {"family": "rails", "case_name": "other", "status": "skipped", "value": None}


@pytest.mark.parametrize(
    ("rows", "entry", "words"),
    [
        ([r | {"device_id": f"{r['host']}:host"} for r in _LINKS], {"devices": 8}, "has measured 8 devices"),
        (fleet([None] * 3, per_host=1, family="health", case_name="self-test", unit=None), {}, "any benchmark"),
        ([*_GEMM, row(0, 660, family="integrity", case_name="burn-in-1", elapsed_s=60.0)], {}, "no result of burn-in"),
        ([r | {"active_ports": 8} for r in _GEMM], {"ports": 8}, "no link between hosts has been tested"),
        ([*_GEMM, *_LINKS, *rail(0, 1, 47, "mlx5_1", case_name="other"), _GEMM[2] | _SKIPPED_RAIL], {}, "rails other"),
    ],
    ids=["links alone", "checks alone", "the first batch of a burn-in", "idle ports", "one rail skipped"],
)
def test_a_host_with_a_part_that_nothing_has_tested_is_not_accepted(tmp_path, rows, entry, words):
    store(tmp_path, rows)
    said = verdicts_of(tmp_path, **entry)["gpu-2"]
    assert said.startswith("not tested") and words in said


def test_no_decision_takes_the_place_of_a_repair_or_a_test(tmp_path):
    site = Fleet(tmp_path, hosts=6, per_host=1)
    site.speed = {"GPU-gpu001-0": 0.8, "GPU-gpu002-0": 0.8}
    site.more = {"GPU-gpu003-0": {"status": "unavailable", "message": "busy", "value": math.nan}}
    site.run()
    site.accept(hosts=["gpu001"])
    site.day = 1
    site.resolve("gpu002")
    site.day = 9  # by when `status` has forgotten the busy card
    site.store(site.hosts[:5], lambda card: {"family": "memory", "case_name": "copy", "value": 3000, "unit": "GB/s"})
    site.accept(hosts=["gpu006"])
    said = verdicts_of(tmp_path)
    assert said["gpu001"].startswith("rejected") and "20% below" in said["gpu001"]
    assert said["gpu002"].startswith("not tested") and "gemm since `resolve`" in said["gpu002"]
    assert said["gpu003"].startswith("not tested") and "busy" in said["gpu003"]
    assert said["gpu004"] == "accepted: " and said["gpu006"] == "not tested: It has been retired with `accept`."


@pytest.mark.parametrize(("later", "accepted"), [("abc", "abc"), ("ef", "abcdef")], ids=["one is lost", "a new batch"])
def test_a_host_that_dropped_out_of_the_runs_is_not_accepted(later, accepted):
    def seen(host, number):
        own = observed("a", number, "gemm", {})
        card = Device(f"GPU-{host}", "H100-SXM", 0, "cuda")
        looked = {card.device_id: own.looked["GPU-a0"]}
        return replace(own, host=host, inventory=Inventory((card,)), looked=looked, loaded=frozenset(looked))

    logs = {host: [seen(host, n) for n, own in ((1, "abcd"), (2, later)) if host in own] for host in {*"abcd", *later}}
    folded = fold(logs, [], 1000, FoldSettings(max_age_s=math.inf))
    tried = [Tried(host, f"GPU-{host}", "gemm", [each.run_id for each in log]) for host, log in logs.items()]
    status = views.of_fleet(folded, "", math.inf)
    judged = of_delivery(list(folded.hosts.values()), status, tried, {"1": True, "2": True}, {})
    assert "".join(each.host for each in judged if each.verdict == "accepted") == accepted


def test_a_card_that_never_came_leaves_the_others_of_its_host_tested(tmp_path):
    store(tmp_path, fleet([790] * 3))
    bought = Overrides(expect=[Expected(hosts="gpu*", devices=4)])
    assert review_run(Dataset(tmp_path), None, bought).audit.coverage() == {"expected": 4, "tested": 3, "untested": 1}
    (host,) = open_delivery(Dataset(tmp_path), bought).hosts
    assert (host.verdict, [verdict for _, verdict in host.cards]) == ("rejected", ["pass"] * 3 + ["untested"])
