"""Times `query` beside plain DuckDB on the same files, and beside an earlier release.

python benchmarks/queries.py [--release CHECKOUT]
"""

import argparse
import tempfile
from pathlib import Path

from fleets import PROJECT, Fleet, fleetmark, python, with_bytecode

PLAIN = """
import duckdb, sys
duckdb.sql("set enable_progress_bar = false")
files = f"read_parquet('{sys.argv[1]}/**/*.parquet', hive_partitioning=true)"
for row in duckdb.sql(sys.argv[2].replace("from results", f"from {files}")).fetchall():
    print(*row, sep=",")
"""


def timed(title: str, fleet: Fleet, run_id: str, release: Path | None) -> None:
    print(f"{title}: {fleet.size()}")
    queries = {
        "count one run": f"select count(*) from results where run_id = '{run_id}'",
        "one host": "select case_name, max(value) from results where host = 'gpu-00003' group by all order by all",
        "all rows": "select family, count(distinct device_id), max(value) from results group by all order by all",
    }
    for name, sql in queries.items():
        ours, plain = fleetmark(fleet, "query", sql, "--format", "csv"), python("-c", PLAIN, fleet.dataset.root, sql)
        assert ours.output.splitlines()[1:] == plain.output.replace("None", "").splitlines(), (ours, plain)
        print(f"  {name:<14}{ours} | DuckDB {plain}", flush=True)
    if release:
        print(
            f"  count one run, by the release {fleetmark(fleet, 'query', queries['count one run'], checkout=release)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help="a checkout to set beside this one")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        fleet = Fleet(Path(folder, "one"))
        fleet.add_run(0, range(1))
        with_bytecode(PROJECT, given.release)
        ours, plain = fleetmark(fleet, "query", "select 1"), python("-c", PLAIN, fleet.dataset.root, "select 1")
        print(f"Start-up        {ours} | DuckDB {plain}")

        fleet = Fleet(Path(folder, "nightly"))
        for days in (range(5), range(5, 50)):
            run_ids = [fleet.add_run(day, range(64)) for day in days]
            timed(f"512 devices, {days.stop} runs", fleet, run_ids[0], given.release)
        print(f"compact         {fleetmark(fleet, 'compact')}")
        timed("The same, compacted", fleet, run_ids[0], None)

        fleet = Fleet(Path(folder, "prologs"), "quick")
        run_ids = [fleet.add_run(n / 100, range(n % 64, n % 64 + 1)) for n in range(1000)]
        timed("1,000 one-host runs", fleet, run_ids[0], given.release)
        print(f"  runs          {fleetmark(fleet, 'runs', '--format', 'csv')}")


if __name__ == "__main__":
    main()
