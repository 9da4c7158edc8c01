import pytest

from orchestrator.errors import UsageError
from orchestrator.plan.build import build_plan
from orchestrator.plan.expect import expected_of
from orchestrator.plan.model import Plan


def planned(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    return build_plan(preset="quick", config=tmp_path / "config.yaml")


def test_a_later_entry_overrides_an_earlier_one_key_by_key_and_is_stored_with_the_plan(tmp_path):
    text = """
expect:
  - {hosts: "gpu*", devices: 8, driver: 580.10, at_least: {"gemm/bf16-*": 650}}
  - {hosts: gpu7, devices: 4, ports: 0}
"""
    entries = Plan.model_validate(planned(tmp_path, text).model_dump(mode="json")).expect
    entry = expected_of("gpu7", entries)
    assert (entry["devices"], entry["ports"], entry["driver"]) == (4, 0, "580.10")
    assert entry["at_least"] == {"gemm/bf16-*": 650}
    assert expected_of("gpu1", entries)["devices"] == 8
    assert expected_of("login", entries) is None


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("{hosts: a, device: 8}", "did you mean 'devices'"),
        ("{hosts: a, devices: many}", "expect.devices"),
        ("{hosts: a, at_least: {gemm: 5}}", "FAMILY/CASE"),
        ("{devices: 8}", "expect.hosts"),
    ],
)
def test_a_bad_entry_is_refused_by_name(tmp_path, entry, said):
    with pytest.raises(UsageError, match=said):
        planned(tmp_path, f"expect: [{entry}]")
