"""What a vendor's library tells of a device at work. Keys are dataset columns; an unsupported query gives None."""

from typing import Any, Protocol

from tasks.spec import Device


class Sensors(Protocol):
    def under_load(self) -> dict[str, Any]:
        """Readings that mean something only while the work runs."""

    def state(self) -> dict[str, Any]:
        """Limits and error counters."""

    def process_ids(self) -> list[int] | None:
        """The processes that compute on the device."""


def open_sensors(device: Device) -> Sensors | None:
    if device.kind == "cuda":
        from orchestrator.hardware import nvidia

        return nvidia.Sensors(device)
    if device.kind == "rocm":
        from orchestrator.hardware import amd

        return amd.Sensors(device)
    return None
