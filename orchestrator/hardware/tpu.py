"""Google TPUs, found on the PCI bus: asking JAX would lock the chips, and fail on those that are in use."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.hardware import pci, peaks
from orchestrator.hardware.found import Found, Resource
from orchestrator.hardware.vendor import Vendor
from tasks.spec import GIB, Device, Kind

_GOOGLE = 0x1AE0
_V2 = (0x27, 0x004E)  # it has the device number of v3, and a subsystem of its own
# The values are JAX's `device_kind`.
_KINDS = {0x27: "TPU v3", 0x5E: "TPU v4", 0x62: "TPU v5", 0x63: "TPU v5 lite", 0x6F: "TPU v6 lite", 0x76: "TPU7x"}
_CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
_IN_THREE_DIMENSIONS = ("tpu-v4", "tpu-v5p", "tpu-7x")
_FIRST_PORT = 8471
_OF_SEVERAL_SLICES = ("MEGASCALE_COORDINATOR_ADDRESS", "MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID")


class Tpu(Vendor):
    kind: Kind = "tpu"
    resource: Resource = "TPU"
    jax_platform = "tpu"
    visibility_variables = ("TPU_VISIBLE_CHIPS",)

    def discover(self, root: Path) -> list[Found]:
        # A two-device chip may show as two functions of one address.
        chips = {f.address.rpartition(".")[0]: f for f in pci.functions_of(_GOOGLE, root) if f.device in _KINDS}
        found = []
        for number, (address, function) in enumerate(chips.items()):
            name = "TPU v2" if (function.device, function.subsystem) == _V2 else _KINDS[function.device]
            (model,) = peaks.models_named(name)
            for part in range(model.devices_per_chip):
                index = number * model.devices_per_chip + part
                device = Device(
                    device_id=f"tpu-{address}-{part}",
                    kind="tpu",
                    name=name,
                    index=index,
                    arch=model.arch,
                    cores=model.cores,
                    memory_bytes=int(model.memory_gib * GIB),
                    dtypes=tuple(model.tflops),
                    pci_address=function.address,
                    process_index=part,
                )
                env = visibility([str(number)], model.arch)
                found.append(Found(device=device, resource="TPU", ray_ids=(str(number),), env=env, locks=address))
        return found

    def visibility(self, devices: Sequence[Found]) -> Mapping[str, str | None]:
        chips = dict.fromkeys(found.env["TPU_VISIBLE_CHIPS"] or "" for found in devices)
        return visibility(list(chips), devices[0].device.arch)

    def mistaken_by_jax(self, device: Device, seen: Any) -> str | None:
        cores = getattr(seen, "num_cores", None) or device.cores
        if peaks.resolve(seen.device_kind).accelerator == device.model and cores == device.cores:
            return None
        return f"JAX sees a {seen.device_kind} of {cores} cores, so the peak of {device.model} is not its own"


def visibility(chips: list[str], arch: str = "") -> dict[str, str | None]:
    """Makes libtpu see these chips as a slice of their own, even on a host that is part of a pod.

    It replaces all that Ray does for a sub-slice of one host (ray.util.tpu), or libtpu might wait for the pod's other
    hosts. Processes that run side by side get a port each, as from JAX's own launcher (jax._src.test_multiprocess).
    """
    bounds, port = _CHIP_BOUNDS.get(len(chips)), _FIRST_PORT + int(chips[0])
    return {
        "TPU_VISIBLE_CHIPS": ",".join(chips),
        "TPU_VISIBLE_DEVICES": None,
        "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_TOPOLOGY": bounds and "x".join(bounds.split(",")[: 3 if arch in _IN_THREE_DIMENSIONS else 2]),
        "TPU_WORKER_ID": "0",
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_PROCESS_PORT": str(port),
        **dict.fromkeys(_OF_SEVERAL_SLICES),
    }
