"""Whether each host of a delivery can be signed for: a view of its incidents, and of the tests that it has had."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.groups import grouped
from orchestrator.incidents.expectations import Term, terms_of
from orchestrator.incidents.history import History
from orchestrator.incidents.verdicts import DeviceVerdict, ShownFinding, Status
from orchestrator.incidents.views import as_time
from orchestrator.model import UNCOUNTED, VERDICTS, Device, Ending, Incident, worst_of
from orchestrator.words import count, naturally, part_name, parts_named, some_of

ACCEPTED, REJECTED, NOT_TESTED = "accepted", "rejected", "not tested"
BURN_IN, NETWORK = "burn-in", "links between hosts"  # tests that are only a part of their families
_ENDED_BY = {
    "resolve": "was resolved",
    "accept": "was taken for normal with `accept`",
    "config": "ended with a change of config",
}


class Tried(NamedTuple):
    """One test of one device, over all runs. A test is a family, a check, the burn-in or the network."""

    host: str
    device_id: str
    test: str
    runs: Collection[str]  # in which it ran to its end
    has_failed: bool = False
    why_not: str = ""  # where it did not run
    load_s: float = 0  # the longest burn-in
    family: str = ""
    at: float = 0  # when it last ran to its end
    left_out: Sequence[str] = ()  # its cases that never ran here, though they did on a like device


class Reason(NamedTuple):
    verdict: str
    text: str


@dataclass(frozen=True)
class HostAcceptance:
    host: str
    reasons: Sequence[Reason]  # against it, the worst first
    cards: Sequence[tuple[Device, str]] = ()  # each with its verdict
    terms: Sequence[Term] = ()
    tests: Collection[str] = ()  # that it has had

    @property
    def worst(self) -> str:
        return worst_of(reason.verdict for reason in self.reasons)

    @property
    def verdict(self) -> str:
        return {"fail": REJECTED, "untested": NOT_TESTED}.get(self.worst, ACCEPTED)

    @property
    def needs_decision(self) -> bool:
        return self.worst == "warn"


def of_delivery(
    hosts: Sequence[History],
    status: Status,
    tried: Sequence[Tried],
    runs: Mapping[str, bool],
    lowest_rates: Mapping[str, Mapping[tuple[str, str], float]],
) -> list[HostAcceptance]:
    """`runs` says of each run, the oldest first, whether it was of the whole fleet. It has no checks."""
    devices, by_host = grouped(status.devices, lambda d: d.host), grouped(tried, lambda each: each.host)
    dropped_out, judged = _dropped_out(tried, runs), []
    for alike in grouped(hosts, _likeness).values():
        of_hosts = {host.name: by_host.get(host.name, []) for host in alike}
        of_cards = {
            (host.name, card): [each for each in of_hosts[host.name] if each.device_id == card]
            for host in alike
            for card in host.roster.working_cards()
        }
        due = _due(of_hosts.values(), runs), _due(of_cards.values(), runs)
        for host in alike:
            gaps = _gaps(host, of_hosts[host.name], *due)
            if status.unread & {host.name, None}:
                gaps[""].append("a damaged file may hold a fault of it")
            if host.name in dropped_out:
                gaps[""].append(f"it took no part in run {dropped_out[host.name]}, nor in any since")
            if host.expected.get("ports") and len(alike) > 1 and NETWORK not in due[0]:
                gaps[""].append("its ports were bought, and no link between hosts has been tested")
            terms = _terms(host, lowest_rates.get(host.name, {}))
            judged.append(_of_host(host, devices[host.name], gaps, terms, of_hosts[host.name]))
    return sorted(judged, key=lambda each: naturally(each.host))


def _likeness(host: History) -> object:
    models = {host.roster.cards[card].device.accelerator for card in host.roster.working_cards()}
    return frozenset(models), host.roster.size


def _due(subjects: Collection[Sequence[Tried]], runs: Mapping[str, bool]) -> dict[str, float]:
    """The tests that most of these hosts or cards had, over all runs or in one run of the whole fleet. The burn-in and
    the links are often done in batches, so for those one is enough. With each is the usual length of its load."""
    took_part, had = Counter[str](), Counter[tuple[str, str]]()
    for own in subjects:
        ran = {(run, each.test) for each in own for run in each.runs if run in runs}
        ran = {(run, test) for run, test in ran if runs[run]} | {("any run", test) for _, test in ran}
        had.update(ran)
        took_part.update({run for run, _ in ran})
    due = {
        test: 0.0 for (run, test), number in had.items() if 2 * number > took_part[run] or test in (BURN_IN, NETWORK)
    }
    if BURN_IN in due:
        due[BURN_IN] = statistics.median_high(t.load_s for own in subjects for t in own if t.test == BURN_IN and t.runs)
    return due


def _lacking(tried: Sequence[Tried], due: Mapping[str, float]) -> set[str]:
    """A burn-in that was not half as long as the others' is none."""
    return due.keys() - {each.test for each in tried if each.runs and 2 * each.load_s >= due.get(each.test, 0)}


def _dropped_out(tried: Sequence[Tried], runs: Mapping[str, bool]) -> dict[str, str]:
    """By host, the run of the whole fleet in which the others of its last run went on without it."""
    took_part: dict[str, set[str]] = {run: set() for run in runs}
    for each in tried:
        for run in took_part.keys() & each.runs:
            took_part[run].add(each.host)
    last_runs = {host: run for run, hosts in took_part.items() for host in hosts}
    found, order = dict[str, str](), list(runs)
    for last, hosts in grouped(last_runs, last_runs.get).items():
        for later in reversed(order[order.index(last) + 1 :]):
            if runs[later] and 2 * len(took_part[later] & took_part[last]) >= len(took_part[last]):
                found |= dict.fromkeys(hosts, later)
    return found


def _gaps(
    host: History, tried: Sequence[Tried], of_hosts: Mapping[str, float], of_cards: Mapping[str, float]
) -> dict[str, list[str]]:
    """What was not tested though no incident says so: by device id, and the host's under no id."""
    gaps: dict[str, list[str]] = defaultdict(list)
    resolved = [each for each in host.incidents if each.ended_by == "resolve" and each.first.verdict != "warn"]
    of_host = _lacking(tried, of_hosts)
    if of_host:
        gaps[""].append(f"no result of {', '.join(sorted(of_host))}, which like hosts have")
    for device_id in host.roster.working_cards():
        card, own = host.roster.cards[device_id], [each for each in tried if each.device_id in ("", device_id)]
        if card.device.is_stand_in:
            continue
        repairs = [each for each in resolved if each.part.device_id in ("", device_id)]
        if not card.measured_at:
            gaps[device_id].append("no result of any benchmark")
        elif not card.tested:
            gaps[device_id].append("no test under load has passed")
        elif lacking := _lacking(own, of_cards) - of_host:
            gaps[device_id].append(f"no result of {', '.join(sorted(lacking))}, which like devices have")
        elif again := {test for each in repairs for test in _owed(each, own, card.measured_at)}:
            gaps[device_id].append(f"no result of {', '.join(sorted(again))} since `resolve`")
    for each in tried:
        if each.left_out and each.device_id in ("", *host.roster.cards) and not gaps.keys() & {"", each.device_id}:
            gaps[each.device_id].append(f"no result of {each.family} {some_of(each.left_out, 3)}, which its like have")
    return gaps


def _owed(resolved: Incident, tried: Sequence[Tried], measured_at: float) -> Iterator[str]:
    """A person's word is no test: what showed the fault must have run again."""
    fault, repaired_at = resolved.first, resolved.ended.at if resolved.ended else 0
    if measured_at < repaired_at:
        yield "any benchmark"
        return
    tests = (fault.family, NETWORK, BURN_IN) if fault.case_name.startswith(BURN_IN) else (fault.family, NETWORK)
    for each in tried:
        if each.family == fault.family and each.test in tests and each.at < repaired_at:
            yield each.test


def _of_host(
    host: History,
    devices: Sequence[DeviceVerdict],
    gaps: Mapping[str, Sequence[str]],
    terms: Sequence[Term],
    tried: Sequence[Tried],
) -> HostAcceptance:
    """Neither an acknowledgement nor that the whole fleet shares a fault makes a host good."""
    former, cards = list(_former_faults(host)), []
    for each in sorted(devices, key=lambda d: (d.device_index is None, d.device_index, naturally(d.device_id))):
        card, parts = host.roster.cards.get(each.device_id), {"", each.device_id}
        verdicts = [f.verdict for f in each.findings] + (["untested"] if gaps.keys() & parts else [])
        verdicts += [reason.verdict for part, reason in former if part in parts]
        device = card.device if card else Device(each.device_id, is_stand_in=True)
        cards.append((device, "untested" if device.is_stand_in else worst_of(verdicts)))

    reasons = [_reason(finding) for device in devices for finding in device.findings]
    reasons += [reason for _, reason in former]
    unknown = max(sum(device.is_stand_in for device, _ in cards), host.roster.size - len(host.roster.cards))
    if unknown > 0 and all(reason.verdict == "warn" for reason in reasons):
        reasons.append(Reason("untested", f"No benchmark has measured {count(unknown, 'device')} of it."))
    if any(not card.device.is_stand_in for card in host.roster.cards.values()):
        reasons += _unmet(terms, is_told=any(reason.verdict == "fail" for reason in reasons))
    if not any(reason.verdict == "fail" for reason in reasons):  # a failure stops tests, and needs no more said
        told = grouped(((gap, _name(host, part)) for part, own in gaps.items() for gap in own), lambda each: each[0])
        reasons += [Reason("untested", f"{parts_named(n for _, n in own)}: {gap}.") for gap, own in told.items()]
    worst_first = sorted(dict.fromkeys(reasons), key=lambda reason: VERDICTS.index(reason.verdict))
    tests = {each.test for each in tried if each.runs or each.has_failed}
    return HostAcceptance(host.name, worst_first, cards, terms, tests)


def _reason(finding: ShownFinding) -> Reason:
    if finding.kind == "stale":  # its own words advise retiring the host
        return Reason("untested", f"{finding.part}: no run or check has a result of it.")
    said = f"Acknowledged: {finding.message}" if finding.acknowledged else finding.message
    return Reason("fail" if finding.drains() else finding.verdict, said)


def _terms(host: History, lowest_rates: Mapping[tuple[str, str], float]) -> list[Term]:
    """Against what it has now. A check that was given another entry says nothing of this one."""
    present = tuple(card.device for card in host.roster.cards.values() if not card.is_missing)
    is_counted = any(seen.inventory.withheld == 0 for seen in host.log) or len(present) >= host.roster.size > 0
    inventory = host.roster.last_read._replace(devices=present, withheld=0 if is_counted else UNCOUNTED)
    findings = [held.finding for each in host.open_incidents for held in each.findings]
    checked = [seen for seen in host.log if seen.expected == host.expected]
    terms = terms_of(host.name, host.expected, inventory, findings, checked, lowest_rates)
    # A check passes over what it cannot read, and a buyer must not.
    return [term if term.found or term.verdict == "fail" else term._replace(verdict="untested") for term in terms]


def _unmet(terms: Sequence[Term], is_told: bool) -> Iterator[Reason]:
    """An incident mostly tells of a shortfall. One that a person has ended is still less than was bought."""
    for term in terms:
        if term.verdict == "untested" and not is_told:
            yield Reason("untested", f"`expect` says {term.wanted} for {term.key}, and no result tells of that.")
        elif term.verdict == "fail" and not is_told:
            yield Reason("fail", f"`expect` says {term.wanted} for {term.key}, and it has {term.found or 'less'}.")


def _former_faults(host: History) -> Iterator[tuple[str, Reason]]:
    """Each with its device's id. A part that has failed and then passed is for the buyer to decide on, unless it was
    replaced, and so is a warning that a person has ended. `accept` repairs nothing, so a failure stands."""
    for each in host.incidents:
        is_here, began = each.part.device_id in ("", *host.roster.cards), each.failed or each.opened
        if not each.ended or each.ended_by in (Ending.REPLACEMENT, "recurrence"):
            continue
        if each.failed or (each.first.verdict == "warn" and each.ended_by in ("accept", "resolve") and is_here):
            fault = f"{_name(host, each.part.device_id or each.part.name)}: {each.first.what.partition(';')[0]}"
            ended = f"{_ENDED_BY.get(each.ended_by, 'passed again')} on {as_time(each.ended.at):%Y-%m-%d}"
            said = f"{fault}. It {'failed' if each.failed else 'warned'} on {as_time(began.at):%Y-%m-%d}, and {ended}."
            stands = each.failed and each.ended_by == "accept" and is_here
            said += f" Evidence: {each.first.evidence.rstrip('.')}." if stands else ""
            yield each.part.device_id, Reason("fail" if stands else "warn", said)


def _name(host: History, part: str) -> str:
    card = host.roster.cards.get(part)
    return part_name(card.device.kind, card.device.index, part) if card else part or "host"
