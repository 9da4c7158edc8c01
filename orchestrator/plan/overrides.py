"""What a command is given to judge by, in the place of what each run stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orchestrator.model import Expectations

if TYPE_CHECKING:  # pydantic is slow to import, and most commands are given nothing
    from orchestrator.plan.expect import Expected


@dataclass(frozen=True)
class Overrides:
    thresholds: Mapping[str, Any] = field(default_factory=dict)
    expect: "Sequence[Expected] | None" = None  # None leaves each run its own
    topology: Sequence[dict[str, Any]] | None = None  # None leaves the entries that the dataset has kept

    def __bool__(self) -> bool:
        return bool(self.thresholds) or self.expect is not None or self.topology is not None

    def laid_over(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """The thresholds that are then not the defaults."""
        from orchestrator.plan.thresholds import Thresholds

        return Thresholds.model_validate({**stored, **self.thresholds}).model_dump(exclude_defaults=True)

    def expected_of(self, host: str) -> Expectations:
        from orchestrator.plan.expect import expected_of

        return expected_of(host, self.expect or ()) or {}
