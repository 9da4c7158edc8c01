"""What RAS's counts of launched collectives say. They also differ for a moment in a healthy job."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from orchestrator.groups import grouped
from orchestrator.jobs import causes
from orchestrator.jobs.diagnosis import Diagnosis, Process, Suspect, named
from orchestrator.jobs.read.ras import Communicator, Level, Report
from orchestrator.jobs.rules.lateness import LEAST_COST
from orchestrator.jobs.rules.waiting import Wait, out_of_order, waiting_for_nobody
from orchestrator.words import count

_LEAST_SAMPLES = 40
_LATELY_S = 15
_SURE = 4  # standard deviations


def first_and_last(reports: Sequence[Report]) -> tuple[Report, Report] | None:
    """Two that can be compared. That the job moved some time ago says nothing of it now."""
    whole = [report for report in reports if report.is_whole]
    if len(whole) > 1 and whole[0].at != whole[-1].at:
        last_at = whole[-1].at or 0
        earlier = [report for report in whole if report.at != last_at]
        lately = [report for report in earlier if (report.at or 0) >= last_at - _LATELY_S]
        return lately[0] if lately else earlier[-1], whole[-1]
    texts = [report for report in reports if not report.is_whole and _counts(report)]
    return (texts[-2], texts[-1]) if len(texts) > 1 else None


def has_moved(reports: Sequence[Report]) -> bool | None:
    if not (pair := first_and_last(reports)):
        return None
    before, now = map(_counts, pair)
    if not pair[0].is_whole:
        return before != now
    return any(max(counts) > max(before.get(key, counts)) for key, counts in now.items())


def _counts(report: Report) -> dict[tuple[str, str], set[int]]:
    """By communicator and kind."""
    return {
        (name, kind): {level.count for level in levels}
        for name, communicator in report.communicators.items()
        for kind, levels in communicator.levels.items()
        if levels
    }


def lost_processes(reports: Sequence[Report]) -> Diagnosis | None:
    """By the first report that has one, since the others go too when the job ends."""
    for report in reports:
        lost = report.unreachable or (report.has_left - report.with_error if report.with_error else set())
        if lost and has_moved(reports[reports.index(report) :]) is not True:
            is_frozen = report.has_timeouts or (report.is_whole and report.unreachable and not report.with_error)
            cause = causes.FROZEN if report.has_timeouts else causes.SILENT if is_frozen else causes.EXITED
            detail = "it does not answer RAS" if report.unreachable else "it has left its communicators"
            suspects = [Suspect(process, cause, detail) for process in lost]
            return Diagnosis("hung" if is_frozen else "crashed", suspects, report.with_error)
    return None


def unmatched(reports: Sequence[Report]) -> Diagnosis | None:
    """One kind of collective stays uneven, while the same ranks go on with others."""
    if not (pair := first_and_last(reports)):
        return None
    before, now = map(_counts, pair)
    have_gone_on = {key[0] for key, counts in now.items() if min(counts) > max(before.get(key, counts))}
    for name, kind in now:
        if name in have_gone_on and _is_uneven_throughout(name, kind, reports):
            suspects = list(_odd_ones(kind, pair[1].communicators[name], pair[1]))
            return Diagnosis("unknown", suspects, evidence=["The job went on all the same."])
    return None


def _is_uneven_throughout(name: str, kind: str, reports: Sequence[Report]) -> bool:
    """The ranks that lack one have not made up for it."""
    seen = [_counts(report).get((name, kind), set()) for report in reports if report.is_whole]
    return all(len(counts) > 1 for counts in seen) and len({min(counts) for counts in seen}) == 1


def _odd_ones(kind: str, communicator: Communicator, report: Report) -> Iterator[Suspect]:
    """The fewest. In a tie, other communicators of the same size show which count is usual."""
    like = (each for each in report.communicators.values() if each.size == communicator.size)
    usual = Counter(level.count for each in like for level in each.levels.get(kind, ()))
    levels = communicator.levels[kind]
    weights = [(level.size, usual[level.count]) for level in levels]
    odd = [level for level, weight in zip(levels, weights, strict=True) if weight < max(weights)] or levels
    for level in odd:
        other = next(each for each in levels if each is not level)
        detail = f"its count of {kind} is {level.count}, and that of {count(other.size, 'peer')} is {other.count}"
        yield from (Suspect(process, causes.MISMATCH, detail) for process in level.processes)


def _waits(report: Report) -> list[Wait[Process]]:
    waits = []
    for communicator in report.communicators.values():
        for kind, levels in communicator.levels.items():
            if len(levels) > 1:
                least, *ahead = sorted(levels, key=lambda level: level.count)
                present = frozenset(process for level in ahead for process in level.processes)
                what = f"{kind} {least.count + 1} of a communicator of {communicator.size}"
                waits.append(Wait(what, present, frozenset(least.processes)))
    return waits


def standstill(reports: Sequence[Report]) -> Diagnosis:
    """Of a job that is known not to move."""
    waits = _waits(reports[-1])
    waiting = {process for wait in waits for process in wait.present}
    suspects = [
        Suspect(process, causes.PROCESS_STOPPED, f"it has not launched {wait.what}")
        for process, wait in waiting_for_nobody(waits).items()
    ] or [
        Suspect(process, causes.MISMATCH, f"it has launched {wait.what}, for which the others are not ready")
        for process, wait in out_of_order(waits).items()
    ]
    return Diagnosis("hung", suspects, waiting)


def is_uneven(report: Report) -> bool:
    return bool(_waits(report))


def far_behind(report: Report) -> Diagnosis | None:
    """By one report. In a job that moves, the others would hardly all be at one count, several launches ahead."""
    suspects: dict[Process, Suspect] = {}
    for communicator in report.communicators.values():
        for kind, levels in communicator.levels.items():
            if len(levels) == 2 and _is_far_behind(*(both := sorted(levels, key=lambda level: level.count))):
                detail = f"it has launched {both[0].count} of {kind}, and the {both[1].size} others {both[1].count}"
                suspects |= {process: Suspect(process, causes.BEHIND, detail) for process in both[0].processes}
    return Diagnosis("unknown", list(suspects.values())) if suspects else None


def _is_far_behind(behind: Level, ahead: Level) -> bool:
    return ahead.count - behind.count > 1 and behind.size == 1 and ahead.size > 2


def stragglers(reports: Sequence[Report]) -> Diagnosis | None:
    """A rank that costs a twentieth of each step is the one that the others wait for in a twentieth of the reports."""
    if len(reports) < _LEAST_SAMPLES:
        return None
    awaited = Counter(process for report in reports for process in waiting_for_nobody(_waits(report)))
    sizes: dict[Process, list[int]] = {}
    for communicator in reports[-1].communicators.values():
        for process in communicator.members():
            sizes.setdefault(process, []).append(communicator.size)
    suspects = []
    for peers in grouped(sizes, lambda process: tuple(sorted(sizes[process]))).values():
        worst, *others = sorted(peers, key=awaited.__getitem__, reverse=True)
        own, next_most = awaited[worst], awaited[others[0]] if others else awaited[worst]
        if own - next_most > max(LEAST_COST * len(reports), _SURE * math.sqrt((own + next_most) / 2)):
            detail = f"they waited for its launch in {own} of {len(reports)} reports, and for another's in {next_most}"
            suspects.append(Suspect(worst, causes.STRAGGLER, detail))
    return Diagnosis("slow", suspects, list(sizes)) if suspects else None


def describe_movement(reports: Sequence[Report]) -> str:
    if not (pair := first_and_last(reports)):
        behind = named(waiting_for_nobody(_waits(reports[-1])))
        found = f"It has {behind} behind, as a healthy job may for a moment" if behind else "It shows no fault"
        return f"One RAS report cannot tell whether the job moves. {found}."
    first, last = pair
    span = f" in {last.at - first.at:.0f} s" if first.at and last.at else " between two reports"
    return f"RAS saw {'new' if has_moved(reports) else 'no new'} collectives{span}."
