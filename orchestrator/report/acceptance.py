"""A delivery's acceptance, as a page to sign and as records for a spreadsheet."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.groups import grouped
from orchestrator.incidents.delivery import ACCEPTED, BURN_IN, NETWORK, NOT_TESTED, REJECTED, HostAcceptance
from orchestrator.model import VERDICTS, Device
from orchestrator.plan.families import BUILT_IN
from orchestrator.report.files import write_page
from orchestrator.state.delivery import Delivery
from orchestrator.words import age, count, part_name, printable, some_of


def write_acceptance(path: Path, delivery: Delivery) -> None:
    tests = list(_tests(delivery))
    names = {test["name"] for test in tests}
    worst_first = sorted(delivery.hosts, key=lambda host: VERDICTS.index(host.worst))
    alike = grouped(worst_first, lambda host: (host.worst, _reasons(host, names)))
    cards = [card for host in delivery.hosts for card in host.cards]
    write_page(
        path,
        "acceptance.html",
        delivery=delivery,
        totals=Counter(host.verdict for host in delivery.hosts),
        cards=Counter(verdict for _, verdict in cards),
        lines=[(own, own[0], reasons) for (_, reasons), own in alike.items()],
        tests=tests,
        nowhere=_nowhere(delivery),
        never_run=[name for name in _nowhere(delivery) if name not in names],
        families_run=_families({test["name"] for test in tests if test["hosts"]}),
        bought=list(_bought(delivery)),
        place=_place,
    )


def records(delivery: Delivery) -> list[dict[str, Any]]:
    """One for each device, with its host's verdict."""
    tests, nowhere = {each.test for each in delivery.tried}, _nowhere(delivery)
    return [
        {
            "host": host.host,
            "verdict": host.verdict,
            "needs_decision": host.needs_decision,
            "reason": " ".join(_reasons(host, tests)),
            "device": _place(device),
            "device_verdict": verdict,
            "accelerator": device.accelerator,
            "serial": device.serial,
            "device_id": None if device.is_stand_in else device.device_id,
            "pci_address": device.pci_address,
            "firmware": device.firmware,
            "driver": device.driver,
            "tested": ", ".join(sorted(host.tests)),
            "not_tested": ", ".join(sorted(tests.union(nowhere).difference(host.tests))),
        }
        for host in delivery.hosts
        for device, verdict in host.cards
    ]


def summary_lines(delivery: Delivery) -> Iterator[str]:
    totals, undecided = Counter(h.verdict for h in delivery.hosts), sum(h.needs_decision for h in delivery.hosts)
    tally = ", ".join(f"{totals[verdict]:,} {verdict}" for verdict in (REJECTED, NOT_TESTED, ACCEPTED))
    yield f"{count(len(delivery.hosts), 'host')}: {tally}" + (f" ({undecided:,} for a decision)" if undecided else "")
    if nowhere := _nowhere(delivery):
        yield printable(f"Not tested on any host: {', '.join(nowhere)}")


def _nowhere(delivery: Delivery) -> list[str]:
    """The tests that no host has had: those that were tried, and then those that were not."""
    tried, had = {each.test for each in delivery.tried}, {test for host in delivery.hosts for test in host.tests}
    return sorted(tried - had) + [name for name in (*BUILT_IN, BURN_IN, NETWORK) if name not in _families(tried)]


def _families(tests: set[str]) -> set[str]:
    """With the tests themselves. The burn-in is a part of `integrity`."""
    return tests | {test.partition(" ")[0] for test in tests} | ({"integrity"} if BURN_IN in tests else set())


def _place(device: Device) -> str:
    return "not seen" if device.is_stand_in and device.index is None else part_name(device.kind, device.index, "device")


def _reasons(host: HostAcceptance, tests: set[str]) -> tuple[str, ...]:
    reasons = [reason.text for reason in host.reasons] or ["It has what was bought, and passed each test that it had."]
    if host.verdict == ACCEPTED and (lacking := sorted(tests.difference(host.tests))):
        reasons.append(f"Not tested: {', '.join(lacking)}.")
    return tuple(reasons)


def _tests(delivery: Delivery) -> Iterator[dict[str, Any]]:
    skipped = grouped(delivery.skipped_cases, lambda case: case[0])
    for name, tried in sorted(grouped(delivery.tried, lambda each: each.test).items()):
        without = {host.host for host in delivery.hosts if name not in host.tests}
        remarks = list(dict.fromkeys(each.why_not for each in tried if each.host in without and each.why_not))[:3]
        if len(without) < len(delivery.hosts):
            for reason, cases in grouped(skipped.get(name, ()), lambda case: case[2]).items():
                remarks.append(f"skipped {some_of([case for _, case, _ in cases], 3)}: {reason}")
        if loads := [each.load_s for each in tried if each.load_s]:
            lengths = dict.fromkeys(f"{s:.0f} s" if s < 120 else age(s) for s in (min(loads), max(loads)))
            remarks.insert(0, f"{' to '.join(lengths)} under load")
        yield {"name": name, "hosts": len(delivery.hosts) - len(without), "without": without, "remarks": remarks}


def _bought(delivery: Delivery) -> Iterator[dict[str, Any]]:
    """A line for each term of `expect`, with the hosts by whether they meet it."""
    terms = (term for host in delivery.hosts for term in host.terms)
    for (key, wanted), own in grouped(terms, lambda term: (term.key, term.wanted)).items():
        by_verdict = grouped(own, lambda term: term.verdict)
        yield {
            "key": key,
            "wanted": wanted,
            "met": len(by_verdict.get("pass", ())),
            "short": grouped(by_verdict.get("fail", ()), lambda term: term.found),
            "unseen": [term.host for term in by_verdict.get("untested", ())],
        }
