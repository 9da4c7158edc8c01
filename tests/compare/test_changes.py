import io
import re
import tempfile

import pytest

from orchestrator import compare_runs
from orchestrator.report.changes import print_comparison
from orchestrator.report.text import new_console
from tests.judge.fleets import BURST, fleet, healthy, row, store


def compared(a, b, prices=()):
    with tempfile.TemporaryDirectory() as folder:
        store(folder, [*(r | {"run_id": "a"} for r in a), *(r | {"run_id": "b"} for r in b)])
        return compare_runs("a", "b", folder, dict(prices))


def test_the_same_devices_show_a_change_smaller_than_their_spread():
    rates = healthy(16, spread=0.03)
    result = compared(fleet(rates, driver_version="570"), fleet([0.98 * r for r in rates], driver_version="580"))
    (case,) = result.cases
    assert (case["by"], case["result"], case["change"]) == ("device", "slower", pytest.approx(-0.02))
    assert result.software == [{"name": "driver", "a": ["570"], "b": ["580"]}]


def test_one_changed_device_is_named_though_the_fleet_is_the_same():
    result = compared(fleet([790] * 16), fleet([700] + [790] * 15))
    assert result.cases[0]["result"] == "same"
    assert [d["device_id"] for d in result.devices if d["result"] != "same"] == ["GPU-0"]


@pytest.mark.parametrize(
    ("devices", "gain", "result"), [(32, 1.05, "faster"), (32, 1, "same"), (1, 1.03, "cannot tell")]
)
def test_other_devices_are_compared_by_model(devices, gain, result):
    other_site = [row(100 + n, gain * rate) for n, rate in enumerate(healthy(devices, seed=1))]
    (case,) = compared(fleet(healthy(devices)), other_site).cases
    assert (case["by"], case["result"]) == ("model", result)


def test_noise_hides_a_difference():
    assert compared([row(0, 790, noise=0.1)], [row(0, 740, noise=0.1)]).cases[0]["result"] == "cannot tell"


def test_what_cannot_be_compared_is_listed():
    result = compared([row(0, 790), row(1, 790)], [row(0, 700, family_version=2), row(1, None, status="wrong")])
    assert result.cases == [] and result.failing == {"a": [], "b": ["gpu-0 GPU-1"]}
    assert result.unmatched["b"] == [f"H100-SXM gemm {BURST} (family version 2)"]


def test_two_models_stand_side_by_side_with_their_work_per_watt_and_per_dollar():
    sustained = {"case_name": BURST.replace("burst", "sustained"), "timing": "sustained", "default_power_limit_w": 700}
    burst = {"timing": "burst", "power_w": 171}
    a = fleet([790] * 4, **burst) + fleet([560] * 4, power_w=500, power_limit_w=500, **sustained)
    b = fleet([800] * 4, **burst) + fleet([700] * 4, power_w=700, power_limit_w=700, **sustained)
    b = [r | {"accelerator": "H200-SXM", "device_id": f"other-{r['device_id']}"} for r in b]
    prices = [("h100*", 9), ("NVIDIA H100 80GB HBM3", 2), ("H200*", 3.5)]
    result = compared(a, b, prices)
    long, short = sorted(result.cases, key=lambda case: case["a"])
    assert (long["accelerator"], long["accelerator_b"], long["result"]) == ("H100-SXM", "H200-SXM", "faster")
    assert [long[f"per_{cost}_{side}"] for cost in ("watt", "dollar") for side in "ab"] == pytest.approx(
        [1.12, 1, 1_008_000, 720_000]
    )
    assert (short["per_watt_a"], result.unmatched, result.unpriced) == (None, {"a": [], "b": []}, [])
    assert result.power_caps == [
        {"side": "a", "accelerator": "H100-SXM", "limit_w": 500, "default_w": 700, "devices": 4}
    ]
    assert compared(a, b, prices[:2]).unpriced == ["H200-SXM"]


def test_a_family_with_no_sustained_case_has_its_work_per_dollar_too():
    sustained = {"case_name": BURST.replace("burst", "sustained"), "timing": "sustained", "power_w": 700}
    rows = fleet([700] * 4, **sustained) + fleet([3000] * 4, family="memory", case_name="copy", unit="GB/s")
    prices, out = [("H100-SXM", 2)], io.StringIO()
    print_comparison(new_console(out), compared(rows, rows, prices), {})
    assert re.search(r"memory copy +GB per \$ +5,400,000", out.getvalue())


def test_decoding_has_its_tokens_per_watt_and_per_dollar_beside_prefill():
    case = {"family": "inference", "unit": "tokens/s", "timing": "sustained", "power_w": 500}
    rows = fleet([40_000] * 4, case_name="prefill", **case) + fleet([200] * 4, case_name="decode", **case)
    print_comparison(new_console(out := io.StringIO()), compared(rows, rows, [("H100-SXM", 2)]), {})
    for line in (r"prefill +tokens/s per W +80 ", r"decode +tokens/s per W +0\.4", r"decode +tokens per \$ +360,000"):
        assert re.search(line, out.getvalue())
