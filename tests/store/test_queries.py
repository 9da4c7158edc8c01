import re
import shutil
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from orchestrator.errors import UsageError
from orchestrator.store.dataset import Dataset
from orchestrator.store.parquet import append, encoded
from orchestrator.store.schema import COLUMNS
from orchestrator.topology import layers
from tests.judge.fleets import fleet, row, store
from tests.store.stored import query, record
from tests.store.test_dataset import ODD_HOSTS
from tests.support import PROJECT

QUERIES = dict(re.findall(r"## ([^\n]+)\n[^#]*?```sql\n(.*?)```", (PROJECT / "docs" / "queries.md").read_text(), re.S))
ANSWERS = {
    "The slowest devices of the latest run": {"device_id": "GPU-0", "of_median": 0.5},
    "The best rate of each model and dtype": {"accelerator": "H100-SXM", "dtype": "bf16", "tflops": 800},
    "One device over time": {"run_id": "r1", "value": 800},
    "What did not run, and why": {"status": "unavailable", "message": "busy", "devices": 1},
    "Hot or throttled devices": {"device_id": "GPU-0", "hottest_c": 90},
    "Drivers and libraries in use": {"driver_version": "580", "torch": "2.11", "hosts": 1},
    "Cards that failed twice in a quarter": {"device_id": "GPU-0", "failures": 2, "kinds": ["slow"]},
    "Rates by tag": {"site": "east", "median": 800},
}


@pytest.mark.parametrize("title", sorted({*QUERIES, *ANSWERS}))
def test_each_documented_query_gives_its_answer(cli, title):
    shared = {"dtype": "bf16", "driver_version": "580", "software": '{"torch": "2.11"}', "tags": '{"site": "east"}'}
    rows = fleet([800] * 3, run=1, **shared) + fleet([400, 800, 800], **shared)
    rows += fleet([400, 800, 800], run=98, **shared)
    rows[3]["temperature_c"] = 90
    append(Dataset(cli.results), [*rows, row(3, None, status="unavailable", message="busy", **shared)])
    first = cli.json("query", QUERIES[title])[0]
    assert {name: first[name] for name in ANSWERS[title]} == ANSWERS[title]


def test_odd_names_stay_text_and_another_tools_columns_are_there(tmp_path):
    folder = tmp_path / "it's [here]"
    dataset = Dataset(folder)
    append(dataset, [row(0, 1, host="007"), row(1, 2, host="x'; drop table results; --")])
    store(folder, [row(2, 3, rack="r7")])
    answer = query(dataset, "select host, rack, rack from results order by value")[0]
    assert answer.to_pydict()["host"] == ["007", "x'; drop table results; --", "gpu-0"]
    assert answer["rack"].to_pylist() == answer["rack_1"].to_pylist() == [None, None, "r7"]
    with pytest.raises(UsageError, match="hots"):
        query(dataset, "select hots from results")


@pytest.mark.parametrize("ours", [True, False])
def test_hosts_keep_their_names_in_a_folder_and_on_s3(new_location, ours):
    dataset, hosts = Dataset(new_location()), [*ODD_HOSTS, "NULL", "a+b", "*"]
    rows = [row(n, n, host=host) for n, host in enumerate(hosts)]
    record(dataset, rows) if ours else append(dataset, rows)
    assert query(dataset, "select host from results order by value")[0]["host"].to_pylist() == hosts
    assert query(dataset, "select value from results where host = '007'")[0]["value"].to_pylist() == [0]


def test_other_tools_types_come_out_as_the_datasets(new_location):
    dataset = Dataset(new_location())
    record(dataset, [row(0, 1.5)])
    for number, more in enumerate([{"attempt": float("nan"), "rack": 7}, {"throttle_reasons": 0x40, "rack": "r"}], 2):
        rows = pa.Table.from_pylist([row(number, number, measured_at=datetime(2026, 1, 1), **more)])
        dataset.write(f"theirs-{number}.parquet", encoded(rows))
    answer = query(dataset, "select * from results order by value")[0]
    assert answer.select(["value", "attempt", "throttle_reasons", "rack"]).to_pydict() == {
        "value": [1.5, 2, 3],
        "attempt": [None] * 3,
        "throttle_reasons": [None, None, "hw_thermal_slowdown"],
        "rack": [None, "7", "r"],
    }
    assert answer.column_names == [*COLUMNS, "rack"]
    assert answer["measured_at"][1].as_py() == datetime(2026, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    "spoil", [lambda content: content[:-9], lambda content: content[:4] + b"x" * 500 + content[504:]]
)
def test_a_damaged_file_is_named_and_the_rest_is_queried(new_location, spoil):
    dataset = Dataset(new_location())
    record(dataset, fleet([1, 2, 3], per_host=1))
    path = dataset.data_files()[1].path
    dataset.write(path, spoil(dataset.read(path)))
    answer, damaged = query(dataset, "select * from results order by value")
    assert (answer["value"].to_pylist(), list(damaged)) == ([1, 3], [path])


def test_a_filter_keeps_other_hosts_files_closed(new_location):
    dataset = Dataset(new_location())
    record(dataset, fleet([1, 2], per_host=1))
    dataset.write(dataset.data_files()[1].path, b"PAR1, but no table: PAR1")
    answer, damaged = query(dataset, "select value from results where host = 'gpu-0'")
    assert (answer["value"].to_pylist(), damaged) == ([1], {})


def test_an_answer_of_many_batches_is_printed_whole(cli):
    record(Dataset(cli.results), [row(0, 1)])
    sql = "select range as n from results, range(20000) order by n"
    assert cli.json("query", sql) == [{"n": n} for n in range(20000)]
    assert "1,000 of 20,000" in cli("query", sql).stderr and cli.json("query", f"{sql} limit 0") == []


def test_runs_are_audited_only_for_a_query_that_names_the_verdicts(cli):
    record(Dataset(cli.results), fleet([400, 800, 800]))
    assert cli.json("query", "select count(*) as devices from results") == [{"devices": 3}]
    assert not (cli.results / "_cache").exists()
    sql = "select d.verdict, kind from Devices d left join findings using (run_id, device_id) order by device_id"
    assert [tuple(each.values()) for each in cli.json("query", sql)] == [("fail", "slow"), *[("pass", None)] * 2]


def test_the_incidents_say_when_and_how_each_ended_and_who_acted(cli):
    dataset, places = Dataset(cli.results), {"per_host": 1, "device_kind": "cuda", "device_index": 0, "serial": "S"}
    wrong = row(2, None, run=1, status="wrong", **places)
    record(dataset, [*fleet([400, 790], run=1, **places), wrong, row(3, 790, run=1, **places)])
    record(dataset, fleet([790, 400, 790, 790], run=2, **places))
    cli("resolve", "gpu-2", "--reason", "reseated")
    cli("ack", "gpu-1", "--reason", "ticket 7")
    rows = cli.json("query", "select * from incidents order by host")
    told = [[each[name] for name in ("host", "kind", "opened_run", "ended_run", "ended_by")] for each in rows]
    assert told == [
        ["gpu-0", "slow", "r1", "r2", "faster"],
        ["gpu-1", "slow", "r2", None, None],
        ["gpu-2", "wrong", "r1", None, "resolve"],
    ]
    cleared, acknowledged, resolved = rows
    assert (cleared["opened_at"], cleared["ended_at"]) == ("2026-01-02T00:00:00+00:00", "2026-01-03T00:00:00+00:00")
    assert (cleared["part"], cleared["device_id"], cleared["serial"], cleared["who"]) == ("GPU 0", "GPU-0", "S", None)
    assert acknowledged["ended_at"] is None and acknowledged["acknowledged_by"] == resolved["who"] is not None
    assert [f["incident"] for d in cli.json("audit")["devices"] for f in d["findings"]] == [acknowledged["incident"]]


def test_the_findings_follow_a_topology_that_is_stored_after_they_were_cached(cli):
    dataset, rows = Dataset(cli.results), fleet([400, 400] + [790] * 6, run=1, per_host=1)
    record(dataset, rows)
    assert cli.json("query", "select distinct scope from findings") == [{"scope": "device"}]
    layers.save(dataset, layers.config_layer("site.yaml", [{"hosts": [row["host"] for row in rows[:2]], "rack": "r1"}]))
    assert cli.json("query", "select distinct scope, part from findings") == [{"scope": "fleet", "part": "r1"}]


def test_the_cache_changes_no_answer_whether_it_is_old_absent_damaged_or_unwritable(cli):
    dataset, cache = Dataset(cli.results), cli.results / "_cache"

    def answer():
        return cli.json("query", "from devices left join findings using (run_id, device_id) order by all")

    def is_as_without_the_cache():
        cached = answer()
        shutil.rmtree(cache)
        return answer() == cached

    record(dataset, fleet([400, 400] + [790] * 6, run=1, per_host=2))
    assert len(answer()) == 8
    record(dataset, fleet([400, 400], run=3, per_host=2) + fleet([400, 400], run=3, case_name="other"))
    record(dataset, fleet([790] * 8, run=4, per_host=2))
    cli("ack", "GPU-0", "--reason", "known", status=None)
    assert is_as_without_the_cache()
    record(dataset, fleet([790] * 7, run=2, per_host=2))  # it arrives late
    append(dataset, [row(5, None, run=4, per_host=2, status="wrong", attempt=2)])
    cli("ack", "GPU-5", "--reason", "known")
    assert is_as_without_the_cache()
    cli("compact")
    expected = answer()
    assert [each["verdict"] for each in expected if each["device_id"] == "GPU-5"] == ["pass", "pass", "fail"]
    for path in cache.iterdir():
        path.write_bytes(path.read_bytes()[:-20])
    assert answer() == expected
    shutil.rmtree(cache)
    cache.touch()
    assert answer() == expected
