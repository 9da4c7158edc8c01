"""Judges error counters by how much they grew. A healthy part's lifetime totals are seldom zero."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from orchestrator.health.facts import Counters
from orchestrator.health.rule import Rule, Sign

_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_RECABLE = "reseat or replace its cable and optics"
_RESEAT = "reseat the card and its riser"
_NOISY_PORT = Rule("port-errors", "fail", "inspect", "its link corrupts data", _RECABLE)
_WEAK_PORT = Rule("port-errors", "warn", "inspect", "its link has errors", _RECABLE)
_CONGESTED = Rule("port-congestion", "warn", "inspect", "it loses packets", "look for congestion, and at the switch")
_NOISY_PCIE = Rule("pcie-errors", "warn", "inspect", "its PCIe link has errors", _RESEAT)


@dataclass(frozen=True)
class Limit:
    rule: Rule
    most: int = 0  # in each period; a shorter time is allowed as many, so that one error is never taken for a rate
    period_s: float = 1
    bits: int | None = None  # where the counter stops at its ceiling


LIMITS = {
    # Limits: NVIDIA/NVSentinel, docs/configuration/nic-health-monitor.md. Widths: Linux, infiniband/core/sysfs.c.
    "link_downed": Limit(Rule("port-flapping", "fail", "inspect", "its link went down", _RECABLE), bits=8),
    "local_link_integrity_errors": Limit(_NOISY_PORT, bits=4),
    "excessive_buffer_overrun_errors": Limit(_NOISY_PORT, bits=4),
    "symbol_error": Limit(_NOISY_PORT, 120, _HOUR, bits=16),
    "link_error_recovery": Limit(_WEAK_PORT, 5, _MINUTE, bits=8),
    "port_rcv_errors": Limit(_WEAK_PORT, 10, bits=16),
    "port_xmit_discards": Limit(_CONGESTED, 100, bits=16),
    "rnr_nak_retry_err": Limit(_CONGESTED),  # fatal there, but an application can cause it
    "local_ack_timeout_err": Limit(_CONGESTED, 1),
    "roce_slow_restart": Limit(_CONGESTED, 10),
    # NVIDIA/DCGM, modules/health/DcgmHealthWatch.cpp. The replays are its figure for PCIe 5 x16.
    "pcie_replays": Limit(_NOISY_PCIE, 31, _MINUTE),
    "nvlink_crc_errors": Limit(Rule("nvlink-errors", "fail", "inspect", "an NVLink corrupts data"), 100),
    "nvlink_recoveries": Limit(Rule("nvlink-errors", "warn", "inspect", "an NVLink had to be retrained")),
    "retired_double_bit": Limit(Rule("retired-pages", "warn", "inspect", "it keeps retiring memory"), 1, 7 * _DAY),
    # Our own, since no vendor states one.
    "ecc_corrected": Limit(Rule("ecc-corrected", "warn", "inspect", "its memory needs much correcting"), 1000, _HOUR),
    "xgmi_corrected": Limit(Rule("xgmi-errors", "warn", "inspect", "an XGMI link has errors"), 100, _MINUTE),
    "aer_correctable": Limit(_NOISY_PCIE, 31, _MINUTE),
    "aer_nonfatal": Limit(Rule("aer-nonfatal", "warn", "inspect", "a PCIe transaction was lost", _RESEAT)),
    "aer_fatal": Limit(Rule("aer-fatal", "fail", "reboot", "its PCIe link failed")),
    "memory_corrected": Limit(Rule("memory-corrected", "warn", "inspect", "a DIMM needs much correcting"), 10, _DAY),
}


@dataclass(frozen=True)
class Growth:
    elapsed_s: float
    by_part: Mapping[str, Mapping[str, int]]

    def signs(self, part: str, where: str = "") -> Iterator[Sign]:
        for name, rise in self.by_part.get(part, {}).items():
            kind, _, link = name.partition("/")
            if (limit := LIMITS.get(kind)) and rise > limit.most * max(self.elapsed_s / limit.period_s, 1):
                place = f"link {link}" if link else where
                counter = f"{kind} of {place}" if place else kind
                yield limit.rule.at(0, place), f"{counter} rose by {rise:,} in {self.elapsed_s:,.1f} s"


def growth_between(before: Counters | None, now: Counters) -> Growth:
    if before is None or before.boot_id != now.boot_id:
        return Growth(0, {})
    rises = {
        part: {name: value - earlier[name] for name, value in values.items() if name in earlier}
        for part, values in now.values.items()
        if (earlier := before.values.get(part))
    }
    return Growth(max(now.read_at - before.read_at, 0), rises)


def at_ceiling(counters: Mapping[str, int]) -> dict[str, int]:
    ceilings = {name: 2**limit.bits - 1 for name, limit in LIMITS.items() if limit.bits}
    return {name: value for name, value in counters.items() if value == ceilings.get(name)}
