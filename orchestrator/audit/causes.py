"""Why a measurement was slow, from its telemetry beside that of its peers or its own past, and what to do."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.results.runs import parse_pairs

Readings = Mapping[str, Any]  # by column; NaN where there is none

HOTTER_C, WARM_C, HOT_C = 8, 70, 87  # heat counts if it is this far above the others and warm, or hot by itself
LOWER = 0.97  # a clock or power below this part of the usual is low


@dataclass(frozen=True)
class Cause:
    name: str
    evidence: str
    next_step: str

    def __str__(self) -> str:
        return f"{self.evidence}: {self.next_step}."


UNKNOWN = Cause("unknown", "the cause is unknown", "run it again, and if it stays slow run the vendor's diagnostics")
BUSY = Cause("other-process", "another process was using the device", "stop it, then run again")
SHARED_HOST = Cause("unknown", "the cause is unknown", "see what else runs on the host")
NETWORK = Cause(
    "network", "it is the host's network, since other partners did not help", "check its NIC, cable and switch port"
)
PAIR = Cause("network", "it is the network of this host or of its partner", "check their NICs, cables and switch ports")


def explain(own: Readings, references: Sequence[Readings]) -> Cause:
    """The first cause that the evidence bears out. `references` are the peers' and the past's, the better first."""
    if own["is_network"]:
        return NETWORK if own["attempts"] > 1 else PAIR
    # A process that the healthy devices have too, such as a monitor, explains nothing.
    if _get(own, "other_processes") > max([0, *(usual.get("other_processes", 0) for usual in references)]):
        return BUSY
    rules: list[Callable[[Readings, Readings], Cause | None]]
    if own["family"] == "host-link":
        rules = [link, _software]
    else:
        rules = [heat, power_limit, power_brake, _memory_errors, _clocks, _software]
        if own["family"] not in ("gemm", "kernels", "float8", "memory", "integrity") and own["unit"] != "TFLOP/s":
            rules.insert(3, link)
    causes = (rule(own, usual) for rule in rules for usual in (*references, {}))
    return next(filter(None, causes), SHARED_HOST if own["is_shared"] else UNKNOWN)


def heat(own: Readings, usual: Readings) -> Cause | None:
    temperature = _get(own, "temperature_c")
    throttled = "thermal" in _reasons(own)
    hotter = temperature >= max(_get(usual, "temperature_c") + HOTTER_C, WARM_C)
    if not (throttled or hotter or (temperature >= HOT_C and not usual)):
        return None
    parts = [_against(own, usual, "temperature_c", "°C")] if temperature > 0 else []
    for name, unit in (("power_w", "W"), ("sm_clock_mhz", "MHz")):
        if len(parts) < 2 and _is_lower(own, usual, name):
            parts.append(_against(own, usual, name, unit))
    evidence = ", and ".join(parts)
    if throttled:
        evidence = f"thermal slowdown at {evidence}" if evidence else "thermal slowdown"
    return Cause("thermal", evidence, "check its cooling")


def power_limit(own: Readings, usual: Readings) -> Cause | None:
    for normal, whose in ((_get(own, "default_power_limit_w"), "a default of "), (_get(usual, "power_limit_w"), "")):
        if _get(own, "power_limit_w") < 0.99 * normal:
            evidence = f"its power limit is {own['power_limit_w']:.0f} W against {whose}{normal:.0f} W"
            return Cause("power-limit", evidence, "restore it, as with `nvidia-smi -pl`")
    return None


def power_brake(own: Readings, usual: Readings) -> Cause | None:
    if "power_brake" in _reasons(own) or "hw_slowdown" in _reasons(own):
        return Cause(
            "hardware-slowdown", "the hardware forced a slowdown", "check its power supply, cables and cooling"
        )
    return None


def link(own: Readings, usual: Readings) -> Cause | None:
    for width in (_get(own, "max_pcie_width"), _get(usual, "pcie_width")):
        if _get(own, "pcie_width") < width:
            evidence = f"its PCIe link is x{own['pcie_width']:.0f} instead of x{width:.0f}"
            return Cause("pcie", evidence, "reseat the card, and check its riser and slot")
    if _get(own, "pcie_generation") < _get(usual, "pcie_generation"):
        evidence = (
            f"its PCIe link runs at generation {own['pcie_generation']:.0f} against {usual['pcie_generation']:.0f}"
        )
        return Cause("pcie", evidence, "check the slot's BIOS setting, and reseat the card")
    return None


def memory_fault(own: Readings) -> tuple[str, Cause] | None:
    """The verdict that the memory's error counters call for, whatever the speed."""
    replace, reset = "drain it and have it replaced", "reset the GPU, then run the `integrity` family"
    for verdict, name, least, evidence, next_step in (
        ("fail", "remap_failed", 1, "a faulty memory row could not be remapped", replace),
        ("fail", "ecc_uncorrected_new", 1, "uncorrected ECC errors during the run ({:.0f})", replace),
        ("warn", "remap_pending", 1, "a memory row remap is pending", reset),
        ("warn", "ecc_uncorrected", 1, "uncorrected ECC errors since the driver was loaded ({:.0f})", reset),
        ("warn", "remapped_rows_new", 1, "memory rows were remapped during the run ({:.0f})", reset),
        ("warn", "ecc_corrected_new", 100, "many corrected ECC errors during the run ({:.0f})", reset),
    ):
        if _get(own, name) >= least:
            return verdict, Cause("ecc", evidence.format(own[name]), next_step)
    return None


def _memory_errors(own: Readings, usual: Readings) -> Cause | None:
    if fault := memory_fault(own):
        return fault[1]
    if _get(own, "ecc_corrected_new") > 0:
        evidence = f"corrected ECC errors during the case ({own['ecc_corrected_new']:.0f})"
        return Cause("ecc", evidence, "run the `integrity` family")
    return None


def _clocks(own: Readings, usual: Readings) -> Cause | None:
    next_step = "reset locked clocks, as with `nvidia-smi -rgc -rac`, and check its power and cooling"
    for name, what in (("sm_clock_mhz", "clock"), ("memory_clock_mhz", "memory clock")):
        if _is_lower(own, usual, name):
            return Cause("clocks", f"a low {what}, {_against(own, usual, name, 'MHz')}", next_step)
    # At its power limit a healthy card runs far below its highest clock.
    is_capped = "power_cap" in _reasons(own) or _get(own, "power_w") > 0.9 * _get(own, "power_limit_w")
    if not usual and not is_capped and _get(own, "sm_clock_mhz") < 0.8 * _get(own, "max_sm_clock_mhz"):
        return Cause(
            "clocks", f"a low clock, {own['sm_clock_mhz']:.0f} of {own['max_sm_clock_mhz']:.0f} MHz", next_step
        )
    return None


def _software(own: Readings, usual: Readings) -> Cause | None:
    ours, theirs = versions(own), versions(usual)
    differing = [name for name in ours if ours[name] != theirs.get(name, ours[name])]
    if not differing:
        return None
    evidence = ", ".join(f"{name} {ours[name]} against {theirs[name]}" for name in differing[:3])
    return Cause("software", f"it runs {evidence}", "try the same versions")


def versions(readings: Readings) -> dict[str, str]:
    named = {name: readings.get(f"{name}_version") for name in ("driver", "firmware")}
    software = readings.get("software")
    libraries = _parse_software(software) if isinstance(software, str) else {}
    return {name: version for name, version in named.items() if isinstance(version, str)} | libraries


_parse_software = functools.lru_cache(maxsize=256)(parse_pairs)


def _get(readings: Readings, name: str) -> float:
    return readings.get(name, math.nan)


def _reasons(readings: Readings) -> str:
    reasons = readings.get("throttle_reasons")
    return reasons.lower() if isinstance(reasons, str) else ""


def _is_lower(own: Readings, usual: Readings, name: str) -> bool:
    return _get(own, name) < LOWER * _get(usual, name)


def _against(own: Readings, usual: Readings, name: str, unit: str) -> str:
    other = _get(usual, name)
    return f"{own[name]:.0f} {unit}" + (f" against {other:.0f} {unit}" if other > 0 else "")
