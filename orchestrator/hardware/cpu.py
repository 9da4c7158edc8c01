"""A host's CPUs as one device, with a peak estimated from cores, clock and microarchitecture."""

import math
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path

import psutil

from orchestrator.hardware import sysfs
from orchestrator.hardware.found import Found, Resource
from orchestrator.hardware.vendor import Vendor
from tasks.spec import Device, Kind

# fp64 operations per cycle and core; fp32 is twice that. docs/peaks.md has the sources.
_FP64_PER_CYCLE = {
    "Zen2": 16,
    "Zen3": 16,
    "Zen4": 16,
    "Zen5": 32,
    "Skylake": 32,
    "IceLake": 32,
    "SapphireRapids": 32,
    "EmeraldRapids": 32,
    "GraniteRapids": 32,
    "NeoverseN1": 8,
    "NeoverseV1": 16,
    "NeoverseV2": 16,
}
_BF16_PER_CYCLE = {"Zen4": 64, "Zen5": 128, "NeoverseV1": 64}
_AMX_PER_CYCLE = {"amx_bf16": ("bf16", 1024), "amx_fp16": ("fp16", 1024), "amx_int8": ("int8", 2048)}
_INTEL_MODELS = {85: "Skylake", 106: "IceLake", 108: "IceLake", 143: "SapphireRapids", 207: "EmeraldRapids"}
_INTEL_MODELS |= {173: "GraniteRapids", 174: "GraniteRapids"}
_ARM_PARTS = {"0xd0c": "NeoverseN1", "0xd40": "NeoverseV1", "0xd4f": "NeoverseV2"}
_DTYPE_FLAGS = {
    "bf16": {"avx512_bf16", "amx_bf16", "bf16"},
    "fp16": {"avx512_fp16", "amx_fp16"},
    "int8": {"avx512_vnni", "amx_int8"},
}
_ONE_FMA_XEON = re.compile(r"Silver|Bronze|Gold 5(?![12]22)")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Cpu(Vendor):
    kind: Kind = "cpu"
    resource: Resource = "CPU"
    jax_platform = "cpu"

    def discover(self, root: Path) -> list[Found]:
        return [discover()]


def discover() -> Found:
    cores = usable_cores()
    memory_bytes = int(min([psutil.virtual_memory().total, *(float(v[0]) for v in _cgroup_limits("memory.max"))]))
    clock = psutil.cpu_freq()
    device = describe(sysfs.text(Path("/proc/cpuinfo")), cores, clock and (clock.max or clock.current), memory_bytes)
    env = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} | dict.fromkeys(_THREAD_VARIABLES, str(cores))
    return Found(device=device, resource="CPU", env=env, driver_version=platform.release())


def describe(cpuinfo: str, cores: int, clock_mhz: float | None, memory_bytes: int) -> Device:
    lines = (line.partition(":") for line in cpuinfo.partition("\n\n")[0].splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    flags = set((fields.get("flags") or fields.get("Features", "")).split())
    arch = _microarchitecture(fields)
    name = fields.get("model name") or arch or platform.machine()
    dtypes = ("fp64", "fp32", *(dtype for dtype, needs in _DTYPE_FLAGS.items() if needs & flags))
    per_cycle = _operations_per_cycle(arch, name, flags) if clock_mhz else {}
    plain_name = re.sub(r"\((R|TM)\)|\bCPU\b|\bProcessor\b|\d+-Core|@.*", " ", name)
    # Clouds report one name for several generations and sizes, which must not be taken for peers.
    words = dict.fromkeys([*re.findall(r"[\w.+]+", plain_name), *arch.split(), f"{cores}c"])
    return Device(
        device_id="cpu",
        kind="cpu",
        name=name,
        model="-".join(words),
        arch=arch,
        cores=cores,
        memory_bytes=memory_bytes,
        dtypes=dtypes,
        peak_tflops={t: cores * n * (clock_mhz or 0) / 1e6 for t, n in per_cycle.items() if t in dtypes},
        peak_is_estimate=True,
    )


def usable_cores() -> int:
    """The physical cores within this process's affinity, or fewer where a container's quota allows fewer."""
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({sysfs.text(Path(topology.format(cpu))) or cpu for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or 1
    quotas = [math.floor(int(quota) / int(period)) for quota, period in _cgroup_limits("cpu.max")]
    return max(1, min([cores, *quotas]))


def _microarchitecture(fields: Mapping[str, str]) -> str:
    vendor, family, model = fields.get("vendor_id"), int(fields.get("cpu family", 0)), int(fields.get("model", 0))
    if vendor == "GenuineIntel" and family == 6:
        return _INTEL_MODELS.get(model, "")
    if vendor == "AuthenticAMD":
        if family == 25:
            return "Zen3" if model < 0x10 or 0x20 <= model < 0x60 else "Zen4"
        return "Zen5" if family == 26 else "Zen2" if family == 23 and model >= 0x30 else ""
    return _ARM_PARTS.get(fields.get("CPU part", ""), "")


def _operations_per_cycle(arch: str, name: str, flags: set[str]) -> dict[str, int]:
    if arch not in _FP64_PER_CYCLE:
        return {}
    fp64 = _FP64_PER_CYCLE[arch]
    if fp64 == 32 and ("avx512f" not in flags or (arch == "Skylake" and _ONE_FMA_XEON.search(name))):
        fp64 = 16
    rates = {"fp64": fp64, "fp32": 2 * fp64}
    if arch in _BF16_PER_CYCLE:
        rates["bf16"] = _BF16_PER_CYCLE[arch]
    return rates | dict(rate for flag, rate in _AMX_PER_CYCLE.items() if flag in flags)


def _cgroup_limits(name: str) -> list[list[str]]:
    """The limits of that name on this process's control group (version 2) and on the groups above it."""
    own = Path(sysfs.text(Path("/proc/self/cgroup")).rpartition("0::/")[2])
    values = (sysfs.text(Path("/sys/fs/cgroup") / group / name).split() for group in (own, *own.parents))
    return [value for value in values if value and value[0] != "max"]
