"""One device's evidence as a page that can be sent to its vendor."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from orchestrator import units, words
from orchestrator.model import HEALTH, VERDICTS
from orchestrator.report import charts
from orchestrator.report.files import write_page
from orchestrator.state.dossier import Dossier, Visit
from orchestrator.store.schema import parse_pairs

MAX_ROWS = 60  # of a table of cases or messages
_IDENTITY = {
    "device_name": "Product",
    "serial": "Serial number",
    "part_number": "Part number",
    "device_id": "UUID",
    "host": "Host",
    "device_index": "Index",
    "slot": "Slot or module",
    "pci_address": "PCI address",
    "firmware_version": "Firmware (VBIOS)",
    "inforom_version": "InfoROM",
    "driver_version": "Driver",
    "power_limit_w": "Power limit, W",
}
_COUNTERS = ("ecc_corrected", "ecc_uncorrected", "remapped_rows", "remap_pending", "remap_failed")
_SENSORS = {"sm_clock_mhz": "MHz", "power_w": "W", "temperature_c": "°C"}


def write_device_report(path: Path, dossier: Dossier) -> None:
    rows, latest = dossier.rows, dossier.device
    known = {name: rows[name].dropna() for name in (*_IDENTITY, "software")}
    last = {name: values.iloc[-1] for name, values in known.items() if len(values)}
    checks = rows[rows.family == HEALTH].drop_duplicates("case_name", keep="last").fillna({"message": ""})
    write_page(
        path,
        "device.html",
        dossier=dossier,
        latest=latest,
        name=last.get("serial") or latest.device_id,
        identity={title: _shown(last.get(name)) for name, title in _IDENTITY.items()},
        software=parse_pairs(last.get("software")),
        comparisons=[(visit, _beside_peers(visit, latest.device_id, its)) for visit, its in dossier.beside_peers],
        messages=_messages(rows),
        checks=checks.to_dict("records"),
        counters=_counters(rows),
        trends=[charts.trend(*each) for each in itertools.islice(_trends(dossier), charts.MAX_PANELS)],
        periods=_periods(dossier),
    )


def _shown(value: Any) -> str:
    return "" if value is None or pd.isna(value) else f"{value:.10g}" if isinstance(value, float) else str(value)


def _beside_peers(visit: Visit, device_id: str, measured: pd.DataFrame) -> list[dict[str, Any]]:
    """The flagged cases, the worst first, or else all. A host's measurement stands for each of its devices."""
    is_own = (measured.host == visit.host) & ((measured.device_id == device_id) | (measured.near == ""))
    own, others = measured[is_own], measured[~is_own].groupby("work")
    peers = others.agg(
        others=("value", "size"), lowest=("value", "min"), **{f"their_{n}": (n, "median") for n in _SENSORS}
    )
    flagged = own[own.source.isin({source for finding in visit.findings for source in finding.sources})]
    own = flagged.sort_values("shortfall", ascending=False) if len(flagged) else own.sort_values("measured_at")

    def rate(row: dict[str, Any], name: str) -> str:
        return units.figure(row[name], row["unit"]) if row[name] > 0 else ""

    def against(row: dict[str, Any], name: str) -> str:
        if not row[name] > 0:
            return ""
        change = units.in_unit(row["value"], row["unit"]) / units.in_unit(row[name], row["unit"]) - 1
        return f"{change:+.1%} from {rate(row, name)}"

    def sensors(row: dict[str, Any], prefix: str) -> str:
        return ", ".join(
            f"{row[prefix + name]:.0f} {unit}" for name, unit in _SENSORS.items() if row[prefix + name] > 0
        )

    lines = [
        {
            "case": f"{row['family']} {row['case_name']}",
            "verdict": ("pass", "warn", "fail")[int(row["grade"])],
            "rate": units.amount(row["value"], row["unit"]),
            "against its peers": against(row, "peer_rate"),
            "against its past": against(row, "past_rate"),
            "against its model": against(row, "model_rate"),
            "slowest other": f"{rate(row, 'lowest')} of {row['others']:,.0f}" if row["others"] > 0 else "",
            "attempts": str(row["attempts"]) if row["attempts"] > 1 else "",
            "its sensors": sensors(row, ""),
            "the others' median": sensors(row, "their_"),
        }
        for row in own.head(MAX_ROWS).join(peers, on="work").to_dict("records")
    ]
    return [{name: cell for name, cell in line.items() if any(other[name] for other in lines)} for line in lines]


def _messages(rows: pd.DataFrame) -> list[dict[str, Any]]:
    """Each thing that a case or a check has said against it, in its own words, the latest first."""
    said = rows[rows.status.isin(["wrong", "error", "timeout"]) | (rows.severity == "warn")].fillna({"message": ""})
    told = said.groupby(["host", "family", "case_name", "status", "message"], as_index=False).measured_at.agg(
        first="min", last="max", times="size"
    )
    return told.sort_values("last", ascending=False).head(MAX_ROWS).to_dict("records")


def _counters(rows: pd.DataFrame) -> list[dict[str, Any]]:
    checked = rows[(rows.family == HEALTH) & rows.details.notna()]
    stated = pd.DataFrame([json.loads(details).get("counters", {}) for details in checked.details], checked.index)
    readings = rows[list(_COUNTERS)].astype(float).join(stated)
    return [
        {"name": name.replace("_", " "), "first": _shown(values.iloc[0]), "highest": _shown(values.max())}
        | {"latest": _shown(values.iloc[-1]), "at": rows.measured_at[values.index[-1]]}
        for name in readings
        if len(values := readings[name].dropna())
    ]


def _trends(dossier: Dossier) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The cases that have been flagged, and then each family's fastest, with the best attempt of each run."""
    rated = dossier.rows[(dossier.rows.status == "ok") & (dossier.rows.value > 0)]
    rated = rated.assign(value=list(map(units.as_rate, rated.value, rated.unit)))
    rated = rated.assign(case_name=rated.series.fillna(rated.case_name), attempt=rated.attempt.fillna(1))
    flagged = [(f.family, f.case_name) for visit in reversed(dossier.visits) for f in visit.findings]
    ranked = rated.assign(is_computing=rated.unit != "GB/s").sort_values(["is_computing", "value"], ascending=False)
    fastest = ranked.drop_duplicates("family").sort_values("measured_at")
    cases = dict(iter(rated.groupby(["family", "case_name"])))
    visits = {visit.run.run_id: visit for visit in dossier.visits}
    for case in dict.fromkeys([*flagged, *zip(fastest.family, fastest.case_name, strict=True)]):
        if case in cases:
            own = cases[case]
            own = own[own.family_version.fillna(1) == own.family_version.fillna(1).iloc[-1]]
            attempts = own.groupby(["run", "run_id", "host", "attempt"], as_index=False).agg(
                value=("value", "median"), at=("measured_at", "min")
            )
            best = attempts.loc[attempts.groupby("run").value.idxmax()]
            best["is_flagged"] = [visits[run_id].flags(*case) for run_id in best.run_id]
            yield " ".join(case), own.unit.iloc[-1], best


def _periods(dossier: Dossier) -> list[dict[str, Any]]:
    """Runs that follow each other with the same place, software and outcome are one line. The latest is first."""
    versions = dossier.rows.groupby("run_id")[["driver_version", "firmware_version"]].last().map(_shown)
    told = dict(zip(versions.index, versions.itertuples(index=False, name=None), strict=True))

    def state(visit: Visit) -> tuple[Any, ...]:
        driver, firmware = told.get(visit.run.run_id, ("", ""))
        worst_first = sorted(visit.findings, key=lambda finding: (VERDICTS.index(finding.verdict), finding.kind))
        troubles = ", ".join(dict.fromkeys(f"{f.kind} ({f.label})" if f.label else f.kind for f in worst_first))
        place = words.device_label(visit.host, dossier.device.kind, visit.index)
        return place, driver, firmware, visit.verdict, troubles

    names = ("place", "driver", "firmware", "verdict", "findings")
    periods = [
        dict(zip(names, key, strict=True), visits=list(own)) for key, own in itertools.groupby(dossier.visits, state)
    ]
    return periods[::-1]
