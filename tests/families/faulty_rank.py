"""The `collectives` family, in which rank 1 does what FAULT says."""

import os
import time

from tasks import collectives
from tasks.collectives import Settings, cases  # noqa: F401


def prepare(case, device):
    import torch.distributed as dist

    original = dist.all_reduce

    def faulty(tensor):
        if os.environ["FAULT"] == "hang":
            time.sleep(600)
        tensor[5:6] += 1
        return original(tensor)

    if os.environ["RANK"] == "1":
        dist.all_reduce = faulty
    return collectives.prepare(case, device)
