"""The `train-jax` family with an empty compile cache, beside the same model with XLA's plain attention.

python benchmarks/train_jax.py
"""

import cold
import product

COLUMNS = ["case_name", "status", "value", "share_of_peak", "loss", "compile_s", "wall_s", "peak_memory_bytes"]


def main() -> None:
    for run, overrides in ((cold.run, []), (product.run, ["--set", "train-jax.attention=xla"])):
        rows, wall_s = run("--family", "train-jax", *overrides)
        print(rows[COLUMNS].to_string(index=False))
        print(f"{rows.accelerator.iloc[0]}: the command took {wall_s:.1f} s")


if __name__ == "__main__":
    main()
