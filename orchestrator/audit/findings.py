"""What an audit concludes."""

from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

VERDICTS = ("fail", "untested", "warn", "pass")  # the worst first

DeviceKey = tuple[str, str]  # host and device id


@dataclass(frozen=True)
class Finding:
    kind: str
    family: str
    case_name: str  # the worst of its cases
    message: str
    verdict: str  # what this finding alone makes of the device
    cause: str | None = None
    cases: int = 1
    shortfall: float | None = None


@dataclass(frozen=True)
class DeviceVerdict:
    host: str
    accelerator: str
    device_id: str
    device_index: int | None
    verdict: str
    findings: list[Finding]
    device_kind: str | None = None


@dataclass(frozen=True)
class Audit:
    run_id: str
    devices: list[DeviceVerdict]  # the worst first
    damaged_files: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # of the run as a whole; they change no verdict
    # A row for each device and case, with its references: what the report draws.
    measurements: pd.DataFrame = field(default_factory=pd.DataFrame, compare=False, repr=False)

    def exit_status(self, strict: bool = False) -> int:
        verdicts = {device.verdict for device in self.devices}
        warned = any(finding.verdict == "warn" for device in self.devices for finding in device.findings)
        if "fail" in verdicts or (strict and warned):
            return 1
        return 3 if "untested" in verdicts or self.damaged_files or not verdicts else 0

    def counts(self) -> dict[str, int]:
        counts = Counter(device.verdict for device in self.devices)
        return {verdict: counts[verdict] for verdict in VERDICTS}

    def coverage(self) -> dict[str, int]:
        untested = self.counts()["untested"]
        return {"expected": len(self.devices), "tested": len(self.devices) - untested, "untested": untested}

    def hosts_to_drain(self, strict: bool = False) -> list[str]:
        """Those with a device that failed or has vanished. One that was only busy is no reason to drain."""
        verdicts = ("fail", "warn") if strict else ("fail",)
        kinds = () if self.damaged_files else ("missing",)  # its rows may be in a damaged file
        return sorted({d.host for d in self.devices for f in d.findings if f.verdict in verdicts or f.kind in kinds})

    def causes(self) -> dict[str, int]:
        """How many devices have each cause, or else each kind, as their worst finding. The commonest is first."""
        worst = (device.findings[0] for device in self.devices if device.findings)
        return dict(Counter(finding.cause or finding.kind for finding in worst).most_common())
