"""One model, phase, batch and type to measure."""

from dataclasses import dataclass

from tasks.spec import Case


@dataclass(frozen=True, kw_only=True)
class InferenceCase(Case):
    model: str
    is_decode: bool
    batch: int
    tokens: int  # of each prompt

    @property
    def step_tokens(self) -> int:
        return self.batch * (1 if self.is_decode else self.tokens)
