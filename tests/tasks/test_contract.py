"""What holds for every family."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from orchestrator.hardware.peaks import with_peak
from orchestrator.plan.families import BUILT_IN, HEALTH
from orchestrator.plan.model import PRESETS
from tasks.spec import GIB, Device
from tests.support import H100, PROJECT, local_device, measure_here, planned_family


def device(kind, name, arch, cores, gib, dtypes, **more):
    described = Device(
        device_id="x", kind=kind, name=name, arch=arch, cores=cores, memory_bytes=gib * GIB, dtypes=dtypes, **more
    )
    return with_peak(described, {})


DEVICES = [
    H100,
    replace(H100, node_devices=8),
    device("cuda", "Tesla T4", "7.5", 40, 15, ("fp64", "fp32", "fp16", "int8")),
    device("cuda", "NVIDIA Future", "13.0", None, 24, H100.dtypes),
    device("rocm", "AMD Instinct MI300X", "gfx942", 304, 192, H100.dtypes),
    device("tpu", "TPU v5 lite", "tpu-v5e", 1, 16, ("bf16", "int8"), node_devices=4),
    device("cpu", "Some CPU", "Zen3", 2, 8, ("fp64", "fp32"), model="Some-CPU-2c"),
]


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != HEALTH])
def test_every_device_gets_the_same_well_formed_cases_each_time(name, preset):
    family = planned_family(name, *(["paths=/data"] if name == "storage" else []), preset=preset)
    for each in DEVICES:
        cases = family.cases(each)
        assert cases and cases == family.cases(replace(each, device_id="other", index=5))
        names = [case.name for case in cases]
        for place, case in enumerate(cases):
            assert case.baseline is None or case.baseline in names[:place]
            assert case.skip or (case.memory_bytes or 0) <= each.memory_bytes


def test_the_manuals_own_family_is_measured(tmp_path):
    example = re.search(r"```python\n(.*?)```", (PROJECT / "docs" / "architecture.md").read_text(), re.DOTALL)[1]
    (tmp_path / "softmax.py").write_text(example)
    outcomes = measure_here(planned_family(str(tmp_path / "softmax.py"), "rows=512"), local_device(cores=1))
    assert {name: outcome["status"] for name, outcome in outcomes.items()} == {"fp32-512": "ok"}


def test_planning_and_driving_import_no_framework():
    program = (
        "import sys, orchestrator.driver, orchestrator.fleet.run, orchestrator.state.review;"
        "from orchestrator.plan.build import build_plan; build_plan(preset='full');"
        "print([name for name in ('torch', 'jax', 'triton', 'transformers') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
