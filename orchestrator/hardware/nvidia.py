"""NVIDIA GPUs and MIG slices, and their sensors, through NVML."""

import os
import re
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from orchestrator.hardware import pci, torch_build
from orchestrator.hardware.found import Found, Problem, Resource, unidentified
from orchestrator.hardware.gpu_facts import asks_for_reset, has_pcie
from orchestrator.hardware.nvidia_health import CLOCK_REASONS, TEMPERATURE, ask_any, throttle_reasons
from orchestrator.hardware.sensors import Load, State
from orchestrator.hardware.vendor import NoDriver, Vendor
from tasks.spec import Device, Kind

_RECOVERY_ACTION, _PROHIBITED, _VGPU = 230, 2, 2  # NVML's numbers for a field, a compute mode and a virtualization mode
_CONTEXT_BYTES = 64 * 2**20  # any process on a card holds more
_NO_PERMISSION, _NO_LIBRARY = 4, 12  # NVML's errors
_FIRST_CAPABILITY = {
    "fp64": (0, 0),
    "fp32": (0, 0),
    "tf32": (8, 0),
    "bf16": (8, 0),
    "fp16": (7, 0),
    "fp8": (8, 9),
    "int8": (7, 5),
}


class Nvidia(Vendor):
    kind: Kind = "cuda"
    resource: Resource = "GPU"
    jax_platform = "gpu"
    library = "NVML"
    kernel_driver = "nvidia"
    pci_vendor = pci.NVIDIA
    has_sensors = True
    visibility_variables = ("CUDA_VISIBLE_DEVICES",)
    container_variable = "NVIDIA_VISIBLE_DEVICES"
    device_files = "nvidia[0-9]*"
    error_pattern = (
        r"(?i:cuda (\w+ )?(error|failure))|CUDA_ERROR_|cudaError|CUDA driver initialization|No CUDA GPUs"
        r"|cudaGetDeviceCount|CU[A-Z]+_STATUS_|cu(BLAS|DNN|FFT)\w* error|NVMLError|\bXid\b"
        r"|NVLink error|fallen off the bus"
    )

    def __init__(self, asks_cuda: bool = True) -> None:
        self._asks_cuda = asks_cuda

    def discover(self, root: Path) -> list[Found]:
        return _discover(self._asks_cuda)

    def sensors(self, device: Device) -> "Sensors":
        return Sensors(device)

    def why_refusing(self, device: Device) -> Problem | None:
        pynvml.nvmlInit()
        try:
            evidence = _sign_of_damage(pynvml.nvmlDeviceGetHandleByUUID(_uuid_of(device)))
        except pynvml.NVMLError as error:
            evidence = f"NVML answers `{error}`"
        return _broken(f"CUDA calls it busy or unavailable, and {evidence}") if evidence else None

    def why_unsupported(self, found: Found) -> Problem | None:
        cuda_of_driver = _ask(pynvml.nvmlSystemGetCudaDriverVersion_v2)
        return torch_build.why_unfit(found, torch_build.installed_cuda(), cuda_of_driver)

    def is_in_torch(self, version: Any) -> bool:
        return bool(version.cuda)

    def mistaken_by_torch(self, device: Device, seen: Any) -> str | None:
        if _uuid_of(device).startswith("GPU-") and f"GPU-{seen.uuid}" != _uuid_of(device):
            return f"torch opened GPU-{seen.uuid} in its place: check how the container maps its GPUs"
        return None


def _discover(asks_cuda: bool) -> list[Found]:
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise NoDriver(error, is_ours=getattr(error, "value", None) in (_NO_PERMISSION, _NO_LIBRARY)) from error
    cuda_order = _cuda_order() if asks_cuda and count > 1 else []  # CUDA is slow to start
    found = []
    for index in range(count):
        try:
            found += _discover_card(index, cuda_order if len(cuda_order) == count else [])
        except pynvml.NVMLError as error:
            problem = _broken(f"GPU {index} does not answer NVML ({error})")
            found.append(unidentified(f"gpu-{index}", "GPU", problem, index, ray_id=str(index)))
    return found


def _broken(evidence: str) -> Problem:
    if "is lost" in evidence:  # a reset cannot reach a card that has left the bus
        return Problem(
            "error", f"it has fallen off the bus; reboot the host. Evidence: {evidence}", "reboot", "off-bus"
        )
    message = f"it is broken, not busy; reset it with `nvidia-smi -r`. Evidence: {evidence}"
    return Problem("error", message, "reset-gpu", "needs-reset")


def _sign_of_damage(handle: Any) -> str | None:
    """Of a card that refuses work. Raises what NVML answers where that is more than "not supported"."""
    for field in _ask(pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION]) or ():
        if not field.nvmlReturn and field.value.uiVal:
            return f"NVML asks for recovery action {field.value.uiVal}" if asks_for_reset(field.value.uiVal) else None
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, handle)
    try:
        others = [p for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle) if p.pid != os.getpid()]
        used_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used
    except pynvml.NVMLError as error:
        if re.search(r"(?i)not supported|permissions|function not found", str(error)):
            return None
        raise
    # A container is not shown the processes of others, but is shown the memory that they hold.
    is_held = bool(others) or used_bytes > _CONTEXT_BYTES
    return None if is_held or mode == _PROHIBITED else "no other process is on it"


def why_not_idle(device: Device) -> str | None:
    """Opens no context. A card of which NVML cannot say that it is idle is not taken to be."""
    try:
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(_uuid_of(device))
        if processes := _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle):
            return f"another process (pid {', '.join(str(process.pid) for process in processes)}) is using it"
        used_bytes = pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used
    except pynvml.NVMLError as error:
        return f"NVML does not say whether it is in use ({error})"
    return f"another process holds {used_bytes // 2**20:,} MiB of its memory" if used_bytes > _CONTEXT_BYTES else None


def _discover_card(index: int, cuda_order: list[str]) -> list[Found]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    card_uuid = pynvml.nvmlDeviceGetUUID(handle)
    capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
    cuda_cores = _ask(pynvml.nvmlDeviceGetNumGpuCores, handle)
    cores_per_sm = 64 if (7, 0) <= capability <= (8, 0) or capability == (6, 0) else 128
    name = pynvml.nvmlDeviceGetName(handle)
    module = _ask(pynvml.nvmlDeviceGetModuleId, handle)  # its place on a baseboard, if it is on one
    is_vgpu = _ask(pynvml.nvmlDeviceGetVirtualizationMode, handle) == _VGPU
    card = Found(
        device=Device(
            device_id=card_uuid,
            kind="cuda",
            name=name,
            index=index,
            arch="{}.{}".format(*capability),
            cores=cuda_cores and cuda_cores // cores_per_sm,
            max_clock_mhz=None if is_vgpu else _ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
            memory_gb_per_s=_memory_gb_per_s(handle),
            memory_bytes=getattr(_ask(pynvml.nvmlDeviceGetMemoryInfo, handle), "total", 0),
            dtypes=tuple(dtype for dtype, first in _FIRST_CAPABILITY.items() if capability >= first),
            pci_address=getattr(_ask(pynvml.nvmlDeviceGetPciInfo, handle), "busId", "")[-12:].lower() or None,
            pcie_generation=_ask(pynvml.nvmlDeviceGetGpuMaxPcieLinkGeneration, handle) if has_pcie(name) else None,
            pcie_width=_ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle) if has_pcie(name) else None,
        ),
        resource="GPU",
        locks=card_uuid if _ask(pynvml.nvmlDeviceGetComputeMode, handle) else None,  # 0 lets processes share it
        ray_ids=(str(cuda_order.index(card_uuid) if card_uuid in cuda_order else index), card_uuid),
        env={"CUDA_VISIBLE_DEVICES": card_uuid},
        serial=_ask(pynvml.nvmlDeviceGetSerial, handle) or None,
        part_number=_ask(pynvml.nvmlDeviceGetBoardPartNumber, handle) or None,
        slot=f"module {module}" if module and re.search(r"SXM|HBM|\b(H200|G?B\d00)$", name) else None,
        inforom_version=_ask(pynvml.nvmlDeviceGetInforomImageVersion, handle) or None,
        driver_version=_ask(pynvml.nvmlSystemGetDriverVersion),
        firmware_version=_ask(pynvml.nvmlDeviceGetVbiosVersion, handle),
    )
    mig_mode = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if not mig_mode or not mig_mode[0]:
        return [card]
    empty = Problem("unavailable", "MIG is on but the card has no instance: create one, or turn MIG off")
    return _mig_slices(handle, card) or [replace(card, problem=empty)]


def _memory_gb_per_s(handle: Any) -> float | None:
    clock_mhz = _ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
    bits = _ask(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
    return 2 * clock_mhz * bits / 8e3 if clock_mhz and bits else None


def _mig_slices(handle: Any, card: Found) -> list[Found]:
    slices = []
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        if (instance := _ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place)) is None:
            continue
        slice_uuid = pynvml.nvmlDeviceGetUUID(instance)
        attributes = pynvml.nvmlDeviceGetAttributes(instance)
        device = replace(
            card.device,
            device_id=slice_uuid,
            name=pynvml.nvmlDeviceGetName(instance),
            cores=attributes.multiprocessorCount,
            memory_bytes=attributes.memorySizeMB * 2**20,
            memory_gb_per_s=None,
        )
        ray_ids = (*card.ray_ids, slice_uuid)
        slices.append(replace(card, device=device, ray_ids=ray_ids, env={"CUDA_VISIBLE_DEVICES": slice_uuid}))
    return slices


def _cuda_order() -> list[str]:
    """The UUIDs by CUDA's numbers, which are the ones that Ray hands out and need not be NVML's."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError):
        return []
    count = 0 if status else driver.cuDeviceGetCount()[1]
    answers = [driver.cuDeviceGetUuid(driver.cuDeviceGet(ordinal)[1]) for ordinal in range(count)]
    return [f"GPU-{uuid.UUID(bytes=bytes(answer.bytes))}" for failed, answer in answers if not failed]


class Sensors:
    def __init__(self, device: Device) -> None:
        pynvml.nvmlInit()
        self._own = pynvml.nvmlDeviceGetHandleByUUID(_uuid_of(device))
        is_slice = _uuid_of(device).startswith("MIG-")
        self._card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self._own) if is_slice else self._own

    def under_load(self) -> Load:
        card = self._card
        clock_mhz = _ask(pynvml.nvmlDeviceGetClockInfo, card, pynvml.NVML_CLOCK_SM)
        return Load(
            sm_clock_mhz=clock_mhz,
            throttle_reasons=throttle_reasons(_ask(ask_any, CLOCK_REASONS, card)),
            power_w=_watts(_ask(pynvml.nvmlDeviceGetPowerUsage, card)),
            temperature_c=_ask(ask_any, TEMPERATURE, card, pynvml.NVML_TEMPERATURE_GPU),
            memory_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, card, pynvml.NVML_CLOCK_MEM),
            pcie_generation=_ask(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, card),
            pcie_width=_ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, card),
        )

    def state(self) -> State:
        card = self._card
        remaps = _ask(pynvml.nvmlDeviceGetRemappedRows, card)
        corrected, uncorrected = (
            _ask(pynvml.nvmlDeviceGetTotalEccErrors, card, kind, pynvml.NVML_VOLATILE_ECC)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        return State(
            power_limit_w=_watts(_ask(pynvml.nvmlDeviceGetEnforcedPowerLimit, card)),
            default_power_limit_w=_watts(_ask(pynvml.nvmlDeviceGetPowerManagementDefaultLimit, card)),
            max_sm_clock_mhz=_ask(pynvml.nvmlDeviceGetMaxClockInfo, card, pynvml.NVML_CLOCK_SM),
            ecc_corrected=corrected,
            ecc_uncorrected=uncorrected,
            remapped_rows=remaps and remaps[0] + remaps[1],
            remap_pending=remaps and bool(remaps[2]),
            remap_failed=remaps and bool(remaps[3]),
        )

    def process_ids(self) -> list[int] | None:
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._own)
        return None if processes is None else [process.pid for process in processes]


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """Any query may be unsupported on a given card or driver; its answer is then None."""
    try:
        return query(*arguments)
    except pynvml.NVMLError:
        return None


def _uuid_of(device: Device) -> str:
    """Without the host's name, which goes before a UUID that another machine reports too."""
    return device.device_id.rpartition(":")[2]


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000
