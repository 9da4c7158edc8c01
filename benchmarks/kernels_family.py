"""The ladder as `run --family kernels` stores it, and the wall time of that run with nothing compiled beforehand.

python benchmarks/kernels_family.py [RESULTS]
"""

import os
import sys
import tempfile

import product


def main(results: str | None) -> None:
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TRITON_CACHE_DIR"] = empty_cache
        rows, wall_s = product.run("--family", "kernels", results=results)
    columns = ["case_name", "status", "min_seconds", "seconds", "tflops", "gb_per_s", "share_of_peak", "speedup"]
    print(rows[[*columns, "wall_s"]].to_string(index=False, float_format="{:.4g}".format))
    print(f"{rows.accelerator.iloc[0]}: the cases took {rows.wall_s.sum():.1f} s, and the command {wall_s:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
