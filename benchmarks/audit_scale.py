"""Times `audit` of one standard run with no cache: beside an earlier release, and for ever larger fleets.

python benchmarks/audit_scale.py [--release CHECKOUT] [--devices 5000 25000 100000] [--runs 1] [--calls 1]
"""

import argparse
import itertools
import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from fleets import PER_HOST, PROJECT, Cost, Fleet, fleetmark, middle, with_bytecode


def audit(fleet: Fleet, checkout: Path) -> Cost:
    shutil.rmtree(Path(fleet.dataset.root, "_cache"), ignore_errors=True)
    return fleetmark(fleet, "audit", "--format", "json", checkout=checkout)


def timed(devices: int, trials: dict[str, tuple[Fleet, Path]], calls: int) -> None:
    """The trials take turns, so that a busy minute slows them all."""
    rounds = [[audit(*trial) for trial in trials.values()] for _ in range(calls)]
    for (title, (fleet, _)), cost in zip(trials.items(), map(middle, zip(*rounds, strict=True)), strict=True):
        verdicts = Counter(device["verdict"] for device in json.loads(cost.output)["devices"])
        per_row = f"{cost.cpu_s / (devices * fleet.rows_per_device) * 1e6:5.1f} µs a row"
        print(f"{devices:>7,} devices, {title:<28}{cost}  {per_row}  {fleet.size()}  {dict(verdicts)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout to set beside this one, on the smallest fleet")
    parser.add_argument("--devices", type=int, nargs="+", default=[5000, 25_000, 100_000])
    parser.add_argument("--runs", type=int, default=1, help="that are stored")
    parser.add_argument("--calls", type=int, default=1, help="of which the median is given")
    given = parser.parse_args()
    with_bytecode(PROJECT, given.release)
    for devices in given.devices:
        with tempfile.TemporaryDirectory() as folder:
            fleets = [Fleet(Path(folder, "today"))]
            trials = {"on the files of a run": (fleets[0], PROJECT)}
            if given.release and devices == min(given.devices):
                fleets.append(old := Fleet(Path(folder, "released"), as_released=True))
                trials |= {"on the release's files": (old, PROJECT), "the release": (old, given.release)}
            for fleet, day in itertools.product(fleets, range(given.runs)):
                fleet.add_run(day, range(devices // PER_HOST))
            timed(devices, trials, given.calls)


if __name__ == "__main__":
    main()
