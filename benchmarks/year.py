"""Times `status` and one device's report on a compacted month of nightly runs of 512 devices, and on the year.

python benchmarks/year.py [--preset quick] [--days 365]

The first `status` audits each run that it has not met. Twice a month, three cards run hot for a night.
The last two times of each stage are medians of three calls.
"""

import argparse
import tempfile
from pathlib import Path

from fleets import PROJECT, Fleet, fleetmark, middle, with_bytecode

HOSTS = range(64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="quick", choices=["quick", "standard"])
    parser.add_argument("--days", type=int, default=365)
    given = parser.parse_args()
    with_bytecode(PROJECT)
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder, "results"), given.preset)
        status = ("status", "--max-age", f"{given.days + 1}d", "--format", "json")
        report = ("report", "--device", "gpu-00001:3", "--output", Path(folder, "device.html"))
        for days in (range(30), range(30, given.days)):
            for day in days[:-1]:
                fleet.add_run(given.days - day, HOSTS, with_faults=day % 15 == 7)
            print(f"Day {days.stop}: {fleet.size()}", flush=True)
            print(f"  compact              {fleetmark(fleet, 'compact')}  {fleet.size()}", flush=True)
            print(f"  status, first        {fleetmark(fleet, *status)}", flush=True)
            fleet.add_run(given.days - days[-1], HOSTS, with_faults=False)
            print(f"  status, one new run  {fleetmark(fleet, *status)}", flush=True)
            print(f"  compact again        {fleetmark(fleet, 'compact')}  {fleet.size()}", flush=True)
            print(f"  status               {middle(fleetmark(fleet, *status) for _ in range(3))}", flush=True)
            print(f"  report --device      {middle(fleetmark(fleet, *report) for _ in range(3))}", flush=True)


if __name__ == "__main__":
    main()
