"""Other tools' files, damaged ones, the order of runs, and the bounded history, through real Parquet."""

import itertools
import shutil
from datetime import UTC, datetime, timedelta

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.judge import earlier_runs, tables
from orchestrator.judge.rule import WARN
from orchestrator.judge.run import judge_run
from orchestrator.plan.overrides import Overrides
from orchestrator.state.review import suspects
from orchestrator.store import file_query
from orchestrator.store import manifest as manifests
from orchestrator.store.dataset import Dataset
from orchestrator.store.merge import merge_run
from orchestrator.store.parquet import append
from orchestrator.store.runs import Catalog, new_run
from tests.judge.fleets import BURST, fleet, row, store
from tests.store.stored import read, record, review, summaries


def verdicts(dataset, run_id=None):
    return [device.verdict for device in review(dataset, run_id).audit.devices]


def test_other_tools_types_are_understood(tmp_path):
    table = pa.Table.from_pylist([row(0, 790)]).drop_columns(["measured_at", "value", "status"])
    for name, column in {
        "measured_at": pa.array([datetime(2026, 1, 1)], pa.timestamp("ns")),
        "value": pa.array([790], pa.int32()),
        "status": pa.array(["ok"]).dictionary_encode(),
        "attempt": pa.array([float("nan")]),
        "throttle_reasons": pa.array([["sw_power_cap", "hw_slowdown"]]),
        "tags": pa.array([[("site", "a")]], pa.map_(pa.string(), pa.string())),
        "noise": pa.array(["low"]),
        "message": pa.nulls(1),
    }.items():
        table = table.append_column(name, column)
    pq.write_table(table, tmp_path / "theirs.parquet")
    dataset = Dataset(tmp_path)
    (stored,), _ = read(dataset)
    assert (stored["measured_at"], stored["value"]) == (datetime(2026, 1, 1, tzinfo=UTC), 790.0)
    assert (stored["attempt"], stored["noise"], stored["throttle_reasons"]) == (None, None, "sw_power_cap,hw_slowdown")
    assert summaries(dataset)[0]["tags"] == {"site": "a"} and verdicts(dataset) == ["warn"]


def test_the_latest_run_is_by_its_first_row_and_a_later_run_is_no_history(tmp_path):
    late_row = row(0, 790, run=50, run_id="z-old", case_name="other")
    store(tmp_path, [row(0, 790, run=1, run_id="z-old"), late_row, row(0, 690, run=2), row(0, 830, run=3)])
    dataset = Dataset(tmp_path)
    assert review(dataset).audit.run_id == "r3"
    assert (verdicts(dataset, "z-old"), verdicts(dataset, "r2")) == (["pass"], ["warn"])


def test_a_long_history_is_read_in_part_and_keeps_its_healthy_beginning(tmp_path, monkeypatch):
    monkeypatch.setattr(earlier_runs, "READ_BUDGET", 0)
    dataset = Dataset(tmp_path)
    for run in range(10, 40):
        record(dataset, [row(0, 790 if run < 12 else 690, run)])
    for run in range(40, 50):  # of another host, and of another case: they must not crowd out the rest
        record(dataset, [row(8, 690, run) if run % 2 else row(0, 790, run, case_name="other")])
    record(dataset, [row(0, 690)])
    opened = set()
    monkeypatch.setattr(
        file_query, "scan", lambda *given, real=file_query.scan: opened.update(given[2]) or real(*given)
    )
    catalog = Catalog(dataset)
    (measured,) = judge_run(catalog, catalog.runs[-1], Overrides(), ()).measurements().itertuples()
    assert (measured.grade, measured.past_rate) == (WARN, 790) and len(opened) <= 5


def test_a_host_that_looks_slow_gets_a_longer_history_than_the_fleet_can_afford(tmp_path, monkeypatch):
    monkeypatch.setattr(earlier_runs, "READ_BUDGET", 8)
    dataset = Dataset(tmp_path)
    for run in (1, 2, 3, 4, 99):
        record(dataset, fleet([760 if run == 99 else 790] + [790] * 7, run=run, per_host=1))
    assert list(review(dataset).judged.measurements().past_runs) == [4] + [2] * 7


def test_files_that_are_read_in_batches_give_each_row_once_though_a_late_one_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_FILES_AT_ONCE", 2)
    dataset = Dataset(tmp_path)
    record(dataset, fleet([790, 790, 790, 600, 790], per_host=1))
    last = max(tmp_path.rglob("*.parquet"))
    last.write_bytes(last.read_bytes()[:100])
    result = review(dataset)
    assert result.rows_by_status() == {"ok": 4, "unavailable": 1}
    assert result.audit.counts() == {"fail": 1, "untested": 1, "warn": 0, "pass": 3}


def test_the_stored_thresholds_apply_unless_overridden(tmp_path):
    dataset = Dataset(tmp_path)
    record(dataset, fleet([740, 790, 790]), audit={"fail_below": 0.06})
    assert review(dataset, "r99").audit.exit_status() == 1
    assert review(dataset, fail_below=0.2).audit.exit_status() == 0
    assert suspects(dataset, "r99") == {("GPU-0", "gemm", BURST)}


def test_a_run_with_no_rows_yet_is_untested(tmp_path):
    dataset = Dataset(tmp_path)
    record(dataset, [row(0, 790)])
    next(tmp_path.rglob("*.parquet")).unlink()
    assert verdicts(dataset) == ["untested"] and suspects(dataset, "r99") == set()


def test_a_damaged_manifest_is_named_and_its_rows_are_still_judged(tmp_path):
    dataset = Dataset(tmp_path)
    record(dataset, [row(0, 790)])
    dataset.write("_runs/_r99.json", b"{")
    audit = review(dataset).audit
    assert (audit.devices[0].verdict, list(audit.damaged_files), audit.exit_status()) == (
        "pass",
        ["_runs/_r99.json"],
        3,
    )


def test_rows_in_a_damaged_file_are_not_blamed_on_an_unfinished_run(tmp_path):
    dataset = Dataset(tmp_path)
    record(dataset, [row(0, 790)])
    next(tmp_path.rglob("*.parquet")).write_bytes(b"PAR1")
    (device,) = review(dataset).audit.devices
    assert device.verdict == "untested" and "damaged file" in device.findings[0].message


@pytest.mark.parametrize("ours", [True, False])
def test_the_audit_follows_the_files(tmp_path, ours):
    dataset = Dataset(tmp_path)
    record(dataset, [row(0, 790)]) if ours else store(tmp_path, [row(0, 790)])
    assert verdicts(dataset) == ["pass"]
    first = set(tmp_path.rglob("*.parquet"))
    append(dataset, [row(0, None, status="wrong", attempt=2)])
    assert verdicts(dataset) == ["fail"]
    (set(tmp_path.rglob("*.parquet")) - first).pop().unlink()
    assert verdicts(dataset) == ["pass"]
    shutil.rmtree(tmp_path / "_events")
    (tmp_path / "_events").touch()  # nothing can be written there
    assert verdicts(dataset) == ["pass"]


@pytest.mark.parametrize(("added", "verdict"), [({"status": "wrong"}, "fail"), ({"value": 790}, "warn")])
def test_the_audit_at_a_runs_end_has_its_retests(tmp_path, added, verdict):
    dataset = Dataset(tmp_path)
    record(dataset, fleet([600, 790, 790]))
    assert suspects(dataset, "r99") == {("GPU-0", "gemm", BURST)}
    append(dataset, [row(0, None, attempt=2) | added])
    merge_run(dataset, "r99")
    audit = review(dataset, "r99").audit
    assert audit.devices[0].verdict == verdict and audit == review(dataset, "r99").audit


def test_the_latest_is_a_stored_check_only_where_there_is_no_run(cli):
    dataset, check = Dataset(cli.results), {"family": "health", "case_name": "gpu", "unit": None}
    record(dataset, [row(0, None, run=2, **check)], preset="check")
    assert Catalog(dataset).find(None).run_id == "r2"
    record(dataset, fleet([790, 790, 400], run=1, per_host=1))
    record(dataset, [row(0, None, run=3, **check)], preset="check")
    store(cli.results, [row(0, None, run=4, **check)])  # whose record is lost
    assert Catalog(dataset).find("latest").run_id == Catalog(dataset).select("latest")[0].run_id == "r1"
    assert cli("audit", "--drain", status=1).stdout == "gpu-2\n"
    assert cli.json("audit", "--run", "r3")["run_id"] == "r3"


@pytest.mark.parametrize("write", [record, lambda dataset, rows: store(dataset.root, rows)])
def test_a_host_checked_alone_is_set_against_the_hosts_that_were_measured_lately(tmp_path, write):
    dataset = Dataset(tmp_path)
    write(dataset, fleet([790] * 6, run=98, per_host=2))
    write(dataset, [row(n, 680) for n in (80, 81)])
    assert verdicts(dataset) == ["fail", "fail"]


def test_a_card_stays_lost_beyond_the_runs_that_are_read_for_rates(tmp_path, monkeypatch):
    monkeypatch.setattr(earlier_runs, "READ_BUDGET", 0)
    dataset = Dataset(tmp_path)
    for run, cards in enumerate([2, 2, 3, 2, 2, 2]):
        record(dataset, fleet([790] * cards, run=run, host=f"pod-{run}"))
    audit = review(dataset).audit
    assert (audit.devices[0].device_id, audit.hosts_to_drain()) == ("GPU-2", ["pod-5"])


def test_files_that_are_not_results_are_named_and_change_no_verdict(tmp_path):
    dataset = Dataset(tmp_path)
    record(dataset, fleet([790] * 2, run=1))
    record(dataset, [row(0, 790)])
    pd.DataFrame({"host": ["gpu-0"], "run_id": ["r99"], "value": [1.0]}).to_parquet(tmp_path / "summary.parquet")
    (tmp_path / "_runs" / "notes.json").write_text("[]")
    audit = review(dataset).audit
    assert (audit.damaged_files, audit.hosts_to_drain()) == ({}, ["gpu-0"]) and "summary.parquet" in audit.notes[-1]
    (tmp_path / "torn.parquet").write_bytes(b"PAR1")  # the run's record shows that the card is in no file
    assert review(dataset).audit.hosts_to_drain() == ["gpu-0"]


def test_a_device_whose_rows_may_be_in_a_damaged_file_drains_nothing(tmp_path):
    store(tmp_path, fleet([790] * 4, run=1, per_host=2) + [row(n, 790, per_host=2) for n in (0, 2)])
    (tmp_path / "host=gpu-0" / "accelerator=H100-SXM" / "torn.parquet").write_bytes(b"PAR1")
    assert review(Dataset(tmp_path)).audit.hosts_to_drain() == ["gpu-1"]


def test_a_run_from_the_future_does_not_hide_the_latest(tmp_path):
    store(tmp_path, [row(0, 790, run=1, measured_at=datetime.now(UTC) + timedelta(days=400)), row(0, 100, run=2)])
    audit = review(Dataset(tmp_path)).audit
    assert (audit.run_id, audit.exit_status()) == ("r2", 1) and "A clock is wrong" in audit.notes[-1]


@pytest.mark.parametrize("error_days", [-4000, 400])
def test_runs_keep_their_order_whatever_the_clock_said(tmp_path, monkeypatch, error_days):
    class Wrong(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=error_days)

    dataset, plan = Dataset(tmp_path), {"preset": "quick", "families": [], "tags": {}}
    for run_id, clock in (("c", datetime), ("b", Wrong), ("a", datetime)):
        monkeypatch.setattr(manifests, "datetime", clock)
        manifests.save(dataset, new_run(dataset, run_id, plan))
    assert [run.run_id for run in Catalog(dataset).runs] == ["c", "b", "a"]


def test_no_damage_to_a_footer_ends_the_reader_or_costs_another_file(tmp_path):
    dataset = Dataset(tmp_path)
    append(dataset, [row(host, 790, per_host=1) for host in range(2)])
    files = dataset.data_files()
    whole, named = dataset.read(files[1].path), set()
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    start = whole.index(b"message", whole.index(b"details", footer))  # its entry, after the schema
    for place in range(start, start + 64):
        (tmp_path / files[1].path).write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        named |= set(read(dataset, ["host", "message", "value"])[1])
    assert named == {files[1].path}


@pytest.mark.parametrize("columns", [["host", "value"], ["host", "device_id", "value"]])
def test_a_wrong_count_in_a_footer_moves_no_row_to_another_host(tmp_path, columns):
    dataset = Dataset(tmp_path)
    append(
        dataset, [row(host, 100 * host + n, per_host=1) for host, rows in enumerate((13, 9, 15)) for n in range(rows)]
    )
    files, named = dataset.data_files(), set()
    whole, sound = dataset.read(files[0].path), read(dataset, columns)[0]
    footer = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    counts = [n + 1 for n in range(footer, len(whole)) if whole[n : n + 2] == bytes([0x16, 2 * 13])]  # in Thrift
    for place, count in itertools.product(counts, (9, 15)):
        (tmp_path / files[0].path).write_bytes(whole[:place] + bytes([2 * count]) + whole[place + 1 :])
        rows, damaged = read(dataset, columns)
        assert rows == sound[13 * len(damaged) :]
        named |= set(damaged)
    assert named == {files[0].path}


def test_a_run_that_arrives_late_reopens_no_incident_that_a_faster_one_has_ended(tmp_path):
    dataset = Dataset(tmp_path)
    record(dataset, fleet([400, 790, 790], run=1))
    record(dataset, fleet([790] * 3, run=3))
    assert [each.ended_by for each in review(dataset).memory.fleet().incidents()] == ["faster"]
    record(dataset, fleet([790] * 3, run=2))
    assert [each.ended_by for each in review(dataset).memory.fleet().incidents()] == ["faster"]
