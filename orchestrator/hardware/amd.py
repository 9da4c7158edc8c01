"""AMD GPUs and their sensors, through amdsmi. Only a host with ROCm can import it, so each function does."""

import importlib
import os
import re
import sys
from pathlib import Path
from typing import Any

from orchestrator.hardware import pci, peaks
from orchestrator.hardware.found import Found, Problem, Resource, unidentified
from orchestrator.hardware.sensors import Load, State
from orchestrator.hardware.vendor import NoDriver, Vendor
from tasks.spec import Device, Kind

# By PCI device number. amdsmi takes its names from libdrm's amdgpu.ids, and with an older one it calls these
# "AMD Radeon Graphics" or "MI300X-O" (dstackai/dstack 2900, vllm-project/vllm 16263).
_INSTINCTS = {
    "MI210": ("0x740f",),
    "MI250X": ("0x7408",),
    "MI250X / MI250": ("0x740c",),
    "MI300A": ("0x74a0",),
    "MI300X": ("0x74a1", "0x74a9", "0x74b5", "0x74bd"),
    "MI308X": ("0x74a2", "0x74a8", "0x74b6"),
    "MI325X": ("0x74a5", "0x74b9"),
    "MI350X": ("0x75a0", "0x75b0"),
    "MI355X": ("0x75a3", "0x75b3"),
}
# amdsmi makes a UUID even of a serial number that the driver lacks, and gives as all zeros or all ones.
_NO_UUID = re.compile(r"N/A|[0-]+|.*-8000-0{12}|.*-80ff-f{12}")
_DTYPES = {
    "gfx90a": ("fp64", "fp32", "bf16", "fp16", "int8"),
    "gfx942": ("fp64", "fp32", "tf32", "bf16", "fp16", "fp8", "int8"),
    "gfx950": ("fp64", "fp32", "bf16", "fp16", "fp8", "int8"),
}
_OTHER_DTYPES = ("fp64", "fp32", "bf16", "fp16")
_PCIE_GENERATIONS = {1000 * gt_per_s: number for gt_per_s, number in pci.GENERATIONS.items()}  # by MT/s
# amdsmi's violation flags, under the names that NVML's reasons have in the dataset.
_THROTTLE_REASONS = {
    "active_ppt_pwr": "sw_power_cap",
    "active_socket_thrm": "sw_thermal_slowdown",
    "active_hbm_thrm": "sw_thermal_slowdown",
    "active_vr_thrm": "sw_thermal_slowdown",
    "active_prochot_thrm": "hw_thermal_slowdown",
}


class Amd(Vendor):
    kind: Kind = "rocm"
    resource: Resource = "GPU"
    jax_platform = "gpu"
    library = "amdsmi"
    kernel_driver = "amdgpu"
    pci_vendor = pci.AMD
    has_sensors = True
    visibility_variables = ("HIP_VISIBLE_DEVICES",)
    container_variable = "AMD_VISIBLE_DEVICES"
    device_files = "dri/renderD*"
    error_pattern = (
        r"HIP (\w+ )?error|hipError|HIP_ERROR_|No HIP GPUs|HSA_STATUS_|(?i:(hip|roc)[a-z]+_status_|miopenStatus)"
        r"|RCCL error|Memory access fault by GPU"
    )

    def discover(self, root: Path) -> list[Found]:
        return _discover()

    def sensors(self, device: Device) -> "Sensors":
        return Sensors(device)

    def is_in_torch(self, version: Any) -> bool:
        return bool(version.hip)

    def mistaken_by_torch(self, device: Device, seen: Any) -> str | None:
        if f"{seen.pci_bus_id:02x}" == (device.pci_address or "::").split(":")[1]:
            return None
        return f"torch opened the GPU on PCI bus {seen.pci_bus_id:02x} in its place: check ROCR_VISIBLE_DEVICES"


def variables_for_ray() -> dict[str, str]:
    """Slurm names a job's GPUs in ROCR_VISIBLE_DEVICES, which Ray refuses by itself. HIP numbers those from 0."""
    given = os.environ.get("ROCR_VISIBLE_DEVICES")
    if given is None or "HIP_VISIBLE_DEVICES" in os.environ or os.path.exists("/dev/nvidiactl"):
        return {}
    return {"HIP_VISIBLE_DEVICES": ",".join(map(str, range(len(given.split(",")) if given else 0)))}


def _library() -> Any:
    """The host's own amdsmi goes first. Any other binds to the host's native library, and fails on another version."""
    rocm = os.environ.get("ROCM_HOME") or os.environ.get("ROCM_PATH") or "/opt/rocm"
    sys.path.insert(0, folder := f"{rocm}/share/amd_smi")
    try:
        return importlib.import_module("amdsmi")
    finally:
        sys.path.remove(folder)


def _discover() -> list[Found]:
    try:
        amdsmi = _library()
    except Exception as error:  # without its native library, even the import raises what it likes
        raise NoDriver(f"{error}; it comes with ROCm 6.4 or newer, in /opt/rocm or ROCM_PATH", is_ours=True) from error
    if not hasattr(amdsmi, "amdsmi_get_gpu_enumeration_info"):
        raise NoDriver("it is older than that of ROCm 6.4: update ROCm", is_ours=True)
    try:
        amdsmi.amdsmi_init()
        handles = amdsmi.amdsmi_get_processor_handles()
    except Exception as error:  # where the native library could not be loaded, the binding fails in its own code
        raise NoDriver(error, is_ours=not isinstance(error, amdsmi.AmdSmiException)) from error
    found = []
    for index, handle in enumerate(handles):
        try:
            found.append(_describe(index, handle))
        except amdsmi.AmdSmiException as error:
            problem = Problem("error", f"GPU {index} does not answer amdsmi ({error}): look for amdgpu errors in dmesg")
            found.append(unidentified(f"gpu-{index}", "GPU", problem, index, ray_id=str(index)))
    return found


def _describe(index: int, handle: Any) -> Found:
    import amdsmi

    asic = amdsmi.amdsmi_get_gpu_asic_info(handle)
    hip_number = str(amdsmi.amdsmi_get_gpu_enumeration_info(handle)["hip_id"])
    link = ask("get_pcie_info", handle).get("pcie_static", {})
    address, uuid = amdsmi.amdsmi_get_gpu_device_bdf(handle), _uuid_of(handle)
    device = Device(
        device_id=uuid or f"gpu-{address}",
        kind="rocm",
        name=_name_of(asic["market_name"], asic.get("device_id")),
        index=index,
        arch=asic["target_graphics_version"],
        cores=_number(asic["num_compute_units"]),
        max_clock_mhz=_number(ask("get_clock_info", handle, amdsmi.AmdSmiClkType.GFX).get("max_clk")),
        memory_gb_per_s=_number(ask("get_gpu_vram_info", handle).get("vram_max_bandwidth")) or None,
        memory_bytes=amdsmi.amdsmi_get_gpu_memory_total(handle, amdsmi.AmdSmiMemoryType.VRAM),
        dtypes=_DTYPES.get(asic["target_graphics_version"], _OTHER_DTYPES),
        pci_address=address,
        pcie_generation=_PCIE_GENERATIONS.get(link.get("max_pcie_speed")),
        pcie_width=_number(link.get("max_pcie_width")),
    )
    board = {k: v for k, v in ask("get_gpu_board_info", handle).items() if v not in ("", "N/A")}
    return Found(
        device=device,
        resource="GPU",
        has_uuid=bool(uuid),
        ray_ids=(hip_number,),
        env={"HIP_VISIBLE_DEVICES": hip_number, "CUDA_VISIBLE_DEVICES": None},
        serial=board.get("product_serial"),
        part_number=board.get("model_number"),
        driver_version=ask("get_gpu_driver_info", handle).get("driver_version"),
        firmware_version=ask("get_gpu_vbios_info", handle).get("version"),
    )


def _name_of(market_name: str, pci_device: str | None) -> str:
    by_number = (f"AMD Instinct {name}" for name, numbers in _INSTINCTS.items() if pci_device in numbers)
    return market_name if peaks.models_named(market_name) else next(by_number, market_name)


def _uuid_of(handle: Any) -> str | None:
    """A card's partitions may all report its UUID, so the later ones get their number too, unless the UUID's second
    byte has it already (ROCm/rocm-systems 3977). Comparing them would not do: a container may see only one."""
    uuid = ask("get_gpu_device_uuid", handle)
    if not uuid or _NO_UUID.fullmatch(uuid):
        return None
    partition = _number(ask("get_gpu_kfd_info", handle).get("current_partition_id"))
    return f"{uuid}-p{partition}" if partition and uuid[2:4] != f"{partition:02x}" else uuid


def throttle_reasons(handle: Any) -> tuple[str, ...] | None:
    violations = ask("get_violation_status", handle)
    reasons = (name for flag, name in _THROTTLE_REASONS.items() if violations.get(flag) is True)
    return tuple(dict.fromkeys(reasons)) if violations else None


def power_limits_w(handle: Any) -> tuple[float | None, float | None]:
    """Its own, and the default."""
    microwatts = ask("get_power_cap_info", handle)
    limit, default = (_number(microwatts.get(key)) for key in ("power_cap", "default_power_cap"))
    return limit / 1e6 if limit else None, default / 1e6 if default else None


class Sensors:
    def __init__(self, device: Device) -> None:
        amdsmi = _library()
        amdsmi.amdsmi_init()
        self._handle = amdsmi.amdsmi_get_processor_handles()[device.index]

    def under_load(self) -> Load:
        import amdsmi

        handle = self._handle
        clock = ask("get_clock_info", handle, amdsmi.AmdSmiClkType.GFX)
        power = ask("get_power_info", handle)
        link = ask("get_pcie_info", handle).get("pcie_metric", {})
        hotspot = amdsmi.AmdSmiTemperatureType.HOTSPOT, amdsmi.AmdSmiTemperatureMetric.CURRENT
        return Load(
            sm_clock_mhz=_number(clock.get("clk")),
            throttle_reasons=throttle_reasons(handle),
            # MI300 and later report the first, earlier cards the second.
            power_w=_number(power.get("current_socket_power")) or _number(power.get("average_socket_power")),
            temperature_c=_number(ask("get_temp_metric", handle, *hotspot)),
            memory_clock_mhz=_number(ask("get_clock_info", handle, amdsmi.AmdSmiClkType.MEM).get("clk")),
            pcie_generation=_PCIE_GENERATIONS.get(link.get("pcie_speed")),
            pcie_width=_number(link.get("pcie_width")),
        )

    def state(self) -> State:
        import amdsmi

        limit_w, default_w = power_limits_w(self._handle)
        errors = ask("get_gpu_total_ecc_count", self._handle)
        clock = ask("get_clock_info", self._handle, amdsmi.AmdSmiClkType.GFX)
        return State(
            power_limit_w=limit_w,
            default_power_limit_w=default_w,
            max_sm_clock_mhz=_number(clock.get("max_clk")),
            ecc_corrected=_number(errors.get("correctable_count")),
            ecc_uncorrected=_number(errors.get("uncorrectable_count")),
        )

    def process_ids(self) -> list[int] | None:
        processes = ask("get_gpu_process_list", self._handle)
        if not isinstance(processes, list):
            return None
        # A process that has only opened the driver is listed for every GPU.
        return [process["pid"] for process in processes if process["memory_usage"]["vram_mem"]]


def ask(query: str, *arguments: object) -> Any:
    """Any query may be unsupported on a given card, driver or ROCm; its answer is then an empty dict."""
    import amdsmi

    try:
        return getattr(amdsmi, f"amdsmi_{query}")(*arguments)
    except (amdsmi.AmdSmiException, AttributeError):
        return {}


def _number(answer: object) -> Any:
    """amdsmi says "N/A" for what it does not know."""
    return answer if isinstance(answer, int | float) else None
