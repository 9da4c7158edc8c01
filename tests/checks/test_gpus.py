"""What NVML and amdsmi say, through their fakes."""

import json
import sys
import time

import pytest

from orchestrator.checks.judging import judge_host
from orchestrator.hardware import nvidia_health
from tests.checks.trees import HEALTHY
from tests.fakes import amdsmi

MIG = {"slices": [{"uuid": "MIG-1", "name": "NVIDIA H100 80GB HBM3 MIG 3g.40gb", "sms": 60, "mib": 40192}]}


@pytest.mark.parametrize(
    ("change", "verdict", "action", "cause"),
    [
        ({"fields": {"230": 4}}, "fail", "reset-gpu", "recovery-action"),
        ({"fields": {"230": 2}}, "fail", "reboot", "recovery-action"),
        ({"fields": {"230": 3}}, "warn", "none", "drain-p2p"),
        ({"fields": {"230": 5}}, "warn", "fix-config", "imex-domain"),
        ({"unrepairable": 1}, "fail", "replace", "remap-failed"),
        ({"repair": [1, 0]}, "fail", "reset-gpu", "repair-pending"),
        ({"repair": [0, 1]}, "fail", "reset-gpu", "repair-pending"),
        ({"reasons": 0x20, "temperature": 88}, "warn", "inspect", "thermal"),
        ({"reasons": 0x8 | 0x40}, "warn", "inspect", "thermal"),
        ({"reasons": 0x8 | 0x80}, "warn", "inspect", "hardware-slowdown"),
        ({"limit_w": 300}, "warn", "fix-config", "power-limit"),
        ({"limit_w": 600, "default_limit_w": None}, "warn", "fix-config", "power-limit"),
        ({"error": ["GPU requires reset", 16]}, "fail", "reset-gpu", "recovery-action"),
        ({"error": ["GPU is lost", 15]}, "fail", "reboot", "gpu-lost"),
        ({"lost": True}, "fail", "reboot", "off-bus"),
        ({"remaps": [0, 1, 1, 0]}, "fail", "reset-gpu", "remap-pending"),
        ({"remaps": [0, 8, 1, 1]}, "fail", "replace", "remap-failed"),
        ({"remaps": [0, 512, 0, 0]}, "warn", "inspect", "remapped-rows"),
        ({"remaps": None, "fields": {"29": 50, "30": 13, "31": 0}}, "fail", "replace", "retired-pages"),
        ({"remaps": None, "fields": {"29": 1, "30": 0, "31": 1}}, "fail", "reset-gpu", "remap-pending"),
        ({"sram_exceeded": 1}, "fail", "replace", "sram-threshold"),
        ({"ecc": [[0, 1], [0, 1]], "remaps": [0, 1, 1, 0]}, "fail", "reset-gpu", "ecc-uncorrected"),
        ({"ecc": [[0, 0], [60_000_000, 0]]}, "warn", "inspect", "ecc-corrected"),
        ({"fields": {"82": 97}}, "warn", "inspect", "memory-hot"),
        ({"rising": ["94"]}, "warn", "inspect", "pcie-errors"),
        ({"rising": ["163/4"]}, "fail", "inspect", "nvlink-errors"),
        ({"rising": ["215/0"]}, "warn", "inspect", "nvlink-errors"),
        ({"nvlinks": [1] * 17 + [0]}, "fail", "reset-gpu", "nvlink-down"),
        ({"nvlinks": [0] * 18}, "fail", "reset-gpu", "nvlink-down"),
        ({"fabric": [2, 0]}, "fail", "fix-config", "fabric"),
        ({"fabric": [3, 999]}, "fail", "fix-config", "fabric"),
        ({"vbios": "96.00.74.00.01"}, "warn", "fix-config", "odd-firmware"),
        ({"gib": 68}, "warn", "inspect", "odd-memory"),
    ],
)
def test_a_gpus_fault_has_its_verdict_part_and_action(host, change, verdict, action, cause):
    assert host(change) == [(verdict, "GPU 2", action, cause)]


@pytest.mark.parametrize(
    ("of_all", "count"),
    [
        ({}, 4),
        (dict.fromkeys(HEALTHY) | {"fields": {}, "nvlinks": []}, 4),
        ({"name": "NVIDIA H100 PCIe", "nvlinks": [0] * 18, "fabric": [0, 0]}, 4),
        ({"name": "NVIDIA H800", "nvlinks": [1] * 8 + [0] * 10}, 4),
        ({"nvlinks": [0] * 18, "fabric": [1, 0]}, 1),
        ({"reasons": 0x4, "temperature": 80, "repair": [0, 0], "unrepairable": 0}, 4),
        ({"limit_w": 500}, 4),
    ],
    ids=["old errors", "nothing supported", "unbridged", "fewer links", "one of a board", "under load", "a mild cap"],
)
def test_healthy_gpus_pass(host, of_all, count):
    assert host({}, of_all, count) == []


def test_a_deep_cap_on_all_cards_warns_unless_it_is_declared(host):
    assert {cause for *_, cause in host({}, {"limit_w": 300})} == {"power-limit"}
    assert host({}, {"limit_w": 300}, power_limit_w=300) == []


def test_remapped_rows_that_mig_hides_are_said_to_be_unread(host, tree):
    assert host(MIG | {"remaps": None}) == []
    (outcome,) = next(result.outcomes for result in judge_host(tree.read()) if result.case_name == "remapped-rows")
    assert outcome.status == "skipped" and outcome.message.endswith("GPU 2")


def test_the_installed_binding_has_what_we_ask_of_it():
    """A name that it lacks reads as a query that the card does not support."""
    import pynvml

    fabric = [name for query, structure in nvidia_health._FABRIC_QUERIES for name in (f"nvmlDevice{query}", structure)]
    others = [
        "GetRepairStatus",
        "GetUnrepairableMemoryFlag_v1",
        "GetPowerManagementDefaultLimit",
        *nvidia_health.CLOCK_REASONS,
        *nvidia_health.TEMPERATURE,
    ]
    assert [name for name in (*fabric, *(f"nvmlDevice{query}" for query in others)) if not hasattr(pynvml, name)] == []
    names = {getattr(pynvml, name): name for name in dir(pynvml) if name.startswith("NVML_FI_DEV_NVLINK_")}
    assert all("ERROR" in names[field] or "RECOVERY" in names[field] for field in nvidia_health._LINK_FIELDS)


def test_a_driver_that_is_slow_to_wake_its_gpus_has_not_hung(host):
    assert host({}, {"awake_at": time.time() + 3}, limit_s=2) == []


def test_draining_traffic_between_gpus_is_no_reset(host, tree):
    def changed(old, new):
        return f"NVRM: Xid (PCI:0000:2b:00): 154, GPU recovery action changed from 0x{old} (x) to 0x{new} (None)"

    tree.log("NVRM: Xid (PCI:0000:2b:00): 74, text", changed(0, 3))
    assert host({}) == [("fail", "GPU 2", "reset-gpu", "xid-74")]
    tree.log(changed(0, 3))
    assert host({}) == []
    assert [verdict for verdict, *_ in host({"fields": {"230": 3}})] == ["warn"] * 2


def test_a_line_that_names_no_gpu_only_warns_while_the_driver_asks_for_nothing(host, tree):
    tree.log("NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062)")
    assert host({}) == [("warn", "a GPU", "retest", "gpu-needs-reset")]
    assert host({}, {"fields": {}}) == [("fail", "a GPU", "reset-gpu", "gpu-needs-reset")]


def test_a_card_for_the_display_need_not_start(host, tree):
    tree.function(["0000:aa:00.0"], (0x1002, 0x030000))
    tree.log("amdgpu: probe of 0000:aa:00.0 failed with error -22")
    assert host({}) == []


def test_an_amd_gpu_that_is_hot_or_deeply_capped_warns(tree, monkeypatch):
    cards = [{"hot": True}, {"cap_w": 300}, {}]
    cards = [card | {"uuid": f"amd-{n}", "hip_id": n, "address": f"0000:{n}c:00.0"} for n, card in enumerate(cards)]
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.setenv("FAKE_AMD_GPUS", json.dumps(cards))
    tree.as_this_machine().log()
    assert tree.faults() == [("warn", "GPU 0", "inspect", "thermal"), ("warn", "GPU 1", "fix-config", "power-limit")]


def test_a_gpu_that_hangs_is_named_and_the_others_are_read(host):
    assert host({"hangs": True}, limit_s=2) == [("fail", "GPU 2", "reboot", "gpu-lost")]


def test_a_lost_gpu_gets_the_xid_of_its_address_as_its_one_cause(host, tree):
    tree.write("dev/kmsg", "4,1,5,-;NVRM: Xid (PCI:0000:2b:00): 79, GPU has fallen off the bus.")
    assert set(host({"lost": True})) == {("fail", "GPU 2", "reboot", "xid-79")}


def test_a_logged_error_counts_until_the_card_shows_that_it_was_reset(host, tree):
    tree.write("dev/kmsg", "4,1,5,-;NVRM: Xid (PCI:0000:2b:00): 48, an uncorrectable double bit error")
    assert set(host({"ecc": [[0, 1], [0, 1]]})) == {("fail", "GPU 2", "reset-gpu", "xid-48")}
    assert host({"ecc": [[0, 0], [0, 1]]}) == []


def test_a_reset_does_not_excuse_an_incident_that_began_later(host, tree):
    lines = [f"4,1,{s}000000,-;NVRM: Xid (PCI:0000:2b:00): {xid}, text" for s, xid in ((5, 48), (6, 95), (900, 74))]
    tree.write("dev/kmsg", "\n".join(lines))
    assert host({}) == [("fail", "GPU 2", "reset-gpu", "xid-74")]


def test_a_failed_start_counts_only_while_the_card_does_not_answer(host, tree):
    tree.write("dev/kmsg", "4,1,5,-;NVRM: GPU 0000:2b:00.0: RmInitAdapter failed! (0x25:0x51:1589)")
    assert host({}) == []
    assert set(host({"lost": True})) == {("fail", "GPU 2", "reboot", "gpu-init-failed")}


def test_gpus_are_held_against_what_was_bought(host):
    bought = {"accelerator": "H100-SXM", "devices": 4, "memory_gib": 79, "driver": "580.*", "firmware": "96.00.*"}
    bought |= {"power_limit_w": 700, "pcie_generation": 5, "pcie_width": 16}
    assert host({"vbios": "96.00.74.00.01"}, **bought) == []
    assert sorted(host({"gib": 68, "limit_w": 500}, **bought | {"devices": 8})) == [
        ("fail", "GPU 2", "fix-config", "power-limit"),
        ("fail", "GPU 2", "inspect", "memory-size"),
        ("fail", "host", "inspect", "missing"),
    ]
    assert {cause for *_, cause in host({}, accelerator="H200*", driver="570.*")} == {"model", "driver"}


@pytest.mark.parametrize(
    ("links", "faults"), [("XUUUUUUU", []), ("XUUDUUUU", [("fail", "GPU 0", "reset-gpu", "xgmi-down")])]
)
def test_an_xgmi_link_that_is_down_fails_and_one_that_is_disabled_does_not(tree, monkeypatch, links, faults):
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.setenv("FAKE_AMD_GPUS", json.dumps([{"uuid": "amd-0", "hip_id": 0, "xgmi": list(links)}]))
    tree.write("dev/kmsg", "")
    assert tree.as_this_machine().faults() == faults
