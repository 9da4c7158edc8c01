"""What `watch` costs, and how soon it tells of a fault.

python benchmarks/watch.py cost [MINUTES]    CPU and memory with eight faked GPUs, scraped every 15 s
python benchmarks/watch.py delay [REPEATS]   from a new Xid to the end of a `status` that shows it
python benchmarks/watch.py month [MINUTES]   growth over 30 simulated days, with a poll every so many minutes
python benchmarks/watch.py fleet             `status` for 512 watched hosts, without and with their summaries
python benchmarks/watch.py gpu [PAIRS]       on a real card: a sustained GEMM beside it, and work against spinning
"""

import contextlib
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil

PROJECT = Path(__file__).resolve().parent.parent
FAKES = PROJECT / "tests/fakes"
sys.path.insert(0, str(PROJECT))
FLEETMARK = [sys.executable, "-m", "orchestrator"]
DAY_S = 86_400


def faked_host(folder: Path):
    """Eight GPUs and ports, and a kernel log of 5,000 routine lines."""
    sys.path.insert(0, str(FAKES))
    from tests.operate.watched import Host

    host = Host(folder / "tree", 8)
    for number in range(8):
        for counter in ("port_xmit_data", "port_rcv_data"):
            host.count(f"mlx5_{number}", counter, 1)
    for number in range(5000):
        host.add_line(f"cni0: port {number}(veth{number:08x}) entered forwarding state")
    os.environ |= host.variables | {"PYTHONPATH": str(FAKES)}
    return host


@contextlib.contextmanager
def watching(folder: Path, root: Path = Path("/")) -> Iterator[tuple[psutil.Process, str]]:
    """From its first verdict on. Gives the address of its metrics too."""
    command = [*FLEETMARK, "watch", "--root", root, "--results", folder / "results", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=PROJECT, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://\S+", process.stdout.readline())[0]
            process.stdout.readline()
            yield psutil.Process(process.pid), url
        finally:
            process.terminate()


def scrape(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        return answer.read().decode()


def usage(process: psutil.Process) -> tuple[float, float]:
    """CPU seconds and MB, with all of its children. Memory that they share with it counts once."""
    seconds = megabytes = 0.0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            seconds += sum(each.cpu_times()[:4])
            megabytes += (each.memory_info().rss if each is process else each.memory_full_info().uss) / 1e6
    return seconds, megabytes


def print_cost(process: psutil.Process, url: str, minutes: int) -> None:
    time.sleep(5)
    began, (spent, _), memory, scraped = time.monotonic(), usage(process), [], 0.0
    while (now := time.monotonic()) < began + 60 * minutes:
        memory.append(usage(process)[1])
        if now - scraped >= 15:
            scraped, series = now, sum(not line.startswith("#") for line in scrape(url).splitlines())
        time.sleep(0.05)
    share = (usage(process)[0] - spent) / (time.monotonic() - began)
    print(f"{share:.2%} of a core; {statistics.median(memory):.0f} MB, and {max(memory):.0f} at most; {series} series")


def cost(folder: Path, minutes: int = 5) -> None:
    with watching(folder, faked_host(folder).root) as (process, url):
        print_cost(process, url, minutes)


def delay(folder: Path, repeats: int = 8) -> None:
    host, stored, shown, peak_mb = faked_host(folder), [], [], 0.0
    with watching(folder, host.root) as (process, _):
        for number in range(repeats):
            time.sleep(5 + random.random())
            began, xid = time.monotonic(), (79, 119, 120)[number // 8]
            host.xid(xid, gpu=number % 8)
            while not any(f'"GPU-{number % 8}", ""], "cause": "xid-{xid}"' in text for text in logs_in(folder)):
                peak_mb = max(peak_mb, usage(process)[1])
                time.sleep(0.02)
            stored.append(time.monotonic() - began)
            command = [*FLEETMARK, "status", "--results", folder / "results", "--format", "json"]
            assert f"xid-{xid}" in subprocess.run(command, cwd=PROJECT, capture_output=True, text=True).stdout
            shown.append(time.monotonic() - began)
    for what, times in (("stored", stored), ("shown by `status`", shown)):
        print(f"{what}: median {statistics.median(times):.2f} s, longest {max(times):.2f} s")
    print(f"{peak_mb:.0f} MB at most meanwhile")


def logs_in(folder: Path) -> Iterator[str]:
    for path in folder.glob("results/_events/*/*.json"):
        with contextlib.suppress(FileNotFoundError):
            yield path.read_text()


def samples_at(at: float) -> Iterator:
    from orchestrator.operate.watch.sampling import Sample

    usual = {"sm_clock_mhz": 1400, "power_w": 660, "temperature_c": 66, "utilization": 0.9, "sm_active": 0.8}
    usual |= {"tensor_active": 0.6, "memory_active": 0.3, "nvlink_sent_bytes_per_s": 9e10}
    usual |= {"nvlink_received_bytes_per_s": 9e10, "memory_clock_mhz": 2619}
    for number in range(8):
        readings = {name: value * random.uniform(0.95, 1.05) for name, value in usual.items()}
        yield Sample(f"GPU {number}", at, readings, ("sw_power_cap",))
        rates = {f"{way}_bytes_per_s": random.uniform(1e10, 2e10) for way in ("sent", "received")}
        yield Sample(f"mlx5_{number}", at, rates)


def size_of(folder: Path, pattern: str = "**/*") -> str:
    sizes = [path.stat().st_size for path in folder.glob(pattern) if path.is_file()]
    return f"{sum(sizes) / 1e3:,.0f} kB in {len(sizes)} files"


def month(folder: Path, poll_minutes: int = 10) -> None:
    """The service's own handlers under a made-up clock, with its children's work done in this process. Each port has
    a steady trickle of errors, and the dataset is away for the whole of the fifth day."""
    host = faked_host(folder)
    from orchestrator.errors import UsageError
    from orchestrator.operate.watch import service, storing

    results, now, errors = folder / "results", time.time(), [0] * 8
    stamps = SimpleNamespace(now=lambda zone: datetime.fromtimestamp(now, UTC))
    with (
        mock.patch("time.time", lambda: now),
        mock.patch("orchestrator.store.recorder.datetime", stamps),
        mock.patch("orchestrator.host_check.examination.call_in_child", lambda limit_s, read: read()),
    ):
        watch = service.Service(str(results), host.root, None)
        watch._poller.groups.append(0)
        for minute in range(1, 30 * 1440 + 1):
            now += 60
            for sample in samples_at(now):
                watch._on_sample(sample)
            if minute % poll_minutes:
                continue
            for number in range(8):
                errors[number] += sum(random.random() < 0.01 for _ in range(poll_minutes))
                host.count(f"mlx5_{number}", "symbol_error", errors[number])
            watch._on_poll(next(watch._poll()))
            try:
                where = folder / "away" if minute // 1440 == 4 else results
                for stored in storing.store(str(where), "node-1", watch.metrics.spool):
                    watch._on_stored(stored)
            except UsageError as error:
                watch._on_unstored(str(error))
            if minute in (1440 * day for day in (1, 8, 15, 22, 30)):
                print(
                    f"day {minute // 1440}: {psutil.Process().memory_info().rss / 1e6:.1f} MB;"
                    f" rows {size_of(results, 'host=*/**/*')}; log {size_of(results, '_events/**/*')};"
                    f" summaries {size_of(results, '_telemetry/**/*')}; spool {size_of(folder / 'state')}"
                )


def fleet(folder: Path, hosts: int = 512) -> None:
    host = faked_host(folder)
    from orchestrator.operate.watch import polling, storing
    from orchestrator.store import telemetry
    from orchestrator.store.dataset import Dataset

    def timed() -> str:
        times = []
        for _ in range(5):
            began = time.monotonic()
            subprocess.run([*FLEETMARK, "status", "--results", dataset.root], capture_output=True, check=True)
            times.append(time.monotonic() - began)
        return f"{statistics.median(times):.2f} s"

    dataset, facts = Dataset(folder / "results"), polling.poll(host.root, None, None).facts
    for name in (f"gpu{number:03}" for number in range(hosts)):
        devices = [
            replace(f, device=replace(f.device, device_id=f"{f.device.device_id}-{name}")) for f in facts.devices
        ]
        own = replace(facts, machine=replace(facts.machine, name=name), devices=tuple(devices))
        with mock.patch.object(polling, "read_in_child", return_value=(own, None)):
            for _ in range(2):
                storing._store_record(dataset, polling.poll(host.root, None, None).record)
    print(f"without summaries: {timed()}")
    days = [telemetry.Summary(at := time.time() - day * DAY_S, at, {}) for day in range(15)]
    telemetry.save(dataset, "gpu000", days)
    for number in range(1, hosts):
        shutil.copytree(folder / "results/_telemetry/host=gpu000", folder / f"results/_telemetry/host=gpu{number:03}")
    print(f"with 15 days of them: {timed()}")


def gpu(folder: Path, pairs: int = 6, side_s: int = 10) -> None:
    """The GEMM never pauses, and pairs of short spells cancel its drift. Each watched spell has the service's start and
    a whole poll, which otherwise comes once a minute."""
    import torch

    a, b = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    ends: list[float] = []  # of each 50 products
    has_enough = threading.Event()

    def multiply() -> None:
        while not has_enough.is_set():
            for _ in range(50):
                torch.mm(a, b)
            torch.cuda.synchronize()
            ends.append(time.monotonic())

    def tflops(beside: contextlib.AbstractContextManager) -> float:
        first, until = len(ends), time.monotonic() + side_s
        with beside:
            time.sleep(until - time.monotonic())
        return 50 * 2 * 8192**3 / np.diff(ends[first:]).mean() / 1e12

    def show(what: str, url: str) -> None:
        readings = re.findall(r"^fleetmark_gpu_(\w+_ratio|power_watts)\{device=\"GPU 0\".* (\S+)$", scrape(url), re.M)
        print(f"{what}: " + ", ".join(f"{name} {float(value):.3g}" for name, value in readings))

    os.environ["STATE_DIRECTORY"] = str(folder / "state")
    threading.Thread(target=multiply, daemon=True).start()
    time.sleep(2 * side_s)
    losses = []
    for pair in range(pairs):
        order = (True, False) if pair % 2 else (False, True)
        rates = {
            is_watched: tflops(watching(folder) if is_watched else contextlib.nullcontext()) for is_watched in order
        }
        print(f"{rates[False]:.2f} TFLOP/s alone, and {rates[True]:.2f} watched")
        losses.append(1 - rates[True] / rates[False])
    error = statistics.stdev(losses) / pairs**0.5
    print(
        f"{torch.cuda.get_device_name()}: slower by {statistics.mean(losses):.3%}, with a standard error of {error:.3%}"
    )
    with watching(folder) as (process, url), ThreadPoolExecutor(1) as pool:
        costing = pool.submit(print_cost, process, url, 1)
        time.sleep(25)
        show("multiplying", url)
        has_enough.set()
        time.sleep(1)
        torch.cuda._sleep(60 * 10**9)  # one thread spins for so many cycles, which is 30 s or more
        time.sleep(25)
        show("spinning", url)
        costing.result()


if __name__ == "__main__":
    modes = {mode.__name__: mode for mode in (cost, delay, month, fleet, gpu)}
    if len(sys.argv) < 2 or sys.argv[1] not in modes:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        Path(temporary, "results").mkdir()
        modes[sys.argv[1]](Path(temporary), *map(int, sys.argv[2:]))
