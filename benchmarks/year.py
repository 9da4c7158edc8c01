"""Times `status` and `check` on a year of nightly runs and five-minute checks of 512 hosts with 8 GPUs each.

python benchmarks/year.py [--hosts 512] [--days 365] [--folder KEPT] [--release CHECKOUT]

The rows are clones of a real quick run and a real check of an H100. Four times a year each host has an Xid, a link
that flaps or a slow card, and one host in ten has a warning all year. A check that finds nothing new only overwrites
its host's sign of life, so only the others are made: the first stage shows that this is so, for a day of one host.
The year is stored with no observations, as format 2 was, so the first `status` is the slow pass after an upgrade.
The last stage is a day of checks on 80 hosts as format 2 stored them, each a run of its own.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fleets import PER_HOST, PROJECT, Cost, middle, python, with_bytecode

from orchestrator.causes import CAUSES
from orchestrator.host_check.host_incidents import HostIncidents, recall
from orchestrator.judge.observations import observe_check
from orchestrator.store import parquet
from orchestrator.store.dataset import Dataset, new_data_path
from orchestrator.store.manifest import Manifest, record_path
from orchestrator.store.outcome import Outcome
from tests.operate.watched import Host

REAL, MODEL = PROJECT / "tests" / "data" / "format-2", "H100-SXM"
NIGHT, CHECK = "20261226-110834-00240a", "20261226-111305-33faf0"
FAULTS_A_YEAR = 4


class Template:
    """The rows and the record of a real run, for a host of eight cards."""

    def __init__(self, run_id: str) -> None:
        files = REAL.glob(f"host=*/*/{run_id}-*.parquet")
        rows = [row for file in files for row in pq.ParquetFile(file).read().to_pylist()]
        self.rows = [
            row | {"device_index": index}
            for row in rows
            for index in ([None] if row["subject"] == "host" else range(PER_HOST))
        ]
        self.record = json.loads((REAL / record_path(run_id)).read_text())

    def rows_of(self, host: str, run_id: str, at: datetime) -> list[dict[str, Any]]:
        shared = {"host": host, "accelerator": MODEL, "run_id": run_id, "measured_at": at}
        return [row | shared | {"device_id": device_id(host, row["device_index"])} for row in self.rows]

    def record_of(self, hosts: Iterable[str], run_id: str, at: datetime) -> Manifest:
        (device,) = self.record["devices"].values()
        devices = {
            device_id(host, index): device | {"host": host, "device_index": index}
            for host in hosts
            for index in range(PER_HOST)
        }
        checks = {host: own for host in hosts for own in self.record["host_checks"].values()}
        times = dict.fromkeys(("started_at", "ordered_at"), at.isoformat())
        return Manifest(**self.record | times | {"run_id": run_id, "devices": devices, "host_checks": checks})


def device_id(host: str, index: int | None) -> str:
    return f"{host}:host" if index is None else f"GPU-{random.Random(f'{host}/{index}').randbytes(16).hex()}"


class Site:
    def __init__(self, folder: Path, hosts: int) -> None:
        self.dataset, self.hosts = Dataset(str(folder)), [f"gpu{number:04}" for number in range(hosts)]
        self._night, self._check, self._random = Template(NIGHT), Template(CHECK), np.random.default_rng(0)
        self._tables: dict[str, pa.Table] = {}  # by host

    def add_day(self, at: datetime) -> None:
        """A check finds a fault or the run does, and the next day it has gone."""
        broken = {host: self._random.integers(3) for host in self.hosts if self._random.random() < FAULTS_A_YEAR / 365}
        self._add_run(at, slow={host for host, kind in broken.items() if kind == 0})
        for host, kind in broken.items():
            for hours in (5, 30) if kind else ():
                rows, record = self.check(host, at + timedelta(hours=hours), kind if hours == 5 else 0)
                if rows[0]["measured_at"] < datetime.now(UTC):
                    self.store_as_run(rows, record)

    def _add_run(self, at: datetime, slow: set[str]) -> None:
        run_id = self._new_id(at)
        for host in self.hosts:
            if host not in self._tables:
                rows = self._with_warning(host, self._night.rows_of(host, run_id, at))
                self._tables[host] = pa.Table.from_pylist(rows, parquet.FILE_SCHEMA)
            table = self._tables[host]
            is_slow = (table["device_index"].to_numpy() == 3) & (host in slow)
            speed = self._random.normal(1, 0.002, len(table)) * (1 - 0.2 * is_slow)
            changed = {"run_id": [run_id] * len(table), "measured_at": [at] * len(table)}
            changed["value"] = pa.array(table["value"].to_numpy() * speed, from_pandas=True)
            table = pa.table({name: changed.get(name, table[name]) for name in table.column_names}, table.schema)
            self.dataset.write(new_data_path(run_id, host, MODEL), parquet.encoded(table), False)
        self.dataset.write(record_path(run_id), self._night.record_of(self.hosts, run_id, at).as_bytes())

    def check(self, host: str, at: datetime, kind: int = 0) -> tuple[list[dict[str, Any]], Manifest]:
        run_id = self._new_id(at)
        rows = self._with_warning(host, self._check.rows_of(host, run_id, at))
        if kind == 1:
            _state(rows, "kernel-log", 3, CAUSES["xid-119"].fault("a line", "GPU 3", occurrence=at.isoformat()))
        elif kind == 2:
            _state(rows, "ports", None, CAUSES["port-flapping"].fault("link_downed grew by 3", "mlx5_2", 3))
        else:
            _state(rows, "ports", None, None)
        return rows, self._check.record_of([host], run_id, at)

    def store_as_run(self, rows: list[dict[str, Any]], record: Manifest) -> None:
        for path, content in (parquet.as_files(rows) | {record_path(record.run_id): record.as_bytes()}).items():
            self.dataset.write(path, content, False)

    def check_now(self, host: str, kind: int = 0) -> None:
        """What `check --results` does once it has read its host."""
        recalled, (rows, record) = recall(self.dataset, host), self.check(host, datetime.now(UTC), kind)
        HostIncidents(self.dataset, observe_check(rows), recalled.follows).store(
            rows, replace(record, finished=True), None
        )

    def _with_warning(self, host: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if host.endswith("7"):
            _state(rows, "gpu", 5, CAUSES["remapped-rows"].fault("it has 600", "GPU 5"))
        return rows

    def _new_id(self, at: datetime) -> str:
        return f"{at:%Y%m%d-%H%M%S}-{self._random.bytes(3).hex()}"

    def size(self) -> str:
        files = self.dataset.files()
        return f"{len(files):,} files, {sum(file.size for file in files) / 1e6:,.1f} MB"


def _state(rows: list[dict[str, Any]], case_name: str, index: int | None, fault: Any) -> None:
    row = next(row for row in rows if (row["case_name"], row["device_index"]) == (case_name, index))
    row |= (Outcome.of_fault(fault) if fault else Outcome("ok")).columns()


def show(title: str, call: Callable[[], Cost], times: int = 3) -> None:
    print(f"  {title:<44}{middle(call() for _ in range(times))}", flush=True)


def measure(site: Site, scratch: Path, checkout: Path = PROJECT) -> None:
    def check(name: str, cards: int) -> Cost:
        host = Host(Path(tempfile.mkdtemp(dir=scratch), "tree"), cards)
        host.write("etc/hostname", name)
        host.cards = [card | {"uuid": device_id(name, index)} for index, card in enumerate(host.cards)]
        os.environ.update(host.variables, PYTHONPATH=str(PROJECT / "tests" / "fakes"))
        cost = fleetmark(site, "check", "--root", host.root, checkout=checkout)
        assert cost.output.endswith("fail") == (cards < PER_HOST), cost.output
        return cost

    show("status", lambda: fleetmark(site, "status", checkout=checkout))
    show("check --results, of a sound host", lambda: check(site.hosts[3], PER_HOST))
    show("check --results, of a host that has failed", lambda: check(site.hosts[1], PER_HOST - 1))


def fleetmark(site: Site, *arguments: object, checkout: Path = PROJECT) -> Cost:
    return python("-m", "orchestrator", *arguments, "--results", site.dataset.root, checkout=checkout)


def a_day_of_one_host(folder: Path) -> None:
    site = Site(folder, 1)
    for number in range(1, 289):
        site.check_now(site.hosts[0])
        if number in (2, 288):
            print(f"One host after {number} checks: {site.size()}")


def a_year(site: Site, days: int, scratch: Path) -> None:
    if not Path(site.dataset.root).exists():
        for day in range(days, 0, -1):
            site.add_day(datetime.now(UTC) - timedelta(days=day))
        print(f"{days} days of {len(site.hosts)} hosts: {site.size()}", flush=True)
        show("status, the slow pass", lambda: fleetmark(site, "status"), 1)
        show("compact", lambda: fleetmark(site, "compact"), 1)
    for host in site.hosts:
        site.check_now(host, kind=int(host == site.hosts[1]))
        site.check_now(host)
    print(f"Compacted, with today's checks: {site.size()}")
    measure(site, scratch)

    print("After an upgrade")
    upgraded = shutil.copytree(PROJECT / "orchestrator", scratch / "upgraded" / "orchestrator").parent
    (upgraded / "orchestrator" / "version.py").write_text('VERSION = "99.0"\n')
    with_bytecode(upgraded)
    show("status, the first", lambda: fleetmark(site, "status", checkout=upgraded), 1)

    for pattern in (f"host={site.hosts[2]}/*/*.parquet", f"_events/host={site.hosts[2]}/_[0-9a-f]*.json"):
        copy = shutil.copytree(site.dataset.root, scratch / "damaged")
        file = max(copy.glob(pattern))
        os.truncate(file, 1000)
        print(f"With {file.relative_to(copy)} cut short")
        measure(Site(copy, len(site.hosts)), scratch)
        shutil.rmtree(copy)

    print("Read-only")
    mount = ["mount", "--bind", "-o", "ro", site.dataset.root, site.dataset.root]
    if subprocess.run(mount, check=False).returncode == 0:
        try:
            show("status", lambda: fleetmark(site, "status"))
        finally:
            subprocess.run(["umount", site.dataset.root], check=True)


def a_day_of_format_2(folder: Path, release: Path | None) -> None:
    site, began = Site(folder, 80), datetime.now(UTC) - timedelta(days=1)
    for number in range(288):
        for host in site.hosts:
            site.store_as_run(*site.check(host, began + timedelta(minutes=5 * number)))
    print(f"A day of checks on 80 hosts, in format 2: {site.size()}")
    if release:
        show("status of the release, the first", lambda: fleetmark(site, "status", checkout=release), 1)
        show("status of the release", lambda: fleetmark(site, "status", checkout=release), 1)
    show("status, the slow pass", lambda: fleetmark(site, "status"), 1)
    show("compact", lambda: fleetmark(site, "compact"), 1)
    print(f"Compacted: {site.size()}")
    show("status", lambda: fleetmark(site, "status"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=512)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--folder", type=Path, help="keeps the year there, and measures only that if it exists")
    parser.add_argument("--release", type=Path, help="a checkout that stores format 2, to set beside this one")
    given = parser.parse_args()
    with_bytecode(PROJECT, given.release)
    with tempfile.TemporaryDirectory() as scratch:
        is_kept = given.folder and given.folder.exists()
        if not is_kept:
            a_day_of_one_host(Path(scratch, "one"))
        a_year(Site(given.folder or Path(scratch, "year"), given.hosts), given.days, Path(scratch))
        if not is_kept:
            a_day_of_format_2(Path(scratch, "day"), given.release)


if __name__ == "__main__":
    main()
