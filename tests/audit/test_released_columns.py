"""The frames of release 0.1.0 keep their columns. The lists were read off that release: never edit them to fit."""

import pytest

import orchestrator
from orchestrator.results.dataset import Dataset
from orchestrator.review import audit_run, review_run
from tests.audit.fleets import fleet, row, runs_of, store

ROWS = (
    "host accelerator run_id measured_at device_id family case_name status value unit message attempt family_version "
    "device_index device_kind max_pcie_generation max_pcie_width driver_version firmware_version software dtype "
    "implementation timing m n k peak_tflops peak_gb_per_s peak_is_estimate share_of_peak speedup baseline_case "
    "elapsed_s peer_host noise sm_clock_mhz max_sm_clock_mhz memory_clock_mhz power_w power_limit_w "
    "default_power_limit_w temperature_c throttle_reasons pcie_generation pcie_width ecc_corrected_new "
    "ecc_uncorrected ecc_uncorrected_new remapped_rows_new remap_pending remap_failed other_processes "
)
OF_A_RATE = (
    "table_peak yardstick nature peak on_cpu is_network is_shared peer_model work measurement above_peak usual suspect "
)
OF_A_MEASUREMENT = (
    "worst attempts error peers peer_rate peer_spread model_rate floor_rate past_runs past_rate past_row proven_rate "
    "past_spread peer_grade past_grade model_grade floor_grade grade shortfall passing refuted "
)
HISTORY = (
    "run_id measured_at accelerator device_index status value attempt elapsed_s host device_id family case_name "
    "family_version temperature_c power_w power_limit_w sm_clock_mhz pcie_generation pcie_width driver_version "
    "software "
)


@pytest.mark.parametrize("rows", [fleet([790, 780]), [row(0, None, status="wrong")]], ids=["rates", "no rate"])
def test_every_released_column_is_returned(tmp_path, rows):
    store(tmp_path, rows)
    review, (audit, stored) = review_run(Dataset(tmp_path), None), audit_run(Dataset(tmp_path), "r99")
    evidence, measured = review.evidence, ROWS + OF_A_RATE + OF_A_MEASUREMENT
    for frame, names in (
        *((each, ROWS) for each in (evidence.rows, stored)),
        *((each.measurements, measured) for each in (review.audit, audit, orchestrator.audit_run(tmp_path))),
        (evidence.graded, measured),
        (evidence.rated, ROWS + OF_A_RATE),
        (evidence.history, HISTORY),
        (evidence.past_levels, "place run value row"),
    ):
        assert set(names.split()) <= set(frame.columns) and frame.select_dtypes("category").columns.empty


def test_released_columns_keep_their_meaning(tmp_path):
    retest = row(1, 700, attempt=2, message="again")
    store(tmp_path, [*runs_of([770, 795, 785], device=1), *fleet([790, 600, 780], message="first"), retest])
    evidence = review_run(Dataset(tmp_path), None).evidence
    graded, levels = evidence.graded, evidence.past_levels
    assert list(graded.message) == ["first", "again", "first"]
    assert list(graded.proven_rate.fillna(0)) == [0, 785, 0]  # the rate that two earlier runs reached
    assert list(graded.past_spread.notna()) == [False, True, False]
    assert list(graded.peer_spread) == pytest.approx([1.4826 * 10 / 785] * 3, rel=0.01)
    assert graded.loc[0, ["usual", "yardstick", "nature"]].tolist() == [780, "gemm", "device"]
    assert graded.table_peak[0] == pytest.approx(989, abs=1)  # the H100's data sheet
    assert levels[["place", "value"]].to_numpy().tolist() == [[1, 770], [1, 795], [1, 785]]
    assert list(evidence.history.value[levels.row]) == [770, 795, 785]
