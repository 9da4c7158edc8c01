"""What one run is judged by: the thresholds and the `expect` that it stored, unless a command is given others."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from orchestrator.errors import UsageError
from orchestrator.model import Expectations
from orchestrator.plan.expect import Expected, absent_hosts, expected_of
from orchestrator.plan.overrides import Overrides
from orchestrator.plan.thresholds import Thresholds


@dataclass(frozen=True)
class Criteria:
    thresholds: Thresholds
    expect: Sequence[Expected]
    replaces_expect: bool = False  # it is not the one that the run stored

    @classmethod
    def of(cls, run_id: str, plan: Mapping[str, Any], overrides: Overrides) -> "Criteria":
        try:
            stored = [Expected.model_validate(entry) for entry in plan.get("expect", ())]
            thresholds = Thresholds.model_validate({**plan.get("audit", {}), **overrides.thresholds})
        except ValidationError as error:
            trouble = error.errors()[0]["msg"]
            raise UsageError(
                f"run {run_id} has thresholds or an `expect` that this version cannot use: {trouble}"
            ) from None
        expect = stored if overrides.expect is None else list(overrides.expect)
        return cls(thresholds, expect, expect != stored)

    def changed_thresholds(self) -> dict[str, Any]:
        return self.thresholds.model_dump(exclude_defaults=True)

    def expected_of(self, host: str) -> Expectations | None:
        return expected_of(host, self.expect)

    def absent_hosts(self, present: Iterable[str]) -> list[str]:
        return absent_hosts(self.expect, present)
