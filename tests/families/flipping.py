"""The `integrity` family on a device that flips one bit: in the third matrix product, and in one word of memory."""

import itertools

from tasks import integrity
from tasks.integrity import Settings, cases  # noqa: F401


def prepare(case, device):
    import torch

    name, call, place = ("mm", 2, 512 * 7 + 9) if case.dtype else ("bitwise_xor", 3, 1000)
    original, calls = getattr(torch, name), itertools.count()

    def faulty(*arguments, **options):
        output = original(*arguments, **options)
        if next(calls) == call:
            output.view(-1)[place : place + 1].view(torch.uint8)[0] ^= 1
        return output

    setattr(torch, name, faulty)
    return integrity.prepare(case, device)
