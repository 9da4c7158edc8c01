"""What a resumed run makes of a fleet that has changed since: hosts that have come, and devices that are back."""

from collections import Counter
from collections.abc import Sequence

from orchestrator.errors import UsageError
from orchestrator.fleet.hosts import NAMELESS, WHOLE_HOST, Host
from orchestrator.model import INVENTORY, host_id
from orchestrator.store.manifest import Manifest
from orchestrator.store.outcome import Outcome
from orchestrator.store.recorder import Recorder


def hosts_of_the_run(hosts: Sequence[Host], manifest: Manifest, recorder: Recorder) -> list[Host]:
    """Leaves out hosts that were no part of the run, and retires the stand-ins of those that have come at last."""
    names = {device["host"] for device in manifest.devices.values()}
    kept = {host.name: host for host in hosts if host.name in names and host.node_id}
    surveyed = [host for host in hosts if any(found.is_identified for found in host.devices)]
    for name in sorted(names):
        device_id = host_id(name)
        if recorder.status(device_id, INVENTORY, WHOLE_HOST) != "unavailable":
            continue
        is_nameless = name.startswith(NAMELESS)
        if here := next((h for h in surveyed if h.is_called(name) or (is_nameless and h.name not in kept)), None):
            kept[here.name] = here
            _retire(device_id, INVENTORY, WHOLE_HOST, f"joined later, as {here.name}", manifest, recorder)
    if not kept:
        cure = "name the one that it ran on, or wait if `repair` is at work on them"
        raise UsageError(f"this cluster has none of the hosts of run {manifest.run_id}: {cure}")
    return list(kept.values())


def retire_unplanned(hosts: Sequence[Host], manifest: Manifest, recorder: Recorder) -> None:
    """Retires `unavailable` rows that no case will replace. The manifest must hold the work as it is planned now.

    The name of a case may hold the number of free devices, and a repaired device no longer needs its stand-in.
    """
    rows = [row for row in recorder.cases_with_rows() if recorder.status(*row) == "unavailable"]
    usable = {found.device.device_id for host in hosts for found in host.usable}
    seen = {device_id for device_id, _, _ in recorder.cases_with_rows() if not device_id.endswith(f":{WHOLE_HOST}")}
    had = Counter(manifest.devices[device_id]["host"] for device_id in seen)
    whole = {host.name for host in hosts if len(host.devices) == len(host.usable) >= had[host.name]}
    for device_id, family, name in rows:
        if not (device := manifest.devices.get(device_id)):  # a check of the host
            continue
        if family == INVENTORY and device["host"] in whole:
            _retire(device_id, family, name, "the host shows all of its devices again", manifest, recorder)
        elif device_id in usable and name not in manifest.worklists[device["worklist"]].get(family, ()):
            _retire(device_id, family, name, "another case takes its place in the resumed run", manifest, recorder)


def _retire(device_id: str, family: str, case_name: str, why: str, manifest: Manifest, recorder: Recorder) -> None:
    device = {name: manifest.devices[device_id][name] for name in ("host", "accelerator", "device_index")}
    recorder.add_row(
        device | {"device_id": device_id, "family": family, "case_name": case_name} | Outcome("skipped", why).columns()
    )
