"""What a command asks of the driver, wherever that runs, and what it gets back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from orchestrator.plan.build import EXAMPLE_DEVICE
from orchestrator.plan.model import Plan
from orchestrator.topology.layers import Layer


@dataclass(frozen=True)
class ExpectedHosts:
    names: tuple[str, ...] = ()  # host names or addresses
    count: int = 0  # of nodes, where a cloud chooses their names


class Request(BaseModel):
    """With a run id, to do what that run lacks; without, to list the devices."""

    plan: Plan
    expected: ExpectedHosts
    run_id: str | None = None
    results: str = ""
    topology: list[Layer] = []  # that the dataset knows, which a cluster's head may be unable to read
    under_repair: set[str] = set()  # the same for the hosts that `repair` is at work on

    def forks(self) -> bool:
        """Whether a fork server would be of use."""
        return any(self._forking_cases())

    def begins_with_a_fork(self) -> bool:
        """If not, importing torch at the start would disturb the first cases."""
        return next(self._forking_cases(), False)

    def _forking_cases(self) -> Iterator[bool]:
        for planned in self.plan.families if self.run_id else ():
            for case in planned.cases(EXAMPLE_DEVICE):
                yield planned.family.may_fork(case.framework)


@dataclass(frozen=True)
class Connected:
    """The driver has joined or started Ray."""


@dataclass(frozen=True)
class Measured:
    """The driver waits to be told which cases to retest. Its parent judges, since it audits the run in the end."""


class Ending(BaseModel):
    stopped: bool = False
    has_connected: bool = True  # to Ray
    error: str | None = None
    devices: list[dict[str, Any]] = []
