"""A family that rehearses, and notes in a diary when each of its processes is on the fake GPU."""

import os
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tasks.spec import Case, Sustained, Workload, WrongResult

MESSAGES = {"ecc": "CUDA error: uncorrectable ECC error", "memory": "CUDA out of memory", "bug": "no such thing"}
rehearsed = []


def cases(settings, device):
    for number in range(4):
        yield Case(name=f"case-{number}", unit="GB/s", framework=None, timing=Sustained(steps=2))


def warm_up(cases, device):
    note(device, "warmed")


def rehearse(cases, device, away):
    with on(device, "rehearses"):
        time.sleep(600 if os.environ.get("TROUBLE") == "hang" else 0.1)
    if os.environ.get("TROUBLE") in MESSAGES:
        raise RuntimeError(MESSAGES[os.environ["TROUBLE"]])
    with suppress(KeyError), away():
        time.sleep(0.1)
        raise KeyError("the device is borrowed again even so")
    with on(device, "rehearses"):
        time.sleep(0.1)
    rehearsed.append(True)


def prepare(case, device):
    while os.environ.get("WAITS") and "warmed" not in diary(device).read_text():
        time.sleep(0.05)

    stopped = []  # at each step, for each other process on the device

    def step():
        with on(device, "measures"):
            time.sleep(0.05)
        listed = (int(link.name) for link in Path(os.environ["FOLDER"], device.device_id).iterdir())
        others = (psutil.Process(pid) for pid in listed if pid != os.getpid() and psutil.pid_exists(pid))
        stopped.append([process.status() == psutil.STATUS_STOPPED for process in others])

    def check():
        if os.environ.get("TROUBLE") == "wrong" and case.name == "case-3":
            raise WrongResult("as asked")

    def details():
        return {"pid": os.getpid(), "rehearsed": len(rehearsed), "stopped": str(stopped)}

    return Workload(step=step, check=check, bytes=1e6, details=details)


@contextmanager
def on(device, doing):
    listed = Path(os.environ["FOLDER"], device.device_id, str(os.getpid() + int(os.environ.get("PID_OFFSET", 0))))
    if not listed.exists():
        listed.symlink_to(f"/proc/{os.getpid()}/exe")
    note(device, doing)
    yield
    note(device, "done")


def diary(device):
    return Path(os.environ["FOLDER"], f"{device.device_id}.diary")


def note(device, word):
    with diary(device).open("a") as file:
        print(word, file=file)
