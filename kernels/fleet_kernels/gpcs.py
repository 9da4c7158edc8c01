"""Finds which SMs share a GPC. It differs from card to card, and no call tells it, but a cluster never spans two."""

import functools

import torch

from fleet_kernels import driver, nvrtc

CLUSTER = 7  # divides no GPC's count of SMs, so that the clusters overlap
CLUSTERS = 1024

_SOURCE = f"""
extern "C" __global__ void __cluster_dims__({CLUSTER}, 1, 1) locate(int* sms) {{
  asm("mov.u32 %0, %%smid;" : "=r"(sms[blockIdx.x]));
}}
"""


def build() -> nvrtc.Binary:
    return nvrtc.build(_SOURCE, "sm_90")


@functools.cache
def find(device: torch.device) -> list[set[int]]:
    """The ids of each GPC's SMs, the largest GPC first. A few SMs take only clusters of two, and are in none."""
    sms = torch.empty(CLUSTERS, CLUSTER, dtype=torch.int32, device=device)
    function = driver.load(build().cubin, 0, device.index, b"locate")
    driver.Launch(function, driver.configuration(sms.numel(), 1, 0), [sms])()
    gpcs: list[set[int]] = []
    for together in map(set, sms.tolist()):
        joined = together.union(*(gpc for gpc in gpcs if gpc & together))
        gpcs = [gpc for gpc in gpcs if not gpc & together] + [joined]
    return sorted(gpcs, key=lambda gpc: (-len(gpc), min(gpc)))
