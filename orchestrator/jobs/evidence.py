"""All that has been learnt of one job, and where its ranks ran."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.groups import grouped
from orchestrator.jobs.diagnosis import Process
from orchestrator.jobs.read.dumps import Dump
from orchestrator.jobs.read.logs import Log
from orchestrator.jobs.read.ras import Report
from orchestrator.jobs.read.stacks import Profile


@dataclass(frozen=True)
class Job:
    """As its scheduler has it."""

    id: str
    state: str
    hosts: Sequence[str]
    began_at: float
    ended_at: float | None  # None while it runs
    user: str
    folder: str
    logs: Sequence[str] = ()
    partition: str = ""


@dataclass(frozen=True)
class Gpu:
    """What a job's GPU did while it was looked at."""

    process: Process
    readings: Mapping[str, float]  # as in the summaries of `watch`


@dataclass
class Evidence:
    dumps: dict[int, Dump] = field(default_factory=dict)
    log: Log = field(default_factory=Log)
    reports: list[Report] = field(default_factory=list)  # of RAS, the oldest first
    profiles: list[Profile] = field(default_factory=list)
    gpus: list[Gpu] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)  # that were seen running
    stopped: list[Process] = field(default_factory=list)  # those of them that a signal or a debugger holds
    job: Job | None = None
    looked_at: float | None = None  # when it was seen running
    hosts_asked: Sequence[str] = ()
    unread_ranks: set[int] = field(default_factory=set)  # their dumps are there, but cannot be read
    unread: list[str] = field(default_factory=list)  # sentences on files and hosts, each of which may hide the culprit
    notes: list[str] = field(default_factory=list)

    def ranks(self) -> set[int]:
        """Those that the job is known to have had."""
        seen = {each.rank for each in self._sightings() if each.rank is not None}
        highest = (dump.highest_rank for dump in self.dumps.values())
        sizes = (size for dump in self.dumps.values() for size in dump.gathered.values())
        least_size = max((self.log.size, *sizes))
        return set(range(max((*seen, *self.dumps, *self.unread_ranks, *highest, least_size - 1)) + 1))

    def lacks_size(self) -> bool:
        """Once it has subgroups, gloo's dumps do not give the size of a job."""
        return bool(self.dumps) and not (self.log.size or any(dump.highest_rank for dump in self.dumps.values()))

    def places(self) -> "Places":
        sightings, size, hosts = self._sightings(), len(self.ranks()), self.job.hosts if self.job else self.hosts_asked
        if hosts and size and size % len(hosts) == 0 and not self.processes:
            # Slurm and torchrun fill each host in turn.
            in_turn = [Process(rank, hosts[rank * len(hosts) // size]) for rank in range(size)]
            told = [each for each in sightings if each.rank is not None and each.host in hosts]
            if all(each.host == in_turn[each.rank or 0].host for each in told):
                sightings = [*self.log.processes, *in_turn, *sightings]
        return Places(sightings, self.log.addresses)

    def hosts(self) -> list[str]:
        """The scheduler's word, or else those that its ranks were seen on."""
        if given := (self.job.hosts if self.job else self.hosts_asked):
            return list(given)
        places = self.places()
        return list(dict.fromkeys(host for each in self._sightings() if (host := places.of(each).host)))

    def time(self) -> tuple[float, float] | None:
        """When it ran, as far as is known."""
        times = [at for dump in self.dumps.values() for at in dump.times] or self.log.times
        times = [*times, self.looked_at] if self.looked_at else times
        if self.job:
            times = [self.job.began_at, self.job.ended_at or self.looked_at or self.job.began_at]
        return (min(times), max(times)) if times else None

    def _sightings(self) -> list[Process]:
        """The most trusted first."""
        of_ras = (each for report in (*self.reports[:1], *self.reports[-3:]) for each in report.processes)
        return [*self.processes, *self.log.processes, *of_ras]


class Places:
    """Joins what the sources say of a process: one has its rank and its id, another that id and its GPU."""

    def __init__(self, sightings: Iterable[Process], hosts_by_address: Mapping[str, str]) -> None:
        self._hosts_by_address = hosts_by_address
        ranked = [self._with_host_name(each) for each in sightings if each.rank is not None]
        self._by_rank = {rank: _merged(own) for rank, own in grouped(ranked, lambda each: each.rank).items()}
        self._by_pid = grouped((each for each in ranked if each.pid), lambda each: each.pid)

    def of(self, process: Process) -> Process:
        process = self._with_host_name(process)
        same_id = self._by_pid.get(process.pid, ())
        ranks = {each.rank for each in same_id if each.host == process.host or None in (each.host, process.host)}
        rank = ranks.pop() if process.rank is None and len(ranks) == 1 else process.rank
        return _merged([self._by_rank[rank], process]) if rank in self._by_rank else process

    def on(self, host: str) -> list[Process]:
        return [each for each in self._by_rank.values() if each.host and is_same_host(each.host, host)]

    def _with_host_name(self, process: Process) -> Process:
        host = self._hosts_by_address.get(process.host or "", process.host)
        return process._replace(host=None if host and host.startswith(("127.", "::1", "localhost")) else host)


def _merged(sightings: Sequence[Process]) -> Process:
    return Process(*(next((each for each in told if each is not None), None) for told in zip(*sightings, strict=True)))


def is_same_host(one: str, other: str) -> bool:
    """Either may have a domain that the other lacks."""
    one, other = one.lower(), other.lower()
    return one == other or one.startswith(f"{other}.") or other.startswith(f"{one}.")
