"""What the two training families share: the FLOP count, the timing settings, and the check of the loss."""

import itertools
import math
from collections.abc import Callable
from typing import Annotated

from pydantic import Field

from tasks.settings import BaseSettings, Count, Seconds, Whole
from tasks.spec import GIB, Device, Sustained, WrongResult

BATCH_TOKENS = 32 * 1024  # a larger batch no longer raises the rate
FRAMEWORK_BYTES = GIB  # the context, compiled code and libraries' workspaces
STEP_SPREAD = 0.006  # from run to run, of a step that never waits for the host
MIN_TOKENS = 16  # of a batch: the loss of fewer says too little
FALLS_IN_A_ROW = 3
MAX_REPEATS = 60  # outlasts the steps that a loss scaler skips, and an optimizer's momentum from other batches
MIN_FALL = 0.0002  # in nats; far more than sums in another order differ by
UNTIMED_STEPS = 25  # of the checks, and of a rank alone
SLOWEST_CPU_TFLOPS = 0.005  # two cores that other work shares
SLOWEST_SHARE = 0.05  # of an accelerator's peak
SLOWEST_HOST_S = 0.1  # to issue a step


class TimingSettings(BaseSettings):
    # After three quarters as long to settle; after a quarter for a load that does not reach the power limit.
    measure_s: Annotated[Seconds, Field(gt=0)] = 1
    steps: Count | None = None  # timed steps, in place of `measure_s`
    warmup_steps: Annotated[Whole, Field(ge=0, le=1_000_000)] = 5  # before `steps`

    def timing(self, slowest_step_s: float = 0, is_light: bool = False) -> Sustained:
        """With counted steps, the durations are the longest that these may take without having hung."""
        if self.steps:
            settle_s, measure_s = self.warmup_steps * slowest_step_s, self.steps * slowest_step_s
        else:
            settle_s, measure_s = (0.25 if is_light else 0.75) * self.measure_s, self.measure_s
        return Sustained(settle_s, measure_s, self.warmup_steps, self.steps)

    def timing_words(self) -> list[str]:
        """For a case's name: a few counted steps may end before the clocks have settled."""
        return [f"{self.warmup_steps}+{self.steps}steps"] if self.steps else []


def flops_per_token(matrix_weights: float, attention_width: int, sequence: int) -> float:
    """Forward and backward. `attention_width` is heads × head size, summed over the layers.

    As in published MFU figures, attention is counted in full although the causal mask lets a kernel skip half.
    """
    return 6 * matrix_weights + 12 * attention_width * sequence


def slowest_step_s(flops: float, dtype: str, device: Device) -> float:
    """Too slow a step is for the audit to judge, and must not end as a hang."""
    peak_tflops = device.peak_tflops.get(dtype, 10)  # an unknown card is taken for an old one
    tflops = SLOWEST_CPU_TFLOPS if device.kind == "cpu" else SLOWEST_SHARE * peak_tflops
    return SLOWEST_HOST_S + flops / tflops / 1e12


def usable_bytes(device: Device) -> float:
    """A little under what the plan lets a case take."""
    return device.memory_bytes * (0.55 if device.kind == "cpu" else 0.85) or math.inf


def filling_batch(needed_bytes: Callable[[int], int], sequence: int, device: Device) -> int:
    """The largest power of two that fits the device, or 1."""
    batches = itertools.takewhile(lambda batch: batch * sequence <= BATCH_TOKENS, (2**n for n in itertools.count()))
    return max((batch for batch in batches if needed_bytes(batch) <= usable_bytes(device)), default=1)


def check_fresh_loss(mean_loss: float, tokens: int, vocabulary: int) -> None:
    """Checks the mean loss over random tokens that the model had not seen."""
    if not math.isfinite(mean_loss):
        raise WrongResult(f"the loss is {mean_loss}")
    # Whatever the model, the odds of beating a blind guess by d nats on each of n tokens are at most exp(−nd).
    if mean_loss < 0.98 * math.log(vocabulary) - 25 / tokens:
        raise WrongResult(
            f"the loss on random tokens is {mean_loss:.3f}, which no model of {vocabulary} tokens reaches"
        )


def check_learning(train_on_same_batch: Callable[[], float]) -> None:
    """Repeats a step until its loss has fallen steadily to below where it began."""
    losses: list[float] = []
    for _ in range(MAX_REPEATS):
        losses.append(train_on_same_batch())
        if not math.isfinite(losses[-1]):
            raise WrongResult(f"the loss is {losses[-1]} after {len(losses)} steps on one batch")
        recent = losses[-FALLS_IN_A_ROW - 1 :]
        if sum(a > b for a, b in itertools.pairwise(recent)) == FALLS_IN_A_ROW and losses[-1] < losses[0] - MIN_FALL:
            return
    course = f"{losses[0]:.4f} at first, {losses[-1]:.4f} after {MAX_REPEATS} steps"
    raise WrongResult(f"the loss does not fall on a repeated batch: {course}")
