"""The `expect` section of a config file: what the operator says that each host has."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from orchestrator.model import Expectations
from orchestrator.plan.host_lists import as_patterns, expand, is_glob, matches_any, names_of
from tasks.settings import BaseSettings, Count, Names, Positive, Whole, at_most

HostList = Annotated[tuple[str, ...], BeforeValidator(as_patterns)]


def _names_a_case(pattern: str) -> str:
    if "/" not in pattern:
        raise ValueError(f"{pattern!r} is not of the form FAMILY/CASE, as in gemm/bf16-*")
    return pattern


ByCase = Annotated[dict[Annotated[str, AfterValidator(_names_a_case)], Positive], at_most(4096)]


def _as_entries(given: Any) -> Any:
    entries = [given] if isinstance(given, Mapping) else given
    if not isinstance(entries, list | tuple):
        raise ValueError("takes a list of entries, each of which starts with `- hosts:`")
    return entries


class Expected(BaseSettings):
    """What is left out is not expected, and so is judged as it would be without an entry."""

    hosts: Annotated[HostList, Field(min_length=1)]
    accelerator: str | None = None  # a glob, as are the driver and the firmware
    devices: Count | None = None
    memory_gib: Positive | None = None  # of each device
    driver: str | None = None
    firmware: str | None = None
    power_limit_w: Positive | None = None
    pcie_generation: Count | None = None
    pcie_width: Count | None = None
    ports: Annotated[Whole, Field(ge=0)] | None = None  # active fabric ports
    port_gbit_per_s: Positive | None = None
    mounts: Names = ()
    at_least: ByCase = Field(default_factory=dict)
    at_most: ByCase = Field(default_factory=dict)  # for latencies

    def declared(self) -> dict[str, Any]:
        """The keys that it gives, `hosts` apart, as JSON has them."""
        given = self.model_dump(mode="json", exclude={"hosts"})
        return {key: value for key, value in given.items() if value not in (None, [], {})}


Expect = Annotated[tuple[Expected, ...], Field(fail_fast=True), BeforeValidator(_as_entries)]


def absent_hosts(entries: Sequence[Expected], present: Iterable[str]) -> list[str]:
    """Those that an entry names outright."""
    here = {name.lower() for host in present for name in names_of(host)}
    named = dict.fromkeys(name for entry in entries for name in expand(entry.hosts) if not is_glob(name))
    return [name for name in named if name.lower() not in here]


def expected_of(host: str, entries: Sequence[Expected]) -> Expectations | None:
    """Key by key, a later entry overrides an earlier one. None where no entry names the host."""
    own = [entry for entry in entries if matches_any(names_of(host), entry.hosts)]
    return {key: value for entry in own for key, value in entry.declared().items()} if own else None
