"""The products and patterns through JAX, for TPUs. They test what products.py and patterns.py do."""

import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np

from tasks.integrity import workloads
from tasks.integrity.case import CPU_PATTERN_BYTES, PatternCase, ProductCase
from tasks.integrity.freivalds import verify_on_host
from tasks.shared.jax_products import DTYPES, check_product, random_normal
from tasks.spec import MIB, Device, Workload

WORD_BYTES = 4  # a TPU has no wider integers


# What a step overwrites is donated, so that queued steps do not each take new memory.
@functools.partial(jax.jit, donate_argnums=0, keep_unused=True)
def multiply(output: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.matmul(left, right.T, precision=precision, preferred_element_type=output.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _note_differences(ever_differed: jax.Array, output: jax.Array, reference: jax.Array) -> jax.Array:
    bits = jnp.int16 if output.itemsize == 2 else jnp.int32
    return ever_differed | (output.view(bits) != reference.view(bits))


class CheckedLoad:
    """Two left operands take turns, so that an output which was not written anew is a wrong one."""

    def __init__(self, case: ProductCase) -> None:
        assert case.dtype and case.shape
        m, n, k = case.shape
        self._is_exact, self._dtype = case.inputs == "exact", case.dtype
        stored = output_type = DTYPES[case.dtype]
        if self._is_exact:  # it keeps its accumulator's width: rounding would hide an error in the low bits
            output_type = jnp.int32 if case.dtype == "int8" else jnp.float32
            self._integers = [np.random.default_rng().integers(-8, 9, (rows, k), np.int8) for rows in (m, m, n)]
            *self._lefts, self._right = (jnp.asarray(integers).astype(stored) for integers in self._integers)
        else:
            shapes = ((m, k), (m, k), (n, k))
            *self._lefts, self._right = (random_normal(random.getrandbits(31), shape, case.dtype) for shape in shapes)
        self._references = [multiply(jnp.zeros((m, n), output_type), left, self._right) for left in self._lefts]
        self._is_verified = False
        self._turns = itertools.cycle(zip(self._lefts, self._references, strict=True))
        self._output, self._ever_differed = jnp.zeros((m, n), output_type), jnp.zeros((m, n), bool)
        self.products = 0

    def step(self) -> jax.Array:
        left, reference = next(self._turns)
        self._output = multiply(self._output, left, self._right)
        self._ever_differed = _note_differences(self._ever_differed, self._output, reference)
        self.products += 1
        return self._ever_differed

    def check(self) -> None:
        if not self._is_verified:
            self._verify_references()
            self._is_verified = True
        if self._ever_differed.any():
            places = np.argwhere(np.array(self._ever_differed))
            self._ever_differed = jnp.zeros_like(self._ever_differed)
            raise workloads.changed_elements(places, self._output.size, self.products)

    def _verify_references(self) -> None:
        if self._is_exact:
            *lefts, right = self._integers
            verify_on_host(lefts, right, [np.asarray(reference) for reference in self._references])
        else:
            for left, reference in zip(self._lefts, self._references, strict=True):
                check_product(left, self._right, reference, self._dtype)


def products(case: ProductCase) -> Workload:
    return workloads.of_products(case, lambda: CheckedLoad(case))


def _pattern(words: int, start: np.uint32, mask: np.uint32, is_random: bool) -> jax.Array:
    values = jnp.arange(words, dtype=jnp.uint32) + start
    if is_random:  # MurmurHash3's last step, after which every bit depends on every other
        values = (values ^ (values >> 16)) * jnp.uint32(0x85EBCA6B)
        values = (values ^ (values >> 13)) * jnp.uint32(0xC2B2AE35)
        values ^= values >> 16
    return values ^ mask


@functools.partial(jax.jit, donate_argnums=0, keep_unused=True, static_argnums=3)
def write(block: jax.Array, start: np.uint32, mask: np.uint32, is_random: bool) -> jax.Array:
    return _pattern(len(block), start, mask, is_random)


@functools.partial(jax.jit, static_argnums=4)
def _read(worst: jax.Array, block: jax.Array, start: np.uint32, mask: np.uint32, is_random: bool) -> jax.Array:
    """`worst` has the most wrong words that a pass found in the block, and the place of the first."""
    differs = block != _pattern(len(block), start, mask, is_random)
    found = jnp.stack([differs.sum(), jnp.where(differs, jnp.arange(len(block)), len(block)).min()])
    return jnp.where(found[0] > worst[0], found, worst)


def patterns(case: PatternCase, device: Device) -> Workload:
    on_cpu, is_random = device.kind == "cpu", case.pattern == "random"
    words = (16 if on_cpu else 256) * MIB // WORD_BYTES  # of a block
    total_bytes = CPU_PATTERN_BYTES if on_cpu else case.memory_share * _free_bytes()
    blocks = [jnp.zeros(words, jnp.uint32) for _ in range(max(1, int(total_bytes / WORD_BYTES / words)))]
    # A word's number has more than 32 bits beyond 16 GiB, and those are added to the low ones.
    numbers = [random.getrandbits(32) if is_random else place * words for place in range(len(blocks))]
    starts = [np.uint32(sum(divmod(number, 2**32))) for number in numbers]
    worst, mask = [jnp.zeros(2, jnp.int32) for _ in blocks], np.uint32(0)

    def step() -> list[jax.Array]:
        nonlocal mask
        mask = ~mask  # every bit takes both values in turn
        blocks[:] = [write(block, start, mask, is_random) for block, start in zip(blocks, starts, strict=True)]
        worst[:] = [_read(*each, mask, is_random) for each in zip(worst, blocks, starts, strict=True)]
        return list(worst)

    return workloads.of_patterns(step, lambda: np.array(worst).tolist(), len(blocks), words, WORD_BYTES)


def _free_bytes() -> int:
    memory = jnp.zeros(()).device.memory_stats()
    return memory["bytes_limit"] - memory["bytes_in_use"]
