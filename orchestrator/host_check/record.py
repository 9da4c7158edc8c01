"""What is kept of an examination: its rows, its observation, its plan and its counters."""

from dataclasses import dataclass, replace

from orchestrator.checks.counters import Counters
from orchestrator.host_check.examination import Examination
from orchestrator.judge.observations import observe_check
from orchestrator.model import INVENTORY, Observation
from orchestrator.store.manifest import CHECK_PRESET, Manifest, new_manifest, new_run_id
from orchestrator.store.outcome import Outcome
from orchestrator.store.recorder import Recorder
from orchestrator.store.schema import Row
from tasks.spec import Case


@dataclass(frozen=True)
class Record:
    rows: list[Row]
    seen: Observation
    manifest: Manifest
    counters: Counters | None


def record_of(examined: Examination, began_at: float, config_file: str) -> Record:
    run_id = new_run_id()
    rows = _rows(examined, run_id)
    named = [
        {"device_id": d.device_id, "accelerator": d.model, "device_index": d.index, "device_kind": d.kind}
        for d in (found.device for found in examined.devices if found.is_identified)
    ]
    seen = observe_check(rows, named, began_at=began_at, expected=examined.expected, config=config_file)
    counters = None if examined.withheld > 0 else examined.counters  # else the others' growth would go unjudged
    return Record(rows, seen, _manifest(examined, run_id), counters)


def _rows(examined: Examination, run_id: str) -> list[Row]:
    recorder = Recorder(None, run_id, {}, lambda row: None)
    recorder.withheld = {examined.host: examined.withheld}
    for result in examined.results:
        recorder.add_checked(examined.host, examined.devices, result, None)
    for found in examined.devices:
        if (
            found.problem
            and not found.is_identified
            and not any(r.faults for r in examined.results if r.device_id == found.device.device_id)
        ):
            recorder.add(examined.host, found, INVENTORY, None, Case(name="device"), Outcome.of_problem(found.problem))
    return recorder.take(examined.host)


def _manifest(examined: Examination, run_id: str) -> Manifest:
    families = [{"family": {"name": name}} for name in dict.fromkeys(result.family for result in examined.results)]
    plan = {"preset": CHECK_PRESET, "families": families, "hosts": [examined.host], "tags": {}}
    if examined.expected is not None:
        plan["expect"] = [{"hosts": ["*"], **examined.expected}]
    manifest = replace(new_manifest(run_id, plan), finished=True)
    for device in (found.device for found in examined.devices):
        manifest.expect(examined.host, device.model, device.device_id, device.index, {})
        for result in (result for result in examined.results if result.device_id == device.device_id):
            manifest.expect_also(device.device_id, result.family, result.case_name)
    return manifest
