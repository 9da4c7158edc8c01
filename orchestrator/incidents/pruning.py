"""Keeps a host's log short: its length follows what has changed, and not how often the host was looked at."""

from collections import defaultdict
from dataclasses import replace

from orchestrator.incidents.history import History
from orchestrator.model import Observation


def worth_keeping(history: History) -> list[Observation]:
    """Those without which the fold would come out otherwise: what made a difference, and the last word of each source
    on each device. Only a family's last rates are kept with them."""
    if len(history.log) < 2:
        return list(history.log)
    needed = history.eventful | {held.by.key for each in history.incidents for held in each.findings if held.by}
    covered, measured, kept = defaultdict[str, set[str]](set), set[tuple[str, str]](), []
    for seen in reversed(history.log):
        looks = _looks(seen)
        if seen.key in needed or any(not own <= covered[key] for key, own in looks.items()):
            needed.update(history.rests_on.get(seen.key, ()))
            headlines = {
                (each.family, device.device_id) for each in seen.headlines for device in seen.inventory.devices
            }
            kept.append(replace(seen, headlines=()) if headlines <= measured else seen)
            measured |= headlines
            for key, own in looks.items():
                covered[key] |= own
    return kept[::-1]


def _looks(seen: Observation) -> dict[str, set[str]]:
    """By device id, with the host's under no id."""
    keys = {"", *seen.looked, *(device.device_id for device in seen.inventory.devices)}
    marks = {seen.origin, f"{seen.origin} of all devices" if not seen.inventory.withheld else seen.origin}
    return {key: {*seen.looked.get(key, ()), *marks, "a load" if key in seen.loaded else ""} for key in keys}
