"""The cases that run the kernels of `check --active`, on NVIDIA cards."""

import torch

from tasks.integrity.case import PatternCase
from tasks.shared.compiling import unavailable_without_tools
from tasks.spec import Device, Workload, WrongResult


def compile_for(device: Device) -> None:
    from fleet_kernels.selftest import patterns, sm

    for kernels in (patterns, sm):
        kernels.binary("sm_{}{}".format(*device.capability))


@unavailable_without_tools()
def sms() -> Workload:
    from fleet_kernels.selftest.card import Card
    from fleet_kernels.selftest.sm import SmTest

    test = SmTest(Card())
    details: dict[str, object] = {}

    def check() -> None:
        survey = test.survey()
        if damage := survey.damage():
            raise WrongResult(damage)
        # A launch lasts as long as its slowest SM, so the rate judges one that lags, and this names it.
        details.update(tested_sms=survey.sms, cycle_spread=survey.cycle_spread, uneven_sms=survey.unevenness())

    return Workload(step=test.run, check=check, flops=test.flops, details=lambda: details)


@unavailable_without_tools()
def patterns(case: PatternCase) -> Workload:
    from fleet_kernels.selftest.card import Card
    from fleet_kernels.selftest.patterns import Patterns, whole_pages

    card = Card()
    memory = torch.empty(whole_pages(case.memory_share * card.free_bytes()), dtype=torch.uint8, device="cuda")
    test = Patterns(card, memory.data_ptr(), memory.nbytes)

    def check() -> None:
        if damage := test.damage():
            raise WrongResult(damage)

    return Workload(
        step=lambda: test.run(case.pattern),
        check=check,
        bytes=2 * memory.nbytes,
        details=lambda: {"tested_bytes": memory.nbytes},
    )
