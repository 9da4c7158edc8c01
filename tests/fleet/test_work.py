"""The job that a host gets for a family, and what is measured again."""

from dataclasses import replace

import pytest

from orchestrator.errors import UsageError
from orchestrator.fleet.hosts import Host
from orchestrator.fleet.work import Ledger, assign, retests
from orchestrator.hardware.found import Found
from orchestrator.plan.build import build_plan
from orchestrator.store.recorder import Recorder
from tests.support import H100, SCRIPTED, local_device


def test_many_counted_steps_are_not_taken_for_a_hang():
    plan = build_plan(families=["train-jax"], overrides=["train-jax.steps=100000"])
    host = Host(name="a", devices=(Found(device=H100, resource="GPU"),))
    (assignment,) = assign(plan, [host])
    (case,) = Ledger(assignment, None).job(plan.limits, (), {}).cases[H100.device_id]
    assert case.timeout_s > 100_000 * 0.067  # an H100's step


@pytest.mark.parametrize(
    ("family", "settings", "step_tflop"),
    [
        ("inference", ["model=llama-1b", "prefill=4x2048"], 16),
        ("train-torch", ["shapes=8x1024"], 7),
        ("train-jax", ["layers=12", "sequence=1024", "micro_batch=8"], 7),
    ],
)
def test_a_gpus_shape_on_a_small_cpu_is_not_taken_for_a_hang(family, settings, step_tflop):
    plan = build_plan(families=[family], overrides=[f"{family}.{each}" for each in settings])
    device = local_device(memory_bytes=2**36)
    (assignment,) = assign(plan, [Host(name="a", devices=(Found(device=device, resource="CPU"),))])
    case = Ledger(assignment, None).job(plan.limits, (), {}).cases[device.device_id][0]
    assert case.timeout_s > 7 * step_tflop / 0.1  # two cores reach about 0.1 TFLOP/s


def host_of(name, count):
    devices = (replace(H100, device_id=f"{name}{n}", index=n) for n in range(count))
    return Host(name=name, devices=tuple(Found(device=device, resource="GPU") for device in devices))


@pytest.mark.parametrize(
    ("case", "again"), [("0-ok", ["a0", "a1", "a2"]), ("1-turns", ["a1"]), ("2-node", ["a0", "a1", "a2"])]
)
def test_a_retest_takes_the_devices_that_ran_the_case_together(case, again):
    plan = build_plan(families=[SCRIPTED], overrides=["scripted.steps=ok,turns,node"])
    work, recorder = assign(plan, [host_of("a", 4), host_of("b", 2)]), Recorder(None, "r", {}, print)
    recorder.recall(
        {"device_id": device, "family": "scripted", "case_name": each.name, "attempt": 1}
        | {"status": "unavailable" if device == "a3" else "ok"}
        for assignment in work
        for device, cases in assignment.cases.items()
        for each in cases
    )
    (retest,) = retests(work, {("a1", "scripted", case)}, recorder)
    assert [(device, c.name) for device, cases in retest.cases.items() for c in cases] == [(d, case) for d in again]


@pytest.mark.parametrize(
    ("case", "words"),
    [("{}['oops']", r"family mine.*KeyError.*mine.py, line 4"), ("Case(name='x', dtype=float)", "mine.*`dtype`")],
)
def test_a_family_whose_cases_fail_on_one_device_is_one_line(tmp_path, case, words):
    source = "from tasks.spec import Case\nprepare = print\ndef cases(settings, device):\n"
    (tmp_path / "mine.py").write_text(f"{source}    yield {case} if device.index else Case(name='x')\n")
    with pytest.raises(UsageError, match=words) as caught:
        assign(build_plan(families=[str(tmp_path / "mine.py")]), [host_of("a", 2)])
    assert "\n" not in str(caught.value)
