"""Real processes that warm up for a fake GPU's next family, and what a host compiles only once."""

import multiprocessing
import os
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from fleet_kernels import cache
from orchestrator.plan.model import Limits
from orchestrator.worker import standby, supervisor
from orchestrator.worker.jobs import Upcoming
from tests.support import PROJECT, eventually, job_for, planned_family, rows_of
from tests.worker.gpus import fake_gpus

WARMING = str(PROJECT / "tests" / "families" / "warming.py")


@pytest.fixture
def jobs(monkeypatch, tmp_path):
    """Two families in a row, of which the first knows of the second."""
    monkeypatch.setattr(supervisor, "STANDBYS", standby.Standbys())

    def jobs(gpus=1, room=1, **env):
        devices = fake_gpus(monkeypatch, tmp_path, gpus)
        family = planned_family(WARMING)
        later = family.model_copy(update={"family": replace(family.family, name="later")})
        options = {"env": env | {"FOLDER": str(tmp_path)}, "limits": Limits(waiting_processes=room)}
        upcoming = (tuple(Upcoming(later, found) for found in devices),)
        return job_for(family, devices, upcoming=upcoming, **options), job_for(later, devices, **options)

    yield jobs
    supervisor.STANDBYS.give_up()


def test_the_next_family_warms_up_meanwhile_but_not_while_a_case_depends_on_the_host(jobs):
    first, second = jobs()
    on_host, on_device = (row["details"]["others_stopped"] for row in rows_of(first))
    rows = rows_of(second)
    pid = rows[0]["details"]["pid"]
    assert (on_host, on_device) == ({str(pid): True}, {str(pid): False})
    assert [row["details"]["warmed"] for row in rows] == [1, 1] and not psutil.pid_exists(pid)


@pytest.mark.parametrize("loss", ["crash", "kill", "no room"])
def test_a_fresh_process_stands_in_for_one_that_is_lost(jobs, loss):
    first, second = jobs(room=int(loss != "no room"), WARM_UP=loss)
    others = rows_of(first)[-1]["details"]["others_stopped"]
    if loss == "kill":
        (process,) = (psutil.Process(int(pid)) for pid in others)
        process.kill()
        assert eventually(lambda: process.status() == psutil.STATUS_ZOMBIE)
    assert [(row["status"], row["details"]["warmed"]) for row in rows_of(second)] == [("ok", 0)] * 2


def test_a_waiting_process_that_looks_like_an_intruder_is_ended_and_costs_no_case(jobs):
    rows = rows_of(jobs(WARM_UP="intrude")[0])
    assert [(row["status"], row["other_processes"], row["details"]["others_stopped"]) for row in rows] == [
        ("ok", 0, {})
    ] * 2


def test_a_stopped_process_ends_with_its_supervisor(jobs, tmp_path):
    note = tmp_path / "pid"
    runner = multiprocessing.get_context("spawn").Process(target=rows_of, args=(jobs(HANG=str(note))[0],))
    runner.start()
    try:
        assert eventually(lambda: note.exists() and note.read_text(), 120)
        waiting = psutil.Process(int(note.read_text()))
        assert waiting.status() == psutil.STATUS_STOPPED
    finally:
        runner.kill()
        runner.join()
    assert eventually(lambda: not waiting.is_running() or waiting.status() == psutil.STATUS_ZOMBIE)


def test_a_host_with_several_gpus_compiles_a_kernel_once(jobs, tmp_path):
    caches = dict.fromkeys(("XDG_CACHE_HOME", "TRITON_CACHE_DIR"), str(tmp_path))
    _, job = jobs(gpus=3, KERNEL='extern "C" __global__ void k() {}', **caches)
    job = replace(job, cases={device_id: cases[1:] for device_id, cases in job.cases.items()})
    assert [row["status"] for row in rows_of(job)] == ["ok"] * 3
    assert [len(list(tmp_path.glob(marks))) for marks in ("compiled-*", "triton-compiled-*")] == [1, 1]


def test_eight_that_want_one_jax_program_compile_it_once(tmp_path):
    script = """
from concurrent.futures import ThreadPoolExecutor
import jax
from tasks.train_jax.compiling import compile_once
mesh, events = jax.sharding.Mesh(jax.devices()[:1], "x"), []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rsplit("/")[-1]))
programs = [jax.jit(lambda x: jax.numpy.sort(x @ x)).lower(jax.ShapeDtypeStruct((64, 64), "f4")) for _ in range(8)]
list(ThreadPoolExecutor(8).map(lambda program: compile_once(program, mesh), programs))
print(events.count("cache_misses"), events.count("cache_hits"))
"""
    env = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    env |= {"JAX_PLATFORMS": "cpu"}
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | env, text=True) == "1 7\n"


def test_a_damaged_or_unusable_cache_is_not_believed(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [cache.once("recipe", lambda text=text: text) for text in (b"first", b"second")] == [b"first"] * 2
    (file,) = cache.folder("kernels").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert [cache.once("recipe", lambda text=text: text) for text in (b"third", b"fourth")] == [b"third"] * 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert cache.once("recipe", lambda: b"fifth") == b"fifth"


@pytest.fixture
def uncompiled(tmp_path):
    """A site with the large libraries and no bytecode, and an environment that forbids writing any."""
    site = tmp_path / "site"
    site.mkdir()
    for name in ("torch", "jax", "ray", "pandas"):
        (site / f"{name}.py").touch()
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPYCACHEPREFIX"}
    env |= {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    return site, env


def test_a_read_only_bytecode_cache_is_used_only_if_it_is_filled(tmp_path, uncompiled):
    def prefix_after(program):
        keep = "import os, sys; from orchestrator.worker.bytecode import keep_bytecode"
        command = [sys.executable, "-c", f"{keep}; {program}; print(sys.pycache_prefix)"]
        return subprocess.check_output(command, env=uncompiled[1], cwd=PROJECT, text=True).strip()

    read_only = "os.access = lambda *_: False; keep_bytecode()"  # permissions do not bind root
    assert prefix_after(read_only) == "None"
    prefix_after("keep_bytecode(); import torch")
    assert prefix_after(read_only) == str(tmp_path / "cache" / "fleetmark" / "bytecode")


@pytest.mark.parametrize("is_installed", [False, True])
def test_bytecode_goes_to_our_cache_only_where_it_is_lacking(tmp_path, uncompiled, is_installed):
    site, env = uncompiled
    if is_installed:
        subprocess.run([sys.executable, "-m", "compileall", "-q", site], env=env, check=True)
    program = (
        "import subprocess, sys; from orchestrator.worker.processes import environment; "
        "from orchestrator.worker.bytecode import bytecode_variables as v; "
        "subprocess.run([sys.executable, '-c', 'import torch'], env=environment(v()), check=True)"
    )
    subprocess.run([sys.executable, "-c", program], env=env, check=True, cwd=PROJECT)
    (compiled,) = tmp_path.rglob("torch.*.pyc")
    assert compiled.is_relative_to(site if is_installed else tmp_path / "cache" / "fleetmark" / "bytecode")
