"""Where a host's NVLinks and XGMI links lead, and what they should carry."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Sequence

import pynvml

from orchestrator.hardware import amd, nvidia_health
from orchestrator.hardware.gpu_facts import GpuFacts
from tasks.spec import Device, Route

_SWITCH = 2  # nvmlIntNvLinkDeviceType_t
# One way over one link, by the first compute capability that has it. 8.6 is the bridge of an A40, an A6000 or a 3090.
_NVLINK_GB_PER_S = (((10, 0), 50), ((9, 0), 25), ((8, 6), 14.062), ((7, 0), 25), ((0, 0), 20))

Routes = dict[tuple[int, int], Route]  # by the two GPUs' numbers


def routes(gpus: Sequence[Device]) -> Routes:
    """Of GPUs of one model. Two that are not listed have only PCIe."""
    return _nvlink(gpus) if gpus[0].kind == "cuda" else _xgmi(gpus)


def _nvlink(gpus: Sequence[Device]) -> Routes:
    """A link that is down must not lower what is expected, so the best GPU, or a pair's better end, speaks for it."""
    cards, capability = [nvidia_health.read_card(gpu.index) for gpu in gpus], gpus[0].capability
    link_gb_per_s = _link_gb_per_s(capability, cards)
    ends = {gpu.index: _far_ends(gpu.index, card.links) for gpu, card in zip(gpus, cards, strict=True)}
    pairs = list(itertools.permutations(gpus, 2))
    if switched := max(far["switch"] for far in ends.values()):
        return {(a.index, b.index): Route("nvlink", "nvswitch", switched * link_gb_per_s, True) for a, b in pairs}
    counts = {(a.index, b.index): max(ends[a.index][b.pci_address], ends[b.index][a.pci_address]) for a, b in pairs}
    # A board without a switch joins all pairs alike; only V100's does not.
    if all(counts.values()) and capability >= (8, 0):
        counts = dict.fromkeys(counts, max(counts.values()))
    return {pair: Route("nvlink", f"nvlink-x{n}", n * link_gb_per_s) for pair, n in counts.items() if n}


def _link_gb_per_s(capability: tuple[int, int], cards: Sequence[GpuFacts]) -> float:
    """Its generation's rate, or NVML's if that is lower. NVML's includes the coding: 26.6 GB/s where an H100 has 25."""
    nominal = next(rate for first, rate in _NVLINK_GB_PER_S if capability >= first)
    return min(nominal, max((card.link_gb_per_s for card in cards if card.link_gb_per_s), default=nominal))


def _far_ends(index: int, links: Sequence[bool]) -> Counter[str | None]:
    """How many of a GPU's active links lead to a `switch`, and how many to each PCI address."""
    ends: Counter[str | None] = Counter()
    for link, is_up in enumerate(links):
        with contextlib.suppress(pynvml.NVMLError):
            card = pynvml.nvmlDeviceGetHandleByIndex(index)
            if is_up and pynvml.nvmlDeviceGetNvLinkRemoteDeviceType(card, link) == _SWITCH:
                ends["switch"] += 1
            elif is_up:
                ends[pynvml.nvmlDeviceGetNvLinkRemotePciInfo(card, link).busId[-12:].lower()] += 1
    return ends


def _xgmi(gpus: Sequence[Device]) -> Routes:
    import amdsmi

    handles, found = amdsmi.amdsmi_get_processor_handles(), Routes()
    for a, b in itertools.permutations((gpu.index for gpu in gpus), 2):
        # It answers only for a direct XGMI link.
        link = amd.ask("get_minmax_bandwidth_between_processors", handles[a], handles[b])
        if rate := link.get("max_bandwidth", 0) / 1000:
            found[a, b] = Route("xgmi", f"xgmi-{rate:g}", rate)
    return found
