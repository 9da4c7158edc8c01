"""Holds each observation against the host's entry in `expect`, and sets the two side by side for a report."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.expect import (
    DEVICE_KEYS,
    SHORTFALLS,
    SPEED_KEYS,
    SpeedLimit,
    devices_meant,
    meets,
    shortfalls,
    shown,
    speed_limits,
)
from orchestrator.incidents.roster import count_cards
from orchestrator.model import HEALTH, Expectations, Finding, Inventory, Observation, Part, source_of
from orchestrator.units import figure

_CHECK = source_of(HEALTH, "expect")
_HOST_KEYS = ("ports", "port_gbit_per_s")


def _source(cause: str) -> str:
    return f"`expect` ({cause})"


def with_expectations(seen: Observation, expected: Expectations | None, is_counted: bool) -> Observation:
    """Each cause becomes a source of its own, since an observation may tell of some keys and not of others."""
    stated = [finding for finding in seen.findings if _CHECK in finding.sources]
    has_checked = expected == seen.expected and _CHECK in seen.looked.get("", ())
    if expected is None and not (stated or has_checked):
        return seen
    wanted = expected or {}
    readings = {key: _readings(seen.inventory, wanted, key) for key in (*DEVICE_KEYS, *_HOST_KEYS)}
    told = {key for key, values in readings.items() if values and None not in values.values()}
    if is_counted:
        told.add("devices")

    kept = [
        replace(finding, sources=frozenset([_source(finding.cause)]))
        for finding in stated
        if expected is None or _stands(finding, seen.expected, expected, told)
    ]
    said = {(finding.part.device_id, finding.cause) for finding in kept}
    found = [f for f in _shortfalls(seen.host, readings, wanted) if (f.part.device_id, f.cause) not in said]
    others = [finding for finding in seen.findings if _CHECK not in finding.sources]

    causes = {why.name for why in SHORTFALLS.values()} if has_checked or expected is not None else set()
    if not has_checked:
        causes -= {why.name for key, why in SHORTFALLS.items() if key in wanted and key not in told}
    looked = {**seen.looked, "": seen.looked.get("", frozenset()).union(map(_source, causes))}
    return replace(seen, looked=looked, findings=(*others, *kept, *found))


def _stands(finding: Finding, given: Expectations | None, expected: Expectations, told: Collection[str]) -> bool:
    """The host's own check sees some things that no inventory tells. So its finding stands, unless the entry that it
    was `given` has been corrected since."""
    if finding.cause == SHORTFALLS["mounts"].name:
        return finding.part.name in expected.get("mounts", ())
    if finding.cause == SHORTFALLS["devices"].name and "devices" in told:  # the roster names the cards
        return False
    keys = [key for key, why in SHORTFALLS.items() if why.name == finding.cause and key in expected]
    if given is None:  # a check of format 2 did not store it
        return any(key not in told for key in keys)
    return bool(keys) and all(given.get(key) == expected[key] for key in keys)


def _readings(inventory: Inventory, expected: Expectations, key: str) -> dict[str, Any]:
    """By device id, or the host's under no id."""
    if key not in expected:
        return {}
    if key == "devices":
        return {"": _count(inventory, expected)}
    if key in _HOST_KEYS:
        return {"": getattr(inventory, key)}
    return {device.device_id: getattr(device, key) for device in devices_meant(inventory.devices, expected)}


def _shortfalls(host: str, readings: dict[str, dict[str, Any]], expected: Expectations) -> Iterator[Finding]:
    for key, values in readings.items():
        for device_id, value in values.items():
            for _, detail, share in shortfalls({key: value}, expected):
                why, part = SHORTFALLS[key], Part(host, device_id, "" if device_id else "fabric ports")
                more = {"label": why.name, "case_name": "expect", "shortfall": share, "is_stated": True}
                yield why.finding(part, "expect", "", detail=detail, sources=frozenset([_source(why.name)]), **more)


class Term(NamedTuple):
    """One key of one host's entry."""

    host: str
    key: str  # for `at_least` and `at_most`, followed by the glob
    wanted: str
    found: str  # each distinct value; empty where nothing tells
    verdict: str  # pass, fail or untested


def terms(observations: Sequence[Observation], lowest_rates: Mapping[tuple[str, str], float]) -> Iterator[Term]:
    """Of one host in one run. `lowest_rates` has each case's, by FAMILY/CASE and unit."""
    inventory = _fullest([each.inventory for each in observations])
    findings = [finding for each in observations for finding in each.findings]
    return terms_of(
        observations[0].host, observations[0].expected or {}, inventory, findings, observations, lowest_rates
    )


def terms_of(
    host: str,
    expected: Expectations,
    inventory: Inventory,
    findings: Sequence[Finding],
    observations: Sequence[Observation],
    lowest_rates: Mapping[tuple[str, str], float],
) -> Iterator[Term]:
    """The `observations` are those that were made under this entry."""
    stated = [finding for finding in findings if finding.is_stated]
    has_checked = any(_CHECK in each.looked.get("", ()) for each in observations)
    for key, wanted in expected.items():
        if key in SPEED_KEYS:
            yield from (_rate_term(host, limit, lowest_rates) for limit in speed_limits({key: wanted}))
        elif key == "mounts":
            absent = {f.part.name for f in stated if f.cause == SHORTFALLS[key].name}.intersection(wanted)
            found = sorted(set(wanted) - absent) if has_checked else []
            yield Term(host, key, ", ".join(wanted), ", ".join(found), _verdict(bool(absent), has_checked))
        else:
            values = list(_readings(inventory, expected, key).values())
            known = sorted({value for value in values if value is not None})
            is_short = any(f.cause == SHORTFALLS[key].name and _CHECK in f.sources for f in stated)
            is_short |= not all(meets(key, value, wanted) for value in known)
            is_told = has_checked or (bool(values) and None not in values)
            yield Term(host, key, shown(wanted), ", ".join(map(shown, known)), _verdict(is_short, is_told))


def _fullest(inventories: Sequence[Inventory]) -> Inventory:
    """A run that was resumed may have read the ports at another time than the devices."""
    fullest = max(inventories, key=lambda each: (each.withheld >= 0, len(each.devices)))
    with_ports = next((each for each in inventories if each.ports is not None), fullest)
    return fullest._replace(ports=with_ports.ports, port_gbit_per_s=with_ports.port_gbit_per_s)


def _count(inventory: Inventory, expected: Expectations) -> int | None:
    if inventory.withheld < 0 or all(device.is_stand_in for device in inventory.devices):
        return None
    return inventory.withheld + count_cards(devices_meant(inventory.devices, expected))


def _rate_term(host: str, limit: SpeedLimit, lowest_rates: Mapping[tuple[str, str], float]) -> Term:
    rates = [(rate, unit) for (case, unit), rate in lowest_rates.items() if limit.applies(case, unit)]
    key = f"{limit.key} {limit.glob}"
    if not rates:
        return Term(host, key, shown(limit.value), "", "untested")
    rate, unit = min(rates, key=lambda each: each[0] / limit.rate(each[1]))
    return Term(host, key, shown(limit.value), figure(rate, unit), _verdict(rate < limit.rate(unit), True))


def _verdict(is_short: bool, is_told: bool) -> str:
    return "fail" if is_short else "pass" if is_told else "untested"
