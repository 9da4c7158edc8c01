import re

import pytest

from orchestrator.errors import UsageError
from orchestrator.results.dataset import Dataset
from orchestrator.results.sql import run_query
from tests.audit.fleets import fleet, row, store
from tests.support import PROJECT

QUERIES = dict(re.findall(r"## ([^\n]+)\n[^#]*?```sql\n(.*?)```", (PROJECT / "docs" / "queries.md").read_text(), re.S))
ANSWERS = {
    "The slowest devices of the latest run": {"device_id": "GPU-0", "of_median": 0.5},
    "The best rate of each model and dtype": {"accelerator": "H100-SXM", "dtype": "bf16", "tflops": 800},
    "One device over time": {"run_id": "r1", "value": 800},
    "What did not run, and why": {"status": "unavailable", "message": "busy", "devices": 1},
    "Hot or throttled devices": {"device_id": "GPU-0", "hottest_c": 90},
    "Drivers and libraries in use": {"driver_version": "580", "torch": "2.11", "hosts": 1},
    "Rates by tag": {"site": "east", "median": 800},
}


@pytest.mark.parametrize("title", sorted({*QUERIES, *ANSWERS}))
def test_each_documented_query_gives_its_answer(tmp_path, title):
    shared = {"dtype": "bf16", "driver_version": "580", "software": '{"torch": "2.11"}', "tags": '{"site": "east"}'}
    rows = fleet([800] * 3, run=1, **shared) + fleet([400, 800, 800], **shared)
    rows[3]["temperature_c"] = 90
    dataset = Dataset(tmp_path)
    dataset.append([*rows, row(3, None, status="unavailable", message="busy", **shared)])
    first = run_query(dataset, QUERIES[title]).table.to_pylist()[0]
    assert {name: first[name] for name in ANSWERS[title]} == ANSWERS[title]


def test_odd_names_stay_text_and_another_tools_columns_are_there(tmp_path):
    folder = tmp_path / "it's [here]"
    dataset = Dataset(folder)
    dataset.append([row(0, 1, host="007"), row(1, 2, host="x'; drop table results; --")])
    store(folder, [row(2, 3, rack="r7")])
    answer = run_query(dataset, "select host, rack, rack from results order by value").table
    assert answer.to_pydict()["host"] == ["007", "x'; drop table results; --", "gpu-0"]
    assert answer["rack"].to_pylist() == answer["rack_1"].to_pylist() == [None, None, "r7"]
    with pytest.raises(UsageError, match="hots"):
        run_query(dataset, "select hots from results")
