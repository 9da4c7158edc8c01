"""An NVIDIA GPU's health, through NVML alone: no CUDA context is made, so a running job is not disturbed."""

import ctypes
from collections.abc import Sequence
from typing import Any

import pynvml

from orchestrator.hardware.gpu_facts import Fabric, GpuFacts

# Numbers from nvml.h, since older bindings lack the names.
_FIELDS = {
    "retired_single_bit": 29,
    "retired_double_bit": 30,
    "retirement_pending": 31,
    "memory_temperature": 82,
    "link_mb_per_s": 90,
    "link_count": 91,
    "pcie_replays": 94,
    "recovery_action": 230,
}
# Of one link. NVLink 5 has none of the first three, and earlier links have none of the others.
_LINK_FIELDS = {
    161: "replays",
    162: "recoveries",
    163: "crc_errors",
    206: "malformed_packets",
    207: "buffer_overruns",
    208: "receive_errors",
    209: "remote_errors",
    210: "general_errors",
    211: "integrity_errors",
    215: "recoveries",
    219: "effective_errors",
    221: "symbol_errors",
}
_LINK_MB_PER_S, _FAILED_RECOVERIES = 164, 214
_MOST_LINKS = 18  # where the driver does not give their number
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by nvmlValueType_t
_CORRECTED, _UNCORRECTED, _VOLATILE, _AGGREGATE = 0, 1, 0, 1
_CORES, _MEMORY_MAX = 0, 2  # a temperature's sensor, and a threshold
_GPU_IS_LOST, _RESET_REQUIRED = 15, 16
# Older drivers have only the second of each, which CUDA 14 removes.
CLOCK_REASONS = ("GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons")
TEMPERATURE = ("GetTemperatureV", "GetTemperature")
THROTTLE_REASONS = {
    0x2: "applications_clocks",
    0x4: "sw_power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal_slowdown",
    0x40: "hw_thermal_slowdown",
    0x80: "hw_power_brake",
    0x100: "display_clocks",
}
# The newest first. The second adds the health mask to the third, and the first its summary.
_FABRIC_QUERIES = (
    ("GetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v3_t"),
    ("GetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t"),
    ("GetGpuFabricInfo", "c_nvmlGpuFabricInfo_t"),
)
_REGISTRATIONS = {1: "not started", 2: "in progress", 3: "completed"}
# By the shift of a field of two bits in the health mask, which is 1 for true and 2 for false.
_IMPAIRMENTS = {0: "degraded bandwidth", 4: "an unhealthy route"}
_RECOVERIES = {2: "a route's recovery", 6: "a recovery from an access timeout"}
_MISCONFIGURATIONS = {  # by the four bits that follow those
    2: "a wrong system GUID",
    3: "a wrong chassis serial number",
    4: "no partition",
    5: "too few NVLinks",
    6: "incompatible GPU firmware",
    7: "an invalid location",
    8: "an invalid GPU state",
}
_BAD_SUMMARIES = {2: "an unhealthy fabric", 3: "limited capacity"}


def throttle_reasons(bits: int | None) -> tuple[str, ...] | None:
    return None if bits is None else tuple(name for bit, name in THROTTLE_REASONS.items() if bits & bit)


def read_card(index: int) -> GpuFacts:
    try:
        pynvml.nvmlInit()
        return _read(index, pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError as error:
        if getattr(error, "value", None) == _RESET_REQUIRED:
            return GpuFacts(index=index, recovery_action=1)
        return GpuFacts(index=index, trouble=str(error))


def nvlink_domain(index: int) -> str | None:
    try:
        pynvml.nvmlInit()
        fabric = _fabric(pynvml.nvmlDeviceGetHandleByIndex(index))
    except pynvml.NVMLError:
        return None
    return fabric.domain if fabric else None


def _read(index: int, card: Any) -> GpuFacts:
    fields = dict(zip(_FIELDS, field_values(card, list(_FIELDS.values())), strict=True))
    _, uncorrectable_remaps, remap_pending, remap_failed = ask("GetRemappedRows", card) or (None,) * 4
    states = [ask("GetNvLinkState", card, link) for link in range(fields["link_count"] or _MOST_LINKS)]
    sram = _filled("GetSramEccErrorStatus", card, "c_nvmlEccSramErrorStatus_v1_t")
    up = [link for link, state in enumerate(states) if state]
    failed_recoveries = field_values(card, [(_FAILED_RECOVERIES, link) for link in up])
    speeds = [fields["link_mb_per_s"], *field_values(card, [(_LINK_MB_PER_S, link) for link in up])]
    channel_pending, tpc_pending = ask("GetRepairStatus", card) or (None, None)
    is_mig, _ = ask("GetMigMode", card) or (False, None)
    retired = [pages for name in ("retired_single_bit", "retired_double_bit") if (pages := fields[name]) is not None]
    milliwatts, default_milliwatts = ask("GetEnforcedPowerLimit", card), ask("GetPowerManagementDefaultLimit", card)
    counters = {
        "pcie_replays": fields["pcie_replays"],
        "ecc_corrected": ask("GetTotalEccErrors", card, _CORRECTED, _VOLATILE),
        "retired_double_bit": fields["retired_double_bit"],
        **_link_counters(card, up),
    }
    return GpuFacts(
        index=index,
        recovery_action=fields["recovery_action"],
        volatile_uncorrected=ask("GetTotalEccErrors", card, _UNCORRECTED, _VOLATILE),
        aggregate_uncorrected=ask("GetTotalEccErrors", card, _UNCORRECTED, _AGGREGATE),
        aggregate_corrected=ask("GetTotalEccErrors", card, _CORRECTED, _AGGREGATE),
        uncorrectable_remaps=uncorrectable_remaps,
        repair_pending=_flag(fields["retirement_pending"] if remap_pending is None else remap_pending),
        repair_failed=_flag(remap_failed),
        unrepairable_memory=_flag(ask("GetUnrepairableMemoryFlag_v1", card)),
        channel_repair_pending=_flag(channel_pending),
        tpc_repair_pending=_flag(tpc_pending),
        retired_pages=sum(retired) if retired else None,
        sram_threshold_exceeded=_flag(sram and sram.bThresholdExceeded),
        memory_temperature_c=fields["memory_temperature"] or None,
        max_memory_temperature_c=ask("GetTemperatureThreshold", card, _MEMORY_MAX) or None,
        links=tuple(map(bool, states)) if fields["link_count"] else tuple(bool(s) for s in states if s is not None),
        link_gb_per_s=max(filter(None, speeds), default=0) / 1000 or None,
        failed_link_recoveries=sum(filter(None, failed_recoveries)) or None,
        fabric=_fabric(card),
        is_mig=bool(is_mig),
        temperature_c=ask_any(TEMPERATURE, card, _CORES),
        throttle_reasons=throttle_reasons(ask_any(CLOCK_REASONS, card)),
        power_limit_w=milliwatts and milliwatts / 1000,
        default_power_limit_w=default_milliwatts and default_milliwatts / 1000,
        pcie_generation=ask("GetMaxPcieLinkGeneration", card),
        pcie_width=ask("GetCurrPcieLinkWidth", card),
        counters={name: value for name, value in counters.items() if value is not None},
    )


def _fabric(card: Any) -> Fabric | None:
    answers = (_filled(query, card, structure) for query, structure in _FABRIC_QUERIES)
    info = next((answer for answer in answers if answer is not None), None)
    if info is None or info.state not in _REGISTRATIONS:
        return None
    mask, summary = getattr(info, "healthMask", 0), _BAD_SUMMARIES.get(getattr(info, "healthSummary", 0))
    impairments = tuple(text for shift, text in _IMPAIRMENTS.items() if mask >> shift & 0b11 == 1)
    recoveries = tuple(text for shift, text in _RECOVERIES.items() if mask >> shift & 0b11 == 1)
    if summary and not (impairments or recoveries):  # for a reason that is newer than these tables
        impairments = (summary,)
    # NCCL uses NVLink among the ranks that agree in both, once all have registered (NVIDIA/nccl, src/mnnvl.cc).
    cluster, registration = bytes(info.clusterUuid), _REGISTRATIONS[info.state]
    return Fabric(
        registration=registration,
        domain=f"{cluster.hex()}.{info.cliqueId}" if any(cluster) and registration == "completed" else None,
        error=info.status,
        misconfiguration=_MISCONFIGURATIONS.get(mask >> 8 & 0b1111, ""),
        impairments=impairments,
        recoveries=recoveries,
    )


def _link_counters(card: Any, links: Sequence[int]) -> dict[str, int]:
    asked = [(field, link) for link in links for field in _LINK_FIELDS]
    values = zip(asked, field_values(card, asked), strict=True)
    return {f"nvlink_{_LINK_FIELDS[field]}/{link}": value for (field, link), value in values if value is not None}


def field_values(card: Any, fields: Sequence[object]) -> list[int | None]:
    answers = ask("GetFieldValues", card, fields) if fields else None
    if answers is None:
        return [None] * len(fields)
    return [None if a.nvmlReturn else int(getattr(a.value, _VALUE_MEMBERS[a.valueType])) for a in answers]


def _filled(query: str, card: Any, structure: str) -> Any:
    if not hasattr(pynvml, structure):
        return None
    answer = getattr(pynvml, structure)()
    return None if ask(query, card, ctypes.byref(answer)) is None else answer


def ask(query: str, *arguments: object) -> Any:
    """None for what the card, the driver or the binding does not support. A card that is broken raises."""
    if not (call := getattr(pynvml, f"nvmlDevice{query}", None)):
        return None
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if getattr(error, "value", None) in (_GPU_IS_LOST, _RESET_REQUIRED):
            raise
        return None


def ask_any(queries: Sequence[str], *arguments: object) -> Any:
    answers = (ask(query, *arguments) for query in queries)
    return next((answer for answer in answers if answer is not None), None)


def _flag(answer: object) -> bool | None:
    return None if answer is None else bool(answer)
