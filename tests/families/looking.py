"""Tells which workers Ray had when its one case began. Each takes a title once it has started."""

import psutil

from tasks.spec import Case, Sustained, Workload

VERSION = 1
KINDS = ("cpu",)


def cases(settings, device):
    yield Case(name="first", unit="GB/s", framework=None, timing=Sustained(0, 0.01))


def prepare(case, device):
    raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet")
    titles = sorted(worker.cmdline()[0].split("@")[0] for worker in raylet.children() if worker.name() != "sh")
    return Workload(step=lambda: None, check=lambda: None, bytes=1, details=lambda: {"workers": " ".join(titles)})
