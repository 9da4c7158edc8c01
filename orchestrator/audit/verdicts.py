"""A verdict for each device, from the statuses of its rows."""

from dataclasses import dataclass

import pandas as pd

from orchestrator.results.schema import INVENTORY_FAMILY

VERDICTS = ("fail", "untested", "warn", "pass")  # the worst first


@dataclass(frozen=True)
class Finding:
    kind: str
    family: str
    case_name: str
    message: str


@dataclass(frozen=True)
class DeviceVerdict:
    host: str
    accelerator: str
    device_id: str
    device_index: int | None
    verdict: str
    findings: list[Finding]


@dataclass(frozen=True)
class Audit:
    run_id: str
    devices: list[DeviceVerdict]
    damaged_files: dict[str, str]

    def exit_status(self) -> int:
        verdicts = {device.verdict for device in self.devices}
        if "fail" in verdicts:
            return 1
        return 3 if "untested" in verdicts or self.damaged_files or not verdicts else 0


def standing_rows(rows: pd.DataFrame) -> pd.DataFrame:
    """Drops what a resumed run has made up for: `unavailable` rows of cases tried again, and hosts that came late."""
    rows = rows.sort_values(["attempt", "measured_at"])
    rows = rows[~(rows.duplicated(["device_id", "family", "case_name"], keep="last") & (rows.status == "unavailable"))]
    return rows[~((rows.family == INVENTORY_FAMILY) & (rows.status == "skipped"))]


def judge(rows: pd.DataFrame) -> list[DeviceVerdict]:
    devices = [_judge_device(group) for _, group in standing_rows(rows).groupby(["host", "device_id"])]
    return sorted(devices, key=lambda d: (VERDICTS.index(d.verdict), d.host, d.device_index or 0, d.device_id))


def _judge_device(rows: pd.DataFrame) -> DeviceVerdict:
    statuses = set(rows.status)
    if statuses & {"wrong", "error", "timeout"}:
        verdict = "fail"
    else:
        verdict = "pass" if "ok" in statuses and statuses <= {"ok", "skipped"} else "untested"
    harmless = ["ok"] if statuses == {"skipped"} else ["ok", "skipped"]
    noted = rows[~rows.status.isin(harmless)].drop_duplicates(["status", "message"])
    first = rows.iloc[0]
    return DeviceVerdict(
        host=first.host,
        accelerator=first.accelerator,
        device_id=first.device_id,
        device_index=None if pd.isna(first.device_index) else int(first.device_index),
        verdict=verdict,
        findings=[Finding(row.status, row.family, row.case_name, row.message) for row in noted.itertuples()],
    )
