"""How much the bf16 8192³ rates vary over fresh runs, beside triton's do_bench on the same card.

python benchmarks/repeatability.py [RUNS]
"""

import statistics
import sys

import product

SIZE = 8192


def do_bench_rates(times: int) -> list[float]:
    import torch
    from triton.testing import do_bench

    a, b = (torch.randn(SIZE, SIZE, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    return [2 * SIZE**3 / do_bench(lambda: a @ b.T) / 1e9 for _ in range(times)]


def main(runs: int) -> None:
    only_large = ["--set", "gemm.sizes=[]", "--set", "gemm.dtypes=bf16", "--set", "gemm.fill=false"]
    rates: dict[str, list[float]] = {"burst": [], "sustained": []}
    for _ in range(runs):
        rows, _ = product.run("--family", "gemm", *only_large)
        for row in rows.itertuples():
            rates[row.timing].append(row.value)
    rates["do_bench"] = do_bench_rates(runs)
    print(f"{rows.accelerator.iloc[0]}, bf16 {SIZE}³, {runs} runs, TFLOP/s")
    for method, values in rates.items():
        variation = statistics.stdev(values) / statistics.fmean(values)
        print(
            f"{method:10} mean {statistics.fmean(values):6.1f}  variation {variation:.2%} ",
            *map("{:.1f}".format, values),
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 6)
