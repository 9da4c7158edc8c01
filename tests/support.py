"""What tests share: the command line in a process of its own, devices, and a case run in this process."""

import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import replace
from pathlib import Path

import pandas as pd
import psutil

from orchestrator.hardware import probe
from orchestrator.hardware.peaks import with_peak
from orchestrator.plan.build import EXAMPLE_DEVICE, build_plan
from orchestrator.plan.model import Limits
from orchestrator.worker import frameworks
from orchestrator.worker.harness import run_case
from orchestrator.worker.jobs import Job
from orchestrator.worker.supervisor import run_family
from tasks.spec import Case, Judging
from tests import preloaded

PROJECT = Path(__file__).parent.parent
FAKES = PROJECT / "tests" / "fakes"
SCRIPTED = str(PROJECT / "tests" / "families" / "scripted.py")
H100 = EXAMPLE_DEVICE


def lacking(env, *names):
    """The environment of a machine without `torch`, or without the libraries of Ray's `dashboard`.

    Each `run` imports the first, and each Ray node the second, whether or not anything will use them.
    """
    folders = [env.get("PYTHONPATH"), *(str(PROJECT / "tests" / "lacking" / name) for name in names)]
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, folders))} if names else env


class Cli:
    """Runs `python -m orchestrator` in a folder of its own, on an embedded Ray unless `env` says otherwise."""

    def __init__(self, folder):
        self.folder = folder
        self.results = folder / "results"
        self.mark = uuid.uuid4().hex  # every process that a command starts inherits it
        self.env = os.environ | {"RAY_ADDRESS": "local", "HF_HUB_OFFLINE": "1", "FLEETMARK_TEST_MARK": self.mark}
        self.prefix, self.python = [], sys.executable
        self.lacks = []  # see `lacking`
        self.is_fresh = False  # each command needs a new interpreter, as one that depends on how Python starts does

    def start(self, *arguments, **options):
        command = [*self.prefix, self.python, "-m", "orchestrator", *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        env = lacking(self.env, *self.lacks)
        return subprocess.Popen(command, cwd=self.folder, env=env, text=True, **streams | options)

    def __call__(self, *arguments, status=0):
        """`status` is the exit status that it must have, or None for any."""
        arguments = list(map(str, arguments))
        starts_others = {"run", "devices", "--active"}.intersection(arguments) and "--dry-run" not in arguments
        if starts_others or self.is_fresh or self.prefix or self.python != sys.executable:
            process = self.start(*arguments)
            out, err = process.communicate(timeout=400)
            exited = process.returncode
        else:
            exited, out, err = preloaded.call(arguments, self.folder, self.env)
        assert status in (None, exited), f"exit status {exited}\n{out}\n{err}"
        return subprocess.CompletedProcess(arguments, exited, out, err)

    def json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--format", "json", status=status).stdout)

    def rows(self, results="results"):
        rows = pd.read_parquet(self.folder / results).astype({"host": str, "accelerator": str})
        return rows.sort_values("measured_at", ignore_index=True)

    def living_processes(self):
        processes = psutil.process_iter(["environ", "cmdline"])
        return [
            p.info["cmdline"] for p in processes if (p.info["environ"] or {}).get("FLEETMARK_TEST_MARK") == self.mark
        ]


# Test hosts share a busy machine, so a test that is not about speed leaves it unjudged.
ANY_SPEED = [f"--set=audit.{name}_below=0.99" for name in ("fail", "warn", "past_warn", "shared_fail")]
ANY_SPEED += ["--set=audit.suspect_above_peers=99"]


def scripted(*steps, speed=ANY_SPEED):
    """Arguments that run tests/families/scripted.py with one case for each step."""
    return ["--family", SCRIPTED, "--set", f"scripted.steps={','.join(steps)}", *speed]


def read_until(process, text):
    """Returns a command's output up to the line that holds the text."""
    seen = ""
    for line in process.stdout:
        seen += line
        if text in line:
            return seen
    raise AssertionError(f"{text!r} never came:\n{seen}\n{process.stderr.read()}")


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)
    return condition()


def local_device(kind="cpu", **changes):
    found = next(found for found in probe.discover() if found.device.kind == kind)
    return replace(with_peak(found.device, {}), **changes)


def planned_family(name, *overrides, preset=None):
    """`overrides` are KEY=VALUE."""
    prefix = Path(name).stem
    return build_plan(preset=preset, families=[name], overrides=[f"{prefix}.{o}" for o in overrides]).families[0]


def measure_here(family, device):
    """The outcome of each of a planned family's cases by name, from the real harness but without Ray."""
    outcomes = {}
    for case in family.cases(device):
        if case.skip:
            outcomes[case.name] = {"status": "skipped", "message": case.skip}
        else:
            frameworks.open_device(case.framework, device)
            outcomes[case.name] = as_row(run_case(family.family, case, device, probe.open_sensors(device)))
    return outcomes


def as_row(outcome):
    return outcome.columns() | {"details": outcome.details}


def job_for(family, devices, timeout_s=60, layout=None, **options):
    """All of a planned family's cases on each of the found devices, as the driver would send them."""
    cases = {
        found.device.device_id: tuple(
            Case(
                name=case.name,
                layout=layout or case.layout,
                judging=Judging(bound_by=case.judging.bound_by),
                keeps_ranks=case.keeps_ranks,
                timeout_s=timeout_s,
            )
            for case in family.cases(found.device)
            if not case.skip
        )
        for found in devices
    }
    return Job(family=family, devices=tuple(devices), cases=cases, **{"limits": Limits()} | options)


def rows_of(job):
    """From the real supervisor and real processes, but without Ray."""
    report = run_family(job, lambda result: None)
    assert report.fault is None
    return [as_row(result.outcome) | {"device_id": result.device_id} for result in report.results]


_WATCH_IMPORTS = """
import sys, threading, traceback

def hook(event, arguments):
    if event == "os.putenv" and any("importlib" in frame.filename for frame in traceback.extract_stack()):
        ray_runs = getattr(sys.modules.get("ray"), "is_initialized", bool)()
        if ray_runs or threading.current_thread() is not threading.main_thread():
            print(arguments[0].decode(), file=log, flush=True)
    if event == "import" and arguments[0] == "pandas":
        print("pandas", file=log, flush=True)

if "orchestrator.launch.driver_program" in sys.orig_argv:
    log = open(__file__ + ".log", "a")
    sys.addaudithook(hook)
"""


def watch_imports(cli):
    """Gives a file of the variables that imports set in the drivers of later commands, while Ray's threads run. One of
    those that reads the environment just then may crash. It also names pandas, which would delay the first case."""
    (site := cli.folder / "watch").mkdir()
    (site / "sitecustomize.py").write_text(_WATCH_IMPORTS)
    cli.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), cli.env.get("PYTHONPATH")]))
    return site / "sitecustomize.py.log"
