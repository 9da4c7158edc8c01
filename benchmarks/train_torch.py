"""The `train-torch` family with empty compile caches, beside plain training loops over the same model.

python benchmarks/train_torch.py
"""

import time

import cold


def plain_loop(batch: int, sequence: int, amp: bool, steps: int) -> float:
    """Examples per second: in fp16 autocast with a loss scaler, or else wholly in bf16."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, use_cache=False))
    model = model if amp else model.bfloat16()
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), torch.amp.GradScaler(enabled=amp)
    for count in (5, steps):
        began = time.perf_counter()
        for tokens in torch.randint(50257, (count, batch, sequence), device="cuda"):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16, enabled=amp):
                loss = model(input_ids=tokens, labels=tokens).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            loss.item()
    return steps * batch / (time.perf_counter() - began)


def main() -> None:
    rows, wall_s = cold.run("--family", "train-torch")
    columns = ["case_name", "status", "examples_per_s", "value", "share_of_peak", "speedup", "loss", "compile_s"]
    print(rows[[*columns, "wall_s", "peak_memory_bytes"]].to_string(index=False))
    print(f"{rows.accelerator.iloc[0]}: the command took {wall_s:.1f} s")
    print(f"plain amp loop at 8x128: {plain_loop(8, 128, amp=True, steps=50):.0f} examples/s")
    print(f"plain bf16 loop at 32x1024: {1024 * plain_loop(32, 1024, amp=False, steps=8):.0f} tokens/s")


if __name__ == "__main__":
    main()
