"""A row of a table of faults, and how several faults of one part become one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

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


@dataclass(frozen=True)
class Rule:
    cause: str
    verdict: Literal["fail", "warn"]
    action: Action
    what: str
    cure: str | None = None  # where the action's own words say too little
    degree: float = 0  # how much is lost, where that can be counted
    place: str = ""  # where a part can have this fault in several

    def at(self, degree: float, place: str = "") -> "Rule":
        return replace(self, degree=degree, place=place)

    def since_boot(self, count: int, boot_id: str) -> "Rule":
        """A count that begins again at each boot says nothing about another boot's."""
        return self.at(count, f"boot {boot_id}")

    def fault(self, evidence: str, part: str | None = None, short_by: float | None = None) -> Fault:
        message = f"{self.what}; {self.cure or CURES[self.action]}. Evidence: {evidence.rstrip('.')}."
        return Fault(message, self.verdict, part, self.action, self.cause, short_by=short_by)


Sign = tuple[Rule, str]  # a rule that applies, and its evidence


def as_one(signs: Sequence[Sign], part: str | None = None) -> list[Fault]:
    """One fault at most. The first of the worst signs tells the story, and the most drastic of their cures is asked."""
    if not signs:
        return []
    ordered = sorted(signs, key=lambda sign: sign[0].verdict != "fail")
    lead = ordered[0][0]
    worst = [rule for rule, _ in signs if rule.verdict == lead.verdict]
    cure = max(worst, key=lambda rule: drasticness(rule.action))
    evidence = list(dict.fromkeys(evidence.rstrip(".") for _, evidence in ordered))
    more = [f"and {len(evidence) - 6:,} more"] * (len(evidence) > 6)
    fault = replace(lead, action=cure.action, cure=cure.cure).fault("; ".join(evidence[:6] + more), part)
    return [replace(fault, signs=frozenset((f"{rule.cause} {rule.place}".strip(), rule.degree) for rule in worst))]


def drasticness(action: str) -> int:
    """An action of another tool's own is the mildest."""
    return next((rank for rank, known in enumerate(CURES) if known == action), 0)
