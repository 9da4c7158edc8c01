"""What a shortfall in each key of `expect` is called, by a host's own check and by the audit alike."""

from tasks.spec import Action

SHORTFALLS: dict[str, tuple[str, Action, str]] = {  # cause, action and words
    "accelerator": ("model", "inspect", "it is not the expected model"),
    "devices": ("missing", "inspect", "devices are missing"),
    "memory_gib": ("memory-size", "inspect", "it has less memory than expected"),
    "driver": ("driver", "fix-config", "its driver is not the expected one"),
    "firmware": ("firmware", "fix-config", "its firmware is not the expected one"),
    "power_limit_w": ("power-limit", "fix-config", "its power limit is lower than expected"),
    "pcie_generation": ("pcie", "inspect", "its PCIe link is slower than expected"),
    "pcie_width": ("pcie", "inspect", "its PCIe link is narrower than expected"),
    "ports": ("ports", "inspect", "fabric ports are missing"),
    "port_gbit_per_s": ("port-rate", "inspect", "its link is slower than expected"),
    "mounts": ("mount-absent", "fix-config", "it is not mounted"),
}


def short_by(found: float | str, wanted: float | str) -> float | None:
    """The share that lacks. A text has none."""
    return None if isinstance(found, str) or isinstance(wanted, str) else min(1 - found / wanted, 1)
