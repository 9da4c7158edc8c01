"""Triton and Pallas kernels for training GPT-2 on Hopper. One that passes a bias also sums its gradient."""

LOG2_E = 1.4426950408889634  # the kernels work in base 2, whose power is one instruction
MOST_BITS = 96.0  # by which a word's odds count as better than the label's, so that their sum stays finite
