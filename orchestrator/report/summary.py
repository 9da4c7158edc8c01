"""The end of a run on the terminal: each device's headline rates and its verdict."""

from collections import Counter

import pandas as pd
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from orchestrator.audit.verdicts import VERDICTS, Audit
from orchestrator.report import text

VERDICT_STYLES = {"fail": "bold red", "untested": "bold magenta", "warn": "bold yellow", "pass": "bold green"}


def print_summary(console: Console, audit: Audit, rows: pd.DataFrame) -> None:
    measured = rows[rows.status == "ok"]
    headlines = measured.sort_values("value").groupby(["device_id", "family", "dtype", "timing"], dropna=False).tail(1)
    kinds = rows.groupby("device_id").device_kind.first()
    for device in audit.devices:
        label = text.device_label(device.host, kinds[device.device_id], device.device_index)
        verdict = text.plain(device.verdict.upper(), VERDICT_STYLES[device.verdict])
        console.print(Text.assemble("\n", verdict, "  ", text.plain(f"{label}  {device.accelerator}")))
        lines = [
            (
                row.family,
                row.case_name,
                f"{text.rate(row.value)} {row.unit}",
                text.share(row.share_of_peak, row.peak_is_estimate),
            )
            for row in headlines[headlines.device_id == device.device_id].sort_values("measured_at").itertuples()
        ]
        if lines:
            table = text.new_table(("family", "best case", "rate", "of peak"), lines, right=("rate", "of peak"))
            console.print(Padding(table, (0, 0, 0, 2), expand=False))
        for finding in device.findings:
            console.print(text.plain(f"  {finding.kind}: {finding.family} {finding.case_name}: {finding.message}"))
    for path, cause in audit.damaged_files.items():
        console.print(text.plain(f"Cannot read {path}: {cause}", "red"))
    counts = Counter(device.verdict for device in audit.devices)
    tally = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    console.print()
    console.print(text.plain(f"Run {audit.run_id}: {text.count(len(audit.devices), 'device')}: {tally}"))
