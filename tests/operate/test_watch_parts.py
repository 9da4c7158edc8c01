"""The parts of `watch`, on plain data."""

import os
import re
import time
from types import SimpleNamespace

import pynvml
import pytest
import yaml

from orchestrator.checks import ports, under_jobs
from orchestrator.checks.counters import Counters, growth_between, with_rises
from orchestrator.checks.facts import HostFacts
from orchestrator.cli.app import main
from orchestrator.errors import UsageError
from orchestrator.hardware import nvidia_activity
from orchestrator.hardware.found import Found
from orchestrator.hardware.gpu_facts import GpuFacts
from orchestrator.hardware.machine import Machine
from orchestrator.hardware.ports import read_ports
from orchestrator.model import DAY_S
from orchestrator.operate.children import Child
from orchestrator.operate.watch import metrics, sampling
from orchestrator.operate.watch.follower import Follower
from orchestrator.operate.watch.sampling import Sample
from orchestrator.operate.watch.spool import Spool, kind_of
from orchestrator.operate.watch.summaries import Summaries
from orchestrator.store import telemetry
from orchestrator.store.dataset import Dataset
from orchestrator.store.telemetry import Summary
from tasks.spec import Device
from tests.operate.watched import Host
from tests.support import PROJECT


def last_faults(name, rises, every_s):
    """Of a port's counter that is read so often, and has risen by these. Each reading goes through its file."""
    before, total = Counters(0, "boot", {"mlx5_0": {name: 0}}), 0
    for number, rise in enumerate(rises, 1):
        now = Counters(number * every_s, "boot", {"mlx5_0": {name: (total := total + rise)}})
        faults = list(growth_between(before, now).faults(ports._GROWTH, "mlx5_0"))
        before = Counters.of(with_rises(before, now).as_bytes())
    return faults


@pytest.mark.parametrize(
    ("name", "hourly", "warns"),
    [
        ("link_error_recovery", (1, 3, 9), True),
        ("link_error_recovery", (9, 9, 9), False),
        ("link_error_recovery", (1, 1, 9), False),
        ("link_error_recovery", (0, 3, 9), False),  # as on the second day of watching
        ("port_xmit_discards", (1, 3, 9), False),  # congestion is no wear
    ],
)
def test_errors_that_double_twice_running_warn(name, hourly, warns):
    faults = last_faults(name, [rise for rise in hourly for _ in range(24)], 3600)
    assert [(fault.cause, fault.verdict) for fault in faults] == [("errors-accelerating", "warn")] * warns


@pytest.mark.parametrize(("each_minute", "verdicts"), [(2, []), (3, ["fail"])])
def test_a_limit_of_120_an_hour_holds_for_looks_that_come_every_minute(each_minute, verdicts):
    assert [fault.verdict for fault in last_faults("symbol_error", [each_minute] * 175, 60)] == verdicts


def test_errors_that_have_stopped_are_not_reported_again_and_old_ones_are_forgotten():
    assert last_faults("symbol_error", [500, 0], 60) == []
    before = Counters(0, "boot", {"mlx5_0": {"symbol_error": 0}}, {"mlx5_0": {"symbol_error": [(0, 5)]}})
    assert with_rises(before, Counters(8 * DAY_S, "boot", {"mlx5_0": {"symbol_error": 900}})).rises == {}


@pytest.mark.parametrize(
    ("own", "others", "summaries", "causes"),
    [
        ({"temperature_c": 74}, {}, 6, [None]),
        ({"temperature_c": 80}, {}, 6, ["runs-hot"]),
        ({"temperature_c": 80}, {}, 5, []),
        ({"temperature_c": 80}, {"power_w": 400}, 6, [None]),
        ({"temperature_c": 80}, {"power_w": 119}, 6, []),
        ({"power_w": 119}, {}, 6, []),
        ({"slowed": 0.9, "power_w": 200}, {}, 6, ["throttles-often"]),
        ({"slowed": 0.35}, {"slowed": 0.3}, 6, [None]),
    ],
)
def test_a_card_is_compared_only_while_it_and_its_peers_work(own, others, summaries, causes):
    cards = [Device(device_id=f"GPU-{n}", kind="cuda", name="H100", index=n) for n in range(4)]
    facts = HostFacts(
        machine=Machine(name="node-1"),
        devices=tuple(Found(device=card, resource="GPU") for card in cards),
        gpus=tuple(GpuFacts(index=n, power_limit_w=700) for n in range(4)),
    )
    parts = {f"GPU {n}": {"power_w": 690, "temperature_c": 62} | (others if n else own) for n in range(4)}
    results = list(under_jobs.compare(facts, [Summary(0, 300, parts)] * summaries))
    outcomes = [outcome for each in results if each.device_id == "GPU-0" for outcome in each.outcomes]
    assert [outcome.fault and outcome.fault.cause for outcome in outcomes] == causes
    assert not any(each.faults for each in results if each.device_id != "GPU-0")


def test_a_summary_has_the_means_of_five_minutes():
    summaries = Summaries()
    for at, celsius, reasons in ((310, 60, ("sw_power_cap",)), (299, 64, ()), (590, 80, ("hw_thermal_slowdown",))):
        assert summaries.add(Sample("GPU 0", at, {"temperature_c": celsius}, reasons)) is None
    readings = {"temperature_c": 68, "max_temperature_c": 80, "slowed": 0.3333, "power_capped": 0.3333}
    assert summaries.add(Sample("GPU 0", 600, {})) == Summary(310, 590, {"GPU 0": readings})
    assert (len(summaries.of_last_hour(700)), summaries.of_last_hour(5000)) == (1, [])


def test_summaries_are_read_by_span_and_kept_for_two_weeks(tmp_path):
    dataset = Dataset(tmp_path)
    nightly = [Summary(day * DAY_S - 100, day * DAY_S + 200, {"GPU 0": {"power_w": day}}) for day in range(1, 21)]
    for _ in range(2):
        telemetry.save(dataset, "a/b", nightly)
    assert telemetry.read_summaries(dataset, "a/b", 3 * DAY_S + 100, 5 * DAY_S) == nightly[2:5]
    telemetry.expire(dataset, 20 * DAY_S)
    dataset.write(dataset.files(telemetry.FOLDER)[-1].path, b"damaged")
    assert telemetry.read_summaries(dataset, "a/b", 0, 30 * DAY_S) == nightly[6:-1]
    assert dataset.files() == []  # so `status` pays nothing for them


def test_a_full_spool_gives_up_failures_last_and_keeps_one_sign_of_life(tmp_path):
    spool = Spool(tmp_path, most_bytes=30)
    for kind in ("failure", "change", "life", "summary", "change", "life", "failure"):
        spool.add(kind, bytes(10))
    assert ([kind_of(name) for name in spool.sizes], spool.dropped) == (["failure", "change", "life", "failure"], 2)
    after_restart = Spool(tmp_path)
    assert [int(name[:12]) for name in after_restart.sizes] == [1, 5, 7]
    assert after_restart.record(min(after_restart.sizes)) is None  # as for any damaged entry


def test_what_the_local_disk_refuses_is_kept_in_memory(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise UsageError("Read-only file system")

    spool, summary = Spool(tmp_path), Summary(0, 300, {})
    monkeypatch.setattr(Dataset, "write", refuse)
    spool.add("summary", summary.as_bytes())
    assert [spool.summary(name) for name in spool.sizes] == [summary]


def test_a_flood_of_one_event_is_news_once_between_polls(tmp_path):
    host = Host(tmp_path, 1)
    follower = Follower(tmp_path / "dev/kmsg")
    news = []
    for xid in (13, 13, 79, None):
        host.xid(xid) if xid else host.add_line("eth0: renamed from veth1")
        news.append(follower.has_news())
    follower.forget_recent()
    assert (news, follower.has_news(), len(follower.take_lines())) == ([True, False, True, False], False, 2)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("work", "limit_s", "why"), [(lambda: os._exit(1), 60, "crashed"), (lambda: time.sleep(600), 0, "no answer")]
)
def test_a_child_that_crashes_or_hangs_is_a_failure_and_leaves_no_process(work, limit_s, why):
    failures = []
    child = Child(limit_s, pytest.fail, failures.append)
    child.start(work)
    while not child.is_gone:
        time.sleep(0.01)
        child.attend()
    assert len(failures) == 1 and why in failures[0]


def test_a_ports_rate_is_in_bytes_and_a_cleared_counter_gives_none(tmp_path, monkeypatch):
    host, clock = Host(tmp_path, 1), iter([100, 110, 120])
    monkeypatch.setattr(sampling, "time", SimpleNamespace(monotonic=clock.__next__, time=time.time, sleep=abs))
    samples, rates = sampling._of_port(read_ports(tmp_path)[0], tmp_path, 10), []
    for words in (1000, 6000, 20):
        host.count("mlx5_0", "port_xmit_data", words)
        rates.append(next(samples).readings)
    assert rates == [{}, {"sent_bytes_per_s": 2000}, {}]


def test_each_metric_is_in_the_manual_and_an_old_sample_is_not_served(tmp_path):
    samples = {"GPU 0": Sample("GPU 0", 0, {"power_w": 700}, ())}
    families = list(metrics.Metrics("node-1", Spool(tmp_path), 30, samples).collect())
    assert not any(family.samples for family in families if family.name.startswith("fleetmark_gpu"))
    names = {family.name + "_total" * (family.type == "counter") for family in families}
    assert names == set(re.findall(r"`(fleetmark_\w+)`", (PROJECT / "docs/watch.md").read_text()))


@pytest.fixture
def library(monkeypatch):
    """The C functions under the real bindings, by name. Any other succeeds, and writes nothing."""
    functions = {}
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", lambda name: functions.get(name, lambda *arguments: 0))
    return functions


def test_gpm_through_the_real_bindings_leaves_out_what_the_card_does_not_give(library):
    answers = {
        pynvml.NVML_GPM_METRIC_SM_UTIL: 90,
        pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: 85,
        pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL: float("nan"),
        pynvml.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC: 3,
    }

    def get_metrics(query):
        for metric in query._obj.metrics[: query._obj.numMetrics]:
            metric.nvmlReturn, metric.value = 3 * (metric.metricId not in answers), answers.get(metric.metricId, 0)
        return 0

    library["nvmlGpmMetricsGet"] = get_metrics
    library["nvmlGpmQueryDeviceSupport"] = lambda card, support: setattr(support._obj, "isSupportedDevice", 1) or 0
    library["nvmlDeviceGetUtilizationRates"] = lambda card, rates: pynvml.NVML_ERROR_NOT_SUPPORTED
    activity = nvidia_activity.Activity(0)
    assert activity.read() == {}
    assert activity.read() == {"sm_active": 0.9, "tensor_active": 0.85, "nvlink_sent_bytes_per_s": 3 * 2**20}


def test_nvlink_traffic_through_the_real_bindings_is_of_all_links(library):
    def get_fields(card, count, fields):
        for field in fields._obj:
            is_known = (field.fieldId, field.scopeId) == (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, 0xFFFFFFFF)
            field.nvmlReturn, field.value.ullVal = 3 * (not is_known), 5
            field.valueType = pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
        return 0

    library["nvmlDeviceGetFieldValues"] = get_fields
    assert nvidia_activity.Activity(0).traffic() == {"nvlink_sent": 5120}


def test_events_through_the_real_bindings_outlast_a_timeout_and_end_with_the_gpu(library):
    xid, returns, asked = pynvml.nvmlEventTypeXidCriticalError, [pynvml.NVML_ERROR_TIMEOUT, 0, 15], []

    def wait(events, event, timeout):
        event._obj.eventType, event._obj.eventData = xid, 79
        return returns.pop(0)

    supported = xid | pynvml.nvmlEventTypeClock
    library["nvmlDeviceGetSupportedEventTypes"] = lambda card, types: setattr(types._obj, "value", supported) or 0
    library["nvmlDeviceRegisterEvents"] = lambda card, types, events: asked.append(types.value) or 0
    library["nvmlEventSetWait_v2"] = wait
    assert (list(nvidia_activity.fault_events([0])), asked) == ([(xid, 79)], [xid])


def test_the_daemonset_gives_flags_that_the_command_has():
    pod = yaml.safe_load((PROJECT / "clusters/watch-daemonset.yaml").read_text())["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert main([*container["command"][3:], *container["args"], "--help"]) == 0
    assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}
