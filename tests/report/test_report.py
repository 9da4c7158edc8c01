import io

import pytest

from orchestrator.errors import UsageError
from orchestrator.report import charts, plots, tables
from orchestrator.report.page import write_report
from orchestrator.report.rates import rates_of
from orchestrator.report.run import print_summary
from orchestrator.report.text import new_console
from orchestrator.state.overview import Overview
from orchestrator.store.dataset import Dataset
from tests.judge.fleets import fleet, healthy, rail, review, row, runs_of, store
from tests.store import stored


def summary_of(result):
    printed = io.StringIO()
    print_summary(new_console(printed), result.audit, result.judged)
    return printed.getvalue()


def map_of(result):
    return rates_of(result.judged, (), result.audit).distances


def test_a_run_without_a_rate_has_a_page_but_no_sweep(tmp_path):
    store(tmp_path, [row(0, None, status="unavailable", message="busy")])
    result = stored.review(Dataset(tmp_path))
    write_report(tmp_path / "_r.html", Overview(result, result.audit))
    assert "busy" in (tmp_path / "_r.html").read_text()
    with pytest.raises(UsageError, match="no sweep"):
        plots.write_sweep(tmp_path / "x.png", result.judged)


def test_the_sweep_has_the_peak_as_a_line_and_its_best_point_marked():
    rows = [row(0, rate, case_name=f"bf16-{n}x{n}x{n}-burst") for n, rate in ((1024, 358), (4096, 800), (8192, 790))]
    (ax,) = plots.figure_of(charts.sweeps(review(rows).judged.measurements())).axes
    lines = {line.get_label(): line.get_xydata().tolist() for line in ax.lines}
    assert lines["best"] == [pytest.approx([4096, 800])] and lines["peak: 989.4"][0][1] == 989.4


def test_a_familys_headline_is_its_burn_in_and_never_a_larger_number_in_another_unit():
    rows = [row(0, 750, family="integrity", case_name="exact")]
    rows.append(row(0, 900, family="integrity", case_name="pattern", unit="GB/s"))
    assert [work.case_name for work in review(rows).judged.headlines] == ["exact"]
    rows += [row(0, 660, family="integrity", case_name=f"burn-in-{n}", elapsed_s=n) for n in (10, 20)]
    assert [work.case_name for work in review(rows).judged.headlines] == ["burn-in"]


def test_a_speed_up_is_over_the_baselines_retest():
    rows = [row(0, rate, family="kernels", case_name="library", attempt=n) for n, rate in ((1, 400), (2, 800))]
    rows.append(row(0, 720, family="kernels", case_name="own", baseline_case="library", speedup=1.8))
    (bars,) = tables.kernel_ladder(review(rows).judged.measurements()).values()
    assert [bar.remark for bar in bars] == ["0.90× the baseline", ""]


def test_the_summary_of_thousands_of_devices_fits_a_screen_or_two():
    rates = [rate * (0.5 + n / 20_000 if n % 10 == 0 else 1) for n, rate in enumerate(healthy(4096))]
    printed = summary_of(review(fleet(rates)))
    lines = printed.splitlines()
    assert len(lines) < 60 and "410 fail, 3,686 pass" in lines[-1] and "more devices, on gpu-" in printed


def test_a_hosts_story_is_printed_once():
    before = healthy(32)
    now = [rate * (0.96 if n < 8 else 1) for n, rate in enumerate(before)]
    places = [{"device_kind": "cuda", "device_index": n % 8} for n in range(32)]
    result = review(
        [r | place for r, place in zip(fleet(now), places, strict=True)], fleet(before, run=1) + fleet(before, run=2)
    )
    printed = summary_of(result)
    assert printed.count("WARN") == printed.count("GPUs 0-7: slow") == 1


def test_an_own_family_is_drawn_as_it_declares():
    own = {"family": "softmax", "unit": "GB/s", "bound_by": "device", "chart": "sweep", "n": 64, "k": 1}
    result = review([row(0, size / 10, case_name=f"rows-{size}", m=size, **own) for size in (512, 4096)])
    (sweep,) = charts.sweeps(result.judged.measurements())
    (others,) = (line for line in sweep["lines"] if line["label"] == "other shapes")
    assert [rate for _, rate in others["points"]] == [51.2, 409.6]


def test_a_bad_partner_does_not_colour_a_healthy_hosts_square():
    result = review(rail(0, 1, 30) + rail(0, 2, 30) + rail(1, 2, 47) + rail(3, 4, 47) + rail(5, 6, 47))
    distances = map_of(result)
    assert [distances[f"gpu-{n}", f"GPU-{n}"][0] for n in range(3)] == [pytest.approx(30 / 47 - 1, abs=0.001), 0, 0]


def test_the_map_sets_a_card_against_its_peers_though_all_are_far_below_their_model():
    result = review(fleet([410, *[500] * 15]))
    assert {device.verdict for device in result.audit.devices} == {"fail"}
    assert [map_of(result)["gpu-0", card][0] for card in ("GPU-0", "GPU-1")] == [-0.18, 0]
    assert map_of(review(fleet([500])))["gpu-0", "GPU-0"][0][1] == "model"


@pytest.mark.parametrize(
    ("shares", "words"),
    [
        ([0.988**day for day in range(10)], "declining: by 1.2% a day for 9 days"),
        ([1] * 5 + [0.98**day for day in range(1, 6)], "declining: by 2.0% a day for 5 days"),
        ([1] * 6 + [0.9, 0.899, 0.898, 0.897], None),
        ([1, 0.999, 0.998, 0.997, 0.996, 0.82], None),
    ],
)
def test_a_finding_says_that_a_rate_is_declining_only_if_it_falls_run_after_run(shares, words):
    *history, last = runs_of([790 * share for share in shares])
    history += [each for run in range(len(history)) for each in fleet([790] * 8, run=run)[1:]]
    rows = [last, *fleet([790] * 8, run=len(shares) - 1)[1:]]
    (finding,) = review(rows, history, judge_history=False).audit.devices[0].findings
    assert words in finding.message if words else "declining" not in finding.message


def test_an_audit_without_links_waits_for_neither_pandas_nor_arrow(cli):
    stored.record(Dataset(cli.results), fleet([400, 790, 790]))
    cli.is_fresh, cli.env["PYTHONPROFILEIMPORTTIME"] = True, "1"
    imported = {line.rpartition("|")[2].strip() for line in cli("audit", status=1).stderr.splitlines()}
    assert "duckdb" in imported and not imported & {"pandas", "pyarrow"}


def test_silent_hosts_are_one_entry_and_their_dates_do_not_run_backwards(cli):
    store(cli.results, fleet([790] * 12, per_host=1, run=0))
    cli("report", "--output", "fleet.html")
    cli("report", "--device", "GPU-0", "--output", "device.html")
    page, device = ((cli.folder / name).read_text() for name in ("fleet.html", "device.html"))
    assert page.count("<article") == 1 and "gpu-[0-11]" in page
    assert "silent" in device and "Since" not in device


def test_a_lone_card_s_steady_decline_is_not_taken_for_noise():
    *before, last = runs_of([790 * 0.988**day for day in range(10)])
    (finding,) = review([last], before, judge_history=False).audit.devices[0].findings
    assert "declining: by 1.2% a day for 9 days" in finding.message
