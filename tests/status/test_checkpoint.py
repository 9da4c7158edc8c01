from orchestrator.results.dataset import Dataset
from orchestrator.results.merge import compact
from orchestrator.results.runs import open_catalog
from orchestrator.status import checkpoint, journal
from orchestrator.status.now import fleet_status
from tests.audit.fleets import row
from tests.results.test_reading import record
from tests.status.nights import Fleet


def test_status_goes_on_from_its_checkpoint_unless_an_earlier_run_has_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_RUNS", 1)
    fleet, opened = Fleet(tmp_path, hosts=3, per_host=2), []
    fleet.speed["GPU-gpu001-0"] = 0.7
    fleet.run()
    first = list(tmp_path.rglob("*.parquet"))
    fleet.day += 2
    latest = fleet.run(hosts=["gpu002"])
    followed = fleet.status()
    monkeypatch.setattr(
        journal, "_cached", lambda *given, real=journal._cached: opened.append(given[1]) or real(*given)
    )
    assert fleet.status() == followed and followed.hosts_to_drain() == ["gpu001"]
    assert [run.run_id for run in opened] == [latest]
    next(path for path in first if "gpu001" in str(path)).unlink()
    assert fleet.status().hosts_to_drain() == []


def test_a_failure_is_seen_again_once_its_damaged_archive_is_restored(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_RUNS", 1)
    dataset = Dataset(tmp_path)
    record(dataset, [row(0, 790, 1, per_host=1), row(1, None, 1, per_host=1, status="wrong")])
    dataset.append([row(1, 5, 3, per_host=1, family="imported", tags='{"source": "import"}')])
    record(dataset, [row(0, 790, 5, per_host=1)])
    compact(dataset)
    (archive,) = tmp_path.glob("host=gpu-1/*/*.parquet")
    whole = archive.read_bytes()
    archive.write_bytes(whole[:4] + bytes(56) + whole[60:])
    assert open_catalog(dataset).damaged and fleet_status(dataset).hosts_to_drain() == []
    archive.write_bytes(whole)
    assert fleet_status(dataset).hosts_to_drain() == ["gpu-1"]
