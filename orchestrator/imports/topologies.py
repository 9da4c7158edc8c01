"""Recognises a topology among the files to import, and stores it. A scan of a fabric is also stored as a run."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from orchestrator.decoding import printed_pieces
from orchestrator.groups import grouped
from orchestrator.imports import infiniband, schedulers
from orchestrator.imports.result import Unreadable, too_much
from orchestrator.imports.runs import Imported, run_columns, run_id_of
from orchestrator.imports.text import numbered
from orchestrator.model import CABLING, UNKNOWN_MODEL, host_id
from orchestrator.plan.host_lists import names_of
from orchestrator.store.dataset import Dataset
from orchestrator.store.outcome import Outcome
from orchestrator.store.parquet import append
from orchestrator.store.runs import Catalog
from orchestrator.topology import cabling, last_scan, layers
from orchestrator.topology.known import topology_of
from orchestrator.topology.layers import Layer
from orchestrator.topology.scan import Scan
from orchestrator.words import count, naturally

FAMILY = "topology"
MAX_MIB, MAX_ITEMS = 256, 2_000_000
MOST_SOUND_HOSTS = 200  # that get a row, since each costs a file
_SCANNED = "infiniband"  # the source of all scans

Reader = Callable[[str], Layer | infiniband.Scanned]
# What shows each format in a file's beginning, and its reader.
_FORMATS: Sequence[tuple[str, Reader]] = (
    (r'^(Switch|Ca)\s+\d+\s+"[SH]-|^# Topology file: ', infiniband.ibnetdiscover),
    (r"^(CA|SW)\s+\d+\s+\d+\s+0x[0-9a-f]{16} ", infiniband.ibnetdiscover_ports),
    (r"^Switch:? 0x[0-9a-f]{16} |^CA: .*:\s+0x[0-9a-f]{16} ", infiniband.iblinkinfo),
    (r"^(?i:switchname|blockname)\s*=", schedulers.slurm_conf),
    (r"^-\s+(topology|cluster_default):", schedulers.slurm_yaml),
    (r'^"?NetworkNodes"?:|"NetworkNodes":', schedulers.aws_instances),
    (r'"kind":\s*"Node"|^kind: Node\s|"metadata":.{0,9999}"kubernetes.io/', schedulers.kubernetes_nodes),
    (r"^NAME\s+STATUS\s.*\sLABELS\s", schedulers.kubernetes_table),
)


@dataclass(frozen=True)
class TopologyFile:
    path: str
    layer: Layer
    scan: Scan | None = None  # if it is a whole one
    notes: list[str] = field(default_factory=list)

    @property
    def hosts(self) -> list[str]:
        return sorted({*self.layer.hosts, *(host for _, host, _ in self.layer.adapters.values())} - {""})


def reader_of(beginning: bytes) -> Reader | None:
    text = "\n".join(line for _, line in numbered("".join(printed_pieces([beginning])))) + "\n"
    return next((reader for sign, reader in _FORMATS if re.search(sign, text, re.MULTILINE)), None)


def _within_limit(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Each line or item becomes an object, so a small file of tiny ones could take gigabytes."""
    lines, items = 1, 0
    for block in blocks:
        lines, items = lines + block.count(b"\n"), items + block.count(b",")
        if lines + items > MAX_ITEMS:
            raise too_much(lines, f"{MAX_ITEMS:,} lines and items")
        yield block


def read(path: str, reader: Reader, blocks: Iterable[bytes]) -> TopologyFile:
    found = reader("".join(printed_pieces(_within_limit(blocks))))
    if isinstance(found, Layer):
        if not found.hosts:
            raise Unreadable(1, "it puts no host under a switch, or in a block or a rack, and so has no topology")
        return TopologyFile(path, found, notes=[f"it tells the place of {count(len(found.hosts), 'host')}"])
    layer = found.scan.named({}).as_layer(_SCANNED, is_whole=not found.lacks)
    if found.lacks:
        why = f"it is cut short, or a part of a fabric, since {found.lacks}"
        return TopologyFile(
            path, layer, notes=[f"{why}. Its hosts' leaves are stored, and its cabling was not audited"]
        )
    return TopologyFile(path, layer, found.scan)


def store(dataset: Dataset, given: TopologyFile, at: datetime) -> Imported:
    imported, layer = Imported(given.path, [FAMILY], given.hosts, "", 0, {}, at, given.notes), given.layer
    if given.scan:
        last = last_scan.load(dataset, given.scan)
        if last.scan and 2 * len(given.scan.tiers) <= len(last.scan.tiers):
            note = (
                f"it has only {len(given.scan.tiers):,} of the last scan's {len(last.scan.tiers):,} switches, so its "
                "host may be cut off from the rest, and its cabling was not audited. Scan from another host, or if the "
                f"fabric has shrunk, delete {dataset.location}/{last.path}"
            )
            imported, layer = replace(imported, notes=[note]), replace(layer, parents={}, shares={})
        else:
            imported = _store_scan(dataset, given, given.scan, last, at)
    layers.save(dataset, replace(layer, at=at.timestamp()))
    return imported


def _store_scan(dataset: Dataset, file: TopologyFile, found: Scan, last: last_scan.LastScan, at: datetime) -> Imported:
    topology, models = topology_of(dataset), _models(dataset)
    # An adapter's name in a description, such as HCA-1, is not the one that its host has for it.
    described = {each.guid: each.port for each in found.adapters if each.host}
    owners = {guid: (host, described.get(guid, port)) for guid, (host, port) in topology.owners().items()}
    scan, before = _under_known_names(found.named(owners), models), last.scan
    known = {(host, port): leaf for layer in topology.layers for leaf, host, port in layer.adapters.values()}
    faults = cabling.audit(scan, before, known)

    # A fault of a switch whose adapters name no host is told of that switch itself.
    of_hosts = grouped(((host, f) for f in faults for host in f.hosts or [min(scan.tiers)]), lambda each: each[0])
    present = scan.of_host.keys() | {min(scan.tiers)}
    sound = sorted(scan.of_host or present, key=lambda host: (host not in models, naturally(host)))[:MOST_SOUND_HOSTS]
    content = last_scan.as_bytes(last.fabric, scan, faults, {*of_hosts, *last.had_faults - present}, at.timestamp())
    run_id = run_id_of(at, content)
    # A host may be on several fabrics, and a scan of one says nothing of another, so each is a case of its own.
    case = {"family": CABLING, "case_name": "scan" if last.fabric == 1 else f"scan-{last.fabric}", "subject": "host"}
    rows = []
    for host in {*of_hosts, *sound, *last.had_faults & present}:
        subject = {"host": host, "accelerator": models.get(host, UNKNOWN_MODEL), "device_id": host_id(host)}
        outcomes = [Outcome.of_fault(f.why.fault(f.evidence, f.part, f.degree)) for _, f in of_hosts.get(host, ())]
        rows += [run_columns(run_id, at) | case | subject | each.columns() for each in outcomes or [Outcome("ok")]]
    append(dataset, rows)
    dataset.write(last.path, content)
    statuses, notes = dict(Counter(row["status"] for row in rows)), list(_notes(scan, before, len(faults)))
    return Imported(file.path, [CABLING], file.hosts, run_id, len(rows), statuses, at, notes)


def _models(dataset: Dataset) -> dict[str, str]:
    """Of each host that the dataset knows."""
    runs = [run for run in Catalog(dataset).everything if not run.is_scan]
    distinct = {id(run.record.devices): run.record.devices for run in runs}  # most records share theirs
    return {device["host"]: device["accelerator"] for devices in distinct.values() for device in devices.values()}


def _under_known_names(scan: Scan, known: Iterable[str]) -> Scan:
    """A description has a host's short name, and the dataset may have it with its domain."""
    names = {name.lower(): host for host in known for name in names_of(host)} | {host.lower(): host for host in known}
    renamed = {
        host: next((names[name] for name in names_of(host.lower()) if name in names), host) for host in scan.of_host
    }
    if all(old == new for old, new in renamed.items()):
        return scan
    return Scan([each._replace(host=renamed.get(each.host, "")) for each in scan.adapters], scan.trunks)


def _notes(scan: Scan, before: Scan | None, faults: int) -> Iterator[str]:
    leaves = sum(not tier for tier in scan.tiers.values())
    yield (
        f"it has {count(len(scan.of_host), 'named host')}, {leaves:,} leaf and {len(scan.tiers) - leaves:,} other "
        f"switches, and {count(faults, 'fault')} in its cabling"
    )
    if nameless := sum(not each.host for each in scan.adapters):
        yield f"{nameless:,} of its adapters name no host. A `run` on their hosts tells their GUIDs"
    if before:
        hosts, switches = scan.of_host.keys() - before.of_host.keys(), scan.tiers.keys() - before.tiers.keys()
        if hosts or switches:
            yield f"since the last scan it has gained {len(hosts):,} of its hosts and {len(switches):,} of its switches"
