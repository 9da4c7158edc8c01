"""Checks and times a workload with the product's own timer, for the kernels' scripts in this folder."""

import contextlib
import sys

from orchestrator.hardware import probe
from orchestrator.hardware.peaks import with_peak
from orchestrator.worker.clocks import EventClock
from orchestrator.worker.timing import measure
from tasks import kernels
from tasks.spec import Burst, Device, Sustained, Workload


def tflops(workload: Workload, mode: Burst | Sustained) -> float:
    workload.step()
    workload.check()
    seconds = measure(workload, mode, EventClock(), contextlib.nullcontext).seconds
    workload.check()
    return workload.flops / seconds / 1e12


def first_gpu() -> Device:
    for found in probe.discover():
        if found.device.kind in kernels.KINDS:
            print(found.device.name)
            return with_peak(found.device, {})
    sys.exit("this benchmark needs a GPU")
