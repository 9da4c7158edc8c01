"""The table of causes: for each, its verdict, its action, its wording and what ends it.

A cause joins the table where it is declared, which is beside the rule that raises it.
"""

from dataclasses import dataclass
from typing import Any

from orchestrator.model import Ending, Finding, Part
from tasks.spec import Action, Fault

# From the mildest to the most drastic.
CURES: dict[Action, str] = {
    "none": "nothing needs doing unless it comes back",
    "retest": "check again",
    "fix-config": "correct the set-up",
    "inspect": "have it inspected",
    "reset-gpu": "stop its jobs and reset the GPU",
    "reboot": "reboot the host",
    "replace": "have it replaced",
}
RESEAT = "reseat the card and its riser"
RECABLE = "reseat or replace its cable and optics"
EVENTS_TO_FAIL = 3  # in a day, of a cause that counts them


@dataclass(frozen=True)
class Cause:
    name: str
    verdict: str
    action: Action
    ending: Ending
    what: str
    cure: str = ""  # where the action's own words say too little
    counts_events: bool = False  # fewer than EVENTS_TO_FAIL only warn
    is_blinding: bool = False  # the source that reports it could see nothing else
    shared_kind: str = ""  # of the shared part that it is stated of

    def fault(self, evidence: str, part: str | None = None, degree: float = 0, place: str = "", **more: Any) -> Fault:
        """As a check states it. `degree` is how much is lost at that `place` within the part, or how many events."""
        message = f"{self.what}; {self.cure or CURES[self.action]}. Evidence: {evidence.rstrip('.')}."
        is_failure = self.verdict == "fail" and not (self.counts_events and degree < EVENTS_TO_FAIL)
        signs = frozenset({(f"{self.name} {place}".strip(), degree)})
        return Fault(message, "fail" if is_failure else "warn", part, self.action, self.name, signs=signs, **more)

    def finding(self, part: Part, kind: str, evidence: str, **more: Any) -> Finding:
        """As the audit finds it. `more` may replace any field."""
        own: dict[str, Any] = {"cause": self.name, "verdict": self.verdict, "action": self.action, "what": self.what}
        own |= {"ending": self.ending, "cure": self.cure or CURES[self.action], "evidence": evidence}
        return Finding(part=part, kind=kind, **own | more)


CAUSES: dict[str, Cause] = {}


def cause(name: str, verdict: str, action: Action, ending: Ending, what: str, cure: str = "", **more: Any) -> Cause:
    """Adds a row to the table. Rules that share a name may word it differently, but it has one ending."""
    declared = Cause(name, verdict, action, ending, what, cure, **more)
    if CAUSES.setdefault(name, declared).ending != ending:
        raise ValueError(f"the cause {name} is declared with two endings")
    return declared


def drasticness(action: str) -> int:
    """An action of another tool's own is the mildest."""
    return next((rank for rank, known in enumerate(CURES) if known == action), 0)
