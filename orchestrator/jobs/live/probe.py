"""Looks at the job on this host for a few seconds, without pausing it, and prints what it saw as JSON."""

import itertools
import os
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

import psutil
from pydantic import BaseModel

from orchestrator.deadline import within
from orchestrator.decoding import decode
from orchestrator.hardware import probe
from orchestrator.hardware.found import Found
from orchestrator.jobs.live import ranks
from orchestrator.jobs.read.opening import MOST_BYTES
from orchestrator.operate.watch.sampling import of_card
from orchestrator.operate.watch.summaries import means_of

SPAN_S = 8
_RAS_PORT, _RAS_LIMIT_S = 28028, 5
_RAS_PAUSE_S, _RAS_REST = 0.01, 4  # after a query, RAS gets so many times as long to itself
_SAMPLES_PER_S = 100


class SeenProcess(BaseModel):
    pid: int
    rank: int | None
    is_stopped: bool = False
    samples: str = ""  # as py-spy records them
    has_woken: bool = False


class SeenGpu(BaseModel):
    index: int
    pids: list[int]
    readings: dict[str, float]


class Seen(BaseModel):
    jobs: list[str] = []  # if there are several, none was looked at
    has_other_jobs: bool = False
    processes: list[SeenProcess] = []
    reports: list[str] = []
    gpus: list[SeenGpu] = []
    notes: list[str] = []


def look(job_id: str, asks_ras: bool) -> Seen:
    everyone = list(ranks.running())
    own = [rank for rank in everyone if job_id in ("", rank.job[0])]
    seen = Seen(jobs=sorted({" ".join(filter(None, rank.job)) for rank in own}))
    seen.has_other_jobs = len(own) < len(everyone)
    if len(seen.jobs) > 1 and not job_id:
        return seen
    with ThreadPoolExecutor(len(own) + 2) as pool:
        reports = pool.submit(_ask_ras, _ras_port(own)) if asks_ras else None
        gpus = pool.submit(within, SPAN_S + 4, _read_gpus) if own else None
        numbers = ranks.numbered(own)
        seen.processes = list(pool.map(lambda pid: _sample(pid, numbers[pid], seen.notes), numbers))
        seen.reports = reports.result() if reports else []
        try:
            seen.gpus = gpus.result() if gpus else []
        except TimeoutError:
            seen.notes.append("its GPUs' driver did not answer")
    return seen


def _ras_port(own: Sequence[ranks.Rank]) -> int:
    """The job's owner chooses the address, so only its port is taken."""
    given = next((env["NCCL_RAS_ADDR"] for env in (*(r.env for r in own), os.environ) if "NCCL_RAS_ADDR" in env), "")
    port = given.rpartition(":")[2]
    return int(port) if port.isdecimal() and len(port) < 6 and int(port) < 2**16 else _RAS_PORT


def _ask_ras(port: int) -> list[str]:
    reports, until = list[str](), time.monotonic() + SPAN_S
    with suppress(OSError):
        while (began := time.monotonic()) < until and sum(map(len, reports)) < MOST_BYTES / 2:
            reports.append(_query(port))
            is_json = '"communicators_count"' in reports[-1]  # a text report has too few counts to find a straggler
            pause_s = max(_RAS_PAUSE_S, _RAS_REST * (time.monotonic() - began)) if is_json else SPAN_S
            time.sleep(min(pause_s, max(until - time.monotonic(), 0)))
        reports.append(_query(port))
    return reports


def _query(port: int) -> str:
    """Before 2.28.7, NCCL refuses the format and goes on."""
    with socket.create_connection(("localhost", port), _RAS_LIMIT_S) as connection:
        connection.sendall(b"TIMEOUT 2\nSET FORMAT json\nVERBOSE STATUS\n")
        return decode(within(_RAS_LIMIT_S, lambda: connection.makefile("rb").read(MOST_BYTES // 2)))


def _sample(pid: int, rank: int | None, notes: list[str]) -> SeenProcess:
    seen = SeenProcess(pid=pid, rank=rank)
    py_spy = which("py-spy", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]))
    options = ["--nonblocking", "--idle", "--threads", "--full-filenames", "--format=raw", f"--pid={pid}"]
    options += [f"--rate={_SAMPLES_PER_S}", f"--duration={SPAN_S}"]
    try:
        with TemporaryDirectory() as folder:
            wakes, was_stopped = _wakes(pid), _is_stopped(pid)
            command = [py_spy or "py-spy", "record", *options, f"--output={folder}/samples"]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=3 * SPAN_S)
            seen.has_woken, seen.is_stopped = _wakes(pid) - wakes > SPAN_S, was_stopped and _is_stopped(pid)
            if not Path(folder, "samples").exists():
                raise ChildProcessError(decode(done.stderr).strip().partition("\n")[0])
            seen.samples = decode(Path(folder, "samples").read_bytes())
    except (OSError, psutil.Error, subprocess.TimeoutExpired) as error:
        notes.append(f"py-spy took no stacks, for which it may need root ({error})")
    return seen


def _wakes(pid: int) -> int:
    """How often its main thread has slept."""
    return psutil.Process(pid).num_ctx_switches().voluntary


def _is_stopped(pid: int) -> bool:
    return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def _read_gpus() -> list[SeenGpu]:
    cards = [found for found in probe.discover(asks_cuda=False) if found.resource == "GPU" and found.is_identified]
    with ThreadPoolExecutor(len(cards) + 1) as pool:
        return [gpu for gpu in pool.map(_read_gpu, cards) if gpu]


def _read_gpu(found: Found) -> SeenGpu | None:
    with suppress(Exception):  # `check` tells what is wrong with a card that does not answer
        readings = means_of(list(itertools.islice(of_card(found, every_s=0.8), SPAN_S)))
        sensors = probe.open_sensors(found.device)
        return SeenGpu(index=found.device.index or 0, pids=(sensors and sensors.process_ids()) or [], readings=readings)
    return None


if __name__ == "__main__":
    print(look(sys.argv[1].removeprefix("-"), sys.argv[2] == "ras").model_dump_json(), flush=True)
    os._exit(0)  # a thread may be stuck in a driver
