"""The `memory` family: the bandwidth of a device's own memory, on buffers far larger than its caches."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from tasks.settings import BaseSettings, Many, Whole, one_of
from tasks.spec import MIB, Burst, Case, Device, Judging, Workload, WrongResult

VERSION = 1
SHARES_PROCESS = True

BUFFERS = {"copy": 2, "triad": 3}  # each is read or written once per step
SCALE = 2.0  # a power of two, so that a triad gives the same bits with and without a fused multiply-add
LARGE_MIB = 64  # a smaller buffer shows the caches and the launch, not the memory's bandwidth
ROW_VALUES = 4096
CHECK_PARTS = 64  # compared one at a time, so that the check needs little memory


class Settings(BaseSettings):
    operations: Many[Annotated[str, one_of("operation", BUFFERS)]] = tuple(BUFFERS)
    buffer_mib: Annotated[Whole, Field(ge=1, le=2**16)] | None = None  # by default it suits the device
    framework: Annotated[str, one_of("framework", ("torch", "jax"))] | None = None  # by default JAX only on a TPU


@dataclass(frozen=True, kw_only=True)
class MemoryCase(Case):
    operation: str
    buffer_bytes: int

    @property
    def moved_bytes(self) -> int:
        return BUFFERS[self.operation] * self.buffer_bytes


def cases(settings: Settings, device: Device) -> Iterator[MemoryCase]:
    mib = settings.buffer_mib or _default_mib(device)
    uses_jax = device.kind == "tpu" or settings.framework == "jax"
    for operation in dict.fromkeys(settings.operations):
        yield MemoryCase(
            name=f"{operation}-{mib}MiB" + ("-jax" if uses_jax else ""),
            operation=operation,
            buffer_bytes=mib * MIB,
            unit="GB/s",
            timing=Burst(rest_s=0.05),  # a copy stays far below the power limit
            framework="jax" if uses_jax else "torch",
            implementation="jax" if uses_jax else "torch",
            peak_gb_per_s=device.memory_gb_per_s,
            memory_bytes=(BUFFERS[operation] + 1) * mib * MIB,
            judging=Judging(spread=0.004, expectation="bandwidth" if mib >= LARGE_MIB else None),
        )


def _default_mib(device: Device) -> int:
    """A power of two, so that devices of one model agree although their usable memory differs a little."""
    wanted_mib = max(256, 32 * (device.cores or 1)) if device.kind == "cpu" else 4096
    room_mib = device.memory_bytes / MIB / 10 or 1024  # NVML gives no size for memory that is shared with the host
    return 2 ** int(math.log2(min(wanted_mib, 4096, room_mib)))


def prepare(case: MemoryCase, device: Device) -> Workload:
    return _through_jax(case) if case.framework == "jax" else _through_torch(case, device)


def _through_torch(case: MemoryCase, device: Device) -> Workload:
    import torch

    def random_buffer() -> torch.Tensor:
        """Every sum of two sets of random numbers, since a CPU draws them on one core and would take seconds."""
        shapes = ((case.buffer_bytes // 4 // ROW_VALUES, 1), (1, ROW_VALUES))
        return torch.add(*(torch.rand(shape, device=device.torch_device) for shape in shapes)).flatten()

    sources = [random_buffer() for _ in range(BUFFERS[case.operation] - 1)]
    target = torch.full_like(sources[0], math.nan)

    def step() -> None:
        if case.operation == "copy":
            target.copy_(sources[0])
        else:
            torch.add(*sources, alpha=SCALE, out=target)

    return Workload(step=step, check=lambda: _check(target, sources, torch.count_nonzero), bytes=case.moved_bytes)


def _through_jax(case: MemoryCase) -> Workload:
    import jax

    keys = jax.random.split(jax.random.key(0), BUFFERS[case.operation] - 1)
    sources = [jax.random.uniform(key, (case.buffer_bytes // 4,)) for key in keys]
    target = jax.numpy.full_like(sources[0], math.nan)
    # The target is donated, so that queued steps write to one buffer and do not each take a new one.
    write = jax.jit(lambda _, *sources: jax.numpy.copy(_expected(*sources)), donate_argnums=0, keep_unused=True)

    def step() -> object:
        nonlocal target
        target = write(target, *sources)
        return target

    return Workload(step=step, check=lambda: _check(target, sources, jax.numpy.count_nonzero), bytes=case.moved_bytes)


def _expected(first: Any, second: Any = None) -> Any:
    return first if second is None else first + SCALE * second


def _check(target: Any, sources: list[Any], count_true: Callable[[Any], Any]) -> None:
    size = len(target) // CHECK_PARTS
    parts = [slice(start, start + size) for start in range(0, len(target), size)]
    counts = [int(count_true(target[part] != _expected(*(source[part] for source in sources)))) for part in parts]
    if any(counts):
        first = next(part for part, count in zip(parts, counts, strict=True) if count)
        raise WrongResult(
            f"{sum(counts):,} of {len(target):,} values are wrong, from byte {4 * first.start:,} or later"
        )
