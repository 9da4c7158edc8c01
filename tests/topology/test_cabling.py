"""Scans of a made-up fabric with faults put into it: three racks of six hosts, four rails, and two spines."""

import os
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from benchmarks.topology import as_scan, cables_of
from orchestrator import audit_run, import_files
from orchestrator.errors import UsageError
from orchestrator.imports import topologies
from orchestrator.plan.overrides import Overrides
from orchestrator.state import deciding
from orchestrator.state.now import fleet_status, remember
from orchestrator.store.dataset import Dataset
from orchestrator.topology import cabling
from tests import hosts
from tests.incidents.site import DAY, Site

WHOLE = cables_of(18, rails=4, under_leaf=6, spines=2)
SIMULATOR = next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"), None)


def without(cables, text, ports=None):
    return [each for each in cables if not (text in each[0][1] + each[2][1] and (not ports or each[1] in ports))]


def swapped(cables, a, b):
    others = {a: b, b: a}
    return [(*each[:2], (each[2][0], others.get(each[2][1], each[2][1])), *each[3:]) for each in cables]


def slowed(cables, leaf, port, speed):
    return [(*each[:4], speed) if f";{leaf}:" in each[0][1] and each[1] == port else each for each in cables]


def scan_of(text):
    content = text.encode()
    return topologies.read("scan", topologies.reader_of(content), [content]).scan.named({})


def faults(cables, before=None):
    found = cabling.audit(scan_of(as_scan(cables)), before and scan_of(as_scan(before)), {})
    return [(each.why.name, each.part, len(each.hosts)) for each in found]


def imported(folder, text):
    (folder / "scan.txt").write_text(text)
    return import_files(folder / "scan.txt", folder / "results")[0]


def told(audit):
    own = [(f.cause, f"{host.host} {f.part}") for host in audit.hosts for f in host.findings]
    return sorted([(f.cause, f.part) for f in audit.fleet] + own)


ABSENT = without(WHOLE, ";sw-2-1:")
SWAP = swapped(WHOLE, "gpu00001 mlx5_0", "gpu00001 mlx5_1")


@pytest.mark.parametrize(
    ("cables", "expected"),
    [
        (WHOLE, []),
        (ABSENT, [("leaf-absent", "the leaf for mlx5_2 of gpu[00006-00011]", 6)]),
        (SWAP, [("cables-swapped", "mlx5_0 and mlx5_1", 1)]),
        (swapped(WHOLE, "gpu00001 mlx5_3", "gpu00007 mlx5_3"), [("cables-swapped", "mlx5_3", 1)] * 2),
        (without(WHOLE, "gpu00003 mlx5_1"), [("cable-absent", "mlx5_1", 1)]),
        (without(WHOLE, ";sw-0-2:", [7]), [("uplinks-missing", "the uplinks of sw-0-2", 6)]),
        (without(WHOLE, ";sw-0-2:", [7, 8, 9]), [("uplinks-lost", "the uplinks of sw-0-2", 6)]),
        (slowed(WHOLE, "sw-1-0", 2, "2xHDR"), [("cable-slow", "mlx5_1", 1)]),
        (slowed(WHOLE, "sw-1-0", 8, "4xEDR"), [("uplink-slow", "the uplinks of sw-1-0", 6)]),
    ],
)
def test_each_fault_is_one_finding(cables, expected):
    assert faults(cables) == expected


def test_other_names_no_names_and_a_smaller_server_are_no_faults():
    text = as_scan([*WHOLE, (WHOLE[0][0], 40, ("H", "storage1 mlx5_0"), 1, "4xEDR")])
    for n in range(6):
        text = text.replace(f"gpu0000{n} mlx5_", f"gpu0000{n} HCA-")
    text = text.replace("gpu00008 mlx5_2", "MT4129 ConnectX7   Mellanox Technologies")
    assert cabling.audit(scan_of(text), None, {}) == []


def test_what_only_the_last_scan_shows_is_found_and_a_repair_is_no_change():
    assert faults(without(WHOLE, ";top-0-1:"), WHOLE) == [("switch-absent", "top-0-1", 18)]
    assert faults(without(WHOLE, "gpu00004 "), WHOLE) == [("cable-gone", "mlx5_0 and mlx5_1 and mlx5_2 and mlx5_3", 1)]
    assert faults(WHOLE, SWAP) == faults(WHOLE, ABSENT) == []


ONE_RACK = cables_of(6, rails=4, under_leaf=6, spines=2)  # which has no like
FIRST_UPLINKS_CUT = [each for each in WHOLE if each[1] != 7]
ALL_SLOW = [(*each[:4], "4xEDR") if each[2][0] == "H" else each for each in ONE_RACK]


@pytest.mark.parametrize(
    ("whole", "faulty", "cause"),
    [
        (WHOLE, without(WHOLE, ";top-0-1:"), "switch-absent"),
        (ONE_RACK, without(ONE_RACK, ";sw-2-0:"), "leaf-absent"),
        (WHOLE, FIRST_UPLINKS_CUT, "uplinks-missing"),
        (ONE_RACK, without(without(ONE_RACK, "gpu00001 mlx5_0"), "gpu00001 mlx5_1"), "cable-gone"),
        (ONE_RACK, ALL_SLOW, "cable-slow"),
    ],
)
def test_a_loss_that_only_an_earlier_scan_shows_lasts_until_it_is_repaired_or_resolved(tmp_path, whole, faulty, cause):
    (repaired := tmp_path / "repaired").mkdir()
    for cables in (whole, faulty, faulty):
        imported(repaired, as_scan(cables))
    status = fleet_status(Dataset(repaired / "results"))
    assert {each for each, _ in told(status)} == {cause}

    resolved = shutil.copytree(repaired, tmp_path / "resolved")
    dataset = Dataset(resolved / "results")
    while troubled := [host.host for host in fleet_status(dataset).hosts if host.verdict != "pass"]:
        deciding.resolve(remember(dataset), troubled[0], "it is meant", None, Overrides())
    for folder, cables in ((repaired, whole), (resolved, faulty)):
        imported(folder, as_scan(cables))
        assert not told(fleet_status(Dataset(folder / "results"))), folder.name


@pytest.mark.parametrize("name", ["sw-2-0", "top-0-1"])
def test_a_switch_that_another_has_replaced_is_no_longer_absent(tmp_path, name):
    whole = as_scan(ONE_RACK)
    for text in (whole, as_scan(without(ONE_RACK, f";{name}:")), whole.replace(f";{name}:", ";new:")):
        imported(tmp_path, text)
    assert not told(fleet_status(Dataset(tmp_path / "results")))


def test_leaves_whose_hosts_are_all_off_are_still_leaves():
    dark = [each for each in WHOLE if not (each[2][0] == "H" and int(each[2][1][3:8]) < 6)]
    assert set(scan_of(as_scan(dark)).tiers.values()) == {0, 1}
    assert faults(without(dark, ";sw-0-0:", [7])) == [("uplinks-missing", "the uplinks of sw-0-0", 0)]


def test_hosts_with_one_port_among_hosts_with_two_fail_only_if_they_had_a_second(tmp_path):
    both = cables_of(18, rails=2, under_leaf=6, spines=2)
    mixed = as_scan(without(without(both, ";sw-1-2:"), "gpu00001 mlx5_1"))
    imported(tmp_path, mixed)
    status = fleet_status(Dataset(tmp_path / "results"))
    assert {cause for cause, _ in told(status)} == {"one-port"} and not status.hosts_to_drain()
    imported(tmp_path, as_scan(both))
    imported(tmp_path, mixed)
    assert len(fleet_status(Dataset(tmp_path / "results")).hosts_to_drain()) == 7


def test_a_scan_of_another_fabric_ends_no_fault_of_this_one(tmp_path):
    imported(tmp_path, as_scan(ABSENT))
    storage = [(("S", "storage"), n + 1, ("H", f"gpu{n:05} mlx5_9"), 1, "4xHDR") for n in range(18)]
    imported(tmp_path, as_scan(storage))
    assert len(fleet_status(Dataset(tmp_path / "results")).hosts_to_drain()) == 6
    imported(tmp_path, as_scan(WHOLE))
    assert not told(fleet_status(Dataset(tmp_path / "results")))


def test_a_scan_from_a_leaf_that_is_cut_off_finds_no_switch_missing(tmp_path):
    imported(tmp_path, as_scan(WHOLE))
    result = imported(tmp_path, as_scan(WHOLE[:6]))
    assert not result.run_id and "only 1 of the last scan's 14 switches" in result.notes[0]
    assert not told(fleet_status(Dataset(tmp_path / "results")))


def test_an_absent_leaf_drains_its_hosts_until_a_scan_has_it_again(tmp_path):
    results = tmp_path / "results"
    assert audit_run(results, imported(tmp_path, as_scan(WHOLE)).run_id).exit_status(strict=True) == 0
    imported(tmp_path, as_scan(ABSENT))
    status, rack = fleet_status(Dataset(results)), [f"gpu{n:05}" for n in range(6, 12)]
    assert told(status) == [("leaf-absent", "sw-2-1")] and status.hosts_to_drain() == rack
    imported(tmp_path, as_scan(WHOLE))
    status = fleet_status(Dataset(results))
    assert not told(status) and status.hosts_to_undrain() == rack


def test_a_scan_is_not_the_latest_run_nor_a_sign_of_life_and_adds_no_sound_host(tmp_path, monkeypatch):
    site = Site(tmp_path / "results", monkeypatch)
    run_id = site.run().run_id
    site.wait(30 * DAY)
    text = as_scan(WHOLE).replace("gpu00001 ", "gpu1 ")
    (tmp_path / "scan.txt").write_text(text)
    import_files(tmp_path / "scan.txt", site.folder, time=datetime.fromtimestamp(site.now, UTC))
    assert site.audit().run_id == run_id and site.troubles() == dict.fromkeys(site.hosts, "untested")
    assert len(site.status().hosts) == len(site.hosts)


@pytest.mark.parametrize("share", [0.05, 0.3, 0.6, 0.9, 0.999])
def test_a_scan_that_is_cut_short_is_refused_and_stores_nothing(tmp_path, share):
    text = as_scan(WHOLE)
    with pytest.raises(UsageError, match="cut short"):
        imported(tmp_path, text[: int(share * len(text))])
    assert not (tmp_path / "results").exists()


def test_a_scan_that_contradicts_itself_is_refused(tmp_path):
    with pytest.raises(UsageError, match="contradicts line"):
        imported(tmp_path, as_scan([*WHOLE, (WHOLE[0][0], 1, ("H", "other mlx5_0"), 1, "4xHDR")]))


@pytest.fixture(scope="module")
def real_scans(tmp_path_factory):
    """What the real tools print of a simulated fabric, in a network namespace of its own."""
    hosts.require("ibsim", "ibnetdiscover", "iblinkinfo")
    folder = tmp_path_factory.mktemp("ibsim")
    cables = slowed(
        without(swapped(WHOLE, "gpu00001 mlx5_0", "gpu00001 mlx5_1"), ";sw-0-2:", [7]), "sw-3-2", 1, "4xEDR"
    )
    (folder / "fabric").write_text(as_scan(without(cables, ";sw-2-1:")))
    tools = {"nodes": "ibnetdiscover", "ports": "ibnetdiscover -p", "links": "iblinkinfo"}
    steps = ["ibsim -s -n fabric >log 2>&1 &", "until grep -q ready log; do sleep 0.1; done"]
    steps += [f"LD_PRELOAD={SIMULATOR} {tool} >{name}" for name, tool in tools.items()]
    unshare = [shutil.which("unshare"), "--net", "--pid", "--fork", "--kill-child", "sh", "-ec", "\n".join(steps)]
    subprocess.run(unshare, cwd=folder, env=os.environ | {"PATH": hosts.SYSTEM_PATH}, check=True, timeout=60)
    return {name: (folder / name).read_text() for name in tools}


@pytest.mark.parametrize("tool", ["nodes", "ports", "links"])
def test_the_real_tools_show_the_faults_of_a_simulated_fabric(real_scans, tool, tmp_path):
    assert told(audit_run(tmp_path / "results", imported(tmp_path, real_scans[tool]).run_id)) == [
        ("cable-slow", "gpu00012 mlx5_3"),
        ("cables-swapped", "gpu00001 mlx5_0 and mlx5_1"),
        ("leaf-absent", "the leaf for mlx5_2 of gpu[00006-00011]"),
        ("uplinks-missing", "the uplinks of sw-0-2"),
    ]


@pytest.mark.parametrize("tool", ["ports", "links"])
def test_a_part_of_a_fabric_is_not_audited(real_scans, tool, tmp_path):
    lines = real_scans[tool].splitlines(keepends=True)
    result = imported(tmp_path, "".join(lines[: len(lines) * 9 // 10]))
    assert not result.run_id and "cut short" in result.notes[0]
