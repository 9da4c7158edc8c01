"""How well the real pairing and audit locate faults of shared parts, in a simulated fleet; and how fast a scan imports.

python benchmarks/topology.py blame [HOSTS [TRIALS [SEED]]]  # with the topology, and as the baseline without it
python benchmarks/topology.py import [HOSTS]
"""

import functools
import gc
import itertools
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.fabric import NOISE, RAIL_GB_PER_S, made_up_host, planned, ran_at, simulate
from orchestrator.groups import grouped
from orchestrator.incidents import views
from orchestrator.incidents.fleet import FoldSettings, fold
from orchestrator.judge.run import EverSlow, judge_run
from orchestrator.plan.overrides import Overrides
from orchestrator.store.dataset import Dataset
from orchestrator.store.runs import Catalog
from orchestrator.topology.layers import Layer, save
from orchestrator.topology.wiring import Topology

RAILS, IN_RACK, UNDER_LEAF, LEAVES_IN_POD = 8, 8, 32, 8
KINDS = ("port", "leaf", "uplinks", "spine", "rack")
BASELINE_TRIALS = 5


def leaf_of(number: int, port: str) -> str:
    return f"leaf-{port[-1]}-{number // UNDER_LEAF}"


def spine_of(number: int, port: str) -> str:
    return f"spine-{port[-1]}-{number // UNDER_LEAF // LEAVES_IN_POD}"


def rack_of(number: int) -> str:
    return f"rack-{number // IN_RACK}"


def layer_of(count: int) -> Layer:
    """Each rail has its own leaves, a spine for each pod of them, and a core."""
    layer = Layer("simulated", hosts={f"gpu{n:04}": {"rack": rack_of(n)} for n in range(count)})
    for n, port in itertools.product(range(count), (f"mlx5_{rail}" for rail in range(RAILS))):
        layer.adapters[f"{n}-{port}"] = [leaf_of(n, port), f"gpu{n:04}", port]
        layer.parents |= {leaf_of(n, port): [spine_of(n, port)], spine_of(n, port): [f"core-{port[-1]}"]}
    return layer


def on_the_way(ends) -> set[str]:
    """The simulation's own account of what a pair's traffic passes, in the words of the findings."""
    numbered = [(int(host[3:]), port) for host, port in ends]
    parts = {f"{host} {port}" for host, port in ends} | {rack_of(n) for n, _ in numbered}
    leaves = {leaf_of(*end) for end in numbered}
    if len(leaves) > 1:
        parts |= {f"the uplinks of {leaf}" for leaf in leaves} | {spine_of(*end) for end in numbered}
    return parts | leaves


def some_faults(count: int, luck: random.Random) -> dict[str, tuple[str, float]]:
    """By part, its kind and the share of the rate that it leaves. A quarter of them cost just 15%."""
    faults = {}
    for kind in luck.choices(KINDS, k=luck.randint(1, 3)):
        n, port = luck.randrange(count), f"mlx5_{luck.randrange(RAILS)}"
        leaf = leaf_of(n, port)
        parts = (f"gpu{n:04} {port}", leaf, f"the uplinks of {leaf}", spine_of(n, port), rack_of(n))
        faults[parts[KINDS.index(kind)]] = kind, 0.85 if luck.random() < 0.25 else 1 - luck.uniform(0.15, 0.7)
    return faults


@functools.cache
def work_of(count: int):
    return planned([made_up_host(f"gpu{n:04}") for n in range(count)])


def judged(rows, layers):
    """What `audit` does, from one file of rows, and without storing a log for each host."""
    with tempfile.TemporaryDirectory() as folder:
        names = [name for name, value in rows[0].items() if value not in (None, ())]
        pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in names}), f"{folder}/rows.parquet")
        for layer in layers:
            save(Dataset(folder), layer)
        catalog = Catalog(Dataset(folder))
        observations = judge_run(catalog, catalog.find(None), Overrides(), ()).observations(EverSlow())
    fleet = fold(
        grouped(observations, lambda each: each.host), (), time.time(), FoldSettings(topology=Topology(layers))
    )
    return views.of_run(fleet, "simulated")


def trial(count: int, seed: int, has_topology: bool = True) -> Counter:
    """Of two faults on one way, only the worse counts, as at a bottleneck."""
    luck = random.Random(seed)
    faults, layers = some_faults(count, luck), [layer_of(count)] if has_topology else []

    def outcome_of(ends):
        kept = min((faults[part][1] for part in on_the_way(ends) if part in faults), default=1)
        return ran_at(RAIL_GB_PER_S * kept * luck.gauss(1, NOISE))

    rows, rounds = simulate((), outcome_of, layers=layers, work=work_of(count))
    audit = judged(rows, layers)
    named = [finding.part for finding in audit.fleet]
    named += [f"{host.host} {finding.part}" for host in audit.hosts for finding in host.findings]
    missed, sound = faults.keys() - named, [part for part in named if part not in faults]
    if has_topology and (missed or sound):
        print(f"  seed {seed}: of {faults}, it missed {sorted(missed)} and named {sound[:5]}", flush=True)
    tally = Counter(faults=len(faults), located=len(faults) - len(missed), findings=len(named), sound=len(sound))
    return tally + Counter(kind for kind, _ in faults.values()) + Counter({f"{rounds} rounds": 1})


def blame(count: int = 1024, trials: int = 100, first_seed: int = 0) -> None:
    for has_topology, number in ((True, trials), (False, min(trials, BASELINE_TRIALS))):
        tally = sum((trial(count, first_seed + n, has_topology) for n in range(number)), Counter())
        print(f"{'With' if has_topology else 'Without'} the topology, {number} fleets: {dict(sorted(tally.items()))}")
        located, sound = tally["located"] / tally["faults"], tally["sound"] / max(tally["findings"], 1)
        print(f"  {located:.1%} of the faults located exactly; {sound:.1%} of the findings name no faulty part")


def cables_of(count: int, rails: int = RAILS, under_leaf: int = UNDER_LEAF, spines: int = 16) -> list[tuple]:
    """Each is a node, its port, another node, its port, and a speed. A node is its type and its description."""
    cables = []
    for rail, group in itertools.product(range(rails), range(math.ceil(count / under_leaf))):
        leaf = ("S", f"MF0;sw-{rail}-{group}:MQM9701/U1")
        for port, n in enumerate(range(group * under_leaf, min((group + 1) * under_leaf, count)), 1):
            cables.append((leaf, port, ("H", f"gpu{n:05} mlx5_{rail}"), 1, "4xHDR"))
        for up in range(under_leaf):
            spine = ("S", f"MF0;top-{rail // 4}-{up % spines}:MQM9701/U1")
            far = 1 + (group * 4 + rail % 4) * math.ceil(under_leaf / spines) + up // spines
            cables.append((leaf, under_leaf + 1 + up, spine, far, "4xHDR"))
    return cables


def as_scan(cables: list[tuple]) -> str:
    """As `ibnetdiscover` prints them, and as ibsim reads them."""
    ports: dict[tuple, list] = {}
    for a, near, b, far, speed in cables:
        ports.setdefault(a, []).append((near, b, far, speed))
        ports.setdefault(b, []).append((far, a, near, speed))
    guids = {node: f"{zlib.crc32(node[1].encode()):08x}{zlib.adler32(node[1].encode()) >> 8:06x}00" for node in ports}
    lines = []
    for node, own in ports.items():
        guid, is_switch = guids[node], node[0] == "S"
        lines += ["", "vendid=0x2c9", "devid=0xd2f2", f"sysimgguid=0x{guid}"]
        lines.append(f"switchguid=0x{guid}({guid})" if is_switch else f"caguid=0x{guid}")
        size = f"Switch\t{max(64, *(port[0] for port in own))}" if is_switch else "Ca\t1"
        lines.append(f'{size} "{node[0]}-{guid}"\t\t# "{node[1]}"')
        for near, peer, far, speed in sorted(own):
            here = f"[{near}]" if is_switch else f"[{near}]({guid}) "
            lines.append(f'{here}\t"{peer[0]}-{guids[peer]}"[{far}]\t\t# "{peer[1]}" lid 0 {speed}')
    return "\n".join(lines) + "\n"


def importing(count: int = 10_000) -> None:
    """The second import is also compared with the first. The baseline only reads the file and splits its lines."""
    with tempfile.TemporaryDirectory() as folder:
        scan = Path(folder, "fabric.txt")
        scan.write_text(as_scan([cable for cable in cables_of(count) if "sw-3-7:" not in cable[0][1]]))
        print(f"{count:,} hosts with {RAILS} rails, one leaf absent: {scan.stat().st_size / 2**20:.0f} MiB")
        command = ["-m", "orchestrator", "import", str(scan), "--results", f"{folder}/results"]
        baseline = ["-c", f"[line.split() for line in open({str(scan)!r})]"]
        for name, arguments in (("baseline", baseline), ("first import", command), ("second import", command)):
            began, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
            print(f"{name}: {time.monotonic() - began:.1f} s, and {cpu_s:.1f} s of CPU")


if __name__ == "__main__":
    gc.set_threshold(100_000)  # or much of the time goes to looking through the rows
    {"blame": blame, "import": importing}[sys.argv[1]](*map(int, sys.argv[2:]))
