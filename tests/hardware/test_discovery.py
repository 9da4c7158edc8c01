import json
import sys

import pytest

from orchestrator.hardware import cpu, nvidia, nvidia_health, probe
from orchestrator.hardware.peaks import with_peak
from orchestrator.hardware.probe import open_sensors
from tests.fakes import amdsmi, pynvml, tpu_chips, write_pci_bus

A100 = {"name": "NVIDIA A100-SXM4-80GB", "capability": (8, 0), "cuda_cores": 6912}


@pytest.fixture
def discover(monkeypatch, tmp_path):
    for module in (nvidia, nvidia_health):
        monkeypatch.setattr(module, "pynvml", pynvml)
    monkeypatch.setitem(sys.modules, "amdsmi", amdsmi)
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(probe, "_may_see_only_some", lambda: False)

    def discover(gpus=(), amd_gpus=(), bus=None):
        monkeypatch.setenv("FAKE_GPUS", json.dumps(gpus))
        monkeypatch.setenv("FAKE_AMD_GPUS", json.dumps(amd_gpus))
        return probe.discover(write_pci_bus(tmp_path / "bus", bus or {}))[:-1]

    return discover


def test_each_card_of_a_mixed_host_gets_its_own_peak(discover):
    h100, a100 = (with_peak(f.device, {}) for f in discover([{"uuid": "GPU-h"}, {"uuid": "GPU-a", **A100}]))
    assert (h100.model, h100.cores, h100.peak_tflops["bf16"], "fp8" in h100.dtypes) == ("H100-SXM", 132, 989.4, True)
    assert (a100.cores, a100.peak_tflops["bf16"], "fp8" in a100.dtypes) == (108, 312, False)


def test_rays_numbers_follow_cuda_where_nvml_counts_otherwise(discover, monkeypatch):
    monkeypatch.setattr(nvidia, "_cuda_order", lambda: ["GPU-b", "GPU-a"])
    found = discover([{"uuid": "GPU-a"}, {"uuid": "GPU-b"}])
    assert [(f.device.index, f.ray_ids[0], f.env["CUDA_VISIBLE_DEVICES"]) for f in found] == [
        (0, "1", "GPU-a"),
        (1, "0", "GPU-b"),
    ]


def test_a_mig_card_or_a_lost_one_does_not_hide_the_others(discover):
    part = {"uuid": "MIG-1", "name": "NVIDIA H100 80GB HBM3 MIG 3g.40gb", "sms": 60, "mib": 40192}
    cards = [{"uuid": "GPU-0", "slices": [part]}, {"lost": True}, {"uuid": "GPU-2"}, {"uuid": "GPU-3", "slices": []}]
    mig, lost, whole, empty = discover(cards)
    assert (mig.device.device_id, mig.device.cores, mig.env) == ("MIG-1", 60, {"CUDA_VISIBLE_DEVICES": "MIG-1"})
    assert (lost.problem.status, whole.problem, empty.problem.status) == ("error", None, "unavailable")


def test_sensors_are_joined_by_uuid_and_an_unsupported_query_is_null(discover, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    hot = {"uuid": "GPU-b", "temperature": 88, "milliwatts": 250_500, "reasons": 0x25}
    reading = open_sensors(discover([{"uuid": "GPU-a", "temperature": 40}, hot])[1].device).under_load()
    assert (reading.temperature_c, reading.power_w, reading.sm_clock_mhz) == (88, 250.5, None)
    assert reading.throttle_reasons == ("sw_power_cap", "sw_thermal_slowdown")


def test_a_gpu_host_with_a_broken_driver_is_not_taken_for_a_cpu_host(discover):
    (found,) = discover(bus={"0000:18:00.0": (0x10DE, 0x2330, 0, 0x030200), "0000:05:00.0": (0x10DE, 1, 0, 0x068000)})
    assert found.problem.status == "unavailable" and "Driver Not Loaded" in found.problem.message


def test_a_card_on_the_bus_that_the_driver_does_not_list_is_reported(discover):
    bus = {f"0000:1{n}:00.0": (0x10DE, 0x2330, 0, 0x030200) for n in range(3)}
    for_a_display = {"0000:02:00.0": (0x10DE, 0x128B, 0, 0x030000)}
    found = discover([{"uuid": "GPU-a"}, {"uuid": "GPU-b"}], bus=bus | for_a_display)
    assert [each.problem and "NVML does not list it" in each.problem.message for each in found] == [None, None, True]


def test_amd_cards_go_by_their_hip_number_and_have_telemetry(discover):
    first, second = discover(amd_gpus=[{"uuid": "a-1", "hip_id": 1}, {"uuid": "a-2", "hip_id": 0, "held": 2**30}])
    assert (first.env["HIP_VISIBLE_DEVICES"], with_peak(first.device, {}).peak_tflops["bf16"]) == ("1", 1307.4)
    sensors = open_sensors(first.device)
    assert vars(sensors.under_load()).items() >= {"power_w": 741, "throttle_reasons": ("sw_power_cap",)}.items()
    assert (
        vars(sensors.state()).items() >= {"power_limit_w": 750, "max_sm_clock_mhz": None, "ecc_corrected": None}.items()
    )
    assert (sensors.process_ids(), open_sensors(second.device).process_ids()) == ([], [7])


@pytest.mark.parametrize(
    ("device", "subsystem", "model", "count", "bf16"),
    [(0x63, 0, "TPU-v5e", 4, 197), (0x62, 0, "TPU-v5p", 4, 459), (0x27, 0x4F, "TPU-v3", 8, 61.5)],
)
def test_four_tpu_chips_give_a_device_each_or_two(discover, device, subsystem, model, count, bf16):
    network_card = {"0000:00:0a.0": (0x1AE0, 0x42, 0, 0x020000)}
    found = discover(bus=tpu_chips(4, device, subsystem) | network_card)
    assert {(d.model, d.peak_tflops["bf16"]) for d in (with_peak(f.device, {}) for f in found)} == {(model, bf16)}
    assert len({f.device.device_id for f in found}) == count
    assert {f.env["TPU_VISIBLE_CHIPS"] for f in found} == set("0123")


def test_cards_have_their_serials(discover):
    found = discover([{"uuid": "GPU-a", "serial": "1652"}, {"uuid": "GPU-b"}], [{"uuid": "a", "hip_id": 0}])
    assert [each.serial for each in found] == ["1652", None, "6922"]


@pytest.mark.parametrize(
    ("env", "on_bus", "files", "denied", "fenced_off"),
    [
        ({}, 4, 2, 0, 0),  # two dead cards of a bare host
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, 4, 2, 0, 0),
        ({"NVIDIA_VISIBLE_DEVICES": "all", "KUBERNETES_SERVICE_HOST": "k"}, 4, 2, 0, 2),  # the image says `all`
        ({"NVIDIA_VISIBLE_DEVICES": "GPU-a,GPU-b"}, 4, 2, 0, 2),
        ({"NVIDIA_VISIBLE_DEVICES": "0,1,2"}, 4, 2, 0, 1),  # one of the three is dead
        ({"KUBERNETES_SERVICE_HOST": "k"}, 4, 2, 0, 2),
        ({"KUBERNETES_SERVICE_HOST": "k"}, 4, 4, 0, 0),
        ({"KUBERNETES_SERVICE_HOST": "k"}, 0, 2, 0, -1),
        ({"SLURM_JOB_ID": "7"}, 4, 4, 2, 2),
        ({"SLURM_JOB_ID": "7"}, 4, 2, 0, 0),
    ],
)
def test_cards_that_a_job_was_not_given_are_counted_and_dead_ones_are_not(
    monkeypatch, tmp_path, env, on_bus, files, denied, fenced_off
):
    monkeypatch.setattr(nvidia, "pynvml", pynvml)
    monkeypatch.setattr(probe, "_CONTAINER_MARKS", ())
    monkeypatch.setattr(probe, "_DEV", tmp_path)
    monkeypatch.setattr("os.environ", env | {"FAKE_GPUS": json.dumps([{"uuid": "GPU-a"}, {"uuid": "GPU-b"}])})
    monkeypatch.setattr("os.access", lambda file, mode: int(file.name[-1]) >= denied)  # as a control group answers
    for number in range(files):
        (tmp_path / f"nvidia{number}").touch()
    bus = write_pci_bus(tmp_path / "bus", {f"0000:1{n}:00.0": (0x10DE, 0x2330, 0, 0x030200) for n in range(on_bus)})
    assert probe.count_fenced_off(probe.discover(bus), bus, tmp_path) == fenced_off


def x86(vendor, family, model, name, flags):
    return f"vendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t: {model}\nmodel name\t: {name}\nflags\t: {flags}\n"


@pytest.mark.parametrize(
    ("cpuinfo", "model", "per_cycle"),
    [
        (x86("AuthenticAMD", 25, 1, "AMD EPYC 7763 64-Core Processor", "avx2"), "AMD-EPYC-7763-Zen3-10c", [16, 32]),
        (x86("AuthenticAMD", 25, 17, "AMD EPYC", "avx512f avx512_bf16"), "AMD-EPYC-Zen4-10c", [16, 32, 64]),
        (
            x86("GenuineIntel", 6, 85, "Intel(R) Xeon(R) Silver 4110 CPU @ 2.10GHz", "avx512f"),
            "Intel-Xeon-Silver-4110-Skylake-10c",
            [16, 32],
        ),
        (
            x86("GenuineIntel", 6, 143, "Intel(R) Xeon(R) Processor", "avx512f amx_bf16 amx_int8"),
            "Intel-Xeon-SapphireRapids-10c",
            [32, 64, 1024, 2048],
        ),
        ("Features\t: fp asimd\nCPU part\t: 0xd0c\n", "NeoverseN1-10c", [8, 16]),
        (x86("CentaurHauls", 7, 59, "KX-6000", "avx"), "KX-6000-10c", []),
    ],
)
def test_a_cpus_peak_is_cores_times_clock_times_width(cpuinfo, model, per_cycle):
    device = cpu.describe(cpuinfo, cores=10, clock_mhz=2000, memory_bytes=2**30)
    assert (device.model, device.peak_is_estimate) == (model, True)
    assert list(device.peak_tflops.values()) == pytest.approx([10 * 2e9 * n / 1e12 for n in per_cycle])


def test_only_the_cores_that_the_process_may_use_count(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0})
    assert cpu.usable_cores() == 1
