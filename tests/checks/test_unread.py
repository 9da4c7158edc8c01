"""A host that could not be examined in full is neither passed nor drained for that."""

import json
import sys
from dataclasses import replace

import pytest

from orchestrator.checks.judging import judge_host
from tests.checks.trees import AMD_GPU, GPU, with_gpus

CARDS = [{"uuid": f"GPU-{n}", "address": f"0000:{n}b:00.0"} for n in range(4)]
POD = {"NVIDIA_VISIBLE_DEVICES": "all", "KUBERNETES_SERVICE_HOST": "k"}


@pytest.fixture
def check(cli, tree):
    """Gives the one line, on a host with four GPUs on its bus."""
    tree.as_this_machine().log()
    for card in CARDS:
        tree.function([card["address"]], GPU)
    return lambda *more, status=0: (
        cli("check", "--root", tree.root, "--exit-codes", "slurm", *more, status=status).stdout
    )


def test_gpus_that_we_have_no_library_for_are_untested_if_their_driver_has_them(cli, check, tree):
    with_gpus(cli, [{"init_error": ["NVML Shared Library Not Found", 12]}])
    assert check(status=1).startswith("FAIL")
    for card in CARDS:
        tree.bind(card["address"], "nvidia")
    assert check().startswith("UNTESTED") and "Library Not Found" in check()
    tree.log("NVRM: Xid (PCI:0000:2b:00): 79, GPU has fallen off the bus.")
    assert check(status=1).startswith("FAIL GPU 2: it fell off the bus")


def test_amd_gpus_without_rocm_are_still_judged_by_their_counters(tree, monkeypatch):
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    tree.as_this_machine().log()
    tree.function(["0000:0c:00.0"], AMD_GPU, **{"ras/aca_umc": "ue: 0\nce: 0\nde: 0"})
    tree.bind("0000:0c:00.0", "amdgpu")
    assert [r.outcomes[0].status for r in judge_host(tree.read()) if r.case_name == "gpu"] == ["skipped"]
    tree.write("sys/bus/pci/devices/0000:0c:00.0/ras/aca_umc", "ue: 3\nce: 0\nde: 0")
    assert tree.faults() == [("fail", "0000:0c:00.0", "reset-gpu", "ecc-uncorrected")]


def test_a_pod_that_was_given_all_gpus_misses_a_lost_one(cli, check):
    with_gpus(cli, CARDS[:3]).env |= POD
    assert check(status=1).startswith("FAIL GPU 3")
    cli.env["NVIDIA_VISIBLE_DEVICES"] = "0,1,2"
    assert check().startswith("PASS")


def test_a_kernel_log_that_cannot_be_read_is_a_warning_in_every_view_until_it_is_read(cli, check, tree):
    with_gpus(cli, CARDS)
    (tree.root / "dev/kmsg").unlink()
    cli.results.mkdir()
    assert check("--results", "results").startswith("WARN kernel log: it could not be read")
    report = json.loads(check("--format", "json"))
    assert "kernel-log" in [source["case_name"] for source in report["coverage"]["skipped"]]
    assert [finding["cause"] for finding in cli.json("status")["hosts"][0]["findings"]] == ["log-unread"]
    assert 'host="node-1",verdict="warn"} 1' in cli("status", "--format", "prometheus").stdout
    tree.log()
    assert check("--results", "results").startswith("PASS")


def test_a_copy_need_not_have_a_log_nor_a_host_without_gpus_or_a_fabric(tree):
    tree.write("proc/mounts", "tmpfs /run tmpfs rw 0 0")
    assert tree.as_this_machine().faults() == []
    tree.rails(2)
    tree.write("proc/sys/kernel/random/boot_id", "another")
    assert tree.faults() == []
    (tree.root / "dev/kmsg").mkdir(parents=True)
    assert tree.faults() == [("warn", "kernel log", "fix-config", "log-unread")]


def test_a_fabric_that_is_starting_does_not_end_its_failure_from_before_the_boot(cli, check, tree):
    with_gpus(cli, [card | {"nvlinks": [1] * 18, "fabric": [2, 0]} for card in CARDS])
    cli.results.mkdir()
    check("--results", "results", status=1)
    tree.write("proc/uptime", "45.20 4000.00")
    assert check().startswith("WARN") and check("--results", "results", status=1).startswith("FAIL")
    with_gpus(cli, [card | {"nvlinks": [1] * 18, "fabric": [3, 0]} for card in CARDS])
    assert check("--results", "results").startswith("PASS")


@pytest.mark.parametrize(("source", "key"), [("ports", "ports"), ("ports", "port_gbit_per_s"), ("gpu", "devices")])
def test_what_is_expected_of_a_source_that_was_not_read_has_not_passed(tree, source, key):
    facts = tree.as_this_machine().read()
    results = judge_host(replace(facts, unread={**facts.unread, source: "it failed"}), None, {key: 8})
    assert [each.status for result in results if result.case_name == "expect" for each in result.outcomes] == [
        "skipped"
    ]
