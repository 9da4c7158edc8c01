"""A model's last product together with its loss. No kernel makes a pass over the logits.

The product stores each word's odds against the right word, exp(logit − the label's logit), and bf16 has the range for
them. Dividing a row by its sum makes the softmax, and that is done on the narrow side of the two backward products.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fleet_kernels.gpt2 import LOG2_E, MOST_BITS

ROWS, COLUMNS, DEPTH, WARPS, STAGES = 128, 256, 64, 8, 3  # the fastest of 11 on an H200
BAND = 32  # tiles of rows, which stay in the L2 cache while the words pass


def loss_and_gradients(
    inputs: torch.Tensor, words: torch.Tensor, labels: torch.Tensor, vocabulary: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The mean cross-entropy of `inputs @ words.T` over the first `vocabulary` columns, and the gradients of both."""
    odds, totals = _odds(inputs, words, (inputs * words[labels]).sum(1, dtype=torch.float32), vocabulary)
    odds.scatter_(1, labels[:, None], (1 - totals).to(odds.dtype))
    scales = (1 / (totals * len(inputs))).to(odds.dtype)
    return totals.log().mean(), (odds @ words).mul_(scales), odds.T @ (inputs * scales)


def _odds(
    inputs: torch.Tensor, words: torch.Tensor, picked: torch.Tensor, vocabulary: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """And a column with the sums of their rows."""
    (rows, width), across = inputs.shape, triton.cdiv(len(words), COLUMNS)
    odds, sums = inputs.new_empty(rows, len(words)), picked.new_empty(across, rows)
    tiled = ((inputs, [ROWS, DEPTH]), (words, [COLUMNS, DEPTH]), (odds, [ROWS, COLUMNS]))
    sms = torch.cuda.get_device_properties(inputs.device).multi_processor_count if inputs.is_cuda else 2
    _product[(sms,)](
        *(TensorDescriptor.from_tensor(*each) for each in tiled), picked, sums, rows,
        vocabulary, width, across, sms, ROWS, COLUMNS, DEPTH, BAND, LOG2_E, MOST_BITS,
        num_warps=WARPS, num_stages=STAGES,
    )  # fmt: skip
    return odds, sums.sum(0)[:, None]


@triton.jit(do_not_specialize=["rows"])
def _product(
    inputs, words, odds, picked, sums, rows,
    VOCABULARY: tl.constexpr, WIDTH: tl.constexpr, ACROSS: tl.constexpr, PROGRAMS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, BAND: tl.constexpr,
    LOG2_E: tl.constexpr, MOST_BITS: tl.constexpr,
):  # fmt: skip
    down = tl.cdiv(rows, ROWS)
    ending = tl.program_id(0) - PROGRAMS  # a count of its own lets the next tile's loads begin during this one's end
    for tile in tl.range(tl.program_id(0), down * ACROSS, PROGRAMS, flatten=True):
        row, column = _place(tile, down, ACROSS, BAND)
        logits = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, WIDTH, DEPTH):
            logits = tl.dot(inputs.load([row * ROWS, k]), words.load([column * COLUMNS, k]).T, logits)
        ending += PROGRAMS
        row, column = _place(ending, down, ACROSS, BAND)
        own = row * ROWS + tl.arange(0, ROWS)
        bits = logits * LOG2_E - (tl.load(picked + own, own < rows, 0) * LOG2_E)[:, None]
        powers = tl.exp2(tl.minimum(bits, MOST_BITS + 0.0 * bits))  # what is not finite gets no limit
        powers = tl.where(tl.arange(0, COLUMNS)[None, :] < VOCABULARY - column * COLUMNS, powers, 0)
        odds.store([row * ROWS, column * COLUMNS], powers.to(odds.dtype))
        tl.store(sums + column * rows + own, tl.sum(powers, 1), own < rows)


@triton.jit
def _place(tile, down, ACROSS: tl.constexpr, BAND: tl.constexpr):
    first, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
    height = tl.minimum(down - first, BAND)
    return first + within % height, within // height
