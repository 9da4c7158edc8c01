"""One training step as a jitted function, with its optimizer and schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from tasks.train_jax.description import Training
from tasks.train_jax.model import Gpt, loss_of

AXIS = "data"
LOWEST_RATE = 0.1  # of the highest: where a schedule begins and ends
DECAY_SHARE = 0.2  # of a warm-up-stable-decay schedule's steps after the warm-up
# The check needs a rate at which the loss must fall, whatever the user's rate and wherever the schedule stands.
CHECK_RATE = 1e-4

# With cuBLAS for every product, XLA need not build and time its own versions of each. Nor does it time anything else,
# so that it can compile while another family measures, and equal cards get equal code.
COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "gpu": {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
}


class TrainState(NamedTuple):
    params: Any
    optimizer: Any
    count: jax.Array
    loss_sum: jax.Array  # over the steps on fresh batches


def schedule(t: Training) -> optax.Schedule:
    high, low, warmup = t.learning_rate, LOWEST_RATE * t.learning_rate, t.schedule_warmup_steps
    rest = t.schedule_steps - warmup
    decay = max(1, round(DECAY_SHARE * rest))
    after_warmup = {
        "cosine": optax.cosine_decay_schedule(high, rest, LOWEST_RATE),
        "linear": optax.linear_schedule(high, low, rest),
        "inverse-sqrt": lambda count: high * jnp.sqrt(warmup / jnp.maximum(warmup + count, 1)),
        "wsd": optax.linear_schedule(high, low, decay, transition_begin=rest - decay),
    }[t.schedule]
    return optax.join_schedules([optax.linear_schedule(low, high, warmup), after_warmup], [warmup])


def optimizer(t: Training, rate: float | jax.Array) -> optax.GradientTransformation:
    def decays(params: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    if t.optimizer == "adafactor":
        # Its own decay is not multiplied by the rate, and its own scaling would make the rate mean something else.
        decay = {"weight_decay_rate": rate * t.weight_decay, "weight_decay_mask": decays}
        rule = optax.adafactor(rate, multiply_by_parameter_scale=False, **decay)
    else:
        rule = {"adamw": optax.adamw, "lion": optax.lion}[t.optimizer](rate, weight_decay=t.weight_decay, mask=decays)
    return optax.chain(optax.clip_by_global_norm(t.clip_norm), rule)


def parameter_shapes(t: Training) -> Any:
    return jax.eval_shape(lambda: Gpt(t).init(jax.random.key(0), jnp.zeros((1, t.sequence), jnp.int32)))


def random_parameters(t: Training, place: Callable[[np.ndarray], Any]) -> Any:
    """Made on the host, since compiling a random generator for each array takes longer than compiling the step."""
    generator = np.random.default_rng(0)

    def make(path: tuple, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if leaf.ndim == 1:
            return place(np.full(leaf.shape, path[-1].key == "scale", leaf.dtype))
        uniform = (generator.random(leaf.shape, np.float32) - 0.5) * (0.02 * 12**0.5)  # a deviation of 0.02
        return place(uniform.astype(leaf.dtype, copy=False))

    return jax.tree.map_with_path(make, parameter_shapes(t))


def initial_state(t: Training, params: Any) -> TrainState:
    return TrainState(params, optimizer(t, 0.0).init(params), jnp.zeros((), jnp.int32), jnp.zeros(()))


def random_tokens(t: Training, batch_number: jax.Array | int, device_number: jax.Array | int) -> jax.Array:
    """Each row has one token more than a sequence: the labels are the inputs, shifted by one."""
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), batch_number), device_number)
    return jax.random.randint(key, (t.accumulation, t.micro_batch, t.sequence + 1), 0, t.vocabulary)


def loss_and_gradients(t: Training, params: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
    """The means over the micro-batches."""
    scale = t.micro_batch * t.sequence / 8 if t.dtype == "fp16" else 1  # a mean's gradients would underflow

    @jax.value_and_grad
    def scaled(params: Any, rows: jax.Array) -> jax.Array:
        x, words = Gpt(t).apply(params, rows[:, :-1])
        return scale * loss_of(t, x, words, rows[:, 1:].ravel())

    def add(total: Any, rows: jax.Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, scaled(params, rows)), None

    if t.accumulation == 1:
        total = scaled(params, tokens[0])
    else:
        total, _ = jax.lax.scan(add, (0.0, optax.tree.zeros_like(params, jnp.float32)), tokens)
    loss, gradients = jax.tree.map(lambda leaf: leaf / (scale * t.accumulation), total)
    return loss, optax.tree.cast_like(gradients, params)


def training_step(t: Training, mesh: Mesh) -> Any:
    """A function of the state, a batch's number, and whether the step is the check's. Each device holds the whole
    model and draws its own tokens. It returns the new state, and the loss."""

    # In bf16, weights that have grown under a high rate would round a small update away.
    check_rate = max(CHECK_RATE, t.learning_rate / 3) if t.param_dtype == "bf16" else CHECK_RATE

    def step(state: TrainState, batch_number: jax.Array, is_check: jax.Array) -> tuple[TrainState, jax.Array]:
        tokens = random_tokens(t, batch_number, jax.lax.axis_index(AXIS))
        with jax.default_matmul_precision("highest" if t.dtype == "fp32" else "default"):  # or it would be tf32
            loss, gradients = jax.lax.pmean(loss_and_gradients(t, state.params, tokens), AXIS)
        rate = jnp.where(is_check, check_rate, schedule(t)(state.count))
        updates, moments = optimizer(t, rate).update(gradients, state.optimizer, state.params)
        params, moments = optax.apply_updates(state.params, updates), optax.tree.cast_like(moments, state.optimizer)
        return TrainState(params, moments, state.count + 1, jnp.where(is_check, 0, state.loss_sum + loss)), loss

    on_each_device = jax.shard_map(
        step, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec(), check_vma=False
    )
    options = COMPILER_OPTIONS.get(mesh.devices.flat[0].platform)
    return jax.jit(on_each_device, donate_argnums=0, compiler_options=options)
