"""Prints an audit in each format."""

import sys
from dataclasses import asdict

import pandas as pd

from orchestrator.audit.verdicts import Audit
from orchestrator.cli.options import Format
from orchestrator.cli.output import print_json, print_records
from orchestrator.report.summary import print_summary
from orchestrator.report.text import new_console


def print_audit(audit: Audit, rows: pd.DataFrame, output: Format) -> None:
    if output is Format.json:
        print_json(asdict(audit))
    elif output is Format.csv:
        records = [
            asdict(device) | {"run_id": audit.run_id, "findings": " | ".join(f.message for f in device.findings)}
            for device in audit.devices
        ]
        print_records(records, ("run_id", "host", "accelerator", "device_id", "verdict", "findings"), output)
    else:
        print_summary(new_console(sys.stdout), audit, rows)
