"""Puts the GPT on its devices, steps it, and watches the loss."""

import functools
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tasks.shared import training
from tasks.spec import Device, Unavailable, Workload
from tasks.train_jax.compiling import compile_once
from tasks.train_jax.description import Training
from tasks.train_jax.step import (
    AXIS,
    COMPILER_OPTIONS,
    initial_state,
    parameter_shapes,
    random_parameters,
    training_step,
)

_drawn: dict[Training, Any] = {}  # parameters on the host, each set until its case takes it


def compile_ahead(t: Training, device: Device) -> None:
    """Runs nothing on the device."""
    mesh = _mesh(1, device)
    _drawn[t] = random_parameters(t, lambda array: array)
    _initializer(t, mesh)
    _step(t, mesh)


def _mesh(device_count: int, device: Device) -> Mesh:
    devices = jax.local_devices()[device.process_index :][:device_count]
    if len(devices) < device_count:
        raise Unavailable(f"JAX sees {len(devices)} of the node's {device_count} devices")
    return Mesh(np.array(devices), (AXIS,))


@functools.lru_cache(1)
def _initializer(t: Training, mesh: Mesh) -> Any:
    everywhere = NamedSharding(mesh, PartitionSpec())
    initialize = jax.jit(
        functools.partial(initial_state, t), in_shardings=everywhere, out_shardings=everywhere, donate_argnums=0
    )
    return compile_once(
        initialize.lower(parameter_shapes(t)), mesh, COMPILER_OPTIONS.get(mesh.devices.flat[0].platform)
    )


@functools.lru_cache(1)
def _step(t: Training, mesh: Mesh) -> Any:
    try:
        return compile_once(training_step(t, mesh).lower(_initializer(t, mesh).out_info, np.int32(0), np.False_), mesh)
    except RuntimeError as error:
        if t.attention == "cudnn" and "cudnn" in str(error).lower():
            cure = "repair cuDNN, or set train-jax.attention=xla"
            raise Unavailable(f"cuDNN's attention does not compile here: {cure} ({str(error)[:300]})") from error
        raise


def workload(t: Training, device_count: int, device: Device) -> Workload:
    mesh = _mesh(device_count, device)
    place = functools.partial(jax.device_put, device=NamedSharding(mesh, PartitionSpec()))
    state = _initializer(t, mesh)(place(_drawn.pop(t)) if t in _drawn else random_parameters(t, place))
    batch_numbers = itertools.count()
    steps, mean_loss = 0, math.nan
    compiled = functools.cache(lambda: _step(t, mesh))

    def train(batch_number: int, is_check: bool) -> jax.Array:
        nonlocal state
        state, loss = compiled()(state, np.int32(batch_number), np.bool_(is_check))
        return loss

    def step() -> jax.Array:
        nonlocal steps
        steps += 1
        return train(next(batch_numbers), False)

    def check() -> None:
        nonlocal steps, mean_loss
        mean_loss = float(state.loss_sum) / steps
        training.check_fresh_loss(mean_loss, steps * t.tokens_per_device, t.vocabulary)
        repeated = next(batch_numbers)
        training.check_learning(lambda: float(train(repeated, True)))
        steps = 0

    def details() -> dict[str, object]:
        return {
            "loss": mean_loss,
            "parameters": t.parameters,
            "devices": device_count,
            "tokens_per_step": device_count * t.tokens_per_device,
            "peak_memory_bytes": needed_bytes(compiled()),
        }

    return Workload(
        step=step,
        check=check,
        flops=t.flops_per_device,
        items=t.tokens_per_device,
        counts={
            "examples": t.accumulation * t.micro_batch,
            "node_tokens": device_count * t.tokens_per_device,
            "tflop_6nd": 6 * t.parameters * t.tokens_per_device / 1e12,
        },
        details=details,
    )


def needed_bytes(compiled: Any) -> int:
    """On one device, by the compiler's count."""
    sizes = compiled.memory_analysis()
    new_bytes = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + new_bytes + sizes.temp_size_in_bytes
