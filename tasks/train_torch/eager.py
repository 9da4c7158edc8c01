"""The `fp32` and `amp` modes: a training step as most scripts write it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

LEARNING_RATE = 1e-4
MAX_GRADIENT_NORM = 1.0

Step = Callable[[torch.Tensor], torch.Tensor]  # from a batch on the host, one token longer than a sequence, to its loss


def eager_step(model: torch.nn.Module, torch_device: str, amp: bool) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    scaler = torch.amp.GradScaler(torch_device, enabled=amp)

    def step(batch: torch.Tensor) -> torch.Tensor:
        tokens = batch.to(torch_device, non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast(torch_device, torch.float16, enabled=amp):
            loss = F.cross_entropy(model(input_ids=tokens[:, :-1]).logits.flatten(0, 1), tokens[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step
