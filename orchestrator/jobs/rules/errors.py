"""What the logs say: whose error came first, which connections failed, and who did not complain."""

from dataclasses import replace
from statistics import median

from orchestrator.groups import grouped
from orchestrator.jobs import causes
from orchestrator.jobs.diagnosis import Diagnosis, Process, Suspect, capitalized, named
from orchestrator.jobs.evidence import Evidence, is_same_host
from orchestrator.jobs.read.log_lines import Connection, Reaction
from orchestrator.jobs.read.logs import Event, Log
from orchestrator.jobs.rules.lateness import LEAST_COST
from orchestrator.words import count, some_of

_LEAST_STEPS = 5
_AT_ONCE_S = 5  # errors whose times differ by less have no order
_NAMELESS = "a host that the log does not name"


def as_suspect(process: Process, error: Event) -> Suspect:
    assert isinstance(error.meaning, causes.Cause)
    return Suspect(process, error.meaning, error.text, error.code)


def first_errors(log: Log) -> list[Suspect]:
    """The first in each file, with all that have the same. A program may have caught an error and gone on."""
    fatal = {who: error for who, error in log.errors.items() if error.is_fatal}
    errors = fatal or {who: error for who, error in log.errors.items() if not error.has_gone_on} or log.errors
    began_at = min((error.at for error in errors.values() if error.at), default=0)
    errors = {who: error for who, error in errors.items() if not error.at or error.at <= began_at + _AT_ONCE_S}
    by_file = grouped(errors.values(), lambda error: error.file)
    firsts = {min(own, key=lambda error: error.line).meaning for own in by_file.values()}
    return [as_suspect(who, error) for who, error in errors.items() if error.meaning in firsts]


def early_exits(evidence: Evidence) -> Diagnosis | None:
    """Those that a launcher saw fail first, and that had not complained of another."""
    log = evidence.log
    if not log.exits or any(who.rank is None for who in log.waiting()):
        return None
    exits = {who: event for who, event in log.exits.items() if who.rank is not None and who not in log.reactions}
    by_file = grouped(exits.values(), lambda each: each.file)
    first_lines = {file: min(each.line for each in own) for file, own in by_file.items()}
    suspects = [as_suspect(who, event) for who, event in exits.items() if event.line == first_lines[event.file]]
    if log.waiting() and not suspects:
        return None
    are_all = len(suspects) > 1 and len(suspects) == len(evidence.ranks())
    return Diagnosis("crashed", () if are_all else suspects, log.waiting())


def failed_connections(evidence: Evidence) -> Diagnosis | None:
    """Either end, or the path, can make RDMA give up. The end that all such connections have in common is at fault."""
    log, places = evidence.log, evidence.places()
    if not log.connections:
        return None
    printed = [(places.of(who), connection) for who, connection in log.connections]
    printed = [(who, each) for who, each in printed if who.host] or printed  # torch repeats it without the host
    hosts_by_gid = {each.gid: who.host for who, each in printed if each.gid}
    hosts_by_name = {host.partition(".")[0]: host for host in evidence.hosts()}

    def peer_of(connection: Connection) -> str:
        host = hosts_by_gid.get(connection.peer_gid) or places.of(Process(host=connection.peer)).host
        return hosts_by_name.get(connection.peer.partition(".")[0]) or host or connection.peer

    ends = {(who.host or _NAMELESS, peer_of(each)) for who, each in printed}
    pairs = sorted({" and ".join(sorted(pair)) for pair in ends})
    told = [f"RDMA ran out of retries between {some_of(pairs, 4, '; ')}."]
    common = _common_ends(ends, named={*evidence.hosts(), *log.addresses.values()})
    suspects = []
    for host in common:
        own = [(who, each) for who, each in printed if (who.host or _NAMELESS) == host]
        adapters = sorted({each.adapter for _, each in own if each.adapter})
        ports = f"{', '.join(adapters)} of {host}" if adapters else host
        detail = f"{ports} is in {'each of the' if len(pairs) > 1 else 'the'} {count(len(pairs), 'failed connection')}"
        if not own:
            detail += ", and that host printed nothing, so it may be down"
        processes = {who for who, _ in own} or {Process(host=host)}
        suspects += [Suspect(process, causes.LINK, detail) for process in processes]
    if not suspects:
        told.append("They have no host in common, so look at the switches between them.")
    return Diagnosis("crashed", suspects, log.waiting(), told, is_one_of=len(common) > 1, blame_otherwise="hardware")


def _common_ends(ends: set[tuple[str, str]], named: set[str]) -> list[str]:
    """Each pair is a host and its peer. Where the log does not tell whose an address is, it may be any host's."""
    if common := set.intersection(*map(set, ends)):
        return sorted(common)
    for host in {host for host, _ in ends}:
        own_peers = {peer for each, peer in ends if each == host}
        others_peers = {peer for each, peer in ends if each != host}
        if len(others_peers) == 1 and others_peers.isdisjoint(own_peers | named):
            common.add(host)
    return sorted(common)


def quiet_ranks(evidence: Evidence) -> Diagnosis | None:
    """The ranks that print a timeout are those that waited."""
    log, places = evidence.log, evidence.places()
    if not (waiting := log.waiting()):
        return None
    first = min((log.reactions[who] for who in waiting), key=lambda reaction: (reaction.file, reaction.line))
    found = Diagnosis("hung", (), waiting, [f'{capitalized(named(waiting))} waited: "{first.text}"'], is_one_of=True)
    if any(who.rank is None for who in map(places.of, waiting)):
        return found
    quiet = [places.of(Process(rank)) for rank in sorted(evidence.ranks() - {places.of(who).rank for who in waiting})]
    alive = {who.rank for who in log.reactions}
    lost = {places.of(Process(host=each.peer)).host for each in log.reactions.values() if each.peer} - {None}
    quiet = [who for who in quiet if who.host and any(is_same_host(who.host, str(host)) for host in lost)] or quiet
    if silent := [who for who in quiet if who.rank not in alive]:
        suspects = [Suspect(who, causes.SILENT, "the others reported their wait, and it did not") for who in silent]
    else:
        detail = "it heard of the timeout, and had no collective of its own to time out"
        suspects = [Suspect(who, causes.PROCESS_STOPPED, detail) for who in quiet]
    return replace(found, suspects=suspects or _furthest_behind(log))


def have_sockets_closed(log: Log) -> bool:
    """Those of a process that has exited close at once. A frozen one lets its peers time out."""
    reactions = [log.reactions[who] for who in log.waiting()]
    if len({reaction.file for reaction in reactions}) == 1:
        return min(reactions, key=lambda reaction: reaction.line).meaning is Reaction.LOST_PEER
    return 2 * sum(reaction.meaning is Reaction.LOST_PEER for reaction in reactions) > len(reactions)


def _furthest_behind(log: Log) -> list[Suspect]:
    suspects = {}
    for group, own in grouped(log.completed.items(), lambda each: each[0][1]).items():
        most = max(number for _, number in own)
        for (who, _), number in (each for each in own if each[1] < most):
            detail = f"it finished collective {number} of group {group}, and its peers {most}"
            suspects[who] = Suspect(who, causes.GPU_STOPPED, detail)
    return list(suspects.values())


def slower_steps(log: Log) -> Diagnosis | None:
    if len(steps := log.step_times_s) < _LEAST_STEPS:
        return None
    part = max(len(steps) // 3, 2)
    before, after = median(steps[:part]), sorted(steps[-part:])[part // 4]  # a checkpoint makes a few steps long
    if after < (1 + LEAST_COST) * before:
        return None
    return Diagnosis(
        "slow", evidence=[f"A step took {before:.3g} s at first, and {median(steps[-part:]):.3g} s later."]
    )
