"""The plan: everything that decides what a run does. It is stored with the run."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from orchestrator.hardware.peaks import PEAK_DTYPES, Peak
from orchestrator.model import Expectations
from orchestrator.plan.checks import Commands
from orchestrator.plan.expect import Expect, HostList, expected_of
from orchestrator.plan.families import PRESETS, Family
from orchestrator.plan.host_lists import refuse_too_many
from orchestrator.plan.thresholds import Thresholds
from orchestrator.plan.topology import Entries
from tasks.settings import BaseSettings, Names, Positive, Seconds, Whole, at_most, dtype_in, one_of
from tasks.spec import Case, Device

Timeout = Annotated[Seconds, Field(gt=0)]
PeakDtype = Annotated[str, dtype_in(*PEAK_DTYPES)]
Price = Annotated[Positive, BeforeValidator(lambda given: given.strip("$ ") if isinstance(given, str) else given)]


class Limits(BaseSettings):
    """Nothing waits without a limit."""

    case_timeout_s: Timeout = 300  # beyond the time for which the case is meant to run
    start_timeout_s: Timeout = 180  # for a benchmark process to import its framework and open its device
    check_timeout_s: Timeout = 30  # for a check of the user's own
    discovery_timeout_s: Timeout = 60
    join_wait_s: Seconds = 120  # for expected hosts to join the cluster
    busy_wait_s: Seconds = 30  # for other work to leave a device
    silence_s: Annotated[Seconds, Field(ge=10)] = 60  # after which a working host that says nothing counts as lost
    waiting_processes: Annotated[Whole, Field(ge=0)] | None = None  # for a host's next families; by default what fits


class SuppliedPeak(BaseSettings):
    tflops: Annotated[dict[PeakDtype, Positive], at_most(16)] = Field(default_factory=dict)
    memory_gb_per_s: Positive | None = None


class PlannedFamily(BaseSettings):
    family: Family
    settings: dict[str, Any]

    def cases(self, device: Device) -> list[Case]:
        return self.family.cases(self.settings, device)


class Plan(BaseSettings):
    preset: Annotated[str, one_of("preset", PRESETS)] = "standard"
    families: tuple[PlannedFamily, ...] = ()
    hosts: HostList = ()  # that the run is narrowed to
    accelerators: Names = ()
    devices: Names = ()  # UUIDs, serials or host:index
    expect_hosts: HostList = ()  # names or addresses
    expect: Expect = ()
    topology: Entries = ()
    checks: Commands = ()
    tags: dict[str, str] = Field(default_factory=dict)
    limits: Limits = Limits()
    peaks: Annotated[dict[str, SuppliedPeak], at_most(256)] = Field(default_factory=dict)
    prices: dict[str, Price] = Field(default_factory=dict)  # of one device for an hour, by model
    audit: Thresholds = Thresholds()
    config_file: str = ""  # by which a corrected config is told from another

    @model_validator(mode="after")
    def _limit_all_lists_together(self) -> Self:
        refuse_too_many([self.hosts, self.expect_hosts, *(entry.hosts for entry in self.expect)])
        return self

    def expected_of(self, host: str) -> Expectations | None:
        return expected_of(host, self.expect)

    def supplied_peaks(self) -> dict[str, Peak]:
        return {name: Peak(name, peak.tflops, peak.memory_gb_per_s) for name, peak in self.peaks.items()}
