import bz2
import gzip
import itertools
import lzma
import time
import tracemalloc
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.checks.facts import HostFacts
from orchestrator.checks.judging import judge_host
from orchestrator.checks.kernel_log import DAMAGE
from orchestrator.checks.log_lines import LINES
from orchestrator.checks.registry import built_in
from orchestrator.hardware import kernel_log
from orchestrator.hardware.machine import Machine
from tests.checks.trees import summary

A, B, NIC = "0000:3b:00.0", "0000:4c:00.0", "0000:5e:00.0"


def xid(code, text="pid=7, name=python3, Ch 00000002", at=A):
    return f"NVRM: Xid (PCI:{at[:-2]}): {code}, {text}"


def sxid(code, severity):
    return f"nvidia-nvswitch1: SXid (PCI:0000:c1:00.0): {code}, {severity}, Link 30 went wrong"


def aer(severity):
    return f"pcieport 0000:3a:02.0: PCIe Bus Error: severity={severity}, type=Data Link Layer, (Receiver ID)"


def bandwidth(driver, has, could):
    limit = f"limited by {has} link at 0000:5d:00.0 (capable of 504.112 Gb/s with {could} link)"
    return f"{driver} {NIC}: 126.016 Gb/s available PCIe bandwidth, {limit}"


def judged(*blocks):
    return of_log(kernel_log.parse(blocks, None, LINES, DAMAGE))


def read_file(path):
    return kernel_log.read_file(path, LINES, DAMAGE)


def of_log(log, **facts):
    unread = {check.name: "not read" for check in built_in() if check.name != "kernel-log"}
    return judge_host(HostFacts(machine=Machine(name="node"), readings={"kernel-log": log}, unread=unread, **facts))


def faults(*lines):
    return summary(judged("\n".join(lines).encode()))


FAULTS = [
    ([xid(79, "GPU has fallen off the bus.")], "fail", A, "reboot", "xid-79"),
    (["NVRM: Xid (0000:3B:00): 62, halt"], "fail", A, "reset-gpu", "xid-62"),
    (["NVRM: Xid (PCI:0000:3b:00.0): 119, pid='<unknown>', name=<unknown>, x"], "fail", A, "reset-gpu", "xid-119"),
    (["NVRM: Xid (PCI:0000:3b:00 GPU-I:03 GPU-CI:01): 95, pid=7, Uncontained"], "fail", A, "reset-gpu", "xid-95"),
    ([xid(64)], "fail", A, "replace", "xid-64"),
    ([xid(94)], "warn", A, "none", "xid-94"),
    ([xid(167)], "fail", A, "reset-gpu", "xid-167"),
    ([xid(169)], "fail", A, "reset-gpu", "xid-169"),
    ([xid(173)], "fail", A, "reboot", "xid-173"),
    (
        [xid(145, "RLW_SRC_TRACK Nonfatal XC1 i0"), xid(45, "caused by previous Xid 145")],
        "warn",
        A,
        "retest",
        "xid-145",
    ),
    (
        [xid(145, "RLW_SRC_TRACK Fatal XC1 i0"), xid(45, "caused by previous Xid 145")],
        "fail",
        A,
        "reset-gpu",
        "xid-145",
    ),
    ([xid(154, "changed from 0x0 (None) to 0x5 (Recover IMEX Domain)")], "warn", A, "fix-config", "xid-154"),
    ([xid(74), xid(154, "changed from 0x3 (Drain P2P) to 0x0 (None)")], "fail", A, "reset-gpu", "xid-74"),
    ([xid(199)], "warn", A, "inspect", "xid-199"),
    ([xid(149, "NETIR  Fatal   XC0 i0 Link -1", "0019:01:00.0")], "fail", "0019:01:00.0", "reset-gpu", "xid-149"),
    ([xid(154, "GPU recovery action changed from 0x1 (Reset) to 0x2 (Reboot)")], "fail", A, "reboot", "xid-154"),
    ([xid(94), xid(48), xid(63), xid(45), xid(154, "from 0x0 (None) to 0x4 (x)")], "fail", A, "reset-gpu", "xid-48"),
    (
        [xid(45, "Ch 1 caused by previous Xid 145", B), xid(45, "Ch 1 caused by previous Xid 149")],
        *("fail", A, "reset-gpu", "xid-149"),
    ),
    ([f"[100.0] {xid(79)}", f"[111.0] {sxid(20034, 'Fatal')}"], "fail", A, "reboot", "xid-79"),
    ([sxid(20034, "Fatal")], "fail", "0000:c1:00.0", "reboot", "sxid-20034"),
    ([sxid(23004, "Non-fatal")], "fail", "0000:c1:00.0", "reboot", "sxid-23004"),
    ([f"NVRM: GPU {A}: GPU has fallen off the bus."], "fail", A, "reboot", "gpu-off-bus"),
    (
        [f"NVRM: The NVIDIA GPU {A}", "NVRM: (PCI ID: 10de:2330) has", "NVRM: fallen off the bus and so on"],
        *("fail", A, "reboot", "gpu-off-bus"),
    ),
    ([f"NVRM: GPU {A}: RmInitAdapter failed! (0x62:0x40:2015)"], "fail", A, "reboot", "gpu-init-failed"),
    (["NVRM: x: Getting peer3's postRxDetLinkMask failed!"], "fail", "NVLink", "reboot", "nvlink-undetected"),
    ([aer("Uncorrectable (Fatal)"), f"nvidia {A}: AER: can't recover", xid(79)], "fail", A, "reboot", "aer-fatal"),
    ([aer("Uncorrected (Non-Fatal)")], "warn", "0000:3a:02.0", "inspect", "aer-nonfatal"),
    ([aer("Corrected"), aer("Correctable")] * 5, "warn", "0000:3a:02.0", "inspect", "aer-corrected"),
    ([f"mlx5_core {NIC}: poll_health: device's health compromised"], "fail", NIC, "reboot", "nic-firmware"),
    ([f"mlx5_core {NIC}: module 0, Cable error, High Temperature"], "warn", NIC, "inspect", "nic-hot"),
    ([f"mlx5_core {NIC} eth2: TX timeout detected"], "warn", NIC, "inspect", "nic-tx-timeout"),
    ([bandwidth("mlx5_core", "32.0 GT/s PCIe x4", "32.0 GT/s PCIe x16")], "fail", NIC, "inspect", "nic-pcie-narrow"),
    (["Mar  3 01:00:00 n systemd-networkd[9]: ib2: Lost carrier"] * 5, "fail", "ib2", "inspect", "link-lost"),
    (["EDAC MC0: 40 CE memory read error on DIMM_B2 (slot:0)"], "warn", "DIMM_B2", "inspect", "memory-corrected"),
    (["EDAC MC0: 1 UE memory read error on DIMM_B2 (slot:0)"], "fail", "DIMM_B2", "replace", "memory-uncorrected"),
    (["{2}[Hardware Error]: event severity: fatal"], "fail", "host", "inspect", "machine-check"),
    (
        ["I/O error, dev nvme2n1, sector 2048 op 0x0", "EXT4-fs error (device nvme2n1p1): ext4_find_entry"],
        *("fail", "nvme2n1", "inspect", "disk-error"),
    ),
    (["critical medium error, dev sdb, sector 77 op 0x0:(READ)"], "fail", "sdb", "inspect", "disk-error"),
    ([xid(79), "agent[7]: Oracle Linux version 8.6"], "fail", A, "reboot", "xid-79"),
    (["XFS (md0): Log I/O Error. Shutting down filesystem."], "fail", "md0", "inspect", "filesystem-error"),
    (
        [f"amdgpu {A}: amdgpu: uncorrectable hardware error(X) detected!", f"amdgpu {A}: amdgpu: GPU reset begin!"],
        *("fail", A, "reset-gpu", "amdgpu-uncorrectable"),
    ),
]
HARMLESS = {
    "an application's Xids": [xid(code) for code in (8, 11, 13, 25, 31, 39, 41, 43, 45, 68, 69, 93, 106, 137)],
    "traffic that has drained": [xid(154, "from 0x0 (None) to 0x3 (x)"), xid(154, "from 0x3 (x) to 0x0 (None)")],
    "a corrected C2C error": [xid(121)],
    "a non-fatal NVLink event": [xid(145, "RLW_SRC_TRACK Nonfatal XC1 i0 Link 02 (0x1)")],
    "a switch's non-fatal error and its further lines": [sxid(12028, "Non-fatal"), sxid(20034, "Severity 1")],
    "a few corrected errors": [aer("Corrected"), "EDAC MC0: 1 CE memory scrubbing error on DIMM_A1"],
    "corrected errors that are days apart": [f"[{day * 86400}.5] {aer('Corrected')}" for day in range(12)],
    "mlx5's routine": [f"mlx5_core {NIC}: {x}" for x in ("insufficient power", "Cable unplugged", "ACCESS_REG failed")],
    "another device's narrow link": [bandwidth("pci", "8.0 GT/s PCIe x1", "8.0 GT/s PCIe x4")],
    "an older slot": [bandwidth("mlx5_core", "16.0 GT/s PCIe x16", "32.0 GT/s PCIe x16")],
    "amdgpu's routine": [
        f"amdgpu {A}: amdgpu: {n} {what}correctable hardware errors" for n, what in ((3, ""), (0, "un"))
    ],
    "noise": ["nvidia-peermem ERROR detected invalid context", "NVRM: FBHUB Interrupt detected. Clearing it."],
    "a loop device": ["I/O error, dev loop3, sector 0", "Buffer I/O error on dev loop3, logical block 0"],
    "a request that a disk does not support, and a path that failed over": [
        "operation not supported error, dev nvme0n1, sector 4096 op 0x9:(WRITE_ZEROES) flags 0x800",
        "critical target error, dev sda, sector 8192 op 0x3:(DISCARD) flags 0x0",
        "recoverable transport error, dev sdc, sector 64 op 0x0:(READ) flags 0x0",
    ],
    "a fault before a boot": [xid(79), "[    0.000000] Linux version 6.8.0-45-generic"],
    "a fault before the driver was reloaded": [xid(119), "NVRM: loading NVIDIA UNIX Open Kernel Module"],
    "a fault before a recovery": [xid(48), xid(154, "GPU recovery action changed from 0x1 (Reset) to 0x0 (None)")],
    "a fault before the operator's reset": [xid(74), f"fleetmark: reset {A}"],
    "amdgpu's own reset": [f"amdgpu {A}: amdgpu: GPU reset begin!", f"amdgpu {A}: amdgpu: GPU reset(1) succeeded!"],
}


@pytest.mark.parametrize("case", FAULTS, ids=lambda case: case[-1])
def test_an_incident_is_one_fault_with_its_verdict_part_and_action(case):
    assert faults(*case[0]) == [case[1:]]


@pytest.mark.parametrize("name", HARMLESS)
def test_no_part_is_blamed_for(name):
    assert faults(*HARMLESS[name]) == []


def test_a_reset_clears_only_its_own_gpu_and_only_what_came_before():
    assert faults(xid(48), xid(119, at=B), f"fleetmark: reset {A}", xid(94)) == [
        ("fail", B, "reset-gpu", "xid-119"),
        ("warn", A, "none", "xid-94"),
    ]


@pytest.mark.parametrize(
    "stamp",
    [
        "[{}600.25] ",
        "4,77,{}600000000,-;",
        "[Mon Mar  3 0{}:00:00 2025] ",
        "Mar  3 0{}:00:00 n kernel: ",
        "2025-03-03T0{}:00:00,5+00:00 ",
    ],
)
def test_a_switch_that_fails_long_after_a_gpu_is_a_fault_of_its_own(stamp):
    assert len(faults(stamp.format(1) + xid(79), stamp.format(1) + sxid(20034, "Fatal"))) == 1
    assert len(faults(stamp.format(1) + xid(79), stamp.format(2) + sxid(20034, "Fatal"))) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gz"])
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, encoding):
    text = "".join(f"[{n}.5] {line}\n" for n, case in enumerate(FAULTS) for line in case[0])
    saved = tmp_path / f"log.{encoding}"
    saved.write_bytes(gzip.compress(text.encode()) if encoding == "gz" else text.replace("\n", "\r\n").encode(encoding))
    assert read_file(saved).events == kernel_log.parse([text.encode()], None, LINES, DAMAGE).events != ()


@pytest.mark.parametrize(
    ("space", "encoding"),
    [
        ("\xa0", "utf-8"),
        ("\xa0", "cp1252"),
        ("\xa0", "utf-16"),
        ("\u202f\u202a", "utf-8"),
        ("\u202f", "utf-8"),
        (" \u200b", "utf-8"),
        (" \x1b[0m\x1b[31m", "utf-8"),
        (" ", "utf-32"),
    ],
)
def test_a_pasted_or_coloured_log_reads_as_the_clean_one(tmp_path, space, encoding):
    text = "".join(f"[{n}.5] {line}\n" for n, case in enumerate(FAULTS) for line in case[0])
    (tmp_path / "log").write_bytes(text.replace(" ", space).encode(encoding))
    assert read_file(tmp_path / "log").events == kernel_log.parse([text.encode()], None, LINES, DAMAGE).events != ()


def test_a_long_log_in_utf_16_is_read_to_its_end(tmp_path):
    (tmp_path / "log").write_text("[1.5] café\n" * 200_000 + xid(79, "name=naïve"), "utf-16")
    assert [event.line for event in read_file(tmp_path / "log").events] == [xid(79, "name=naïve")]


PIECES = [line.start for line in LINES] + [line for case in FAULTS for line in case[0]]
PIECES += ["\n", "[9.9] ", "4,1,99999999999999999999,-;", "0000-00-00T99:00:00", "Feb 30 00:00:00 0000]", "9" * 5000]


@settings(max_examples=300, deadline=None)
@given(st.lists(st.binary(max_size=30) | st.sampled_from(PIECES).map(str.encode), max_size=30), st.integers(0, 400))
def test_any_bytes_are_survived_and_hide_no_later_fault(pieces, cut):
    noise = b"".join(pieces)
    results = judged(noise[:cut], noise[cut + 1 :], b"\n" + xid(79, at="7777:77:17.0").encode())
    assert "7777:77:17.0" in [part for verdict, part, *_ in summary(results) if verdict == "fail"]
    assert all(fault.message.isprintable() for result in results for fault in result.faults)


def test_a_million_repeats_are_one_fault():
    block = f"[5.0] {xid(119)}\n".encode() * 1000
    ((fault,),) = (result.faults for result in judged(*itertools.repeat(block, 1000)) if result.faults)
    assert "(1,000,000 times)" in fault.message


def test_a_long_log_with_no_line_end_is_not_held_in_memory():
    tracemalloc.start()
    kernel_log.parse(itertools.repeat(b"x" * 2**20, 40), None, LINES, DAMAGE)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * 2**20


def test_the_live_log_has_the_clocks_times_and_its_warnings_last_a_day(tree):
    stamp = f"4,1,{int(time.monotonic() * 1e6)},-;"
    tree.as_this_machine().write("dev/kmsg", f"{stamp}{xid(119)}\n{stamp}{xid(94, at=B)}")
    began, facts = time.time(), tree.read()
    assert facts.readings["kernel-log"].events[0].times == pytest.approx([began], abs=60)
    for hours, causes in ((23, ["xid-119", "xid-94"]), (25, ["xid-119"])):
        assert [cause for *_, cause in summary(judge_host(replace(facts, read_at=began + hours * 3600)))] == causes


def test_a_link_flaps_for_a_day_and_a_virtual_functions_never(tree):
    flaps = [f"6,1,{int(time.monotonic() * 1e6)},-;mlx5_core {at} eth2: Link down" for at in (NIC, B)] * 5
    tree.as_this_machine().write("dev/kmsg", "\n".join(flaps))
    tree.write(f"sys/bus/pci/devices/{B}/physfn/vendor", "0x15b3")
    facts = tree.read()
    assert summary(judge_host(facts)) == [("fail", NIC, "inspect", "link-lost")]
    assert summary(judge_host(replace(facts, read_at=facts.read_at + 25 * 3600))) == []


@pytest.mark.parametrize("packer", [gzip, lzma, bz2])
def test_a_packed_log_is_known_by_its_bytes(tmp_path, packer):
    (tmp_path / "log.1").write_bytes(packer.compress(xid(79).encode() * 3))
    assert [(event.code, event.count) for event in read_file(tmp_path / "log.1").events] == [(79, 3)]


def test_a_binary_journal_is_refused_and_does_not_pass(tmp_path):
    (tmp_path / "system.journal").write_bytes(b"LPKSHHRH" + bytes(100))
    with pytest.raises(OSError, match="journalctl"):
        read_file(tmp_path / "system.journal")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_another_hosts_boot_ends_no_fault_whatever_the_line_ends(end):
    lines = [f"Dec 30 10:00:00 gpu1 kernel: {xid(79)}", "-- Reboot --", "Dec 30 11:00:00 gpu2 kernel: usb 1-1: new"]
    assert [cause for *_, cause in summary(judged(end.join(lines).encode()))] == ["xid-79"]
