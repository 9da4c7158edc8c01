"""`check --active`. Faults are planted in a copy of the kernels' source, and break no rule of the card's."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from fleet_kernels.cuda_calls import CudaError
from orchestrator.active import gpus, process, rates
from orchestrator.hardware import nvidia, probe
from orchestrator.hardware.peaks import with_peak
from orchestrator.hardware.sensors import Load
from orchestrator.plan.thresholds import Thresholds
from tasks.spec import Device
from tests.fakes import pynvml
from tests.support import FAKES, H100, PROJECT


def check(limit_s=30):
    devices = [replace(found, device=with_peak(found.device, {})) for found in probe.discover()]
    return gpus.check_actively(devices, Thresholds(), limit_s)


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(nvidia, "pynvml", pynvml)
    monkeypatch.setenv("PYTHONPATH", str(FAKES), prepend=os.pathsep)

    def equip(*cards):
        monkeypatch.setenv("FAKE_GPUS", json.dumps([{"uuid": f"GPU-{i}", **gpu} for i, gpu in enumerate(cards)]))

    return equip


@pytest.mark.parametrize(
    ("gpu", "status", "reason"),
    [
        ({"pids": [4242]}, "unavailable", "left alone, since another process (pid 4242) is using it"),
        ({"used_mib": 500}, "unavailable", "left alone, since another process holds 500 MiB"),
        ({"lost": True}, "unavailable", "fallen off the bus"),
        ({"capability": (7, 0)}, "skipped", "from Turing on"),
    ],
)
def test_no_process_is_started_for_a_gpu_that_is_busy_or_cannot_be_tested(host, monkeypatch, gpu, status, reason):
    host(gpu)
    monkeypatch.setattr(gpus, "Process", None)
    results = check()
    assert [checked.case_name for checked in results] == list(gpus.CHECKS)
    for (outcome,) in (checked.outcomes for checked in results):
        assert outcome.status == status and reason in outcome.message


def test_a_host_without_cuda_bindings_is_untested_with_the_cure(host, monkeypatch, tmp_path):
    host({})
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['cuda.bindings'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (outcome,) = {(checked.outcomes[0].status, checked.outcomes[0].message) for checked in check()}
    assert outcome[0] == "unavailable" and outcome[1].endswith("install cuda-core[cu13] there")


def test_a_driver_that_hangs_fails_its_gpu_within_the_limit(host, monkeypatch, tmp_path):
    host({})
    (tmp_path / "pynvml.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    first, *rest = (checked.outcomes[0] for checked in check(limit_s=1))
    assert (first.status, first.fault.action) == ("timeout", "reset-gpu")
    assert [outcome.status for outcome in rest] == ["unavailable"] * 4


@pytest.mark.parametrize(
    ("error", "gpu", "status"),
    [
        ("ECC_UNCORRECTABLE", {}, "error"),
        ("DEVICE_UNAVAILABLE", {}, "error"),
        ("DEVICE_UNAVAILABLE", {"pids": [5000007]}, "unavailable"),
        ("OUT_OF_MEMORY", {}, "unavailable"),
        ("INVALID_IMAGE", {}, "unavailable"),
    ],
)
def test_only_the_cards_own_errors_fail_it(host, error, gpu, status):
    host(gpu)
    outcome = process.outcome_of(CudaError("cuInit", f"CUDA_ERROR_{error}"), replace(H100, device_id="GPU-0"))
    assert (outcome.status, bool(outcome.fault)) == (status, status == "error")


def card(name, cores=None):
    return with_peak(Device(device_id="x", kind="cuda", name=name, cores=cores), {})


@pytest.mark.parametrize(
    ("bar", "subject", "verdicts"),
    [
        (rates.of_memory, H100, {2900: None, 2300: "warn", 2000: "fail"}),
        (rates.of_memory, card("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 16), {350: None, 90: "fail"}),
        (rates.of_product, H100, {400: None, 100: "fail"}),
        (rates.of_product, card("NVIDIA B200"), {400: None, 50: "fail"}),
        (rates.of_link, Load(pcie_generation=5, pcie_width=16), {48: None, 25: "warn", 10: "fail"}),
        (rates.of_link, Load(pcie_generation=4, pcie_width=16), {21: None}),
    ],
)
def test_a_rate_is_held_to_its_model_or_to_a_floor(bar, subject, verdicts):
    faults = {rate: bar(subject, Thresholds()).judge(rate) for rate in verdicts}
    assert {rate: fault and fault.verdict for rate, fault in faults.items()} == verdicts


def test_a_slow_rate_says_how_much_of_it_lacks():
    bar = rates.of_link(Load(pcie_generation=5, pcie_width=16), Thresholds())
    assert bar.judge(6.3).short_by == pytest.approx(0.9, abs=0.005)


def test_an_unknown_model_is_held_to_nothing():
    assert rates.of_product(card("NVIDIA Future"), Thresholds()) is None


def test_the_command_says_that_it_left_a_busy_gpu_alone(cli):
    cli.env |= {"PYTHONPATH": str(FAKES), "FAKE_GPUS": json.dumps([{"uuid": "GPU-0", "pids": [4242]}])}
    assert "left alone, since another process (pid 4242) is using it" in cli("check", "--active", status=3).stdout


def finding_with(cli, filename, old, new, status):
    """Of the command, with a copy of the kernels that has one edit."""
    kernels = shutil.copytree(PROJECT / "kernels/fleet_kernels", cli.folder / "edited/fleet_kernels")
    source = kernels / "selftest" / filename
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new, 1))
    cli.env["PYTHONPATH"] = os.pathsep.join([str(kernels.parent), cli.env.get("PYTHONPATH", "")])
    (finding,) = cli.json("check", "--active", "--device", 0, status=status)["devices"][0]["findings"]
    return finding


SM_ID = '[] { u32 id; asm("mov.u32 %0, %%smid;" : "=r"(id)); return id; }()'


@pytest.mark.gpu
def test_a_healthy_gpu_passes_on_every_sm_and_nine_tenths_of_its_memory(cli):
    cli("check", "--active", "--device", 0, "--results", "results")
    rows = cli.rows().set_index("case_name").loc[list(gpus.CHECKS)]
    assert set(rows.status) == {"ok"}
    sms, memory = (json.loads(rows.details[name]) for name in ("self-test", "memory-patterns"))
    assert sms["tested_sms"] == probe.discover()[0].device.cores
    assert memory["tested_bytes"] >= 0.9 * memory["free_bytes"]


@pytest.mark.gpu
def test_one_bit_of_one_sms_result_fails_with_the_sm(cli):
    flip = f"({SM_ID} == 17 && threadIdx.x == 99 && round == 500 && unit == 2)"
    finding = finding_with(cli, "sm.cu", "+= work(round)", f"+= work(round) ^ {flip}", status=1)
    assert finding["action"] == "replace" and "than the host: SM 17 (tensor cores)." in finding["message"]


@pytest.mark.gpu
def test_an_sm_that_lags_is_named(cli):
    lag = f"if ({SM_ID} == 5 && unit == 0) while (clock64() - start < 9000000); if (threadIdx.x == 0)"
    finding = finding_with(cli, "sm.cu", "if (threadIdx.x == 0)", lag, status=0)
    assert finding["verdict"] == "warn" and "launches: SM 5 (fp32 +" in finding["message"]


@pytest.mark.gpu
def test_a_stuck_bit_in_memory_fails_with_its_address(cli):
    store = "pattern(16 * at + 8, is_noise, key)"
    finding = finding_with(cli, "patterns.cu", store, f"{store} | u64(at == 0x12345678) << 9", status=1)
    assert finding["action"] == "replace"
    assert re.search(r": 2 of .* byte 0x123456788 \(address 0x\w+, bits 0x200\)", finding["message"])


@pytest.mark.gpu
def test_beside_a_job_no_context_is_opened(cli):
    program = (
        "from fleet_kernels.selftest import card, product\n"
        "work = product.Product(gpu := card.Card()); print(flush=True)\n"
        "while True: gpu.seconds(work.run)"
    )
    sensors = nvidia.Sensors(probe.discover()[0].device)
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as job:
        try:
            job.stdout.readline()
            command, most = cli.start("check", "--active", "--device", 0), 0
            while command.poll() is None:
                most = max(most, len(sensors.process_ids()))
            assert (command.returncode, most, job.poll()) == (3, 1, None)
            assert "left alone, since another process" in command.communicate()[0]
        finally:
            job.terminate()


def flip_one_bit():
    from fleet_kernels.selftest.card import Buffer, Card
    from fleet_kernels.selftest.patterns import Patterns

    gpu, memory = Card(), Buffer(2**30)
    test = Patterns(gpu, memory.address, memory.size_bytes)
    test.write("random")
    memory.write(memory.read((1,), np.uint8, 0x2345_6781) ^ 4, 0x2345_6781)
    test.check("random")
    place = f"0x23456780 (address {memory.address + 0x2345_6780:#x}, bits 0x400)"
    assert test.damage() == f"1 of 134,217,728 words read back wrong: at byte {place} of the tested memory"


@pytest.mark.gpu
def test_a_bit_that_flips_between_the_writing_and_the_reading_is_found():
    program = "from tests.active.test_active import flip_one_bit; flip_one_bit()"
    assert subprocess.run([sys.executable, "-c", program], cwd=PROJECT).returncode == 0
