"""Builds the sys/, proc/ and dev/ of hosts that we lack, and judges them."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path

from orchestrator.checks.judging import counters_of, judge_host
from orchestrator.checks.reading import read_host
from orchestrator.incidents import views
from orchestrator.incidents.fleet import fold
from orchestrator.judge.observations import observe_check
from orchestrator.plan.expect import Expected
from tests.support import FAKES

GPU, NIC, BRIDGE = (0x10DE, 0x030200), (0x15B3, 0x020700), (0x1000, 0x060400)
AMD_GPU = (0x1002, 0x120000)
BOOT_ID = "proc/sys/kernel/random/boot_id"
HEALTHY = {
    "nvlinks": [1] * 18,
    "fabric": [3, 0],
    "remaps": [3, 9, 0, 0],
    "ecc": [[40, 0], [9000, 9]],  # volatile and aggregate; corrected and not
    "sram_exceeded": 0,
    "fields": {"230": 0, "82": 71, "94": 130, "163/4": 5000},
    "vbios": "96.00.99.00.01",
    "limit_w": 700,
    "default_limit_w": 700,
}


class Tree:
    def __init__(self, root):
        self.root = root
        self.write("etc/hostname", "node-1")

    def write(self, path, content):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())

    def link(self, path, target):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        if not (self.root / path).is_symlink():
            (self.root / path).symlink_to(self.root / target)

    def as_this_machine(self):
        self.write(BOOT_ID, Path("/", BOOT_ID).read_bytes())
        return self

    def function(self, chain, identity=BRIDGE, link=(32, 16), best=(32, 16), **files):
        """`chain` has the addresses from the root port down; a link is its GT/s and its lanes."""
        folder = "/".join(["sys/devices/pci0000:00", *chain])
        files |= {"vendor": f"{identity[0]:#06x}", "class": f"{identity[1]:#08x}"}
        files |= {"device": "0x2330", "subsystem_device": "0x0001"}
        for which, (speed, lanes) in (("current", link), ("max", best)):
            files |= {f"{which}_link_speed": f"{speed:.1f} GT/s PCIe", f"{which}_link_width": lanes}
        for name, content in files.items():
            self.write(f"{folder}/{name}", content)
        self.link(f"sys/bus/pci/devices/{chain[-1]}", folder)

    def bind(self, address, driver):
        self.link(f"sys/bus/pci/devices/{address}/driver", f"sys/bus/pci/drivers/{driver}")

    def log(self, *lines):
        """As the running kernel's, just now."""
        self.write("dev/kmsg", "\n".join(f"4,1,{int(time.monotonic() * 1e6)},-;{line}" for line in lines))

    def switch(self, number):
        """A root port and a switch, with a GPU and an adapter below. Gives the chains to those two."""
        root, up = f"0000:{number}0:01.0", f"0000:{number}1:00.0"
        gpu = [root, up, f"0000:{number}2:00.0", f"0000:{number}3:00.0"]
        nic = [root, up, f"0000:{number}2:01.0", f"0000:{number}4:00.0"]
        for chain in ([root], [root, up], gpu[:3], nic[:3]):
            self.function(chain)
        self.function(gpu, GPU)
        self.function(nic, NIC)
        return gpu, nic

    def port(self, name, state="4: ACTIVE", rate=400, model="MT4129", layer="InfiniBand", address=None, **counters):
        adapter = f"sys/class/infiniband/{name}"
        physical = "3: Disabled" if "DOWN" in state else "5: LinkUp"
        files = {"state": state, "phys_state": physical, "rate": f"{rate} Gb/sec (4X NDR)", "link_layer": layer}
        counters = {"link_downed": 2, "symbol_error": 9000, "port_rcv_errors": "N/A (no PMA)"} | counters
        for file, content in (files | {f"counters/{key}": value for key, value in counters.items()}).items():
            self.write(f"{adapter}/ports/1/{file}", content)
        self.write(f"{adapter}/hca_type", model)
        if address:
            self.link(f"{adapter}/device", f"sys/bus/pci/devices/{address}")

    def rails(self, count=8):
        for number in range(count):
            self.port(f"mlx5_{number}")

    def read(self, **options):
        return read_host(self.root, **options)

    def faults(self, before=None, **expect):
        """`before` is an earlier reading."""
        expected = Expected(hosts="*", **expect).declared() if expect else None
        return summary(judge_host(self.read(), before and counters_of(before), expected))


def shown(results):
    """The findings as `check` would show them."""
    rows = []
    for result in results:
        part = next((fault.part for fault in result.faults if fault.device_id), "").partition(" ")[2]
        subject = {"subject": "host", "device_id": "node:host"}
        if result.device_id:
            subject = {
                "device_id": result.device_id,
                "device_kind": "cuda",
                "device_index": int(part) if part else None,
            }
        row = {"host": "node", "accelerator": "H100-SXM", "run_id": "r", "measured_at": datetime.now(UTC)} | subject
        rows += [row | {"family": "health", "case_name": result.case_name} | each.columns() for each in result.outcomes]
    seen = observe_check(rows)
    audit = views.of_check(fold({"node": [seen]}, (), seen.at), "node", "r")
    own = [finding for device in audit.devices for finding in device.findings]
    return list({(finding.incident): finding for finding in own}.values())


def summary(results):
    def part(finding):
        name = finding.incidents[0].part.name
        return name or next(
            f.part for r in results for f in r.faults if f.device_id == finding.incidents[0].part.device_id
        )

    order = [fault.part for result in results for fault in result.faults]
    listed = [(finding.verdict, part(finding), finding.action, finding.cause) for finding in shown(results)]
    return sorted(listed, key=lambda each: order.index(each[1]))


def with_gpus(cli, cards, variable="FAKE_GPUS"):
    cli.env |= {"PYTHONPATH": str(FAKES), variable: json.dumps(cards)}
    return cli
