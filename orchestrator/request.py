"""What a command asks of the driver, wherever that runs, and what it gets back."""

from typing import Any

from pydantic import BaseModel

from orchestrator.fleet.cluster_file import Expected
from orchestrator.plan.model import Plan


class Request(BaseModel):
    """With a run id, to do what that run lacks; without, to list the devices."""

    plan: Plan
    expected: Expected
    run_id: str | None = None
    results: str = ""


class Ending(BaseModel):
    stopped: bool = False
    error: str | None = None
    devices: list[dict[str, Any]] = []
