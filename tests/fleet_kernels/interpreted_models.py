"""Checks whole models on the CPU. Triton reads TRITON_INTERPRET as it is imported, so this is a program."""

import torch
import triton.language as tl

from fleet_kernels.decoder import vector_product
from fleet_kernels.gpt2 import gelu_product, head, layer_norm
from tests.fleet_kernels.decoder_check import errors_of_the_decoder
from tests.fleet_kernels.gpt2_check import errors_of_gpt2

gelu_product.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1  # the interpreter runs no assembly
head.ROWS, head.BAND = 8, 2  # so that the last band is a short one
layer_norm._PROGRAMS = 2  # so that each sums several steps
print(max(errors_of_gpt2("cpu", torch.float16, width=64, batch=1, sequence=19).values()))
print(max(errors_of_the_decoder("cpu", torch.float16, layers=1)))
print(max(errors_of_the_decoder("cpu", torch.float16, layers=1, few=True)))

weight, token = torch.randn(5, 2600).half(), torch.randn(1, 2600).half()  # longer than two tiles
expected = token.float() @ weight.float().T
print(((vector_product.multiply(weight, 1.0, token) - expected).norm() / expected.norm()).item())
