"""NVLinks and the fabric, through the fake NVML. The health masks are laid out as in nvml.h."""

import pytest

from tests.checks.trees import GPU

GB200 = {"name": "NVIDIA GB200", "capability": [10, 0], "health_mask": 0x1AA, "health_summary": 1}
A100 = {"name": "NVIDIA A100-SXM4-80GB", "fabric": [0, 0]}
V100 = {"name": "Tesla V100-SXM2-16GB", "fabric": None}
SLICE = {"uuid": "MIG-1", "name": "NVIDIA A100-SXM4-80GB MIG 3g.40gb", "sms": 42, "mib": 40192}
LINKS_DOWN = [("fail", "GPU 2", "reset-gpu", "nvlink-down")]


def up(count, of=18):
    return {"nvlinks": [1] * count + [0] * (of - count)}


@pytest.mark.parametrize(
    ("mask", "summary", "fault"),
    [
        (0x1AA, 1, None),
        (0, 0, None),
        (0x19A, 2, ("fail", "inspect", "fabric-unhealthy")),
        (0x19A, None, ("fail", "inspect", "fabric-unhealthy")),
        (0x1A9, 3, ("fail", "inspect", "fabric-unhealthy")),
        (0x1AA, 2, ("fail", "inspect", "fabric-unhealthy")),
        (0x4AA, 2, ("fail", "fix-config", "fabric")),
        (0x1A6, 1, ("warn", "retest", "fabric-recovering")),
    ],
)
def test_a_registered_gpus_fabric_is_judged_by_its_health(host, mask, summary, fault):
    found = host({"health_mask": mask, "health_summary": summary}, GB200)
    assert found == ([(fault[0], "GPU 2", *fault[1:])] if fault else [])


@pytest.mark.parametrize(
    ("of_all", "later"),
    [({"fabric": [2, 0]}, "fabric"), ({"fabric": [1, 0]} | up(0), "nvlink-down"), (A100 | up(0, 12), "nvlink-down")],
)
def test_a_fabric_that_is_starting_only_warns_in_the_first_minutes(host, tree, of_all, later):
    tree.write("proc/uptime", "45.20 4000.00")
    assert {(verdict, cause) for verdict, *_, cause in host({}, of_all)} == {("warn", "fabric-starting")}
    tree.write("proc/uptime", "3600.00 9000.00")
    assert ("fail", later) in {(verdict, cause) for verdict, *_, cause in host({}, of_all)}


def test_a_link_that_is_down_in_a_fabric_that_has_started_fails_at_once(host, tree):
    tree.write("proc/uptime", "45.20 4000.00")
    assert host(up(17)) == LINKS_DOWN


@pytest.mark.parametrize("field", [161, 206, 207, 208, 209, 210, 211, 219, 221])
def test_a_links_errors_fail_when_they_grow(host, field):
    assert host({"fields": {f"{field}/5": 900}}, GB200) == []
    assert host({"rising": [f"{field}/5"]}, GB200) == [("fail", "GPU 2", "inspect", "nvlink-errors")]


def test_a_links_failed_recovery_fails(host):
    assert host({"fields": {"214/5": 1}}, GB200) == [("fail", "GPU 2", "reset-gpu", "nvlink-recovery-failed")]


def test_mig_turns_off_a_cards_links_and_those_that_lead_to_it(host):
    assert host({"slices": []} | up(0, 12), A100 | up(12, 12), count=8) == []
    split = {3: {"slices": [SLICE]} | up(0, 12)}
    assert host({}, A100 | up(8, 12), others=split) == []
    assert host(up(7, 12), A100 | up(8, 12), others=split) == LINKS_DOWN
    assert host(up(11, 12), A100 | up(12, 12), count=8, others=split) == LINKS_DOWN


@pytest.mark.parametrize("name", ["NVIDIA H20", "NVIDIA GH200 120GB", "NVIDIA H100 NVL", "NVIDIA X900"])
def test_a_gpu_needs_as_many_links_as_the_best_of_its_like(host, name):
    assert host({}, {"name": name, "fabric": [0, 0]}) == []
    assert host(up(12), {"name": name, "fabric": [0, 0]}) == LINKS_DOWN


def test_a_card_in_a_slot_may_have_no_bridge_but_a_module_may_not(host):
    assert host(up(0, 4), {"name": "NVIDIA RTX A6000", "fabric": None} | up(4, 4), count=3) == []
    assert host(up(0), {"name": "NVIDIA GH200 120GB", "fabric": None} | up(12)) == LINKS_DOWN


def test_v100s_may_be_part_of_a_board(host):
    assert host(up(5, 6), V100 | up(4, 6), others={3: up(5, 6)}) == []  # half of a DGX-1's mesh
    assert host({}, V100 | up(2, 6), count=2) == []
    assert host(up(5, 6), V100 | up(6, 6)) == LINKS_DOWN
    assert len(host({}, V100 | up(5, 6), count=8)) == 8


def test_a_superchips_pcie_link_is_not_judged(host, tree):
    host({}, GB200, count=1)
    for path in (tree.root / "sys/bus/pci/devices").iterdir():
        tree.function([path.name], GPU, link=(2.5, 1))
    assert tree.faults(pcie_width=16, pcie_generation=5) == []


def test_a_gpu_that_lists_no_links_beside_others_that_do_has_lost_them(host):
    assert host({"nvlinks": []}, up(18)) == LINKS_DOWN


@pytest.mark.parametrize("slices", [[], [SLICE]])
def test_a_card_in_mig_mode_must_have_joined_its_fabric_too(host, tree, slices):
    def causes(state):
        return [(verdict, cause) for verdict, *_, cause in host({"slices": slices} | state, GB200)]

    assert causes({}) == causes(up(0)) == []
    assert causes({"fabric": [2, 0]}) == causes({"fabric": [3, 999]} | up(0)) == [("fail", "fabric")]
    assert causes({"health_mask": 0x19A}) == [("fail", "fabric-unhealthy")]
    assert causes({"health_mask": 0x5A9} | up(0)) == []  # too few links, since MIG has turned them off
    tree.write("proc/uptime", "45.20 4000.00")
    assert causes({"fabric": [2, 0]}) == [("warn", "fabric-starting")]


def test_a_fabric_is_judged_where_no_gpu_lists_a_link(host):
    assert host({"fabric": [2, 0]}, {"nvlinks": []}) == [("fail", "GPU 2", "fix-config", "fabric")]
