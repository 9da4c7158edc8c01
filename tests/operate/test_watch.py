"""The service with its real children, on a host whose NVML is faked."""

import os
import signal
import time

import duckdb
import pandas as pd
import pytest

from orchestrator.cli.app import main
from orchestrator.errors import UsageError
from orchestrator.hardware import nvidia, nvidia_activity, nvidia_health
from orchestrator.host_check.command import check_host
from orchestrator.operate import children
from orchestrator.operate.watch import service, storing
from orchestrator.operate.watch.sampling import Sample
from orchestrator.operate.watch.summaries import Summaries
from orchestrator.plan.overrides import Overrides
from orchestrator.state.now import fleet_now, remember
from orchestrator.store.dataset import Dataset
from orchestrator.store.telemetry import read_summaries
from tests.fakes import pynvml
from tests.operate.watched import SPINNING, Host

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
NEVER = 3600


class Site:
    """Each `watch` polls once when it starts, and then only when it is told to or has news."""

    def __init__(self, folder, monkeypatch):
        self.host, self.results, self._monkeypatch = Host(folder / "tree"), folder / "results", monkeypatch
        self.results.mkdir()
        self.watch = None
        self.change()

    def change(self, gpu=2, **readings):
        self.host.cards[gpu] |= readings
        for name, value in self.host.variables.items():
            self._monkeypatch.setenv(name, value)

    def start(self, config=None, sample_s=NEVER):
        if self.watch:
            self.watch.stop()
        self._monkeypatch.setattr(service, "SAMPLE_S", sample_s)
        self.watch = service.Service(str(self.results), self.host.root, config)
        self.watch.metrics.max_age_s = NEVER
        self.poll()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.watch.step()

    def poll(self):
        """And waits until that is stored, or cannot be."""
        self.until(lambda: not self.watch._poller.pipe)
        metrics, before = self.watch.metrics, self.watch.metrics.polled_at
        self.watch._poll_due = self.watch._store_due = 0
        self.until(lambda: metrics.polled_at != before)
        self.until(lambda: not metrics.spool.sizes or not (metrics.can_store or self.results.exists()))

    def check(self, config=None):
        return check_host(self.host.root, config=config, results=str(self.results)).audit.hosts[0].verdict

    def incidents(self):
        fleet = fleet_now(remember(Dataset(self.results)), Overrides())
        return [
            (
                each.part.device_id or each.part.name,
                each.cause,
                "ended" if each.ended else each.findings[0].finding.verdict,
            )
            for each in fleet.incidents()
        ]

    def resolve(self):
        assert main(["resolve", "node-1", "--reason", "mended", "--results", str(self.results)]) == 0

    def metric(self, name, **labels):
        samples = (sample for family in self.watch.metrics.collect() for sample in family.samples)
        own = (s.value for s in samples if s.name == f"fleetmark_{name}" and labels.items() <= s.labels.items())
        return next(own, None)


@pytest.fixture
def site(tmp_path, monkeypatch):
    import orchestrator.store.parquet  # noqa: F401  # or each child would import it

    for module in (nvidia, nvidia_health, nvidia_activity):
        monkeypatch.setattr(module, "pynvml", pynvml)
    monkeypatch.setattr(service, "_TICK_S", 0.02)
    for name in ("POLL_S", "_AFTER_NEWS_S", "_LIMIT_S"):
        monkeypatch.setattr(service, name, NEVER)
    yield (site := Site(tmp_path, monkeypatch))
    if site.watch:
        site.watch.stop()


def test_polls_that_find_the_same_add_no_file(site, capsys):
    site.start()
    site.poll()
    files, seen = sorted(site.results.rglob("*")), site.metric("generated_timestamp_seconds")
    site.poll()
    assert seen and sorted(site.results.rglob("*")) == files
    assert site.incidents() == []
    assert capsys.readouterr().out.count("PASS node-1, 4 devices (H100-SXM)") == 1


def test_a_new_xid_is_stored_with_no_poll_and_once_however_it_is_seen_again(site):
    site.start()
    site.host.xid(79)
    site.until(lambda: site.metric("host_drain"))
    assert site.incidents() == [("GPU-2", "xid-79", "fail")]
    site.resolve()
    site.poll()
    assert site.check() == "pass"
    site.start()
    assert site.incidents() == [("GPU-2", "xid-79", "ended")]


def test_a_line_that_scrolls_away_at_once_counts_and_does_not_come_back_after_a_repair(site):
    site.start()
    site.host.xid(119)
    site.watch.step()
    site.host.write("dev/kmsg", b"")
    site.until(lambda: site.metric("host_drain"))
    site.resolve()
    assert site.check() == "pass"
    site.poll()
    assert site.incidents() == [("GPU-2", "xid-119", "ended")]


def test_an_xid_that_a_reset_has_cleared_is_not_raised_by_another_line(site):
    site.host.xid(48)
    site.start()
    site.host.xid(63, gpu=1)
    site.until(lambda: site.metric("host_verdict", verdict="warn"))
    assert site.incidents() == [("GPU-1", "xid-63", "warn")]


def test_a_hung_gpu_delays_neither_the_log_nor_the_other_cards_samples(site):
    site.start()
    site.change(hangs=True)
    site.watch._sampler.stop()
    site.watch.metrics.samples.clear()
    site.watch._poll_due = site.watch._sampler_due = 0
    site.watch.step()
    site.host.xid(79, gpu=1)
    site.until(lambda: site.metric("host_drain") and site.metric("gpu_power_watts", device="GPU 3"))
    assert site.metric("gpu_power_watts", device="GPU 2") is None
    assert ("GPU-1", "xid-79", "fail") in site.incidents()


def test_a_source_in_which_a_process_is_stuck_is_not_asked_again_and_passes_nothing(site, monkeypatch):
    site.start()
    monkeypatch.setattr(children, "_is_alive", lambda group: group == stuck)
    site.change(error=["Unknown Error", 15])
    site.watch._poll_due = stuck = 0
    site.watch.step()
    stuck = site.watch._poller.groups[-1]
    site.until(lambda: site.metric("host_drain"))
    site.host.port("mlx5_1", "1: DOWN")
    site.host.xid(119, gpu=1)
    site.poll()
    assert "gpu" in site.watch._last.facts.unread
    assert sorted(site.incidents()) == [
        ("GPU-1", "xid-119", "fail"),
        ("GPU-2", "gpu-lost", "fail"),
        ("mlx5_1", "port-down", "fail"),
    ]


def test_an_event_of_nvml_brings_a_poll_and_the_gpus_are_then_let_go_for_their_reset(site, tmp_path):
    os.mkfifo(events := tmp_path / "events")
    site.change(events=str(events))
    site.start()
    site.until(lambda: site.metric("gpu_power_watts", device="GPU 2"))
    site.change(ecc=[[0, 1], [0, 1]])
    events.write_text("48")
    site.until(lambda: site.metric("host_drain") and site.watch._sampled[0] == [])
    assert site.incidents() == [("GPU-2", "ecc-uncorrected", "fail")]
    site.until(lambda: read_summaries(Dataset(site.results), "node-1", 0, time.time()))  # up to the fault
    site.change(ecc=[[0, 0], [0, 1]])
    site.poll()
    assert len(site.watch._sampled[0]) == 4
    assert site.metric("host_verdict", verdict="untested")


def test_what_happened_while_the_dataset_was_away_survives_a_restart(site, tmp_path, capsys):
    site.start()
    site.results.rename(away := tmp_path / "away")
    site.host.port("mlx5_1", "1: DOWN")
    site.poll()
    site.host.port("mlx5_1")
    site.host.xid(79)
    site.poll()
    assert (site.metric("watch_dataset_up"), site.metric("watch_spooled_failures")) == (0, 2)
    assert site.metric("host_drain") is None and not site.results.exists()
    assert "mount it" in capsys.readouterr().out
    site.host.write("dev/kmsg", b"")
    away.rename(site.results)
    site.start()
    assert site.incidents() == [("mlx5_1", "port-down", "ended"), ("GPU-2", "xid-79", "fail")]


def test_a_dataset_that_hangs_stops_no_poll(site, monkeypatch):
    site.start()
    with monkeypatch.context() as patch:
        patch.setattr(Dataset, "require_folder", lambda self: time.sleep(NEVER))
        site.watch._poll_due = 0
        site.until(lambda: site.watch._storer.pipe)
    site.host.xid(79)
    site.until(lambda: site.metric("watch_spooled_failures"))
    site.watch._storer._deadline = 0
    site.until(lambda: not site.metric("watch_dataset_up"))
    site.poll()
    assert site.incidents() == [("GPU-2", "xid-79", "fail")]


def test_a_failure_that_arrives_late_is_ended_by_the_check_that_came_after_it(site, tmp_path, monkeypatch):
    site.start()
    site.results.rename(away := tmp_path / "away")
    site.host.port("mlx5_1", "1: DOWN")
    site.poll()
    site.host.port("mlx5_1")
    away.rename(site.results)
    assert site.check() == "pass"
    monkeypatch.setattr(storing, "_LATE_S", 0)
    for _ in range(2):  # as after a kill between storing and striking off
        list(storing.store(str(site.results), "node-1", site.watch.metrics.spool))
    assert site.incidents() == [("mlx5_1", "port-down", "ended")]
    assert (pd.read_parquet(site.results)["cause"] == "port-down").sum() == 1


def test_watch_and_check_count_each_drop_of_a_link_once_whichever_sees_it_first(site):
    site.start()
    site.host.count("mlx5_1", "link_downed", 3)
    assert site.check() == "warn"
    site.poll()
    site.host.count("mlx5_1", "link_downed", 4)
    site.poll()
    assert site.check() == "warn"
    site.host.count("mlx5_1", "link_downed", 5)
    site.poll()
    assert site.incidents() == [("mlx5_1", "port-flapping", "fail")]
    site.resolve()
    assert site.check() == "pass"


def test_it_goes_on_from_the_counters_of_a_check_that_came_while_it_was_stopped(site):
    site.start()
    site.host.count("mlx5_1", "local_link_integrity_errors", 0)
    site.poll()
    site.host.count("mlx5_1", "local_link_integrity_errors", 1)
    assert site.check() == "fail"
    site.resolve()
    site.host.count("mlx5_2", "link_downed", 3)
    site.start()
    assert site.incidents() == [("mlx5_1", "port-errors", "ended"), ("mlx5_2", "port-flapping", "warn")]


def test_a_booting_host_is_judged_by_its_log_alone(site):
    site.host.write("proc/uptime", "40.0 100.0")
    site.host.port("mlx5_1", "1: DOWN")
    site.host.xid(79)
    site.start()
    assert site.incidents() == [("GPU-2", "xid-79", "fail")]
    site.host.write("proc/uptime", "400.0 1000.0")
    site.poll()
    assert site.incidents() == [("GPU-2", "xid-79", "fail"), ("mlx5_1", "port-down", "fail")]


def test_a_corrected_config_counts_at_the_next_poll_and_a_broken_one_drains_nothing(site, tmp_path, capsys):
    (config := tmp_path / "config.yaml").write_text("expect: [{hosts: '*', ports: 4}]")
    site.host.port("mlx5_1", "1: DOWN")
    site.start(config)
    assert site.metric("host_drain")
    config.write_text("expect: [{hosts: '*', ports: 3}]")
    site.poll()
    assert not site.metric("host_drain")
    config.write_text("expect: [")
    site.poll()
    assert not site.metric("host_drain") and "Only the built-in checks" in capsys.readouterr().out
    with pytest.raises(UsageError, match=r"config\.yaml"):
        site.start(config)


def test_samples_tell_work_from_spinning_and_their_summaries_leave_the_rows_readable(site):
    site.change(**SPINNING)
    site.start(sample_s=0.05)
    site.until(lambda: all(site.metric("gpu_sm_active_ratio", device=f"GPU {n}") for n in (1, 2)))
    for device, tensor_active, watts in (("GPU 1", 0.85, 693), ("GPU 2", 0.04, 119)):
        names = ("utilization_ratio", "tensor_active_ratio", "power_watts")
        assert [site.metric(f"gpu_{name}", device=device) for name in names] == [0.99, tensor_active, watts]
    assert site.metric("gpu_nvlink_sent_bytes_per_second", device="GPU 1") == 2**30
    assert site.metric("gpu_nvlink_sent_bytes_per_second", device="GPU 2") is None
    rows = len(pd.read_parquet(site.results))

    site.start()
    first = read_summaries(Dataset(site.results), "node-1", 0, time.time())[-1]
    assert (first.parts["GPU 1"]["power_capped"], first.parts["GPU 2"]["sm_clock_mhz"]) == (1, 1980)
    assert len(pd.read_parquet(site.results)) == rows
    assert duckdb.sql(f"select count(*) from '{site.results}/**/*.parquet'").fetchall() == [(rows,)]


def test_status_names_a_card_that_runs_hot_under_jobs_and_drains_nothing(site, capsys):
    site.start()
    site.watch._sampler.stop()
    site.watch._summaries = Summaries()
    for minutes in range(-40, 1, 5):
        for n in range(4):
            readings = {"power_w": 690, "temperature_c": 84 if n == 3 else 62 + n}
            site.watch._on_sample(Sample(f"GPU {n}", time.time() + 60 * minutes, readings, ()))
    site.poll()
    assert main(["status", "--results", str(site.results)]) == 0
    shown = " ".join(capsys.readouterr().out.rpartition("WARN")[2].split())
    assert "GPU 3: it runs hotter than its peers" in shown and "84 °C against 63 °C" in shown
    assert site.check() == "warn"


def test_a_card_that_throttles_now_and_then_has_one_incident(site):
    site.start()
    for reasons in (0x20, 0, 0x20, 0):
        site.change(reasons=reasons)
        site.poll()
    assert site.incidents() == [("GPU-2", "thermal", "warn")]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--listen", "9477"], "is not ADDRESS:PORT"),
        (["--listen", "127.0.0.1:99999"], "is not ADDRESS:PORT"),
        (["--results", ""], "--results is empty"),
        (["--root", "no-such-tree"], "is not a folder"),
    ],
)
def test_bad_input_is_one_line(site, capsys, monkeypatch, arguments, said):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["watch", "--root", str(site.host.root), "--results", str(site.results), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line
