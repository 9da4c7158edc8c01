"""Merging files, beside readers, writers and other merges, and when it is killed."""

import contextlib
import itertools
import multiprocessing
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import audit_run
from orchestrator.store import manifest as manifests
from orchestrator.store import merge, records
from orchestrator.store.dataset import Dataset
from orchestrator.store.merge import merge_run, parts_of_run
from orchestrator.store.parquet import append
from orchestrator.store.runs import Catalog
from tests.judge.fleets import row, store
from tests.store.stored import compact, compact_until_killed, query, record, review, sizes, summaries
from tests.support import PROJECT


def add_run(dataset, run, values, finished=True, hosts=1):
    """A file for each value, on each host."""
    started = row(0, 0, run)["measured_at"] if finished else datetime.now(UTC)
    plan = {"preset": "quick", "families": [], "tags": {}}
    manifests.save(dataset, manifests.Manifest(f"r{run}", started.isoformat(), plan, finished))
    for value in values:
        append(dataset, [row(host, value, run, per_host=1) for host in range(hosts)])


def values_read(dataset, catalog=None):
    catalog = catalog or Catalog(dataset)
    rows = catalog.rows(catalog.runs, ["value"])
    assert not catalog.damaged
    return sorted(each["value"] for each in rows)


def values_queried(dataset):
    answer, damaged = query(dataset, "select value from results order by value")
    assert not damaged
    return answer["value"].to_pylist()


def by_run(dataset):
    """Each run's summary and values."""
    catalog = Catalog(dataset, with_checks=True)
    return [
        (run.summary(), sorted(r["value"] or 0 for r in catalog.rows([run], ["value"]))) for run in catalog.everything
    ]


def record_names(dataset):
    return sorted(file.name.partition(".")[0] for file in dataset.files(records.FOLDER))


def test_killed_at_each_step_beside_a_reader_and_a_writer_it_loses_and_doubles_no_row(new_location):
    # For the rows and then the records: a write, any renaming, and three deletions. After the last, nothing is killed.
    # S3 is slow to fake, so there it is killed only amid each of the two kinds of deletions.
    steps = range(11) if Dataset(new_location()).is_local else (2, 6, 8)
    for step in steps:
        dataset, written = Dataset(new_location()), [1, 2, 3, 4]
        add_run(dataset, 1, [1])
        merge._merge_all(dataset, dataset.files(), {"r1": "2026q1"}, into_archives=True)
        add_run(dataset, 2, [2, 3])
        merge_run(dataset, "r2")
        add_run(dataset, 3, [4])
        add_run(dataset, 4, [], finished=False)
        arguments, has_ended = (dataset.uri, dict(os.environ), step), threading.Event()
        process = multiprocessing.get_context("forkserver").Process(target=compact_until_killed, args=arguments)
        process.start()

        def write(dataset=dataset, written=written, has_ended=has_ended):
            while len(written) < 8 and not has_ended.wait(0.05):
                append(dataset, [row(0, len(written) + 1, 4)])
                written.append(len(written) + 1)

        with ThreadPoolExecutor() as pool:
            writer, readers = pool.submit(write), itertools.cycle([values_read, values_queried])
            while process.is_alive():
                least, seen = len(written), next(readers)(dataset)
                assert len(seen) >= least and seen == list(range(1, len(seen) + 1))
            has_ended.set()
            writer.result()
        assert process.exitcode == (0 if step == steps[-1] else -signal.SIGKILL)
        assert values_read(dataset) == values_queried(dataset) == written
        assert compact(dataset).files_after == 1 + len(written) - 4
        assert sorted(pd.read_parquet(dataset.root, filesystem=dataset.filesystem).value) == written


def test_a_reader_follows_files_that_are_merged_after_it_has_listed_them(new_location):
    dataset = Dataset(new_location())
    add_run(dataset, 1, [1, 2])
    catalog = Catalog(dataset)
    compact(dataset)
    add_run(dataset, 2, [3])
    for_rows, for_query = Catalog(dataset), Catalog(dataset)
    assert values_read(dataset, catalog) == [1, 2]
    compact(dataset)
    assert values_read(dataset, for_rows) == values_queried(for_query) == [1, 2, 3]


@pytest.mark.parametrize("overlapped", [0, 1])
def test_a_listing_that_shows_neither_the_old_files_nor_the_new_is_not_believed(tmp_path, overlapped):
    class Overlapping(Dataset):
        calls = itertools.count()

        def _stamps(self, folder):
            infos = super()._stamps(folder)
            if next(self.calls) == overlapped:
                compact(Dataset(tmp_path))
            return {path: info for path, info in infos.items() if (tmp_path / path).exists()}

    add_run(Dataset(tmp_path), 1, [1, 2])
    assert values_read(Overlapping(tmp_path)) == [1, 2]


def test_two_merges_that_took_some_of_the_same_files_double_nothing(tmp_path, monkeypatch):
    dataset = Dataset(tmp_path)
    add_run(dataset, 1, [1, 2, 3])
    before, files = by_run(dataset), dataset.data_files()
    with monkeypatch.context() as killed:
        killed.setattr(Dataset, "delete", lambda *_: None)
        for seen, target, as_archive in ((files[:2], "2026q1", True), (files[1:], "r1", False)):
            merge._merge_all(dataset, seen, {"r1": target}, as_archive)
    assert values_read(dataset) == values_queried(dataset) == [1, 2, 3] and by_run(dataset) == before
    assert compact(dataset).files_after == 1 and sorted(pd.read_parquet(tmp_path).value) == [1, 2, 3]


def test_a_year_is_four_files_for_each_host_that_any_reader_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "GROUP_ROWS", 3)
    dataset = Dataset(tmp_path)
    for run in range(0, 360, 30):
        add_run(dataset, run, [run, run + 1], hosts=2)
    before = by_run(dataset)
    merge_run(dataset, "r30")
    assert len(dataset.data_files()) == 46 and by_run(dataset) == before
    assert compact(dataset).files_after == 8 and by_run(dataset) == before
    files = dataset.files()
    assert compact(dataset).files_after == 8 and dataset.files() == files
    assert [values for _, values in before] == [[run, run, run + 1, run + 1] for run in range(0, 360, 30)]
    plain = f"select count(*) from read_parquet('{tmp_path}/**/*.parquet', hive_partitioning=true) where host = 'gpu-1'"
    assert len(pd.read_parquet(tmp_path)) == 48 and duckdb.sql(plain).fetchall() == [(24,)]


def test_a_run_that_is_resumed_after_it_was_compacted_keeps_its_rows_and_can_be_sent_to_a_head(tmp_path):
    dataset, head = Dataset(tmp_path / "here"), Dataset(tmp_path / "head")
    add_run(dataset, 1, [1, 2])
    add_run(dataset, 2, [9])
    written, before = {file.path for file in dataset.data_files() if file.name.startswith("r1-")}, by_run(dataset)
    compact(dataset)
    for path, content in parts_of_run(dataset, "r1"):
        head.write(path, content)
    assert set(sizes(head)) == written and values_read(head) == [1, 2]
    shutil.copytree(head.root, dataset.root, dirs_exist_ok=True)
    assert values_read(dataset) == [1, 2, 9] and by_run(dataset) == before
    add_run(dataset, 1, [3])
    merge_run(dataset, "r1")
    assert values_read(dataset) == values_queried(dataset) == [1, 2, 3, 9] and by_run(dataset) != before
    next(tmp_path.glob("here/_runs/*.records")).unlink()
    assert values_read(dataset) == [1, 2, 3, 9]


def test_other_tools_files_damaged_ones_and_runs_that_go_on_are_left_alone(cli):
    dataset = Dataset(cli.results)
    add_run(dataset, 1, [1, 2])
    merged = set(sizes(dataset))
    add_run(dataset, 2, [3, 4], finished=False)
    store(cli.results, [row(0, 5, 1)])
    folder = cli.results / dataset.data_files()[0].folder
    pq.write_table(pa.Table.from_pylist([row(0, 6.0, 1, rack="a")]), folder / "r1-theirs.parquet")
    (folder / "r1-torn.parquet").write_bytes(b"PAR1")
    kept = sizes(dataset).items() - {(path, size) for path, size in sizes(dataset).items() if path in merged}
    done = cli.json("compact", status=3)
    assert (done["files_before"], done["files_after"], done["runs_going_on"]) == (7, 6, ["r2"])
    assert kept <= sizes(dataset).items() and "r1-torn.parquet" in str(done["damaged_files"])


def test_format_1_is_compacted_with_every_value_and_judged_as_before(tmp_path):
    dataset = Dataset(shutil.copytree(PROJECT / "tests" / "data" / "format-1", tmp_path / "copy"))

    def state():
        catalog, result = Catalog(dataset), review(dataset)
        rows = sorted(catalog.rows(catalog.runs), key=lambda each: each["measured_at"])
        return rows, result.audit, list(result.judged.measurements().past_runs)

    before = state()
    assert compact(dataset).files_after == 1 and state() == before


def add_each_kind(dataset):
    """The runs r1 and r4, the checks r2 and r5, and the import r3."""
    for run in (1, 4):
        record(dataset, [row(0, 790, run)], tags={"night": str(run)})
    for run in (2, 5):
        record(dataset, [row(0, None, run, family="health", case_name="gpu", unit=None)], preset="check")
    append(dataset, [row(0, 40, 3, family="nccl-tests", tags='{"source": "import"}')])


def test_the_records_of_runs_checks_and_imports_are_merged_and_all_are_still_found(cli, monkeypatch):
    dataset = Dataset(cli.results)
    add_each_kind(dataset)
    listed, audited = cli.json("runs"), cli.json("audit", "--run", "r2")
    cli("compact")
    assert record_names(dataset) == ["_checks", "_runs"] and len(dataset.data_files()) == 1
    assert cli.json("runs") == listed and [run["preset"] for run in listed] == [
        "quick",
        "check",
        None,
        "quick",
        "check",
    ]
    assert cli.json("audit", "--run", "r2") == audited and cli.json("audit")["run_id"] == "r4"
    assert [run.origin for run in Catalog(dataset).everything] == ["run", "import", "run"]  # the checks are not read

    monkeypatch.setattr(records, "_MOST_IN_A_FILE", 2)
    for run in (6, 7, 8):
        record(dataset, [row(0, None, run, family="health", case_name="gpu", unit=None)], preset="check")
        compact(dataset)
    assert record_names(dataset) == ["_checks"] * 3 + ["_runs"] and len(summaries(dataset)) == 8


class Killed(BaseException):
    pass


def test_killed_at_each_step_it_loses_no_record_and_the_next_finishes_the_work(tmp_path, monkeypatch):
    dataset = Dataset(tmp_path / "first")
    add_each_kind(dataset)
    add_run(dataset, 6, [1])
    compact(dataset)
    add_run(dataset, 6, [2])  # which is resumed, and gets a tag that its merged record lacks
    resumed = records.manifest_of(dataset, "r6")
    resumed.plan["tags"] = {"resumed": "yes"}
    manifests.save(dataset, resumed)
    record(dataset, [row(0, None, 7, family="health", case_name="gpu", unit=None)], preset="check")
    append(dataset, [row(0, 41, 8, family="nccl-tests", tags='{"source": "import"}')])
    before = by_run(dataset)

    def counted(change):
        def step(*arguments):
            if next(steps) >= last_step:
                raise Killed
            return change(*arguments)

        return step

    for last_step in itertools.count():
        copy, steps = Dataset(shutil.copytree(dataset.root, tmp_path / str(last_step))), itertools.count()
        with monkeypatch.context() as patched, contextlib.suppress(Killed):
            for name in ("write", "delete"):
                patched.setattr(Dataset, name, counted(getattr(Dataset, name)))
            compact(copy)
            break
        assert by_run(copy) == before
        assert compact(copy).files_after == 1 and record_names(copy) == ["_checks", "_runs"] and by_run(copy) == before
    assert last_step == 11  # an archive and the four files that it replaces; two merged records and their four


def test_a_compacted_run_that_goes_on_again_keeps_its_record_and_its_rows(tmp_path):
    dataset = Dataset(tmp_path)
    add_run(dataset, 1, [1], finished=False)
    manifest = records.manifest_of(dataset, "r1")
    manifests.save(dataset, replace(manifest, finished=True))
    compact(dataset)
    assert records.manifest_of(dataset, "r1") == replace(manifest, finished=True)
    manifests.save(dataset, manifest)
    append(dataset, [row(0, 2, 1)])
    add_run(dataset, 2, [3])
    assert compact(dataset).runs_going_on == ["r1"] and record_names(dataset) == ["_r1", "_runs"]
    assert records.manifest_of(dataset, "r1") == manifest and values_read(dataset) == [1, 2, 3]


@pytest.mark.parametrize("kind", ["runs", "checks"])
def test_a_damaged_file_of_merged_records_is_named_and_costs_no_row(cli, kind):
    dataset = Dataset(cli.results)
    add_each_kind(dataset)
    cli("compact")
    listed, (path,) = summaries(dataset), cli.results.glob(f"_runs/_{kind}.*")
    whole = path.read_bytes()
    path.write_bytes(whole[:-20])
    assert path.name in cli("runs").stderr
    record(dataset, [row(0, 790, 6)])
    assert list(cli.json("compact", status=3)["damaged_files"]) == [f"_runs/{path.name}"]
    assert [run.run_id for run in Catalog(dataset).runs] == ["r1", "r3", "r4", "r6"] and "_r6" not in record_names(
        dataset
    )
    assert list(review(dataset).judged.measurements().past_runs) == [2]
    assert query(dataset, "select count(*) as n from results")[0]["n"].to_pylist() == [6]
    path.write_bytes(whole)
    assert summaries(dataset)[:5] == listed and audit_run(cli.results, "r2").exit_status() == 0


def test_a_run_whose_record_was_lost_after_an_older_compact_is_not_forgotten(tmp_path):
    dataset = Dataset(tmp_path)
    add_run(dataset, 89, [])
    append(dataset, [row(0, 1, 89) | {"measured_at": datetime(2026, 4, 1, tzinfo=UTC)}])  # in the next quarter
    merge._merge_all(dataset, dataset.files(), {"r89": "2026q1"}, into_archives=True)
    dataset.delete(manifests.record_path("r89"))
    add_run(dataset, 2, [2])
    compact(dataset)
    assert values_read(dataset) == [1, 2] and record_names(dataset) == ["_runs"]


def test_an_archive_gives_an_audit_no_more_peers_than_its_parts_did(tmp_path):
    dataset = Dataset(tmp_path)
    record(dataset, [row(device, 790, 1, per_host=2) for device in range(4)])
    record(dataset, [row(device, 790, 2, per_host=2) for device in range(3)])
    record(dataset, [row(0, 400, 3, per_host=2, withheld_devices=1)])
    before = review(dataset).audit
    compact(dataset)
    assert review(dataset).audit == before and "below 2 peers" in before.devices[0].findings[0].message
