"""Our Llama and our GPT-2 against transformers' own."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import PROJECT


def test_logits_and_gradients_agree_in_the_interpreter():
    command, env = [sys.executable, "-m", "tests.fleet_kernels.interpreted_models"], {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, cwd=PROJECT, env=os.environ | env, capture_output=True, text=True)
    assert [float(error) < 0.005 for error in done.stdout.split()] == [True] * 4, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "is_fp8", "most"),
    [(torch.float16, False, 0.003), (torch.bfloat16, False, 0.02), (torch.bfloat16, True, 0.15)],
)
@pytest.mark.parametrize("few", [False, True])
def test_the_decoders_logits_agree_on_the_gpu(dtype, is_fp8, most, few):
    from tests.fleet_kernels.decoder_check import errors_of_the_decoder

    assert max(errors_of_the_decoder("cuda", dtype, is_fp8, few=few)) < most


@pytest.mark.gpu
def test_a_huge_logit_leaves_gpt2s_loss_finite_and_a_nan_or_an_infinity_does_not():
    from fleet_kernels.gpt2.head import loss_and_gradients

    inputs, words = 10 * torch.randn(2, 128, 64, device="cuda", dtype=torch.bfloat16)
    labels = torch.arange(128, device="cuda") // 2
    assert 60 < loss_and_gradients(inputs, words, labels, 128)[0] < 72
    for words[127, 0] in (torch.nan, torch.inf):
        assert not loss_and_gradients(inputs, words, labels, 128)[0].isfinite()


@pytest.mark.gpu
def test_every_gradient_of_gpt2_agrees_on_the_gpu():
    from tests.fleet_kernels.gpt2_check import errors_of_gpt2

    assert max(errors_of_gpt2("cuda", torch.bfloat16).values()) < 0.02
