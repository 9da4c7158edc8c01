"""Attention through torch's fastest kernel for the device, checked against the plain formula in fp32."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tasks.attention.case import AttentionCase
from tasks.shared import graphs
from tasks.shared.attention import fastest_first
from tasks.spec import Device, Workload, WrongResult

TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Of each row of a result, relative to its own norm and a typical row's. The results are rounded twice to their type.
TOLERANCES = {"fp32": 1e-4, "fp16": 2**-7, "bf16": 2**-4}
_CHECKED_SCORES = 2**24  # at once


class _Deviation(NamedTuple):
    """Of one result from the plain formula. The tensors are scalars on the device."""

    name: str
    sequence: int
    head: int
    worst: torch.Tensor
    token: torch.Tensor
    is_finite: torch.Tensor  # in all heads


def workload(case: AttentionCase, device: Device) -> Workload:
    return _with_deviations(case, device)[0]


def rehearse(cases: list[AttentionCase], device: Device) -> None:
    """Runs nothing. cuDNN takes a second to build each shape's kernel, and loading those of the check takes half."""
    torch.cuda.current_blas_handle()
    for case in cases:
        with graphs.not_running():
            prepared, deviations = _with_deviations(case, device)
            prepared.step()
            deviations()


def _with_deviations(case: AttentionCase, device: Device) -> tuple[Workload, Callable[[], list[_Deviation]]]:
    torch.backends.cuda.matmul.allow_tf32 = False
    is_backward, dtype = case.step == "backward", TORCH_DTYPES[case.dtype or ""]

    def drawn(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(case.batch, heads, tokens, case.head_size, dtype=dtype, device=device.torch_device)

    inputs = [drawn(case.heads, case.queries), drawn(case.kv_heads, case.tokens), drawn(case.kv_heads, case.tokens)]
    options = {"is_causal": case.is_causal, "enable_gqa": case.heads != case.kv_heads}
    for each in inputs:
        each.requires_grad_(is_backward)
    with sdpa_kernel(fastest_first(inputs[0].device), set_priority=True):
        backend = SDPBackend(torch._fused_sdp_choice(*inputs, **options))

    def forward() -> torch.Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(*inputs, **options)

    output, upstream = (forward(), drawn(case.heads, case.queries)) if is_backward else (None, None)
    results: Sequence[torch.Tensor] = ()

    def step() -> None:
        nonlocal results
        results = [forward()] if output is None else torch.autograd.grad(output, inputs, upstream, retain_graph=True)

    def deviations() -> list[_Deviation]:
        return list(_of_one_head(case, inputs, upstream, results))

    prepared = Workload(
        step=step,
        check=lambda: _require_small(deviations(), TOLERANCES[case.dtype or ""]),
        flops=case.flops,
        bytes=inputs[1].nbytes + inputs[2].nbytes if case.step == "decode" else None,
        details=lambda: {"kernel": backend.name.lower().removesuffix("_attention")},
    )
    return prepared, deviations


def _require_small(deviations: list[_Deviation], tolerance: float) -> None:
    for name, sequence, head, worst, token, is_finite in deviations:
        if not worst.item() <= tolerance:
            place = f"token {int(token)} of head {head} in sequence {sequence}"
            raise WrongResult(f"the {name} is wrong by {worst.item():.1%} at {place}")
        if not is_finite:
            raise WrongResult(f"the {name} has values that are not finite")


@torch.no_grad()
def _of_one_head(
    case: AttentionCase, inputs: Sequence[torch.Tensor], upstream: torch.Tensor | None, results: Sequence[torch.Tensor]
) -> Iterator[_Deviation]:
    """Another head at each call."""
    sequence, head = random.randrange(case.batch), random.randrange(case.heads)
    queries, keys, values = (each[sequence, head * each.shape[1] // case.heads].float() for each in inputs)
    expected = _plain(
        queries, keys, values, None if upstream is None else upstream[sequence, head].float(), case.is_causal
    )
    names = ["output"] if upstream is None else [f"gradient of the {name}" for name in ("queries", "keys", "values")]
    for name, result, right in zip(names, results, expected, strict=True):
        norms = right.norm(dim=1)
        errors = (result[sequence, head] - right).norm(dim=1) / (norms + norms.median())
        yield _Deviation(name, sequence, head, errors.max(), errors.argmax(), result.isfinite().all())


def _plain(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, upstream: torch.Tensor | None, is_causal: bool
) -> list[torch.Tensor]:
    """The output, or the three gradients. It takes some queries at a time, to bound its memory."""
    scale, places = 1 / math.sqrt(keys.shape[1]), torch.arange(len(keys), device=keys.device)
    rows, of_keys, of_values = [], torch.zeros_like(keys), torch.zeros_like(values)
    for own in torch.arange(len(queries), device=keys.device).split(max(_CHECKED_SCORES // len(keys), 1)):
        scores = queries[own] @ keys.T * scale
        if is_causal:
            scores.masked_fill_(places > own[:, None], -math.inf)
        shares = scores.softmax(1)
        if upstream is None:
            rows.append(shares @ values)
            continue
        of_shares = upstream[own] @ values.T
        of_scores = shares * (of_shares - (shares * of_shares).sum(1, keepdim=True)) * scale
        rows.append(of_scores @ keys)
        of_keys += of_scores.T @ queries[own]
        of_values += shares.T @ upstream[own]
    return [torch.cat(rows)] if upstream is None else [torch.cat(rows), of_keys, of_values]
