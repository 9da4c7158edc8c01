"""All that the rest of Fleetmark may ask about a kind of device. probe.py lists the vendors."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from orchestrator.hardware.found import Found, Problem, Resource
from orchestrator.hardware.sensors import Sensors
from tasks.spec import Device, Kind


class NoDriver(Exception):
    """The vendor's library is missing, or cannot reach its driver."""

    def __init__(self, why: object, is_ours: bool = False) -> None:
        super().__init__(why)
        self.is_ours = is_ours  # what this process lacks, a job may have


class Vendor(Protocol):
    kind: Kind
    resource: Resource
    jax_platform: str
    library: str = ""  # that finds the devices, as a message names it
    kernel_driver: str = ""  # to which a working card is bound
    pci_vendor: int | None = None  # whose GPUs on the bus `discover` should find
    has_sensors: bool = False
    visibility_variables: tuple[str, ...] = ()  # with which a user hides devices
    container_variable: str = ""  # in which a container's runtime names the devices that it was given
    device_files: str = ""  # a glob under /dev, with a file for each card
    error_pattern: str = ""  # finds the errors of the device, its driver and its libraries in an exception's text

    def discover(self, root: Path) -> list[Found]:
        """`root` is the PCI bus's folder. Raises NoDriver."""

    def sensors(self, device: Device) -> Sensors | None:
        return None

    def why_refusing(self, device: Device) -> Problem | None:
        """For a device that a framework has called busy: its fault, unless it may truly be busy."""
        return None

    def why_unsupported(self, found: Found) -> Problem | None:
        """Where it is known beforehand that this host's frameworks cannot drive the device."""
        return None

    def visibility(self, devices: Sequence[Found]) -> Mapping[str, str | None]:
        """The environment in which one process sees these devices and no others."""
        return {
            name: value and ",".join(dict.fromkeys(found.env[name] or "" for found in devices))
            for name, value in devices[0].env.items()
        }

    def is_in_torch(self, version: Any) -> bool:
        """Whether the build that `torch.version` describes can drive these devices."""
        return False

    def mistaken_by_torch(self, device: Device, seen: Any) -> str | None:
        """Says so, with the cure, if the properties that torch gives are another device's."""
        return None

    def mistaken_by_jax(self, device: Device, seen: Any) -> str | None:
        """The same for a device of JAX's."""
        return None
