"""The `float8` family on ffn.w13 with empty compile caches, beside torchao's defaults in a plain loop.

python benchmarks/float8.py
"""

import time

import cold


def plain_loop(in_float8: bool) -> float:
    """Seconds for forward and backward, over a second of unbroken work."""
    import torch
    from torchao.float8 import convert_to_float8_training

    options = {"device": "cuda", "dtype": torch.bfloat16}
    layer = torch.nn.Linear(8192, 7168, bias=False, **options)
    x, grad_output = torch.randn(16384, 8192, requires_grad=True, **options), torch.randn(16384, 7168, **options)
    compiled = torch.compile(convert_to_float8_training(layer) if in_float8 else layer)
    for steps in (100, 200 if in_float8 else 120):
        began = time.perf_counter()
        for _ in range(steps):
            torch.autograd.grad(compiled(x), (x, layer.weight), grad_output)
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


def main() -> None:
    rows, wall_s = cold.run("--family", "float8")
    columns = ["case_name", "status", "seconds", "value", "share_of_peak", "speedup", "compile_s", "wall_s"]
    print(rows[columns].to_string(index=False))
    print(f"{rows.accelerator.iloc[0]}: the shape took {rows.wall_s.sum():.1f} s, and the command {wall_s:.1f} s")
    bf16_s, fp8_s = plain_loop(False), plain_loop(True)
    print(f"plain loop: bf16 {bf16_s * 1e3:.2f} ms, float8 {fp8_s * 1e3:.2f} ms, {bf16_s / fp8_s:.3f}×")


if __name__ == "__main__":
    main()
