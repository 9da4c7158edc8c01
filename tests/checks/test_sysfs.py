"""Ports, PCIe paths, memory and mounts, from trees of files."""

import os
import threading
from dataclasses import replace

import pytest

from orchestrator.checks.judging import judge_host
from tests.checks.trees import AMD_GPU, BOOT_ID, GPU, NIC, summary

DOWN = {"state": "1: DOWN", "rate": 40}
STORAGE = {"model": "MT4125", "layer": "Ethernet", "rate": 100}


def skipped(tree):
    return {r.case_name: r.outcomes[0].message for r in judge_host(tree.read()) if r.outcomes[0].status == "skipped"}


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (DOWN, ("fail", "mlx5_3", "inspect", "port-down")),
        ({"rate": 200}, ("fail", "mlx5_3", "inspect", "port-slow")),
        ({"state": "2: INIT"}, ("warn", "mlx5_3", "fix-config", "port-init")),
        ({"link_downed": 255}, ("warn", "mlx5_3", "fix-config", "counter-full")),
    ],
)
def test_a_rail_that_differs_from_its_like_is_named(tree, change, fault):
    tree.rails()
    tree.port("mlx5_3", **change)
    assert tree.faults() == [fault]


def test_a_fabric_that_was_in_use_and_is_all_down_fails(tree):
    for number in range(4):
        tree.port(f"mlx5_{number}", port_rcv_data=10**12, **DOWN)
    assert tree.faults() == [("fail", f"mlx5_{number}", "inspect", "port-down") for number in range(4)]


def test_ports_that_are_down_by_design_and_old_errors_are_no_fault(tree):
    tree.rails()
    tree.port("mlx5_10", **STORAGE)
    tree.port("mlx5_11", **STORAGE | DOWN)
    tree.port("mlx5_12", **STORAGE | DOWN)
    tree.port("rdmap16s0", model="", layer="Unspecified", rate=100)
    for name, address, files in (
        ("virtual", "0000:20:00.0", {"physfn": ""}),
        ("manager_a", "0000:21:00.0", {"vpd": b"\x82\x10SMDL=SW_MNG\x78"}),
        ("manager_b", "0000:21:00.1", {}),
    ):
        tree.function([address], NIC, **files)
        tree.port(name, address=address, port_rcv_data=5, **DOWN)
    assert tree.faults(before=tree.read()) == []


def test_the_uncabled_second_port_of_each_card_is_no_fault(tree):
    for card in range(3):
        for function, state in enumerate([{}, DOWN if card else {}]):
            tree.function([address := f"0000:2{card}:00.{function}"], NIC)
            tree.port(f"mlx5_{2 * card + function}", address=address, **state)
    assert tree.faults() == []


@pytest.mark.parametrize(
    ("counters", "hours", "fault"),
    [
        ({"link_downed": 3}, 24, ("warn", "mlx5_1", "inspect", "port-flapping")),
        ({"link_downed": 5}, 24, ("fail", "mlx5_1", "inspect", "port-flapping")),
        ({"symbol_error": 9121}, 1, ("fail", "mlx5_1", "inspect", "port-errors")),
        ({"symbol_error": 9121}, 2, None),
        ({"symbol_error": 9001}, 0, None),
        ({"symbol_error": 0}, 0, None),
    ],
)
def test_a_ports_counters_are_judged_by_their_growth(tree, counters, hours, fault):
    tree.rails(2)
    before = tree.read()
    tree.port("mlx5_1", **counters)
    assert tree.faults(replace(before, read_at=before.read_at - hours * 3600)) == [fault] * bool(fault)


def test_counters_of_another_boot_show_no_growth(tree):
    tree.rails(2)
    before = tree.read()
    tree.port("mlx5_1", link_downed=3)
    tree.write(BOOT_ID, "another")
    assert tree.faults(before) == []


def test_an_adapter_with_other_firmware_than_its_like_is_a_warning(tree):
    tree.rails(3)
    for number, version in enumerate(["28.41.1000", "28.39.1002", "28.41.1000"]):
        tree.write(f"sys/class/infiniband/mlx5_{number}/fw_ver", version)
    assert tree.faults() == [("warn", "mlx5_1", "fix-config", "odd-firmware")]


def test_a_degraded_link_is_named_by_its_card_or_by_the_bridge_that_cards_share(tree):
    (gpu, _), (_, nic), (shared, _) = (tree.switch(number) for number in (1, 2, 3))
    tree.port("mlx5_0", address=nic[-1])
    tree.port("mlx5_1", address="0000:34:00.0")
    tree.port("mlx5_2", address="0000:14:00.0")
    tree.function(gpu, GPU, link=(32, 8))
    tree.function(nic, NIC, link=(8, 16))
    tree.function(shared[:2], link=(32, 4))
    assert sorted(tree.faults()) == [
        ("fail", "0000:13:00.0", "inspect", "pcie-narrow"),
        ("fail", "0000:31:00.0", "inspect", "pcie-narrow"),
        ("fail", "mlx5_0", "inspect", "pcie-slow"),
    ]


def test_an_idle_gpu_a_lesser_slot_and_other_devices_links_are_no_fault(tree):
    (idle, _), (in_narrow_slot, _) = tree.switch(1), tree.switch(2)
    tree.function(idle, GPU, link=(2.5, 16))
    tree.function(in_narrow_slot[:3], link=(16, 8), best=(16, 8))
    tree.function(in_narrow_slot, GPU, link=(16, 8))
    tree.function(["0000:70:01.0"], config=acs_config(0b11101))
    tree.function(["0000:70:01.0", "0000:71:00.0"], (0x144D, 0x010802), link=(8, 2))
    assert tree.faults() == []
    assert tree.faults(pcie_width=16) == [("fail", "0000:23:00.0", "inspect", "pcie")]


def test_aer_errors_that_grow_at_the_far_end_of_a_link_are_the_cards(tree):
    gpu, _ = tree.switch(1)
    tree.function(gpu[:3], aer_dev_correctable="RxErr 700\nTOTAL_ERR_COR 700")
    before = tree.read()
    assert tree.faults(before) == []
    tree.function(gpu[:3], aer_dev_correctable="RxErr 900\nTOTAL_ERR_COR 900")
    assert tree.faults(before) == [("warn", gpu[-1], "inspect", "pcie-errors")]


def test_a_logged_error_of_a_bridge_is_the_cards_below_it(tree):
    gpu, _ = tree.switch(1)
    tree.write("dev/kmsg", f"3,1,5,-;pcieport {gpu[2]}: PCIe Bus Error: severity=Uncorrected (Fatal), type=x")
    assert tree.faults() == [("fail", gpu[-1], "reboot", "aer-fatal")]


def acs_config(control):
    """AER's capability, and then ACS's."""
    config = bytearray(4096)
    config[0x100:0x104] = (0x170 << 20 | 0x1_0001).to_bytes(4, "little")
    config[0x170:0x178] = bytes([0x0D, 0, 1, 0, 0x1F, 0, control, 0])
    return bytes(config)


def test_acs_is_a_warning_on_bare_metal_only_and_needs_root(tree):
    gpu, _ = tree.switch(1)
    tree.function(gpu[:3], config=acs_config(0b11101)[:64])
    assert "needs root" in skipped(tree)["acs"]
    tree.function(gpu[:3], config=acs_config(0))
    assert tree.faults() == [] and "acs" not in skipped(tree)
    tree.function(gpu[:3], config=acs_config(0b11101))
    assert tree.faults() == [("warn", gpu[2], "fix-config", "acs")]
    tree.write("proc/cpuinfo", "flags\t: fpu sse2 hypervisor avx2")
    assert tree.faults() == []


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"ras/umc_err_count": "ue: 0\nce: 12"}, None),
        ({"ras/xgmi_wafl_err_count": "ue: 2\nce: 0"}, ("reset-gpu", "ecc-uncorrected")),
        ({"ras/aca_umc": "ue: 3\nce: 0\nde: 0"}, ("reset-gpu", "ecc-uncorrected")),
        ({"ras/gpu_vram_bad_pages": "0x0001 : 0x1000 : R\n0x0002 : 0x1000 : F"}, ("replace", "remap-failed")),
    ],
)
def test_an_amd_gpus_ras_counters_are_judged(tree, files, fault):
    tree.function(["0000:c3:00.0"], AMD_GPU, **files)
    assert tree.faults() == ([("fail", "0000:c3:00.0", *fault)] if fault else [])


def test_an_amd_gpu_with_no_counters_is_not_said_to_have_no_errors(tree):
    tree.function(["0000:c3:00.0"], AMD_GPU, **{"ras/features": "feature mask: 0x3fff"})
    assert [gpu.readings() for gpu in tree.read().gpus] == [{}]


def test_lost_memory_and_a_dead_drive_fail_but_old_corrections_do_not(tree):
    for file, count in {"mc0/ce_count": 500, "mc0/ue_count": 0, "mc1/ce_count": 0, "mc1/ue_count": 1}.items():
        tree.write(f"sys/devices/system/edac/mc/{file}", count)
    tree.write("sys/class/nvme/nvme0/state", "live")
    tree.write("sys/class/nvme/nvme1/state", "dead")
    assert tree.faults() == [
        ("fail", "memory mc1", "replace", "memory-uncorrected"),
        ("fail", "nvme1", "replace", "disk-dead"),
    ]


def test_a_disk_that_turned_read_only_and_an_absent_mount_fail_but_not_those_meant_so(tree):
    mounts = [
        "21 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw,errors=remount-ro",
        "22 21 8:1 /usr /opt/usr ro - ext4 /dev/sda1 rw",
        "23 21 8:2 / /données\\0402 rw - ext4 /dev/sdb ro,errors=remount-ro",
        "24 21 8:3 / /images ro - xfs /dev/sdc ro",
        "25 21 8:4 / /seen-by-a-service ro - xfs /dev/sdd rw",
    ]
    tree.write("proc/self/mountinfo", "\n".join(mounts))
    fstab = "# a b c d\nnas:/h /home/ nfs4 hard 0 0\nnas:/x /x nfs noauto 0 0\n/swap none swap sw 0 0"
    tree.write("etc/fstab", f"{fstab}\n/dev/sdd /seen-by-a-service xfs defaults 0 0")
    assert tree.faults() == [
        ("fail", "/home", "fix-config", "mount-absent"),
        ("fail", "/données 2", "inspect", "disk-read-only"),
    ]


def test_full_disks_and_a_mount_that_hangs_are_found_on_this_machine_only(tree, monkeypatch):
    released = threading.Event()
    free = {"full": (2, 900), "tight": (40, 900), "no-inodes": (900, 0), "roomy": (300, 900), "shared": (0, 900)}
    free["boot"] = (0, 900)

    def statvfs(path):
        if path.name == "hung":
            released.wait()
        blocks, inodes = free.get(path.name, (900, 900))
        return os.statvfs_result((2**30, 2**30, 1000, blocks, blocks, 1000, inodes, inodes, 0, 255))

    monkeypatch.setattr(os, "statvfs", statvfs)
    kinds = dict.fromkeys(free, "xfs") | {"shared": "lustre", "hung": "nfs4"}
    tree.write("proc/mounts", "\n".join(f"/dev/{name} /{name} {kind} rw 0 0" for name, kind in kinds.items()))
    assert tree.faults() == []
    found = summary(judge_host(tree.as_this_machine().read(limit_s=3)))
    released.set()
    assert {part: (verdict, cause) for verdict, part, _, cause in found} == {
        "/full": ("fail", "disk-full"),
        "/tight": ("warn", "disk-full"),
        "/no-inodes": ("fail", "disk-full"),
        "/boot": ("warn", "disk-full"),
        "/shared": ("warn", "disk-full"),
        "/hung": ("fail", "mount-hung"),
    }


def test_a_storage_port_does_not_stand_in_for_an_expected_rail(tree):
    tree.rails(7)
    tree.port("mlx5_9", **STORAGE)
    tree.write("proc/mounts", "/dev/sda / ext4 rw 0 0")
    assert tree.faults(ports=7, port_gbit_per_s=400, mounts=["/"]) == []
    assert tree.faults(ports=8, mounts=["/scratch"], devices=1) == [
        ("fail", "host", "inspect", "missing"),
        ("fail", "fabric ports", "inspect", "ports"),
        ("fail", "/scratch", "fix-config", "mount-absent"),
    ]
    assert len(tree.faults(port_gbit_per_s=800)) == 7


def test_a_host_that_matches_is_not_blamed_for_what_is_declared(tree):
    gpu, _ = tree.switch(1)
    tree.function(gpu, GPU, link=(32, 8))
    tree.rails()
    tree.port("mlx5_6", rate=200)
    tree.port("mlx5_7", **DOWN)
    assert len(tree.faults()) == 3
    assert tree.faults(pcie_width=8, ports=7, port_gbit_per_s=200) == []
