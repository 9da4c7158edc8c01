"""Cross-entropy and its gradient in one Triton kernel, which reads the logits from memory once and writes them once."""

import torch
import triton
import triton.language as tl

BLOCK = 8192
# With two programs on an SM, the rows in flight stay in the L2 cache between their two passes.
THREADS = 1024


def loss_and_gradient(logits: torch.Tensor, labels: torch.Tensor, vocabulary: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean loss over the first `vocabulary` columns, and its gradient, which takes the place of `logits`."""
    logits = logits.contiguous()
    losses = torch.empty(len(logits), dtype=torch.float32, device=logits.device)
    _launch(logits, labels.contiguous(), losses, vocabulary)
    return losses.mean(), logits


def compile_ahead(vocabulary: int, columns: int) -> None:
    """For bf16 logits. With no rows, nothing runs on the GPU."""
    logits, labels, losses = (torch.empty(0, dtype=t, device="cuda") for t in (torch.bfloat16, torch.long, torch.float))
    _launch(logits.view(0, columns), labels, losses, vocabulary)


def _launch(logits: torch.Tensor, labels: torch.Tensor, losses: torch.Tensor, vocabulary: int) -> None:
    rows, columns = logits.shape
    warps = THREADS // (64 if torch.version.hip else 32)
    _one_row[(rows,)](logits, labels, losses, 1 / max(rows, 1), vocabulary, columns, BLOCK, num_warps=warps)


@triton.jit
def _one_row(logits, labels, losses, scale, VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    number = tl.program_id(0)
    row = logits + number.to(tl.int64) * COLUMNS
    label = tl.load(labels + number).to(tl.int32)
    picked = tl.load(row + label).to(tl.float32)

    # A maximum and a sum for each group of 8 columns, which one thread holds: the loop needs no barrier.
    offsets = tl.arange(0, BLOCK // 8)[:, None] * 8 + tl.arange(0, 8)[None, :]
    highest = tl.full([BLOCK // 8], -1e30, tl.float32)
    total = tl.zeros([BLOCK // 8], tl.float32)
    for first in range(0, COLUMNS, BLOCK):
        scores = _scores(row, first + offsets, VOCABULARY, COLUMNS)
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        total = total * tl.exp(highest - new_highest) + tl.sum(tl.exp(scores - new_highest[:, None]), 1)
        highest = new_highest
    top = tl.max(highest)
    log_sum = top + tl.log(tl.sum(total * tl.exp(highest - top)))
    tl.store(losses + number, log_sum - picked)
    tl.debug_barrier()  # `picked` is read before any thread overwrites it

    for first in range(0, COLUMNS, BLOCK):
        columns = first + offsets
        error = tl.exp(_scores(row, columns, VOCABULARY, COLUMNS) - log_sum) - (columns == label).to(tl.float32)
        tl.store(row + columns, error * scale, columns < COLUMNS)


@triton.jit
def _scores(row, columns, VOCABULARY: tl.constexpr, COLUMNS: tl.constexpr):  # type: ignore[no-untyped-def]
    # The load's own mask is the row's length: an odd bound would keep it from being vectorised.
    return tl.where(columns < VOCABULARY, tl.load(row + columns, columns < COLUMNS).to(tl.float32), -float("inf"))
