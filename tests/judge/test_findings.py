"""Causes, sensors, statuses, retests and burn-ins."""

import pytest

from orchestrator.judge.grading import to_retest
from tests.judge.fleets import BURST, UNRATED, audit, flagged, fleet, healthy, retests, review, row, runs_of

SUSTAINED = BURST.replace("burst", "sustained")
SENSORS = {"temperature_c": 66, "power_w": 697, "sm_clock_mhz": 1400, "throttle_reasons": "sw_power_cap"}
SENSORS |= {"power_limit_w": 700, "other_processes": 0, "driver_version": "580", "software": '{"torch": "2.11"}'}
CAPPED_IN_NAME = {"throttle_reasons": "sw_power_cap", "power_w": 20, "power_limit_w": 140}
H2D = {"family": "host-link", "case_name": "h2d-256MiB", "unit": "GB/s", "peak_gb_per_s": 63}
H2D |= {"pcie_generation": 5, "max_pcie_generation": 5, "pcie_width": 16, "max_pcie_width": 16}


@pytest.mark.parametrize(
    ("readings", "cause", "words"),
    [
        (
            {"temperature_c": 81, "power_w": 250},
            "thermal",
            "81 °C against 66 °C, and 250 W against 697 W",
        ),
        ({"throttle_reasons": "hw_slowdown,hw_thermal_slowdown"}, "thermal", "thermal slowdown"),
        ({"power_limit_w": 400, "sm_clock_mhz": 1000}, "power-limit", "400 W against 700 W"),
        ({"throttle_reasons": "hw_power_brake"}, "hardware-slowdown", "power supply"),
        ({"sm_clock_mhz": 1000}, "clocks", "1000 MHz against 1400 MHz"),
        ({"remap_pending": True}, "ecc", "remap is pending"),
        ({"driver_version": "535"}, "software", "driver 535 against 580"),
        ({"software": '{"torch": "2.4"}'}, "software", "torch 2.4 against 2.11"),
        ({}, "unknown", "the cause is unknown"),
    ],
)
def test_slow_cases_that_share_a_cause_are_one_finding_with_its_evidence(readings, cause, words):
    loaded = SENSORS | {"case_name": SUSTAINED}
    rows = fleet(healthy(8), **loaded) + fleet(healthy(8), family="kernels", **loaded)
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
        ({"ecc_uncorrected": 1}, "fail"),
        ({"remap_pending": True}, "fail"),
        ({"ecc_corrected_new": 2}, None),
        ({"throttle_reasons": "sw_thermal_slowdown"}, "warn"),
        ({"power_limit_w": 500, "default_power_limit_w": 700}, "warn"),
        ({"pcie_width": 8, "max_pcie_width": 16}, "fail"),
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
    assert (
        result.devices[0]
        .findings[0]
        .message.endswith("not tested; remove the obstacle, then run again. Evidence: gemm other.")
    )


def test_a_few_slow_cases_are_retested_once_and_decide_for_the_rest():
    rows = [r for n in range(20) for r in fleet([500 + n, *healthy(7)], family="kernels", case_name=f"c{n}")]
    suspects = retests(rows)
    assert suspects == {("GPU-0", "kernels", f"c{n}") for n in range(3)}
    for value, verdict, still in ((500, "fail", 3), (790, "warn", 0)):
        again = review(rows + [row(0, value, family=family, case_name=name, attempt=2) for _, family, name in suspects])
        result = again.audit
        assert [d.verdict for d in result.devices] == [verdict] + ["pass"] * 7 and to_retest(again.judged.db) == set()
        assert result.devices[0].device_id == "GPU-0"
        assert f"3 cases on 1 device, of which {still} stayed slow" in result.notes[0]
    assert retests(fleet(healthy(8))) == set()


def test_a_resumed_case_has_not_had_its_retest():
    rows = [row(0, None, status="unavailable", attempt=1), row(0, 400, attempt=2)]
    assert retests(rows) == {("GPU-0", "gemm", BURST)}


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
    assert flagged(rows) == ({"GPU-0": verdict} if verdict else {}) and retests(rows) == set()


def test_a_resumed_burn_in_is_no_retest_of_its_family():
    intervals = [r | {"attempt": 1 + (n > 3)} for n, r in enumerate(burn_in(0, [660] * 6))]
    assert flagged(intervals + fleet([300, 700], family="integrity", case_name="exact")) == {"GPU-0": "fail"}


def test_cases_that_say_how_long_they_took_are_no_burn_in():
    sweep = ((8192, 790), (1024, 350), (512, 70))
    assert flagged([row(0, rate, case_name=f"bf16-{n}x{n}x{n}-burst", elapsed_s=1 / n) for n, rate in sweep]) == {}


def test_a_card_that_is_slow_from_heat_has_one_finding_though_its_bursts_show_no_heat():
    cases = [{"family": "kernels"}, {"case_name": "bf16-8192x8192x8192-sustained"}, {"family": "float8"}]
    readings = [{}, {"temperature_c": 88, "throttle_reasons": "sw_thermal_slowdown"}, {"sm_clock_mhz": 1100}]
    rows = [r for case in cases for r in fleet(healthy(8), **SENSORS | case)[1:]]
    rows += [
        row(0, 630, device_kind="cuda", device_index=0, **SENSORS | c | r) for c, r in zip(cases, readings, strict=True)
    ]
    (finding,) = audit(rows).devices[0].findings
    assert (finding.part, finding.cause, finding.action, finding.cases) == ("GPU 0", "thermal", "inspect", 3)
    assert finding.message.startswith("GPU 0: too hot; check its cooling.") and "88 °C against 66 °C" in finding.message


@pytest.mark.parametrize(
    ("model", "widths", "before", "narrow"),
    [
        ("H100-SXM", [8] * 4, None, 0),
        ("L4", [8], None, 0),
        ("L4", [4], None, 1),
        ("H100-SXM", [8, 8, 8, 16], None, 3),
        ("H100-SXM", [4] * 2, None, 2),
        ("L4", [8, 8, 16, 16], None, 0),
        ("L4", [8], 16, 1),
    ],
)
def test_lanes_that_a_platform_leaves_out_are_no_fault(model, widths, before, narrow):
    link = H2D | {"accelerator": model}
    rows = [row(n, 3.2 * width, per_host=1, **link | {"pcie_width": width}) for n, width in enumerate(widths)]
    history = [row(0, 26, run=1, **link | {"pcie_width": before})] if before else []
    assert [d.findings[0].cause for d in audit(rows, history).devices if d.findings] == ["pcie"] * narrow


@pytest.mark.parametrize(
    ("readings", "cause"),
    [
        ({"sm_clock_mhz": 799, "max_sm_clock_mhz": 3003, "power_w": 20}, "clocks"),
        ({"sm_clock_mhz": 2281, "max_sm_clock_mhz": 3003}, None),
        ({"sm_clock_mhz": 800, "max_sm_clock_mhz": 2040, "power_w": 71, "power_limit_w": 72}, None),  # an L4 at work
        ({"sm_clock_mhz": 799, "max_sm_clock_mhz": 3003} | CAPPED_IN_NAME, "clocks"),
        ({"power_limit_w": 300, "default_power_limit_w": 700}, "power-limit"),
        ({"power_limit_w": 600, "default_power_limit_w": 700}, None),  # the site's policy
    ],
)
def test_what_is_plainly_abnormal_is_a_finding_though_every_peer_has_it(readings, cause):
    devices = audit(fleet([36] * 2, accelerator=UNRATED, case_name=SUSTAINED, **readings)).devices
    assert [[f.cause for f in device.findings] for device in devices] == [[cause] * bool(cause)] * 2


@pytest.mark.parametrize(("values", "verdict"), [([400], "untested"), ([790], "pass"), ([400, 790], "pass")])
def test_work_that_another_process_disturbed_fails_no_device(values, verdict):
    rows = [row(0, value, attempt=n + 1, other_processes=int(n == 0)) for n, value in enumerate(values)]
    result = audit([*rows, *fleet(healthy(4))[1:]])
    assert (result.devices[0].verdict, result.hosts_to_drain(strict=True)) == (verdict, [])


def test_a_retest_that_could_not_run_leaves_the_first_attempt_standing():
    assert flagged([row(0, 400), row(0, None, status="unavailable", attempt=2)]) == {"GPU-0": "fail"}


def test_a_check_needs_no_rate():
    assert flagged([row(0, None, family="mine", unit=None)]) == {}


def test_a_stuck_clock_is_found_though_the_hottest_case_is_at_its_power_limit():
    stuck = {"accelerator": UNRATED, "sm_clock_mhz": 700, "max_sm_clock_mhz": 1980, "power_limit_w": 700}
    rows = [
        row(0, 36, temperature_c=40, **stuck),
        row(0, 36, case_name=SUSTAINED, temperature_c=60, power_w=699, **stuck),
    ]
    assert [finding.cause for finding in audit(rows).devices[0].findings] == ["clocks"]


def test_a_burn_in_that_went_wrong_is_named_as_one_case():
    (finding,) = audit(burn_in(0, [None] * 3, status="wrong")).devices[0].findings
    assert (finding.case_name, finding.cases) == ("burn-in", 1)


def test_a_later_burn_in_makes_up_for_intervals_that_did_not_run():
    cut = [*burn_in(0, [660], run=1), row(0, None, run=1, family="integrity", case_name="t1", status="unavailable")]
    incidents = review(burn_in(0, [660] * 3), cut).memory.fleet().incidents()
    assert [(each.cause, each.ended_by) for each in incidents] == [("unavailable", "reading")]


def test_new_memory_errors_are_summed_over_a_devices_rows_and_name_the_case_that_met_them():
    counts = {"a": 0, "b": 2**31, "c": None}
    rows = [
        row(0, 790, case_name=name, attempt=n, ecc_corrected_new=new) for name, new in counts.items() for n in (1, 2)
    ]
    (finding,) = audit(rows).devices[0].findings
    assert finding.case_name == "b" and "(4294967296)" in finding.message


@pytest.mark.parametrize(("short_by", "shortfall"), [(0.1 + 0.2, 0.1 + 0.2), (float("inf"), None)])
def test_what_a_check_states_reaches_its_finding(short_by, shortfall):
    stated = {"status": "wrong", "action": "inspect", "part": 'fan "1" \\ é', "cause": "null", "short_by": short_by}
    (finding,) = audit([row(0, 790), row(0, None, case_name="fans", **stated)]).devices[0].findings
    assert (finding.part, finding.cause, finding.shortfall) == ('fan "1" \\ é', "null", shortfall)
