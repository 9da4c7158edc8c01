"""A mixed fleet on real multi-node Ray, whose hosts have declared GPUs and TPUs and fake vendor libraries."""

import json
import subprocess
from types import SimpleNamespace

import pandas as pd
import pytest

from tests import hosts
from tests.fakes import tpu_chips, write_pci_bus
from tests.support import FAKES, SCRIPTED, eventually, read_until, scripted, watch_imports

A100 = {"name": "NVIDIA A100-SXM4-80GB", "capability": (8, 0), "cuda_cores": 6912}
TPU_ENV = {"TPU_ACCELERATOR_TYPE": "v5litepod-4", "TPU_NAME": "t", "TPU_WORKER_ID": "0", "TPU_TOPOLOGY": "2x2"}
GPUS = ["GPU-h0", "GPU-h1", "GPU-a2"]

pytestmark = hosts.FIRST_QUEUE


@pytest.fixture(scope="module")
def fleet():
    hosts.require()
    with hosts.Network(lacks=["dashboard", "torch"], ships_code=False) as network:
        cards = [{"uuid": "GPU-h0", "temperature": 50}, {"uuid": "GPU-h1", "temperature": 51}]
        cards.append({"uuid": "GPU-a2", "temperature": 52, **A100})
        amd_cards = [{"uuid": "amd-0", "hip_id": 1}, {"uuid": "amd-1", "hip_id": 0, "held": 2**30}]
        head = network.add("head")
        nvidia = network.add("nvidia", PYTHONPATH=str(FAKES), FAKE_GPUS=json.dumps(cards), NVIDIA_VISIBLE_DEVICES="all")
        amd = network.add("rocm", PYTHONPATH=str(FAKES), FAKE_AMD_GPUS=json.dumps(amd_cards))
        # Three chips, which is not a number that Ray lets one task ask for.
        tpu = network.add("tpu", write_pci_bus(network.folder / "bus", tpu_chips(3)), **TPU_ENV)
        resources = {head: "", nvidia: "--num-gpus=3", amd: "--num-gpus=3", tpu: """--resources='{"TPU": 3}'"""}
        network.start_ray({host: f"--num-cpus=1 {its}" for host, its in resources.items()})
        yield SimpleNamespace(network=network, head=head, nvidia=nvidia, tpu=tpu)


@pytest.fixture
def cli(fleet):
    return fleet.head.cli()


def verdicts(audit):
    return {device["device_id"]: device["verdict"] for device in audit["devices"]}


def with_details(rows):
    return rows.join(rows.details.dropna().map(json.loads).apply(pd.Series))


@pytest.fixture(scope="module")
def whole_run(fleet):
    """Of every host. Its gate is open, so that its first case does not stumble. `rocm` lacks the storage's path."""
    for host in (fleet.head, fleet.nvidia, fleet.tpu):
        host.run("mkdir /tmp/checkpoints")
    cli = fleet.head.cli()
    (gate := cli.folder / "gate").touch()
    steps = [*scripted("stumble", "turns", "node"), "--set", f"scripted.gate={gate}"]
    storage = [f"--set=storage.{each}" for each in ("paths=/tmp/checkpoints", "size_mib=8", "shards=1")]
    audit = cli.json("run", *steps, "--family=storage", *storage, "--set", "limits.busy_wait_s=1", status=3)
    return SimpleNamespace(cli=cli, gate=gate, audit=audit, rows=cli.rows())


def test_every_device_is_measured_exactly_once_under_its_own_identity(whole_run):
    tpus = [f"tpu:tpu-0000:00:0{4 + chip}-0" for chip in range(3)]
    assert verdicts(whole_run.audit) == dict.fromkeys(["head:cpu", *GPUS, *tpus], "pass") | {
        "amd-0": "untested",  # measured alone, but not together with its busy neighbour
        "amd-1": "untested",
        "rocm:gpu-missing-2": "untested",
    }
    rows = with_details(whole_run.rows.query("family != 'storage'"))
    assert not rows.duplicated(["device_id", "case_name"]).any() and len(rows) == 9 * 3 + 1
    messages = rows.groupby("device_id").message.first()
    assert list(rows[rows.device_id == "amd-0"].status) == ["ok", "ok", "unavailable"]
    assert "GPU 1 is in use" in messages["amd-0"]
    assert "another process (pid 7)" in messages["amd-1"]
    assert "Ray counts 3 GPU on this host, and the hardware shows 2" in messages["rocm:gpu-missing-2"]

    alone = rows[(rows.case_name == "0-stumble") & (rows.status == "ok")].set_index("device_id")
    assert list(alone.host) == list(alone.hostname)
    assert list(alone.CUDA_VISIBLE_DEVICES[GPUS]) == GPUS and list(alone.temperature_c[GPUS]) == [50, 51, 52]
    assert list(alone.accelerator[GPUS]) == ["H100-SXM", "H100-SXM", "A100-SXM4-80GB"]
    assert alone.HIP_VISIBLE_DEVICES["amd-0"] == "1" and list(alone.TPU_VISIBLE_CHIPS[tpus]) == list("012")
    turns = rows[(rows.case_name == "1-turns") & (rows.host == "nvidia")].sort_values("began")
    assert (turns.began.iloc[1:].to_numpy() > turns.ended.iloc[:-1].to_numpy()).all()
    together = rows[rows.case_name == "2-node"].set_index("device_id")
    assert list(together.CUDA_VISIBLE_DEVICES[GPUS]) == ["GPU-h0,GPU-h1", "GPU-h0,GPU-h1", "GPU-a2"]


def test_storage_is_measured_from_one_host_and_then_from_all_of_which_one_lacks_the_path(fleet, whole_run):
    statuses = {
        name.removesuffix("-/tmp/checkpoints"): set(zip(own.host, own.status, strict=True))
        for name, own in whole_run.rows.query("family == 'storage'").groupby("case_name")
    }
    together = {("head", "ok"), ("nvidia", "ok"), ("tpu", "ok"), ("rocm", "unavailable")}
    for direction in ("write", "read"):
        assert statuses[f"{direction}-1x8MiB-alone"] == {("head", "ok")}
        assert statuses[f"{direction}-1x8MiB-4hosts"] == together
    assert fleet.head.run("ls -A /tmp/checkpoints") == ""


@pytest.fixture(scope="module")
def second_run(whole_run):
    """Of two GPUs, with the gate shut."""
    cli = whole_run.cli
    whole_run.gate.unlink()
    steps = [*scripted("stumble", speed=()), "--set", f"scripted.gate={whole_run.gate}"]
    imports = watch_imports(cli)
    done = cli("run", *steps, "--host", "nvidia", "--device", "gpu-H1", "--device", "nvidia:2")
    return SimpleNamespace(output=done.stdout, rows=cli.rows(), variables=imports.read_text().split())


def test_a_slow_gpu_is_retested_beside_its_neighbour_and_slowness_that_does_not_repeat_is_no_failure(second_run):
    assert "once more" in second_run.output
    rows = second_run.rows
    latest = rows[rows.run_id == rows.run_id.iloc[-1]]
    assert latest.groupby("device_id").attempt.agg(list).to_dict() == {"GPU-h1": [1, 2], "GPU-a2": [1, 2]}
    slowest = latest.groupby("attempt").value.min()
    assert slowest[2] > 2 * slowest[1] and set(latest.withheld_devices) == {1}


def test_no_import_sets_a_variable_once_the_cluster_is_joined(second_run):
    assert second_run.variables == []


def test_a_filter_that_matches_nothing_is_exit_2(cli):
    assert "matches none of" in cli("devices", "--host", "nowhere", status=2).stderr


@pytest.fixture(scope="module")
def killed_run(fleet):
    """One GPU is held by other work, a worker has not come, and the driver is killed. Then all is put right."""
    cli = fleet.head.cli()
    program = (
        "import ray, sys; ray.init('auto'); Holder = ray.remote(num_gpus=1, resources={'node:%s': 0.001})"
        "(type('Holder', (), {'ids': lambda self: ray.get_gpu_ids()})); holder = Holder.remote();"
        "print('holds', *ray.get(holder.ids.remote()), flush=True); sys.stdin.read()"
    )
    command, gate = f'python -c "{program % fleet.nvidia.address}"', cli.folder / "gate"
    arguments = [*scripted("ok", "counted", "wait"), f"--set=scripted.gate={gate}", "--set=scripted.wait_on=nvidia"]
    arguments += ["--host=head,nvidia,late", "--set=expect_hosts=nvidia,late"]
    arguments += ["--set=limits.busy_wait_s=1", "--set=limits.join_wait_s=1"]
    resume, run = ["run", "--resume", "--family", SCRIPTED], SimpleNamespace()
    with fleet.head.start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as holder:
        run.held = GPUS[int(read_until(holder, "holds").split()[-1])]
        process = cli.start("run", *arguments)
        # Three rows of the head, three of the held GPU, two of each other GPU, and one of the worker.
        assert eventually(lambda: len(list(cli.results.glob("host=*/*/*.parquet"))) and len(cli.rows()) == 11, 90)
        run.refusal = cli(*resume, status=2).stderr
        fleet.head.processes("-m orchestrator run")[-1].kill()
        process.communicate()
    run.has_left_nothing = fleet.nvidia.benchmark_processes_end()
    run.rows_before, run.audit_before = cli.rows(), cli.json("audit", status=3)

    gate.touch()
    fleet.network.add("late").start_ray(fleet.head, "--num-cpus=1")
    run.audit, run.rows = cli.json(*resume), cli.rows()
    return run


def test_a_held_device_and_a_missing_worker_are_untested_until_the_run_is_resumed(killed_run):
    before, rows = killed_run.rows_before, killed_run.rows
    assert set(before.device_id[before.status == "unavailable"]) == {killed_run.held, "late:host"}
    assert verdicts(killed_run.audit_before) == {"head:cpu": "pass"} | dict.fromkeys([*GPUS, "late:host"], "untested")
    assert verdicts(killed_run.audit) == dict.fromkeys(["head:cpu", *GPUS, "late:cpu"], "pass")
    # The case's name holds the number of free devices of the model, so the resumed run plans another in its place.
    counted = rows[(rows.device_id == killed_run.held) & rows.case_name.str.startswith("1-counted")]
    assert list(counted.status) == ["unavailable", "skipped", "ok"]


def test_a_killed_driver_leaves_nothing_behind_and_is_resumed_with_no_row_lost_or_doubled(killed_run):
    before, rows = killed_run.rows_before, killed_run.rows
    assert "still going on" in killed_run.refusal and killed_run.has_left_nothing
    assert rows.run_id.nunique() == 1 and list(rows.measured_at[:11]) == list(before.measured_at)
    measured = rows[rows.status == "ok"]
    assert not measured.duplicated(["device_id", "case_name"]).any()
    assert [sum(measured.case_name == name) for name in ("0-ok", "2-wait")] == [5, 5]


def test_filters_narrow_the_run_and_a_host_that_loses_power_costs_only_its_own_unfinished_work(fleet, cli):
    steps = [*scripted("ok", "wait", "ok"), "--set", "scripted.wait_on=nvidia", "--set", "limits.silence_s=10"]
    filters = ["--host", "nv*", "--host", "tpu", "--host", "head", "--accelerator", "a100*", "--accelerator", "tpu*"]
    process = cli.start("run", *steps, *filters)
    read_until(process, "nvidia GPU")
    fleet.nvidia.unplug()  # first, so that no connection is closed in good order
    fleet.nvidia.power_off()
    assert "the host was lost" in process.communicate(timeout=90)[0] and process.returncode == 3
    rows = cli.rows()
    statuses = rows.groupby("host").status.agg(sorted).to_dict()
    assert statuses == {"nvidia": ["ok"] + ["unavailable"] * 2, "tpu": ["ok"] * 9}
    assert set(map(tuple, rows[rows.host == "nvidia"][["device_id", "withheld_devices"]].to_numpy())) == {("GPU-a2", 2)}
