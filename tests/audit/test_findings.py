"""Causes, statuses, retests, burn-ins, networks and missing devices."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.audit.presence import Scope
from orchestrator.audit.verdicts import judge
from orchestrator.results.dataset import Dataset
from orchestrator.review import review_run
from tests.audit.fleets import BURST, UNRATED, audit, evidence, flagged, fleet, healthy, row, runs_of, store

SENSORS = {"temperature_c": 66, "power_w": 697, "sm_clock_mhz": 1400, "throttle_reasons": "sw_power_cap"}
SENSORS |= {"power_limit_w": 700, "other_processes": 0, "driver_version": "580", "software": '{"torch": "2.11"}'}
H2D = {"family": "host-link", "case_name": "h2d-256MiB", "unit": "GB/s", "peak_gb_per_s": 63}
H2D |= {"pcie_generation": 5, "max_pcie_generation": 5, "pcie_width": 16, "max_pcie_width": 16}


@pytest.mark.parametrize(
    ("readings", "cause", "words"),
    [
        (
            {"temperature_c": 81, "power_w": 250},
            "thermal",
            "81 °C against 66 °C, and 250 W against 697 W: check its cool",
        ),
        ({"throttle_reasons": "hw_slowdown,hw_thermal_slowdown"}, "thermal", "thermal slowdown"),
        ({"power_limit_w": 400, "sm_clock_mhz": 1000}, "power-limit", "400 W against 700 W"),
        ({"throttle_reasons": "hw_power_brake"}, "hardware-slowdown", "power supply"),
        ({"sm_clock_mhz": 1000}, "clocks", "1000 MHz against 1400 MHz"),
        ({"remap_pending": True}, "ecc", "remap is pending"),
        ({"other_processes": 1}, "other-process", "another process"),
        ({"driver_version": "535"}, "software", "driver 535 against 580"),
        ({"software": '{"torch": "2.4"}'}, "software", "torch 2.4 against 2.11"),
        ({}, "unknown", "the cause is unknown"),
    ],
)
def test_slow_cases_that_share_a_cause_are_one_finding_with_its_evidence(readings, cause, words):
    rows = fleet(healthy(8), **SENSORS) + fleet(healthy(8), family="kernels", **SENSORS)
    rows = [r | readings | {"value": 600} if r["device_id"] == "GPU-3" else r for r in rows]
    worst, second, *_ = audit(rows).devices
    (finding,) = worst.findings
    assert (worst.device_id, worst.verdict, second.verdict) == ("GPU-3", "fail", "pass")
    assert (finding.cause, finding.cases) == (cause, 2) and words in finding.message


def test_a_lone_devices_cause_comes_from_its_past():
    (device,) = audit([row(0, 750, **SENSORS | {"driver_version": "590"})], runs_of([790, 790], **SENSORS)).devices
    assert "driver 590 against 580" in device.findings[0].message


@pytest.mark.parametrize(
    ("readings", "verdict"),
    [
        ({}, None),  # capped at its power limit, as a healthy card is
        ({"ecc_uncorrected_new": 1}, "fail"),
        ({"remap_failed": True}, "fail"),
        ({"remap_pending": True}, "warn"),
        ({"ecc_corrected_new": 2}, None),
        ({"throttle_reasons": "sw_thermal_slowdown"}, "warn"),
        ({"power_limit_w": 500, "default_power_limit_w": 700}, "warn"),
        ({"pcie_width": 8, "max_pcie_width": 16}, "warn"),
    ],
)
def test_sensors_give_findings_at_full_speed_too(readings, verdict):
    assert flagged([row(0, 790, **SENSORS | readings)]).get("GPU-0") == verdict


def test_an_older_slot_is_normal_unless_the_peers_have_newer_ones():
    older = H2D | {"pcie_generation": 3}
    assert flagged(fleet([12] * 4, **older)) == {}
    (finding,) = audit([row(0, 12, **older), *fleet([50] * 4, **H2D)[1:]]).devices[0].findings
    assert "generation 3 against 5" in finding.message


@pytest.mark.parametrize(
    ("statuses", "verdict", "exit_status"),
    [
        (["unavailable"], "untested", 3),
        (["skipped"], "untested", 3),
        (["finished"], "untested", 3),
        (["unavailable", "ok"], "pass", 0),  # resumed
        (["wrong", "ok"], "fail", 1),
        (["error", "ok"], "fail", 1),
        (["timeout", "ok"], "fail", 1),
    ],
)
def test_what_was_not_tested_never_passes_and_no_retest_clears_a_fault(statuses, verdict, exit_status):
    rows = [row(0, 790 if s == "ok" else None, status=s, attempt=n + 1) for n, s in enumerate(statuses)]
    result = audit([*rows, row(1, 790)])
    assert {d.device_id: d.verdict for d in result.devices} == {"GPU-0": verdict, "GPU-1": "pass"}
    assert result.exit_status() == exit_status and result.coverage()["untested"] == (verdict == "untested")


def test_strict_fails_a_warning_that_an_untested_case_outranks():
    result = audit([row(0, 600), row(0, None, case_name="other", status="unavailable", message="")])
    assert (result.exit_status(), result.exit_status(strict=True)) == (3, 1)
    assert result.devices[0].findings[0].message == "gemm other: it did not run"


def test_a_few_slow_cases_are_retested_once_and_decide_for_the_rest():
    rows = [r for n in range(20) for r in fleet([500 + n, *healthy(7)], family="kernels", case_name=f"c{n}")]
    suspects = evidence(rows).suspects()
    assert suspects == {("GPU-0", "kernels", f"c{n}") for n in range(3)}
    for value, verdict, still in ((500, "fail", 3), (790, "warn", 0)):
        retests = [row(0, value, family=family, case_name=name, attempt=2) for _, family, name in suspects]
        assessed = evidence(rows + retests)
        result = judge("r99", assessed)
        assert [d.verdict for d in result.devices] == [verdict] + ["pass"] * 7 and assessed.suspects() == set()
        assert result.devices[0].device_id == "GPU-0"
        assert f"3 cases on 1 device, of which {still} stayed slow" in result.notes[0]
    assert evidence(fleet(healthy(8))).suspects() == set()


def test_a_resumed_case_has_not_had_its_retest():
    rows = [row(0, None, status="unavailable", attempt=1), row(0, 400, attempt=2)]
    assert evidence(rows).suspects() == {("GPU-0", "gemm", BURST)}


def burn_in(device, rates, **more):
    series = {"family": "integrity", "temperature_c": 66}
    return [row(device, r, case_name=f"t{n}", elapsed_s=10.0 * n, **series | more) for n, r in enumerate(rates)]


@pytest.mark.parametrize(
    ("rates", "verdict"),
    [
        ([670, 664, 660, 658] + [657, 658] * 10, None),
        ([670 - 1.7 * n for n in range(24)], "warn"),
        ([670 - 6 * n for n in range(24)], "fail"),
        ([660] * 10 + [400] + [660] * 10, "warn"),
        ([540] * 24, "fail"),
    ],
)
def test_a_burn_in_is_judged_as_a_series_and_never_retested(rates, verdict):
    rows = burn_in(0, rates) + burn_in(1, [660] * 24) + burn_in(2, [662] * 24)
    assert flagged(rows) == ({"GPU-0": verdict} if verdict else {}) and evidence(rows).suspects() == set()


def test_a_resumed_burn_in_is_no_retest_of_its_family():
    intervals = [r | {"attempt": 1 + (n > 3)} for n, r in enumerate(burn_in(0, [660] * 6))]
    assert flagged(intervals + fleet([300, 700], family="integrity", case_name="exact")) == {"GPU-0": "fail"}


def test_cases_that_say_how_long_they_took_are_no_burn_in():
    sweep = ((8192, 790), (1024, 350), (512, 70))
    assert flagged([row(0, rate, case_name=f"bf16-{n}x{n}x{n}-burst", elapsed_s=1 / n) for n, rate in sweep]) == {}


def test_a_slow_link_between_noisy_cpu_hosts_is_the_hosts_network():
    def pair(device, value, peer, attempt=1):
        link = {"family": "collectives", "case_name": "pair", "unit": "GB/s", "device_kind": "cpu", "noise": 0.4}
        return row(device, value, per_host=1, accelerator=f"cpu-{device}", peer_host=peer, attempt=attempt, **link)

    rows = [pair(0, 0.3, "gpu-1"), pair(1, 0.8, "gpu-2"), pair(2, 1.1, "gpu-1")]
    assert flagged(rows) == {"GPU-0": "warn"} and evidence(rows).suspects() == set()
    rows.append(pair(0, 0.33, "gpu-2", attempt=2))
    assert flagged(rows) == {"GPU-0": "fail"} and "host's network" in audit(rows).devices[0].findings[0].message


def test_a_device_that_its_host_had_is_missed():
    before, now = fleet([790] * 4, run=1), fleet([790] * 3)
    result = audit(now, before)
    assert flagged(now, before) == {"GPU-3": "untested"} and "run r1" in result.devices[0].findings[0].message
    assert (result.exit_status(), result.hosts_to_drain()) == (3, ["gpu-0"])
    assert result.coverage() == {"expected": 4, "tested": 3, "untested": 1}


@pytest.mark.parametrize(("status", "verdict"), [("unavailable", "untested"), ("error", "fail")])
def test_a_lost_card_and_its_stand_in_count_once(status, verdict):
    stand_in = row(3, None, device_id="gpu-0:gpu-3", accelerator="unknown", family="inventory", status=status)
    result = audit([*fleet([790] * 3), stand_in], fleet([790] * 4, run=1))
    lost = result.devices[0]
    assert (lost.device_id, lost.verdict, [f.kind for f in lost.findings]) == ("GPU-3", verdict, [status, "missing"])
    assert result.coverage()["expected"] == 4


def test_devices_that_each_host_numbers_from_0_have_a_past_and_are_missed(tmp_path):
    rows = fleet([790] * 40, run=1) + fleet([763] + [790] * 38)
    store(tmp_path, [r | {"device_id": str(int(r["device_id"][4:]) % 8)} for r in rows])
    devices = review_run(Dataset(tmp_path), None).audit.devices
    found = {(d.host, d.device_id): d.findings[0].kind for d in devices if d.findings}
    assert found == {("gpu-0", "0"): "slow", ("gpu-4", "7"): "missing"}


def test_a_card_given_away_explains_a_short_host_only_until_it_is_full_again():
    now = [*fleet([790] * 23), row(50, 790, host="other", accelerator=UNRATED)]
    before = [*fleet([790] * 23, run=1), row(50, 790, run=1, host="gpu-2"), *fleet([790] * 23, run=3)]
    assert flagged(now, before) == {}
    assert flagged(now, before + fleet([790] * 24, run=2)) == {"gpu-2:missing": "untested"}


def test_a_card_replaced_in_a_narrowed_run_drains_nothing():
    before = [row(0, 790, run=1), row(1, 270, run=1, accelerator="A100-SXM4-80GB")]
    assert audit([row(5, 790)], before, Scope(accelerators=["h100*"])).hosts_to_drain() == []


def test_each_gap_in_a_hosts_numbering_counts():
    rows = [row(n, 790, device_index=n % 8) for n in range(24) if n not in (17, 18)]
    assert audit(rows).coverage() == {"expected": 24, "tested": 22, "untested": 2}


def test_a_device_whose_rows_may_be_in_a_damaged_file_drains_nothing():
    result = replace(audit(fleet([790] * 3), fleet([790] * 4, run=1)), damaged_files={"x.parquet": "torn"})
    assert (result.exit_status(), result.hosts_to_drain()) == (3, [])


def test_a_card_that_moved_or_was_left_out_is_not_lost():
    before, now = fleet([790] * 4, run=1), fleet([790] * 3)
    assert flagged([*now, row(3, 790, host="other")], before) == {}
    assert flagged(now, [*before, row(3, 790, run=2, host="other")]) == {}
    before[3]["accelerator"] = "H200-SXM"
    assert flagged(now, before, Scope(accelerators=["h100*"])) == {} != flagged(now, before)


def test_a_replaced_card_and_an_absent_host_are_told_but_drain_nothing():
    result = audit([row(0, 790), row(5, 790)], [*fleet([790] * 2, run=1), row(8, 790, run=1)])
    assert result.devices[0].findings[0].kind == "replaced" and result.hosts_to_drain() == []
    assert "gpu-1" in result.notes[0]


def test_a_host_with_one_device_fewer_than_its_peers_is_noticed():
    assert flagged(fleet([790] * 23)) == {"gpu-2:missing": "untested"}
    assert flagged(fleet([790] * 20)) == flagged(fleet([790] * 23), expect_equal_hosts=False) == {}


ROWS = st.builds(
    lambda device, value, run, **more: row(device, value, run, per_host=2, **more),
    st.integers(0, 4),
    st.sampled_from([790.0, 790.0, 785.0, 740.0, 500.0, 0.0, 8000.0]),
    st.sampled_from([1, 2, 99, 99]),
    case_name=st.sampled_from([BURST, "other"]),
    status=st.sampled_from(["ok"] * 6 + ["unavailable", "wrong", "skipped"]),
    attempt=st.integers(1, 2),
    temperature_c=st.sampled_from([60, 90]),
    message=st.sampled_from(["a", "b"]),
)


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.lists(ROWS, min_size=20, max_size=60), st.randoms(use_true_random=True))
def test_the_order_of_rows_changes_nothing(rows, random):
    def judged(rows):
        now, earlier = ([r for r in rows if (r["run_id"] == "r99") is wanted] for wanted in (True, False))
        assessed = evidence(now, earlier)
        return judge("r99", assessed), assessed.suspects()

    rows.append(row(0, 790))
    assert judged(rows) == judged(random.sample(rows, len(rows)))
