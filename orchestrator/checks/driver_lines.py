"""The lines in which the drivers of GPUs and network adapters say that a device has failed, or has recovered.

The wording is that of NVIDIA/open-gpu-kernel-modules, NVIDIA's Fabric Manager, and Linux's amdgpu and mlx drivers.
All of them also log failed assertions, commands and allocations on healthy hosts, so a line counts only if it says
that the device did not start, is gone, or must be reset. Every repeat in a pattern has a bound.
"""

from orchestrator.causes import RECABLE, RESEAT, cause
from orchestrator.checks.gpu import RETIRED_PAGES
from orchestrator.hardware.kernel_log import AT, Line
from orchestrator.model import Ending

_RESET, _QUIET = Ending.LOAD_TEST, Ending.QUIET_DAY
OFF_BUS = cause("gpu-off-bus", "fail", "reboot", _RESET, "it fell off the bus").name
INIT_FAILED = cause("gpu-init-failed", "fail", "reboot", _RESET, "its driver could not start it").name
NEEDS_RESET = cause("gpu-needs-reset", "fail", "reset-gpu", _RESET, "its driver says that it needs a reset").name
NEEDS_REBOOT = cause("gpu-needs-reboot", "fail", "reboot", _RESET, "its driver says that it cannot recover").name
_OVERHEATED = cause("gpu-overheated", "fail", "inspect", _RESET, "it was critically hot", "check its cooling").name
_NO_POWER = cause("gpu-power-cable", "fail", "inspect", _RESET, "it lacks power", "connect its power cables").name
_NO_NVLINK = cause("nvlink-undetected", "fail", "reboot", _RESET, "a GPU could not detect its NVLinks").name
_NO_SWITCH = cause("nvswitch-init-failed", "fail", "reboot", _RESET, "the NVSwitch could not be started").name
_AMD_ERROR = cause("amdgpu-uncorrectable", "fail", "reset-gpu", _RESET, "it had an uncorrectable hardware error").name
_AMD_RESET = cause("amdgpu-reset", "fail", "reset-gpu", _RESET, "it needed a reset, and none has succeeded").name
_AMD_TIMEOUT = cause("amdgpu-timeout", "warn", "inspect", _QUIET, "a queue or its firmware did not answer").name
NIC_NARROW = cause(
    "nic-pcie-narrow", "fail", "inspect", Ending.READING, "its PCIe link is narrower than the adapter's", RESEAT
).name
NIC_INIT_FAILED = cause("nic-init-failed", "fail", "reboot", _RESET, "its driver could not start the adapter").name
_NIC_FIRMWARE = cause("nic-firmware", "fail", "reboot", _RESET, "the adapter's firmware failed").name
_NIC_ERROR = cause("nic-error", "warn", "inspect", _QUIET, "the adapter's firmware reported an error").name
_NIC_HOT = cause(
    "nic-hot", "warn", "inspect", _QUIET, "the adapter or its optic overheated", "look at the airflow and the optic"
).name
_NIC_STALLED = cause("nic-tx-timeout", "warn", "inspect", _QUIET, "the adapter stalled while sending").name
LINK_LOST = cause("link-lost", "fail", "inspect", _QUIET, "its link flaps", RECABLE).name

CLEAN_UP = "clean-up"  # the detail of an Xid that is known from the Xid 45 which names it
_NVIDIA_KINDS = ("xid", "sxid", "gpu-", "nvlink-", "nvswitch-")


def of_device(kind: str, start: str, rest: str = "") -> Line:
    return Line(kind, start, rest, follows_address=True)


def _of_driver(driver: str, kind: str, *sayings: str) -> Line:
    """Linux puts the driver and the device's address before each of its messages."""
    return Line(kind, f"{driver} ", rf"{AT}[: ].{{0,100}}?(?:{'|'.join(sayings)})")


def _failed_probes(driver: str, kind: str, precedes_load: bool = False) -> tuple[Line, Line]:
    """Linux's driver core has said `DRIVER: probe of ADDRESS failed`, and now says `DRIVER ADDRESS: probe with`."""
    before = Line(kind, ": probe of ", rf"(?<={driver}: probe of ){AT} failed", precedes_load=precedes_load)
    now = Line(kind, ": probe with driver ", f"{driver} failed", follows_address=True, precedes_load=precedes_load)
    return before, now


_NVIDIA = (
    # NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.65.06
    Line("load", "NVRM: loading NVIDIA UNIX", voids=_NVIDIA_KINDS),
    Line("load", "NVRM: None of the NVIDIA devices were initialized", voids=()),
    # NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)
    Line("reset", " from 0x", r"[^035] \(.{1,40}\) to 0x0 \(None", follows_address=True, voids=_NVIDIA_KINDS),
    # Actions 3 and 5 pass with no reset.
    Line("passed", " to 0x0 (None)", follows_address=True, voids=("xid-154 to 0x3", "xid-154 to 0x5")),
    # NVRM: Xid (PCI:0000:3b:00 GPU-I:03): 94, pid=7, name=python3, …; older drivers leave out "PCI:".
    # NVRM: Xid (PCI:0008:01:00): 149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 08 (0x…)
    # NVRM: Xid (PCI:0000:3b:00): 154, GPU recovery action changed from 0x0 (None) to 0x4 (Drain and Reset)
    Line(
        "xid",
        "NVRM: Xid (",
        rf"(?:PCI:)?{AT}[^)\n]{{0,32}}\): {{1,4}}(?!154,.{{0,120}} to 0x0)(?P<code>\d{{1,3}})\b"
        r"(?:(?:(?<=14[4-9])|(?<=15[04])).{0,120}? (?P<detail>(?:Fatal|Nonfatal)(?= +XC)|to 0x\d))?",
    ),
    # NVRM: Xid (PCI:0000:3b:00): 45, pid=7, name=python3, Ch 00000002 caused by previous Xid 149
    Line("xid", "caused by previous Xid ", r"(?P<code>\d{1,3})\b", follows_address=True, detail=CLEAN_UP),
    # nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 20034, Fatal, Link 30 LTSSM Fault Up
    Line("sxid", "SXid (", rf"(?:PCI:)?{AT}\): {{1,4}}(?P<code>[12]\d{{4}}), {{1,4}}(?P<detail>Fatal|Non-fatal)"),
    # detected NVSwitch fatal error 20034 on fid 0 on NVSwitch pci bus id 00000000:c1:00.0 physical id 1 port 30
    Line("sxid", "detected NVSwitch ", rf"(?P<detail>fatal|non-fatal) error (?P<code>[12]\d{{4}}) .{{0,60}} id {AT}"),
    # nvidia-nvswitch2: Failed to initialize device : -5
    Line(_NO_SWITCH, "nvidia-", r"(?P<part>nvswitch\d{1,2}): Failed to initialize device"),
    *_failed_probes("nvidia-nvswitch", _NO_SWITCH, precedes_load=True),
    # NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.
    Line(OFF_BUS, "NVRM: GPU ", rf"(?:at )?{AT}(?:: GPU)? has fallen off the bus"),
    # The same in three lines, of which the first is "NVRM: The NVIDIA GPU 0000:3b:00.0"
    Line(OFF_BUS, "NVRM: The NVIDIA ", rf"GPU {AT}(?s:.{{0,500}}?)fallen off the bus", precedes_load=True),
    # NVRM: nvAssertOkFailedNoLog: Assertion failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST] (0x0000000F) returned…
    Line(OFF_BUS, " [NV_ERR_", r"GPU_IS_LOST\]"),
    # nvidia 0000:3b:00.0: Unable to change power state from D3cold to D0, device inaccessible
    _of_driver("nvidia", OFF_BUS, "to D0, device inaccessible"),
    of_device(_NO_POWER, "GPU does not have the necessary power cables connected"),
    # NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x62:0x40:2015)
    of_device(INIT_FAILED, "RmInitAdapter failed"),
    Line(INIT_FAILED, "NVRM: GPU ", rf"{AT}: rm_init_adapter failed"),
    Line(INIT_FAILED, "NVRM: The NVIDIA ", "probe routine failed", precedes_load=True),
    *_failed_probes("nvidia", INIT_FAILED, precedes_load=True),
    # NVRM: nvAssertOkFailedNoLog: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned…
    Line(NEEDS_RESET, " [NV_ERR_", r"RESET_REQUIRED\]"),
    # NVRM: Rate limiting GSP RPC error prints for GPU at PCI:0000:9b:00 (…).  The GPU likely needs to be reset.
    # NVRM: _kgspBootGspRm: (the GPU is likely in a bad state and may need to be reset)
    of_device(NEEDS_RESET, " to be reset", "(?:(?<=GPU likely needs.{12})|(?<=in a bad state and may need.{12}))"),
    # NVRM: nvGpuOpsReportFatalError: uvm encountered global fatal error 0x60, requiring os reboot to recover.
    Line(NEEDS_REBOOT, "uvm encountered global fatal error"),
    # NVRM: knvlinkUpdatePostRxDetectLinkMask_IMPL: Getting peer1's postRxDetLinkMask failed!
    Line(_NO_NVLINK, "postRxDetLinkMask failed"),
)

_AMD = (
    # amdgpu 0000:c3:00.0: amdgpu: GPU reset(2) succeeded!
    Line("reset", "GPU reset(", r"\d{1,9}\) succeeded", follows_address=True, voids=("amdgpu-",)),
    # The other cards of a hive log only this one.
    Line("passed", "GPU reset succeeded, trying to resume", follows_address=True, voids=(_AMD_RESET,)),
    # [drm] Initialized amdgpu 3.64.0 for 0000:c3:00.0 on minor 1
    Line("reset", "amdgpu ", rf"(?<=Initialized amdgpu )[\d. ]{{1,24}}for {AT}", voids=("amdgpu-", "gpu-")),
    # amdgpu 0000:c3:00.0: amdgpu: uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!
    # amdgpu 0000:c3:00.0: amdgpu: 2 uncorrectable hardware errors detected in umc block; it may also count 0
    _of_driver("amdgpu", _AMD_ERROR, r"(?<!\b0 )(?<!\b0 new )uncorrectable hardware error"),
    _of_driver(
        "amdgpu",
        _AMD_RESET,
        r"GPU reset(?: begin|\(\d{1,9}\) failed| end with ret = -)",
        "ASIC reset failed",
        "GPU Recovery Failed",
        "might be in (?:an )?unrecoverable state",
        "device wedged, needs recovery",
        "amdgpu_device_ip_resume failed",
    ),
    # Older kernels give no address with these two.
    Line(_AMD_RESET, "amdgpu: The cp might be in an unrecoverable state", follows_address=True),
    Line(_AMD_RESET, "*ERROR* ", "GPU Recovery Failed", follows_address=True),
    # amdgpu 0000:c3:00.0: amdgpu: Fatal error during GPU init
    _of_driver("amdgpu", INIT_FAILED, "Fatal error during GPU init", "amdgpu_device_ip_(?:late_)?init failed"),
    *_failed_probes("amdgpu", INIT_FAILED),
    _of_driver("amdgpu", OFF_BUS, "device lost from bus", "to D0, device inaccessible"),
    # amdgpu 0000:c3:00.0: amdgpu: Saved bad pages 130 reaches threshold value 128
    _of_driver(
        "amdgpu",
        RETIRED_PAGES.name,
        r"Saved bad pages.{1,12} reaches threshold",
        r"RAS records:\d{1,9} exceed threshold",
    ),
    # kfd kfd: amdgpu: device 1002:74a1 NOT added due to errors
    Line(INIT_FAILED, " NOT added due to errors", r"(?<=device 1002:\w{4} NOT added due to errors)"),
    Line(_AMD_TIMEOUT, "*ERROR* ring ", r"[\w.]{1,20} timeout, signaled", follows_address=True),
    # amdgpu 0000:c3:00.0: amdgpu: ERROR: System is going to shutdown due to GPU SW CTF!
    _of_driver("amdgpu", _OVERHEATED, "shutdown due to GPU [SH]W CTF"),
    # A program can cause these too. The driver goes on to a reset if the card needs one.
    _of_driver(
        "amdgpu",
        _AMD_TIMEOUT,
        r"ring [\w.]{1,20} timeout, signaled",
        r"MES(?:\(\d\))? failed to respon",
        "SMU: I'm not done with your previous command",
        "SMU: .{0,80}response:0xFFFFFFFF",
    ),
)

_MELLANOX = (
    # mlx5_core 0000:5e:00.0: mlx5_health_try_recover:345:(pid 9): health recovery succeeded
    Line("reset", "health recovery succeeded", follows_address=True, voids=(_NIC_FIRMWARE, NIC_INIT_FAILED)),
    # mlx5_core 0000:5e:00.0: 126.016 Gb/s available PCIe bandwidth, limited by 16.0 GT/s PCIe x8 link at 0000:5d:00.0
    # (capable of 252.048 Gb/s with 16.0 GT/s PCIe x16 link)
    Line(
        NIC_NARROW,
        "mlx5_core ",
        rf"{AT}: [\d.]{{1,9}} Gb/s available PCIe bandwidth, limited by .{{0,24}} (x\d\d?) link.{{0,90}} (?!\2 )x\d",
    ),
    # mlx5_core 0000:5e:00.0: poll_health:971:(pid 0): device's health compromised - reached miss count
    of_device(_NIC_FIRMWARE, "health compromised"),
    of_device(_NIC_FIRMWARE, "unrecoverable hardware error"),
    of_device(_NIC_FIRMWARE, "leak of a command resource"),
    # mlx5_core 0000:5e:00.0: poll_health:955:(pid 0): Fatal error 1 detected
    # mlx5_core 0000:5e:00.0: print_health_info:431:(pid 0): Health issue observed, EQ error, severity(2) CRITICAL:
    _of_driver(
        "mlx5_core",
        _NIC_FIRMWARE,
        r"Fatal error [^3] detected",
        r"Health issue observed, [^,]{1,40}, severity\([0-2]\)",
        "PCI slot is unavailable",
        "health recovery (?:failed|flow aborted)",
    ),
    # Fatal error 3 is a function that was turned off, as a virtual one is when its host takes it back.
    _of_driver(
        "mlx5_core", _NIC_ERROR, "Fatal error 3 detected", r"Health issue observed, (?!High)[^,]{1,40}, severity\(3\)"
    ),
    # mlx5_core 0000:5e:00.0: mlx5_function_setup:1236:(pid 9): Firmware over 120000 MS in pre-initializing state, …
    _of_driver("mlx5_core", NIC_INIT_FAILED, "initializing state, aborting", "mlx5_(?:load|init)_one failed"),
    *_failed_probes("mlx5_core", NIC_INIT_FAILED),
    _of_driver("mlx5_core", _NIC_FIRMWARE, "Driver is in error state"),
    # mlx4_core 0000:5e:00.0: device is going to be reset
    _of_driver(
        "mlx4_core", _NIC_FIRMWARE, "device is going to be reset", "Internal error detected", "Fail to reset HCA"
    ),
    *_failed_probes("mlx4_core", NIC_INIT_FAILED),
    # mlx5_core 0000:5e:00.0: Port module event[error]: module 0, Cable error, High Temperature
    of_device(_NIC_HOT, "Cable error, High Temperature"),
    _of_driver("mlx5_core", _NIC_HOT, "High temperature on sensors", "Health issue observed, High temperature"),
    # mlx5_core 0000:5e:00.0 eth2: TX timeout detected
    _of_driver("mlx5_core", _NIC_STALLED, "TX timeout"),
    # mlx5_core 0000:5e:00.0 eth2: Link down, and systemd-networkd's "ib2: Lost carrier"
    Line(LINK_LOST, "mlx5_core ", rf"{AT} [\w.]{{1,16}}: Link down"),
    Line(LINK_LOST, "]: ", r"(?P<part>ib\w{1,14}): [Ll]ost carrier"),
)

DRIVER_LINES = (*_NVIDIA, *_AMD, *_MELLANOX)
