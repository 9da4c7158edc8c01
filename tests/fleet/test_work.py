"""The job that a host gets for a family."""

from orchestrator.fleet.hosts import Host
from orchestrator.fleet.work import Ledger, assign
from orchestrator.hardware.found import Found
from orchestrator.plan.build import build_plan
from tests.support import H100


def test_many_counted_steps_are_not_taken_for_a_hang():
    plan = build_plan(families=["train-jax"], overrides=["train-jax.steps=100000"])
    host = Host(name="a", devices=(Found(device=H100, resource="GPU"),))
    (assignment,) = assign(plan, [host])
    (ticket,) = Ledger(assignment, None).job(plan.limits, (), {}).tickets[H100.device_id]
    assert ticket.timeout_s > 100_000 * 0.067  # an H100's step
