from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import duckdb
import numpy as np
import pandas as pd
import pytest

from orchestrator.errors import UsageError
from orchestrator.store.dataset import Dataset
from orchestrator.store.parquet import append
from orchestrator.store.schema import COLUMNS
from tests.store.stored import read, summaries
from tests.support import PROJECT

ODD_HOSTS = ["007", "gpu.1.example", "rack 4", "a/b", "..", "50%2F", "x=y", "_under", "größe", "o'brien"]


def row(host="a", run_id="r1", **more):
    identity = {"run_id": run_id, "host": host, "accelerator": "H100-SXM", "device_id": f"GPU-{host}"}
    measured = {"measured_at": datetime(2026, 1, 1, tzinfo=UTC), "status": "ok", "value": 1.0, "unit": "TFLOP/s"}
    return identity | measured | {"family": "gemm", "case_name": "c"} | more


@pytest.mark.parametrize("hosts", [ODD_HOSTS, ["007"]])
def test_odd_host_names_come_back_unchanged(tmp_path, hosts):
    dataset = Dataset(tmp_path)
    append(dataset, map(row, hosts))
    assert sorted(r["host"] for r in read(dataset)[0]) == sorted(hosts)


def test_numbers_that_json_lacks_lose_no_row(tmp_path):
    odd = {"noise": float("nan"), "speedup": float("inf"), "m": np.int64(3), "samples": [0.5, np.float32("nan")]}
    append(dataset := Dataset(tmp_path), [row(**odd, message="the loss is NaN")])
    (stored,), _ = read(dataset)
    assert [stored[name] for name in (*odd, "message")] == [None, None, 3, [0.5, None], "the loss is NaN"]


def test_pandas_and_duckdb_read_it_with_none_of_our_code(tmp_path):
    dataset = Dataset(tmp_path)
    append(dataset, [*map(row, ODD_HOSTS), row(status="error", value=None, samples=[1.0], message="x")])
    dataset.write("_runs/_r1.json", b"{}")
    assert set(pd.read_parquet(tmp_path).host) == {*ODD_HOSTS, "a"}
    query = f"select host from read_parquet('{tmp_path}/**/*.parquet', hive_partitioning=true)"
    assert {host for (host,) in duckdb.sql(query).fetchall()} == {*ODD_HOSTS, "a"}


def test_a_reader_never_sees_half_a_file_while_two_runs_write(tmp_path):
    dataset = Dataset(tmp_path)
    append(dataset, [row()])
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(lambda r: [append(dataset, [row(run_id=r)]) for _ in range(40)], r) for r in "xy"]
        while not all(writer.done() for writer in writers):
            assert not read(dataset)[1]
    assert pd.read_parquet(tmp_path).run_id.value_counts().to_dict() == {"x": 40, "y": 40, "r1": 1}


def test_a_file_with_only_the_required_columns_is_read_and_listed(tmp_path):
    pd.DataFrame([row(value=7)]).to_parquet(tmp_path, partition_cols=["host", "accelerator"])
    (stored,), _ = read(Dataset(tmp_path))
    assert (stored["host"], stored["value"], stored["noise"]) == ("a", 7.0, None)
    assert [(run["run_id"], run["devices"]) for run in summaries(Dataset(tmp_path))] == [("r1", 1)]


def test_a_damaged_file_is_named_and_the_rest_is_read(tmp_path):
    dataset = Dataset(tmp_path)
    append(dataset, [row()])
    dataset.write("host=a/accelerator=T4/torn.parquet", b"PAR1")
    rows, damaged = read(dataset)
    assert (len(rows), list(damaged)) == (1, ["host=a/accelerator=T4/torn.parquet"])


def test_an_unwritable_destination_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"cannot write to .*file/results: Not a directory"):
        Dataset(tmp_path / "file" / "results").check_writable()


def test_the_docs_explain_every_column():
    page = (PROJECT / "docs" / "dataset.md").read_text()
    assert [name for name in COLUMNS if f"`{name}`" not in page] == []
