"""Drains this node from Slurm's prolog or health check. The health checks of all nodes run at the same moment."""

import contextlib
import random
import time
from fractions import Fraction

from orchestrator.deadline import within
from orchestrator.errors import UsageError
from orchestrator.operate.repair import turns
from orchestrator.operate.repair.steps import most_out
from orchestrator.operate.slurm import Slurm
from orchestrator.store.dataset import Dataset

_WAIT_S, _ATTEMPTS = 10, 4


def drain_this_node(slurm: Slurm, name: str, reason: str, max_out: Fraction, results: str | None) -> None:
    """Raises UsageError if the node stays in service. One that is out already keeps the reason that it has."""
    try:
        with contextlib.ExitStack() as stack:
            if results and max_out < 1:
                with contextlib.suppress(UsageError, TimeoutError):  # what failed the node may have taken the mount
                    within(_WAIT_S + 2, lambda: stack.enter_context(turns.turn(Dataset(results), _WAIT_S)))
            _drain(slurm, name, reason, max_out)
    except UsageError as error:
        raise UsageError(f"{name} fails and STAYS IN SERVICE, since {error}. {reason}") from None


def _drain(slurm: Slurm, name: str, reason: str, max_out: Fraction) -> None:
    """With no dataset to take turns by, those that find that they have passed the limit together step back."""
    for attempt in range(_ATTEMPTS):
        nodes = slurm.nodes()
        if not (node := next((each for each in nodes if each.name == name), None)):
            raise UsageError("it is no node of the fleet")
        if node.is_out:
            return
        if sum(each.is_ours for each in nodes) >= (limit := most_out(len(nodes), max_out)):
            break
        slurm.drain(node, reason)
        ours = [] if max_out == 1 else [each.name for each in slurm.nodes() if each.is_ours]
        if len(ours) <= limit or name not in ours:  # someone else may have taken it over since
            return
        slurm.undo_drain(node)
        time.sleep(random.uniform(0, 2**attempt))
    raise UsageError(f"--max-out lets no more than {limit} be out")
