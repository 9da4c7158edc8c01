"""Patterns in torch, for the devices that our own kernels do not run on. All is written before any is read back."""

import random

import torch

from tasks.integrity import workloads
from tasks.integrity.case import CPU_PATTERN_BYTES, PatternCase
from tasks.spec import MIB, Device, Workload

WORD_BYTES = 8


def workload(case: PatternCase, device: Device) -> Workload:
    on_cpu = device.kind == "cpu"
    words = (16 if on_cpu else 256) * MIB // WORD_BYTES  # of a block
    where = {"dtype": torch.int64, "device": device.torch_device}
    # A word holds its block's key XOR the template: its own number, or noise that differs in every block.
    by_address = case.pattern == "address"
    template = torch.arange(words, **where) if by_address else torch.empty(words, **where).random_(-(2**63), None)
    expected, differs = torch.empty_like(template), torch.empty_like(template, dtype=torch.bool)
    total_bytes = CPU_PATTERN_BYTES if on_cpu else case.memory_share * torch.cuda.mem_get_info()[0]
    blocks = [torch.empty_like(template) for _ in range(max(1, int(total_bytes / WORD_BYTES / words)))]
    keys = [number * words if by_address else random.getrandbits(63) for number in range(len(blocks))]
    worst = torch.zeros(len(blocks), **where)  # the most wrong words that a pass found in each block
    first = torch.zeros(len(blocks), **where)

    def step() -> None:
        keys[:] = [~key for key in keys]  # every bit takes both values in turn
        for block, key in zip(blocks, keys, strict=True):
            torch.bitwise_xor(template, key, out=block)
        counts, places = [], []
        for block, key in zip(blocks, keys, strict=True):
            torch.bitwise_xor(template, key, out=expected)
            torch.ne(block, expected, out=differs)
            counts.append(differs.count_nonzero())
            # The search is slow on a CPU; on a GPU, asking whether it is needed would stall the queue.
            places.append(counts[-1] if on_cpu and not counts[-1] else differs.view(torch.uint8).argmax())
        found = torch.stack(counts)
        torch.where(found > worst, torch.stack(places), first, out=first)
        torch.maximum(worst, found, out=worst)

    return workloads.of_patterns(step, lambda: torch.stack([worst, first], 1).tolist(), len(blocks), words, WORD_BYTES)
