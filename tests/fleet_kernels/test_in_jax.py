"""Our Pallas kernels against what XLA derives from plain formulas."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fleet_kernels.gpt2 import in_jax
from tests.support import PROJECT


def drawn(*shapes, scale):
    return [
        jnp.asarray(np.random.default_rng(n).normal(0, scale, shape), jnp.bfloat16) for n, shape in enumerate(shapes)
    ]


def worst_error(ours, plain, *inputs):
    """Of the value and each gradient, as a share of its norm."""
    places, exact = tuple(range(len(inputs))), [each.astype(jnp.float32) for each in inputs]
    got, due = jax.jit(jax.value_and_grad(ours, places))(*inputs), jax.jit(jax.value_and_grad(plain, places))(*exact)
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(due), strict=True)
    return max(np.linalg.norm(np.float32(a) - b) / np.linalg.norm(b) for a, b in pairs)


def test_the_loss_leaves_out_the_columns_of_padding(interpret=True):
    labels = jnp.arange(384) * 7 % 250

    def plain(x, words):
        return -jax.nn.log_softmax(jnp.matmul(x, words[:250].T, precision="highest"))[jnp.arange(384), labels].mean()

    inputs = drawn((384, 128), (256, 128), scale=0.6)
    assert worst_error(lambda *both: in_jax.head_loss(*both, labels, 250, interpret), plain, *inputs) < 0.005


def test_a_huge_logit_leaves_the_loss_finite_and_a_nan_does_not(interpret=True):
    (x, words), labels = drawn((128, 64), (128, 64), scale=10), jnp.arange(128)
    assert 60 < in_jax.head_loss(x, words, labels, 128, interpret) < 72
    for spoilt in (jnp.nan, jnp.inf):
        assert not jnp.isfinite(in_jax.head_loss(x, words.at[127, 0].set(spoilt), labels // 2, 128, interpret))


def test_the_mlp_and_its_four_gradients(interpret=True):
    def ours(*inputs):
        return (in_jax.gelu_mlp(*inputs, interpret).astype(jnp.float32) ** 2).sum()

    def plain(x, up, bias, down):
        return ((jax.nn.gelu(x @ up + bias) @ down) ** 2).sum()

    assert worst_error(ours, plain, *drawn((256, 128), (128, 256), (256,), (256, 128), scale=0.3)) < 0.01


@pytest.mark.gpu
def test_all_agree_on_the_gpu():
    program = (
        "import tests.fleet_kernels.test_in_jax as t\n"
        "t.test_the_loss_leaves_out_the_columns_of_padding(False); t.test_the_mlp_and_its_four_gradients(False)\n"
        "t.test_a_huge_logit_leaves_the_loss_finite_and_a_nan_does_not(False)"
    )
    env = os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run([sys.executable, "-c", program], cwd=PROJECT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
