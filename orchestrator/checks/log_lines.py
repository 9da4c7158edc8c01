"""The lines of a kernel log that tell of hardware, and the cause that each kind stands for.

The wording is that of Linux's AER, EDAC, MCE, block and filesystem code. The devices' drivers are in driver_lines.py.
Every repeat in a pattern has a bound, so that no input can make a search slow.
"""

from orchestrator.causes import RESEAT, cause
from orchestrator.checks.driver_lines import DRIVER_LINES, of_device
from orchestrator.checks.host_memory import CORRECTED, LOST_DATA
from orchestrator.checks.pcie import AER_FATAL, AER_NONFATAL
from orchestrator.hardware.kernel_log import AT, Line
from orchestrator.model import Ending
from tasks.spec import Action

_NAME = r"(?P<part>[\w#-]{1,64})"
_A_DISK = rf"(?!loop|sr\d|fd\d|nbd){_NAME}"
_OPTIONAL_REQUEST = r"\d{1,20} op 0x\w{1,2}:\((?:DISCARD|WRITE_ZEROES|WRITE_SAME)"


def _kind(name: str, verdict: str, action: Action, ending: Ending, what: str, cure: str = "") -> str:
    return cause(name, verdict, action, ending, what, cure).name


_RESET, _QUIET, _BMC = Ending.LOAD_TEST, Ending.QUIET_DAY, "read its BMC's log"
_AER_CORRECTED = _kind("aer-corrected", "warn", "inspect", _QUIET, "its PCIe link has many corrected errors", RESEAT)
_MACHINE_CHECK = _kind("machine-check", "fail", "inspect", _RESET, "the host had an uncorrected hardware error", _BMC)
_RECOVERABLE = _kind("hardware-recoverable", "warn", "inspect", _QUIET, "the host survived a hardware error", _BMC)
_CORRECTED = _kind("hardware-corrected", "warn", "inspect", _QUIET, "the host corrects many hardware errors", _BMC)
_DISK = _kind(
    "disk-error", "fail", "inspect", _QUIET, "the disk has I/O errors", "read its SMART data, and replace it if bad"
)
_FILESYSTEM = _kind(
    "filesystem-error", "fail", "inspect", _RESET, "its filesystem is damaged", "check the disk, then repair it"
)


LINES = (
    # Linux version 6.8.0-45-generic (buildd@…), and journalctl's "-- Boot 5f1c… --" or "-- Reboot --"
    Line("boot", "Linux version ", r"\d{1,2}\.\d{1,3}\.\d", voids=("",)),
    Line("boot", "-- Boot ", r"[0-9a-f]{32} --", voids=("",)),
    Line("boot", "-- Reboot --", voids=("",)),
    # fleetmark: reset 0000:3b:00.0, which an operator may write where no dataset remembers the repair
    Line("reset", "fleetmark: reset ", AT, voids=("",)),
    *DRIVER_LINES,
    # pcieport 0000:3a:02.0: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer, (Requester ID)
    of_device(AER_FATAL.name, "PCIe Bus Error: severity=Uncorrect", r"(?:ed|able) \(Fatal"),
    of_device(AER_NONFATAL.name, "PCIe Bus Error: severity=Uncorrect", r"(?:ed|able) \(Non-Fatal"),
    of_device(_AER_CORRECTED, "PCIe Bus Error: severity=Correct"),
    # nvidia 0000:3b:00.0: AER: can't recover (no error_detected callback)
    Line("aer-victim", "AER: can't recover", follows_address=True, locates=AER_FATAL.name),
    # EDAC MC0: 3 CE memory read error on CPU_SrcID#0_MC#1_Chan#2_DIMM#0 (channel:2 slot:0 …)
    Line(CORRECTED.name, "EDAC MC", rf"\d{{1,3}}: (?P<count>\d{{1,9}}) CE (?:.{{0,80}}?\bon {_NAME})?"),
    Line(LOST_DATA.name, "EDAC MC", rf"\d{{1,3}}: (?P<count>\d{{1,9}}) UE (?:.{{0,80}}?\bon {_NAME})?"),
    # mce: Uncorrected hardware memory error in user-access at 3f8a2c1000
    Line(_MACHINE_CHECK, "mce: Uncorrected hardware memory error"),
    # mce: [Hardware Error]: CPU 12: Machine Check Exception: 5 Bank 4: be00000000800400
    Line(_MACHINE_CHECK, "[Hardware Error]: CPU ", r"\d{1,5}: Machine Check Exception"),
    Line(_CORRECTED, "mce: [Hardware Error]: Machine check events logged"),
    # {3}[Hardware Error]: event severity: recoverable
    Line(_CORRECTED, "[Hardware Error]: event severity: corrected"),
    Line(_RECOVERABLE, "[Hardware Error]: event severity: recoverable"),
    Line(_MACHINE_CHECK, "[Hardware Error]: event severity: fatal"),
    # I/O error, dev nvme2n1, sector 2048 op 0x0:(READ); loop devices, optical drives and floppies are no disks
    # A request that a disk does not support, or that another path will serve, is reported in the same form.
    *(
        Line(_DISK, " error, dev ", rf"(?<={error} error, dev ){_A_DISK}, sector(?! {_OPTIONAL_REQUEST})")
        for error in ("I/O", "critical medium", "critical target", "protection", "timeout", "device offline")
    ),
    Line(_DISK, "Buffer I/O error on dev", rf"(?:ice)? {_A_DISK}"),
    # EXT4-fs error (device nvme2n1p1): ext4_find_entry:1455: …, and "XFS (md0): Log I/O Error … Shutting down …"
    Line(_FILESYSTEM, "EXT4-fs error (device ", rf"(?!loop){_NAME}"),
    Line(_FILESYSTEM, "XFS (", rf"(?!loop){_NAME}\): .{{0,200}}Shutting down filesystem"),
)
