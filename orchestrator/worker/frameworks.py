"""Opens a device in torch or JAX, and makes sure that it is the device whose name the rows will carry."""

import ctypes
import functools
import gc
import importlib.metadata
import os
import platform
import sys

from fleet_kernels import cache
from orchestrator.hardware.probe import VENDORS
from tasks.spec import Case, Device, Unavailable

# Distributions whose versions are recorded, by the module whose import shows that they are in use.
_LIBRARIES = {
    "torch": ("torch", "nvidia-cublas", "nvidia-cublas-cu12", "nvidia-nccl-cu13", "nvidia-nccl-cu12"),
    "triton": ("triton",),
    "torchao": ("torchao",),
    "transformers": ("transformers", "oktoblas"),  # OktoBLAS is recorded where it is installed, and never used
    "jax": ("jax", "jaxlib", "libtpu"),
    "flax": ("flax", "optax"),
    "fleet_kernels.nvrtc": ("cuda-core", "nvidia-cuda-nvrtc"),
}


def open_device(framework: str | None, device: Device) -> None:
    if framework == "torch":
        _open_in_torch(device)
    elif framework == "jax":
        _open_in_jax(device)


def has_cuda_context() -> bool:
    """Asks without making one: until some library has initialised the driver, it only returns an error."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
    return bool(is_active.value)


def _open_in_torch(device: Device) -> None:
    import torch

    if device.kind == "cpu":
        torch.set_num_threads(device.cores or 1)
        return
    # The other GPUs' processes want the same cores, and threads that wait for a core make small operations crawl.
    share = max(len(os.sched_getaffinity(0)) // device.node_devices, 1)
    torch.set_num_threads(min(torch.get_num_threads(), share))
    vendor = VENDORS[device.kind]
    if not vendor.is_in_torch(torch.version):
        raise Unavailable(f"torch {torch.__version__} on this host is not built for {device.kind}: install one that is")
    try:
        seen = torch.cuda.get_device_properties(0)
    except RuntimeError as error:
        if "too old" in str(error):
            raise Unavailable(f"the driver is too old for torch {torch.__version__}: update it") from error
        raise
    if mistake := vendor.mistaken_by_torch(device, seen):
        raise Unavailable(mistake)


def _open_in_jax(device: Device) -> None:
    vendor = VENDORS[device.kind]
    if vendor.jax_platform != "tpu":  # away from a TPU, libtpu would ask Google's metadata service about the host
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    import jax

    jax.config.update("jax_platforms", ",".join(dict.fromkeys([device.kind, "cpu"])))
    if device.kind != "cpu":  # a CPU's code is not safe to share between the hosts that mount one home
        _keep_compiled_code()
    try:
        seen = jax.local_devices()[device.process_index]
    except RuntimeError as error:
        if "in use" in str(error) or "busy" in str(error):
            raise Unavailable(f"another process is using the device: {error}") from error
        if "Unable to initialize backend" in str(error):
            cure = f"install its {device.kind} plugin on this host, or repair it"
            raise Unavailable(f"JAX can use only the CPU: {cure} ({str(error)[:300]})") from error
        raise
    if seen.platform != vendor.jax_platform:
        raise Unavailable(
            f"JAX fell back to the {seen.platform.upper()}: install its {device.kind} plugin on this host"
        )
    if mistake := vendor.mistaken_by_jax(device, seen):
        raise Unavailable(mistake)
    jax.config.update("jax_default_device", seen)


def _keep_compiled_code() -> None:
    import jax

    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(cache.folder("jax")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def start_case(case: Case, device: Device) -> None:
    """Gives back the memory of the case before."""
    if case.framework == "torch" and device.kind != "cpu":
        import torch

        torch.cuda.set_device(device.process_index)  # for this thread
        if torch.cuda.memory_allocated() > 2**28:  # a collection takes tenths of a second with torch imported
            gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        gc.collect(2 if case.framework == "jax" else 1)  # the young objects: a full search is slow with torch imported


def come_to_rest(framework: str | None) -> None:
    """Waits for torch's work on a GPU, and gives back the memory that it no longer uses."""
    if framework == "torch":
        import torch

        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def peak_memory_bytes(case: Case, device: Device) -> int | None:
    """JAX's own count cannot be reset between cases, so a JAX family gives the compiler's in its details."""
    if case.framework != "torch" or device.kind == "cpu":
        return None
    import torch

    return torch.cuda.max_memory_allocated()


def versions(only_in_use: bool = True) -> dict[str, str]:
    names = [name for module, names in _LIBRARIES.items() if module in sys.modules or not only_in_use for name in names]
    return {"python": platform.python_version()} | {name: version for name in names if (version := _version(name))}


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
