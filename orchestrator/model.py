"""The nouns that all packages share: parts, findings, observations, decisions and incidents.

Times are seconds since the epoch. An `order` is a place in one host's history: it is the time too, unless a clock was
wrong.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

VERDICTS = ("fail", "untested", "warn", "pass")  # the worst first
HEALTH = "health"  # the family of the built-in checks
COMMANDS = "checks"  # the family of the shell commands in a config file
INVENTORY = "inventory"  # the family of what concerns a device's presence
ALL_CASES = "*"  # of a family
CABLING = "cabling"  # the family of a fabric's scan
UPLINKS = "uplinks"  # the kind of shared part that joins a switch to those above it
IN_DOUBT = "in doubt"  # the signature of a shared part's failure whose hosts may be sound, so that none is drained
UNKNOWN_MODEL = "unknown"
UNCOUNTED = -1  # for a number of withheld devices: some may be, and they cannot be counted
DAY_S = 86_400
LEAST_HOSTS = 3  # that share a fault of the fleet

AGAINST_EXPECT = "at_least"  # the signature of a rate that is under the one in `expect`
# Sources that stand for several cases.
ANY_ANSWER, ANY_RATE, OWN_RATE = "any case or check", "any benchmark", "a benchmark of `run`"

Expectations = Mapping[str, Any]  # the keys of a host's entry in `expect`


def worst_of(verdicts: Iterable[str]) -> str:
    return min(verdicts, key=VERDICTS.index, default="pass")


def is_of_fleet(hosts: int, comparable: int) -> bool:
    """Whether so many hosts that share a fault are most of those that could."""
    return hosts >= LEAST_HOSTS and 2 * hosts > comparable


def host_id(host: str) -> str:
    """What a host's own rows have in the place of a device's id."""
    return f"{host}:host"


def source_of(family: str, case_name: str, port: str | None = None) -> str:
    """A source is a case or a check. On a link between hosts, each port's is a source of its own."""
    return f"{family} {case_name} on {port}" if port else f"{family} {case_name}"


class Ending(StrEnum):
    """The evidence that ends an incident. A person's `resolve` ends any."""

    READING = "reading"  # the same source shows it gone
    FASTER = "faster"  # the same case passes, and is faster than it was
    LOAD_TEST = "load-test"  # the part passes under load, while its driver asks for nothing
    QUIET_DAY = "quiet-day"
    REPLACEMENT = "replacement"


class Part(NamedTuple):
    """A device, or else what `name` calls a part of the host: a port, a link, a mount, or `host` itself."""

    host: str
    device_id: str = ""
    name: str = ""


class SharedPart(NamedTuple):
    """What several hosts depend on: a switch, its uplinks, a rack, or any kind of part that a config file names."""

    kind: str
    name: str

    @property
    def label(self) -> str:
        """Such as `rack r1`. A name that says what it is stands alone."""
        if self.name.startswith("the "):
            return self.name
        if self.kind == UPLINKS:
            return f"the uplinks of {self.name}"
        return self.name if self.name.lower().startswith(self.kind.lower()) else f"{self.kind} {self.name}"


@dataclass(frozen=True, kw_only=True, slots=True)
class Finding:
    """One thing that is wrong with one part. Its identity is its part and its cause."""

    part: Part
    cause: str
    kind: str
    verdict: str
    action: str
    ending: Ending
    what: str
    cure: str = ""
    evidence: str = ""  # from its worst case
    detail: str = ""  # what bears out the cause
    concerns: tuple[str, ...] = ()  # the devices that a part of the host makes unfit, if not all
    label: str | None = None  # the `cause` that a user sees. For a slow rate it is the likely reason
    family: str = INVENTORY
    case_name: str = "device"  # the worst of its cases
    sources: frozenset[str] = frozenset()  # that show it
    is_stated: bool = False  # by a check, in its own words
    shortfall: float | None = None
    extent: Mapping[str, float] = field(default_factory=dict)  # how much is lost, by place within the part
    events: int = 0  # how often it happened, where three in a day make a failure
    occurrence: str = ""  # tells a logged event from the next, since each reading of the log shows it again
    during_run: bool | None = None  # whether it arose under the load, where that is known
    to_beat: Mapping[str, float] = field(default_factory=dict)  # by source, the rate that counts as faster
    is_common: bool = False  # most of its peers may have it too, on whichever part
    signature: str = ""  # in which two findings of one cause must agree to be the same fault
    blames: tuple[SharedPart, ...] = ()  # in its host's place. Several, where the evidence cannot tell them apart

    @property
    def advice(self) -> str:
        return "; ".join(filter(None, [self.what, self.cure]))

    @property
    def drains(self) -> bool:
        return self.verdict == "fail" or (self.cause, self.verdict) == ("missing", "untested")


class Device(NamedTuple):
    """What was read of a device. The last fields are named as in `expect`."""

    device_id: str
    accelerator: str = UNKNOWN_MODEL
    index: int | None = None  # type: ignore[assignment]
    kind: str | None = None
    is_stand_in: bool = False  # for a device, or a whole host, that could not be identified
    is_cpu: bool = False
    serial: str | None = None
    pci_address: str | None = None
    memory_gib: float | None = None
    driver: str | None = None
    firmware: str | None = None
    power_limit_w: float | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None


class Inventory(NamedTuple):
    """What a host had. None is what was not read."""

    devices: tuple[Device, ...] = ()
    withheld: int = 0  # devices that were left out on purpose
    ports: int | None = None  # active fabric ports
    port_gbit_per_s: float | None = None  # of the slowest
    rails: int | None = None
    rails_down: tuple[str, ...] = ()


class Headline(NamedTuple):
    """A family's best case."""

    family: str
    case_name: str
    unit: str
    values: Sequence[float | None]  # for each device of the inventory


@dataclass(frozen=True, kw_only=True, slots=True)
class Observation:
    """What a run, an import or a check looked at on one host, when, and what it found.

    A source that looked at a part and has no finding there has passed it.
    """

    host: str
    run_id: str
    origin: str  # run, import, scan or check
    began_at: float
    at: float  # when it ended
    order: float = 0
    follows: float = 0  # the order of what was stored before it began, where it could tell
    not_before: float = 0  # the last time of a run that was going on, by whichever clock
    inventory: Inventory = field(default_factory=Inventory)
    looked: Mapping[str, frozenset[str]] = field(default_factory=dict)  # sources by device id; the host's under ""
    findings: tuple[Finding, ...] = ()
    loaded: frozenset[str] = frozenset()  # the devices that passed a test under load
    boot_id: str = ""
    restarted: tuple[str, ...] = ()  # what the log shows to have been reset: `host`, `gpus`, or a part's address
    rates: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # as `looked`, where one has been slow
    headlines: tuple[Headline, ...] = ()
    run_hosts: int = 1  # how many hosts its run had
    expected: Expectations | None = None
    thresholds: Mapping[str, Any] = field(default_factory=dict)  # those that are not the defaults
    config: str = ""  # the file that it was given
    withdrawn: frozenset[tuple[Part, str]] = frozenset()  # what its run raised until it was judged by another config

    @property
    def key(self) -> tuple[str, float]:
        return self.run_id, self.began_at


@dataclass(frozen=True, kw_only=True)
class Named:
    """An incident that a decision names, as it was then."""

    incident: str = ""  # its id. Format 2 had none
    part: Part
    cause: str
    kind: str
    verdict: str
    shortfall: float | None = None
    extent: Mapping[str, float] = field(default_factory=dict)
    families: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What a person has decided. Which of the later fields count depends on the `type`."""

    type: str  # ack, removal, resolve or accept
    id: str
    who: str
    at: float
    reason: str = ""
    orders: Mapping[str, float] = field(default_factory=dict)  # how far each host's history went at the time
    target: str = ""
    incidents: tuple[Named, ...] = ()
    until: float = 0
    ack_id: str = ""  # that a removal withdraws
    runs: Mapping[str, frozenset[tuple[str, str]]] = field(default_factory=dict)  # accepted hosts and devices, by run
    devices_only: bool = False  # their hosts' inventories and links were not accepted with them
    retired: tuple[str, ...] = ()
    drained: tuple[str, ...] = ()  # accepted hosts that had failed until then
    left_out: tuple[str, ...] = ()  # subjects with a failure of their own

    def order_on(self, host: str) -> float:
        return self.orders.get(host, self.at)


class Moment(NamedTuple):
    order: float
    at: float
    run_id: str = ""


@dataclass(slots=True)
class OpenFinding:
    """A finding of an open incident. Its `sources` are those that have yet to pass."""

    finding: Finding
    raised: Moment
    by: Observation | None = None
    is_reset: bool = False  # its part has been reset or booted since, and awaits a test under load
    is_shared: bool = False  # most of the fleet has it

    @property
    def drains(self) -> bool:
        return self.finding.drains and not self.is_reset


class Blame(NamedTuple):
    """The fault of a shared part, as each incident of its hosts knows it."""

    parts: tuple[SharedPart, ...]  # several, where the evidence cannot tell them apart
    hosts: tuple[str, ...]
    incident: str  # the id under which all of them are shown
    cure: str = ""  # in the place of the cure for one host


@dataclass(kw_only=True, slots=True, eq=False)
class Incident:
    """A fault, from when it was first found until the evidence or a person ended it."""

    id: str
    first: Finding  # the first that failed, or else the first
    findings: list[OpenFinding]  # as they were last, once it has ended
    opened: Moment
    seen: Moment  # when it last showed
    failed: Moment | None = None  # when it first held its host out of service
    places: dict[str, float] = field(default_factory=dict)  # the order since which each place within the part has shown
    has_left: bool = False  # its device is no longer in the host
    ended: Moment | None = None
    ended_by: str = ""  # an Ending; or resolve, accept, config or recurrence
    who: str = ""  # ended it
    was_shared: bool = False  # with most of the fleet or the other hosts of a shared part, at some time
    blame: Blame | None = None
    acknowledged_by: str = ""

    @classmethod
    def of(cls, name: str, finding: Finding, opened: Moment, seen: Moment) -> "Incident":
        """For a finding that no observation has, since it follows from a whole history or from other hosts'."""
        failed = opened if finding.drains else None
        return cls(
            id=name, first=finding, findings=[OpenFinding(finding, seen)], opened=opened, seen=seen, failed=failed
        )

    def end(self, moment: Moment, how: str, who: str = "") -> None:
        self.ended, self.ended_by, self.who = moment, str(how), who

    @property
    def is_failing(self) -> bool:
        return any(held.finding.verdict == "fail" for held in self.findings)

    @property
    def part(self) -> Part:
        return self.first.part

    @property
    def cause(self) -> str:
        return self.first.cause


def incident_id(part: Part, cause: str, *distinction: object) -> str:
    return hashlib.sha256(repr((*part, cause, *distinction)).encode()).hexdigest()[:10]
