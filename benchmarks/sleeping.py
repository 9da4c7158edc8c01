"""A family that only sleeps for 10 s, so that the rest of a run's time is Fleetmark's own."""

import time

from tasks.spec import Case, Sustained, Workload


def cases(settings, device):
    yield Case(name="sleep", unit="GB/s", framework=None, timing=Sustained(steps=9))  # and one step before the timing


def prepare(case, device):
    return Workload(step=lambda: time.sleep(1), check=lambda: None, bytes=1e9)
