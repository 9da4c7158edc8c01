"""The health family and the user's checks within a run, and a GPU that is broken and not busy."""

import json
import socket
from pathlib import Path

import pandas as pd
import pytest

from orchestrator import audit_run
from orchestrator.fleet import hosts
from orchestrator.fleet.checks import Checks
from orchestrator.plan.build import build_plan
from orchestrator.store.dataset import Dataset
from orchestrator.store.outcome import Outcome
from orchestrator.store.recorder import Recorder
from orchestrator.worker.inventory import take_inventory
from tasks.spec import Case
from tests.support import FAKES, PROJECT, job_for, planned_family, rows_of


@pytest.fixture
def root(tmp_path):
    """A tree with this kernel's boot id, so that the driver is asked, and none of this machine's logs or disks."""
    boot_id = Path("proc/sys/kernel/random/boot_id")
    (tmp_path / "root" / boot_id).parent.mkdir(parents=True)
    (tmp_path / "root" / boot_id).write_text(("/" / boot_id).read_text())
    return tmp_path / "root"


@pytest.fixture
def gpus(monkeypatch):
    def show(*cards):
        monkeypatch.setenv("PYTHONPATH", str(FAKES))
        monkeypatch.setenv("FAKE_GPUS", json.dumps(cards))
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return hosts.Host(name="h", node_id="h", declared={"GPU": len(cards)})

    return show


def test_an_xid_and_a_lost_card_are_the_causes_of_the_cases_that_they_struck(tmp_path, root, gpus):
    cards = [{"uuid": f"GPU-{n}", "address": f"0000:1{n}:00.0"} for n in range(3)]
    host, log = hosts.with_inventory(gpus(*cards), take_inventory(60), {}), tmp_path / "log"
    log.write_text("")
    plan = build_plan(families=["health"], overrides=[f"health.root={root}", f"health.kernel_log={log}"])
    recorder = Recorder(dataset := Dataset(str(tmp_path / "results")), "r", {}, print)
    with Checks(plan, [host], recorder, lambda calls, _: [call() for _, call in calls], {}).around_load(["h"], {}):
        log.write_text("[9.0] NVRM: Xid (PCI:0000:11:00): 48, an uncorrectable double bit error\n")
        gpus(*cards[:2], cards[2] | {"lost": True})
        for found, status in zip(host.devices[1:], ("wrong", "error"), strict=True):
            recorder.add("h", found, "gemm", 1, Case(name="large"), Outcome(status, "it went badly"))
    devices = audit_run(dataset.location, "r").devices
    told = {d.device_id: [(f.case_name, f.cause, f.action) for f in d.findings] for d in devices}
    assert told == {
        "GPU-0": [],
        "GPU-1": [("large", "xid-48", "reset-gpu")],
        "GPU-2": [("large", "off-bus", "reboot")],
    }


def test_a_card_that_refuses_work_is_broken_unless_something_holds_it(tmp_path, gpus):
    states = [{}, {"fields": {"230": 1}, "used_mib": 900}, {"used_mib": 900}, {"compute_mode": 2}]
    host = gpus(*({"uuid": f"GPU-{n}"} | state for n, state in enumerate(states)))
    source = "from tasks.spec import Case\ndef cases(settings, device):\n    yield Case(name='x', framework=None)\n"
    source += (
        "def prepare(case, device):\n    raise RuntimeError('CUDA-capable device(s) is/are busy or unavailable')\n"
    )
    (tmp_path / "refused.py").write_text(source)
    devices = hosts.with_inventory(host, take_inventory(60), {}).usable
    rows = sorted(rows_of(job_for(planned_family(str(tmp_path / "refused.py")), devices)), key=lambda r: r["device_id"])
    assert [(row["status"], row.get("action")) for row in rows] == [("error", "reset-gpu")] * 2 + [
        ("unavailable", None)
    ] * 2


def without_ray(cli):
    (folder := cli.folder / ("long" * 30)).mkdir()  # Ray's sockets cannot have so long a path
    cli.env |= {"RAY_TMPDIR": str(folder)}


def test_without_ray_a_lost_gpu_fails_once_and_the_other_is_untested(cli, root):
    without_ray(cli)
    cli.lacks.append("torch")
    cards = [{"lost": True}, {"uuid": "GPU-1", "serial": "165", "module": 4, "part_number": "692-2G", "inforom": "G5"}]
    cli.env = {k: v for k, v in cli.env.items() if k != "CUDA_VISIBLE_DEVICES"}
    cli.env |= {"PYTHONPATH": str(FAKES), "FAKE_GPUS": json.dumps(cards)}
    lost, other = cli.json("run", "--preset", "quick", "--set", f"health.root={root}", status=1)["devices"]
    findings = [(f["part"], f["action"], f["verdict"]) for f in lost["findings"]]
    assert findings == [("GPU 0", "reboot", "fail"), ("kernel log", "fix-config", "warn")]
    assert other["verdict"] == "untested" and "Ray did not start" in other["findings"][0]["message"]
    identities = cli.rows().query("device_id == 'GPU-1'")[["serial", "slot", "part_number", "inforom_version"]]
    assert identities.drop_duplicates().to_numpy().tolist() == [["165", "module 4", "692-2G", "G5"]]


def test_a_fallback_that_finds_nothing_does_not_pass_and_is_resumed_with_its_checks(cli, root):
    cli.env["CUDA_VISIBLE_DEVICES"] = ""
    cli.lacks.append("torch")
    usual_env = dict(cli.env)
    without_ray(cli)
    cli("run", "--family", "health", "--set", f"health.root={root}", status=3)
    cli.env = usual_env
    assert cli.json("run", "--resume")["coverage"]["untested"] == 0
    looks = cli.rows().query("case_name == 'after-load'")
    assert list(zip(looks.attempt, looks.status, strict=True)) == [(1, "unavailable"), (2, "ok")]


def test_a_run_of_format_1_is_resumed_as_it_was_planned(cli):
    stored, run_id, name = PROJECT / "tests" / "data" / "format-1", "20261225-144407-f994c3", socket.gethostname()
    record = json.loads((stored / "_runs" / f"_{run_id}.json").read_text())
    gemm = record["plan"]["families"][0]
    gemm["settings"] |= {"dtypes": ["fp32"], "large_size": 64, "fill": False, "sustained_s": 0}
    record["plan"]["families"], record["finished"] = [gemm], False
    record["devices"] = {f"{name}:cpu": {"host": name, "accelerator": "CPU", "device_index": 0, "worklist": 0}}
    (cli.results / "_runs").mkdir(parents=True)
    (cli.results / "_runs" / f"_{run_id}.json").write_text(json.dumps(record))
    rows = pd.concat(pd.read_parquet(path, partitioning=None) for path in stored.rglob(f"{run_id}-*.parquet"))
    (folder := cli.results / f"host={name}" / "accelerator=CPU").mkdir(parents=True)
    rows.query("family == 'memory'").assign(device_id=f"{name}:cpu").to_parquet(folder / f"{run_id}-0.parquet")
    cli.env["CUDA_VISIBLE_DEVICES"] = ""
    assert cli.json("run", "--resume")["run_id"] == run_id
    assert set(map(tuple, cli.rows()[["family", "schema_version"]].to_numpy())) == {("memory", 1), ("gemm", 3)}
