"""A family that warms up, well or badly, and tells what its process and the others of its supervisor were doing."""

import os
import time
from pathlib import Path

import psutil

from tasks.spec import Case, Judging, Sustained, Workload

warmed = []


def cases(settings, device):
    for bound_by in ("host", "device"):
        judging = Judging(bound_by=bound_by)
        yield Case(name=bound_by, unit="GB/s", framework=None, timing=Sustained(steps=3), judging=judging)


def warm_up(cases, device):
    if os.environ.get("WARM_UP") == "crash":
        os._exit(1)
    warmed.append(time.time())


def prepare(case, device):
    if kernel := os.environ.get("KERNEL"):
        build_counting(kernel, Path(os.environ["FOLDER"], f"compiled-{device.index}"))
        build_in_triton(Path(os.environ["FOLDER"], f"triton-compiled-{device.index}"))
    if os.environ.get("WARM_UP") == "intrude":  # as in a container, where the driver lists each under a strange id
        listing = Path(os.environ["FOLDER"], device.device_id)
        aliases = [listing / str(5_000_000 + n) for n in range(1 + len(waiting()))]
        for alias in aliases:
            alias.touch()
        time.sleep(0.7)
        for alias in aliases:
            alias.unlink()
    if "HANG" in os.environ:
        Path(os.environ["HANG"]).write_text(str(waiting()[0].pid))
        time.sleep(600)

    def details():
        others = {} if kernel else {process.pid: process.status() == psutil.STATUS_STOPPED for process in waiting()}
        return {"pid": os.getpid(), "warmed": len(warmed), "others_stopped": others}

    return Workload(step=lambda: time.sleep(0.02), check=lambda: None, bytes=1e6, details=details)


def waiting():
    others = (process for process in psutil.Process().parent().children() if process.pid != os.getpid())
    described = (process.as_dict(["cmdline"]) | {"process": process} for process in others if process.is_running())
    return [each["process"] for each in described if "benchmark_process" in str(each["cmdline"])]


def build_counting(source, mark):
    from fleet_kernels import nvrtc

    compile_it = nvrtc._compile
    nvrtc._compile = lambda *arguments: mark.touch() or time.sleep(1) or compile_it(*arguments)
    assert nvrtc.build(source, "sm_90").cubin.startswith(b"\x7fELF")


def build_in_triton(mark):
    import triton
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def nothing(target):
        pass

    make_ir = triton.compiler.ASTSource.make_ir
    triton.compiler.ASTSource.make_ir = lambda *arguments: mark.touch() or time.sleep(1) or make_ir(*arguments)
    source = triton.compiler.ASTSource(nothing, {"target": "*fp32"})
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"].startswith(b"\x7fELF")
