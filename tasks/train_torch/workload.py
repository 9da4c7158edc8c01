"""Feeds random tokens to a mode's training step, and watches the loss."""

import functools
import math
import resource
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch.utils.data import DataLoader, IterableDataset

from tasks.shared import inductor, training
from tasks.shared.model_settings import ModelSizes
from tasks.shared.models import blaming_a_named_model, build, load_config, read_sizes
from tasks.shared.triton_compiling import away_while_compiling
from tasks.spec import GIB, Away, Device, Unavailable, Unsupported, Workload
from tasks.train_torch.case import FILL_SEQUENCE, TrainingCase
from tasks.train_torch.eager import Step, eager_step
from tasks.train_torch.sizes import GPT2, needed_bytes, step_flops
from tasks.train_torch.tuned import TunedStep, build_fused_attention


class RandomBatches(IterableDataset):
    """Each row has one token more than a sequence: the labels are the inputs, shifted by one."""

    def __init__(self, vocabulary: int, batch: int, sequence: int, seed: int = 0) -> None:
        self._vocabulary, self._size, self._seed = vocabulary, (batch, sequence + 1), seed

    def __iter__(self) -> Iterator[torch.Tensor]:
        generator = torch.Generator().manual_seed(self._seed)
        while True:
            yield torch.randint(self._vocabulary, self._size, generator=generator)


def workload(case: TrainingCase, device: Device) -> Workload:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = case.mode != "fp32"
    torch.backends.cudnn.benchmark = case.mode != "fp32"
    with _blaming_a_named_model(case):
        config = load_config(case.model, case.dropout)
        sizes = read_sizes(config) if case.model else GPT2
        batch, sequence = batch_shape(case, sizes, device)
        model = build(config, case.model if case.pretrained else None, device.torch_device)
        mode_step: Step = (
            TunedStep(model, batch, sequence, _is_fused(case, device))
            if case.mode == "tuned"
            else eager_step(model, device.torch_device, case.dtype)
        )
    dataset = RandomBatches(sizes.vocabulary, batch, sequence)
    batches = iter(DataLoader(dataset, batch_size=None, pin_memory=device.kind != "cpu"))
    tokens = batch * sequence
    loss_sum, steps, mean_loss = torch.zeros((), dtype=torch.float64, device=device.torch_device), 0, math.nan

    def train(rows: torch.Tensor) -> torch.Tensor:
        with _blaming_a_named_model(case):
            return mode_step(rows)

    def step() -> None:
        nonlocal steps
        loss_sum.add_(train(next(batches)))
        steps += 1

    def check() -> None:
        nonlocal steps, mean_loss
        mean_loss = loss_sum.item() / steps
        if case.model and case.mode == "amp" and not math.isfinite(mean_loss):
            raise Unavailable(f"the loss is {mean_loss}, as when a model overflows fp16: leave the amp mode out")
        training.check_fresh_loss(mean_loss, steps * tokens, sizes.vocabulary)
        repeated = next(batches)
        training.check_learning(lambda: train(repeated).item())
        loss_sum.zero_()
        steps = 0

    def details() -> dict[str, object]:
        values = {"loss": mean_loss, "parameters": sizes.parameters, "batch": batch, "sequence": sequence}
        if device.kind == "cpu":  # the harness knows only a GPU's
            values["peak_memory_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        return values | {"cuda_graph": isinstance(mode_step, TunedStep) and mode_step.uses_graph}

    return Workload(
        step=step,
        check=check,
        flops=step_flops(sizes, batch, sequence),
        items=tokens,
        counts={"examples": batch},
        details=details,
    )


def rehearse(cases: list[TrainingCase], device: Device, away: Away) -> None:
    by_shape = {case.batch_shape: case for case in cases}
    with away():
        for case in (each for each in by_shape.values() if _is_fused(each, device)):
            build_fused_attention(load_config(None, 0), *batch_shape(case, GPT2, device))
    with away_while_compiling(away):
        inductor.rehearse(by_shape, lambda shape: workload(by_shape[shape], device).step(), away)


def batch_shape(case: TrainingCase, sizes: ModelSizes, device: Device) -> tuple[int, int]:
    sequence = case.batch_shape[1] if case.batch_shape else min(FILL_SEQUENCE, sizes.positions)
    needs = functools.partial(needed_bytes, sizes, case.mode, sequence=sequence)
    batch = case.batch_shape[0] if case.batch_shape else training.filling_batch(needs, sequence, device)
    if sequence > sizes.positions:
        raise Unsupported(f"{case.model} takes sequences of up to {sizes.positions} tokens")
    if case.model and needs(batch) > (usable := training.usable_bytes(device)):
        raise Unsupported(f"needs {needs(batch) / GIB:.1f} GiB, and {usable / GIB:.1f} GiB are usable")
    return batch, sequence


def _is_fused(case: TrainingCase, device: Device) -> bool:
    return not (case.model or case.dropout) and device.capability == (9, 0)


def _blaming_a_named_model(case: TrainingCase) -> AbstractContextManager[None]:
    return blaming_a_named_model(case.model, f"train {case.model} in {case.mode}")
