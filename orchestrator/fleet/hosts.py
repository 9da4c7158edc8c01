"""Names the cluster's nodes and reconciles Ray's counts with the hardware. Pure functions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.hardware import peaks
from orchestrator.hardware.found import Found, Problem, Resource, unidentified
from orchestrator.hardware.topology import NetworkPort
from orchestrator.model import UNCOUNTED, host_id
from orchestrator.plan.host_lists import matches_any
from orchestrator.topology.labels import INSTANCE, NVLINK_DOMAIN, place_in
from orchestrator.topology.layers import LEARNED, Layer
from orchestrator.words import is_device
from orchestrator.worker.inventory import Inventory
from tasks.spec import RailKind

ACCELERATORS: tuple[Resource, ...] = ("GPU", "TPU")
WHOLE_HOST = "host"
NAMELESS = "expected-node-"  # begins the name of a host that a cloud should have started


@dataclass(frozen=True)
class Rail:
    port: NetworkPort
    device_id: str  # of the device that works through it
    kind: RailKind


@dataclass(frozen=True, kw_only=True)
class Host:
    name: str  # unique in the run
    hostname: str = ""
    address: str = ""
    aliases: tuple[str, ...] = ()  # under which it was expected
    node_id: str | None = None  # None for a host that never joined
    machine: str = ""  # equal for nodes that run on one machine
    declared: Mapping[str, int] = field(default_factory=dict)  # Ray's count of each resource
    devices: tuple[Found, ...] = ()
    software: Mapping[str, str] = field(default_factory=dict)
    ports: tuple[NetworkPort, ...] = ()
    labels: Mapping[str, str] = field(default_factory=dict)  # of its Ray node, and those that it has told
    rails: Mapping[str, Rail] = field(default_factory=dict)  # by a key that is the same for its like on other hosts
    withheld: int | None = None  # accelerators that it has and the run was not given; None if it could not be asked

    @property
    def known_names(self) -> set[str]:
        names = (self.name, self.hostname, self.hostname.partition(".")[0], self.address, *self.aliases)
        return {name.lower() for name in names}

    def is_called(self, name: str) -> bool:
        return name.lower() in self.known_names

    def matches(self, globs: Sequence[str]) -> bool:
        return matches_any((self.name, self.hostname, self.address), globs)

    @property
    def usable(self) -> list[Found]:
        return [found for found in self.devices if not found.problem]

    @property
    def nvlink_domain(self) -> str | None:
        """That which all of its GPUs are in."""
        domains = {found.nvlink_domain for found in self.usable}
        return domains.pop() if len(domains) == 1 else None

    def keeping(self, devices: Iterable[Found]) -> "Host":
        """With only these of its devices. The other accelerators are withheld, but for those that do not answer."""
        kept = tuple(devices)
        left_out = sum(f.is_identified and f.resource in ACCELERATORS and f not in kept for f in self.devices)
        is_counted = self.withheld is not None and self.withheld != UNCOUNTED
        return replace(self, devices=kept, withheld=(self.withheld or 0) + left_out if is_counted else self.withheld)


def with_unique_names(hosts: Iterable[Host]) -> list[Host]:
    """Nodes that share a host name get their address added, and a number if they share that too."""
    hosts = sorted(hosts, key=lambda host: (host.hostname, host.address, host.node_id))
    sharing = Counter(host.hostname for host in hosts)
    seen: Counter[str] = Counter()
    named = []
    for host in hosts:
        name = host.hostname if sharing[host.hostname] == 1 else f"{host.hostname}@{host.address}"
        seen[name] += 1
        named.append(replace(host, name=name if seen[name] == 1 else f"{name}#{seen[name]}"))
    return named


def narrowed(host: Host, globs: Sequence[str]) -> Host:
    """A device that could not be identified may be one of those that were asked for, so it stays."""
    kept = (f for f in host.devices if not f.is_identified or matches_any((f.device.model, f.device.name), globs))
    return host.keeping(kept)


def is_named(given: str, host: Host, found: Found) -> bool:
    device = found.device
    return any(is_device(given, name, device.device_id, device.index, found.serial) for name in host.known_names)


def with_named(host: Host, names: Sequence[str]) -> Host:
    """With only the devices that are named, if any are. A host that could not be asked stays if it is named itself."""
    is_meant = host.withheld is None and any(host.is_called(name.rpartition(":")[0]) for name in names)
    if not names or is_meant:
        return host
    return host.keeping(found for found in host.devices if any(is_named(name, host, found) for name in names))


def unreachable(host: Host, problem: Problem) -> Host:
    return replace(host, devices=(unidentified(host_id(host.name), "CPU", problem),))


def with_inventory(host: Host, inventory: Inventory, supplied: Mapping[str, peaks.Peak]) -> Host:
    """The devices that the host should be audited on: its accelerators, or its CPUs if it has none."""
    if inventory.problem:
        return unreachable(host, inventory.problem)
    whole = replace(host, devices=inventory.devices, withheld=inventory.fenced_off)
    host = whole.keeping(found for found in whole.devices if _is_visible(found, inventory))
    devices = [found for resource in ACCELERATORS for found in _reconcile(resource, host, inventory)]
    devices = devices or [found for found in inventory.devices if found.resource == "CPU"]

    def named(found: Found) -> Found:
        device = peaks.with_peak(found.device, supplied)
        is_unique = found.resource == "GPU" and found.is_identified and found.has_uuid
        return replace(found, device=device) if is_unique else _named_by_host(replace(found, device=device), host)

    host = replace(host, software=inventory.software, machine=inventory.machine, ports=inventory.ports)
    return replace(host, devices=tuple(map(named, devices)), labels={**host.labels, **inventory.labels})


def learned(hosts: Iterable[Host]) -> Layer:
    """What they tell of their places in the topology."""
    layer = Layer(LEARNED)
    for host in hosts:
        switches, others = place_in(host.labels)
        layer.add_host(
            host.name, switches, others | ({NVLINK_DOMAIN: host.nvlink_domain} if host.nvlink_domain else {})
        )
        if guids := {port.name: port.guid for port in host.ports if port.guid.strip("0")}:
            layer.guids[host.name] = guids
        if INSTANCE in host.labels:
            layer.instances[host.name] = host.labels[INSTANCE]
    return layer


def _named_by_host(found: Found, host: Host) -> Found:
    return replace(found, device=replace(found.device, device_id=f"{host.name}:{found.device.device_id}"))


def _is_visible(found: Found, inventory: Inventory) -> bool:
    """The others were hidden from Ray on purpose."""
    visible = inventory.visible.get(found.resource)
    return visible is None or is_among(found, visible)


def _reconcile(resource: Resource, host: Host, inventory: Inventory) -> list[Found]:
    present = [found for found in host.devices if found.resource == resource]
    declared, visible = host.declared.get(resource, 0), inventory.visible.get(resource)
    if resource == "TPU" and declared == len(present):  # Ray can be told to count devices, where a chip has two
        return [replace(found, ray_ids=(str(found.device.index),)) for found in present]
    by_slice = any(name.startswith("MIG-") for name in visible or ())
    units = sorted({found.ray_ids[-1 if by_slice else 0] for found in present})
    if len(units) == declared:
        return present
    counts = f"Ray counts {declared} {resource} on this host, and the hardware shows {len(units)}"
    if len(units) < declared:
        problem = Problem("unavailable", f"{counts}: look for a lost device, or correct Ray's count")
        label = f"{resource.lower()}-missing"
        return present + [unidentified(f"{label}-{n}", resource, problem, n) for n in range(len(units), declared)]
    offered = [str(number) for number in range(declared)] if visible is None else visible[:declared]
    problem = Problem("unavailable", f"{counts}: restart Ray there with all of them")
    return [
        found if found.problem or is_among(found, offered) else replace(found, problem=problem) for found in present
    ]


def is_among(found: Found, ray_ids: Iterable[str]) -> bool:
    """CUDA takes the beginning of a UUID for the whole."""
    return any(own == name or ("-" in name and own.startswith(name)) for name in ray_ids for own in found.ray_ids)


def with_reservation(host: Host, held: Mapping[str, Sequence[str] | None]) -> Host:
    """`held` has the ids that we got of each resource, or None where we got all of it."""
    busy = Problem("unavailable", "other Ray work holds this device: let it end, then run with --resume")

    def is_ours(found: Found) -> bool:
        ids = held.get(found.resource, ())
        return ids is None or is_among(found, ids)

    devices = [found if found.problem or is_ours(found) else replace(found, problem=busy) for found in host.devices]
    models = Counter(found.device.model for found in devices if not found.problem)
    counted = (replace(f, device=replace(f.device, node_devices=models[f.device.model] or 1)) for f in devices)
    return replace(host, devices=tuple(counted))


def without_repeats(hosts: Iterable[Host]) -> list[Host]:
    """Two Ray nodes on one machine show the same GPUs. Each is kept once, on a node that can use it if there is one.

    GPUs of two machines are two GPUs, even if they report one UUID.
    """
    hosts = list(hosts)
    owners = {(h.machine, found.device.device_id): h.name for h in reversed(hosts) for found in h.devices}
    owners |= {(h.machine, found.device.device_id): h.name for h in reversed(hosts) for found in h.usable}
    hosts = [h.keeping(f for f in h.devices if owners[h.machine, f.device.device_id] == h.name) for h in hosts]
    machines = Counter(device_id for _, device_id in owners)
    return [
        replace(h, devices=tuple(_named_by_host(f, h) if machines[f.device.device_id] > 1 else f for f in h.devices))
        for h in hosts
    ]
