"""The `gemm` family's wall time and best bf16 burst, beside the best of a plain rested cuBLAS loop.

python benchmarks/gemm.py [RESULTS]
"""

import statistics
import sys
import time

import product


def plain_loop(m: int, n: int, k: int) -> float:
    """Rests, then takes the median of 8 samples of 2 launches; the best of 3 such bursts, in TFLOP/s."""
    import torch

    a, b = (torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for rows in (m, n))
    c = a @ b.T
    best = 0.0
    for _ in range(3):
        torch.cuda.synchronize()
        time.sleep(0.5)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(9)]
        events[0].record()
        for event in events[1:]:
            torch.mm(a, b.T, out=c)
            torch.mm(a, b.T, out=c)
            event.record()
        torch.cuda.synchronize()
        milliseconds = statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(8)) / 2
        best = max(best, 2 * m * n * k / milliseconds / 1e9)
    return best


def main(results: str | None) -> None:
    rows, wall_s = product.run("--family", "gemm", results=results)
    columns = ["case_name", "status", "value", "share_of_peak", "noise", "sm_clock_mhz", "power_w", "temperature_c"]
    print(rows[[*columns, "throttle_reasons", "wall_s"]].to_string(index=False))
    bursts = rows[(rows.dtype == "bf16") & (rows.timing == "burst")]
    plain = max(plain_loop(int(row.m), int(row.n), int(row.k)) for row in bursts.nlargest(3, "value").itertuples())
    print(f"{rows.accelerator.iloc[0]} (bf16 peak {bursts.peak_tflops.iloc[0]}): the command took {wall_s:.1f} s")
    print(
        f"best bf16 burst {bursts.value.max():.1f} TFLOP/s, plain loop {plain:.1f}: {bursts.value.max() / plain:.3f}×"
    )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
