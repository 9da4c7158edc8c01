"""The `tuned` mode: the same training in bf16 with fp32 master weights, compiled and replayed as one CUDA graph."""

import math
from collections.abc import Callable, Sequence

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tasks.shared import graphs, inductor
from tasks.train_torch.eager import LEARNING_RATE, MAX_GRADIENT_NORM

ALIGNMENT = 128  # in elements; cuBLAS has only slow kernels for GPT-2's odd vocabulary
BETAS, EPSILON, WEIGHT_DECAY = (0.9, 0.999), 1e-8, 0.01  # torch's defaults, which the other modes use
_ATTENTION = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TunedStep:
    def __init__(self, model: PreTrainedModel, batch: int, sequence: int, is_fused: bool = False) -> None:
        """`is_fused` takes our own kernels for the layers, in place of torch.compile's."""
        inductor.forget_compiled((batch, sequence))
        self._model, self._vocabulary = model, model.config.get_text_config().vocab_size
        model.resize_token_embeddings(self._vocabulary, pad_to_multiple_of=ALIGNMENT, mean_resizing=False)
        _attend_without_a_mask(model, sequence)
        self._optimizer = FlatAdamW(list(model.parameters()))
        # The layers share their compiled code, so this takes a fraction of the time that the whole model would.
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and not is_fused:
                layer.compile(dynamic=False, options=inductor.OPTIONS)
        self._tokens = torch.zeros((batch, sequence + 1), dtype=torch.long, device=model.device)
        self._run: Callable[[], torch.Tensor] = self._compile
        self._gradients = self._fused_gradients if is_fused else self._compiled_gradients
        self.uses_graph = False

    def __call__(self, batch: torch.Tensor) -> torch.Tensor:
        self._tokens.copy_(batch, non_blocking=True)
        return self._run()

    def _train(self) -> torch.Tensor:
        with sdpa_kernel(_ATTENTION, set_priority=True):
            loss, gradients = self._gradients()
        self._optimizer.step(gradients)
        return loss

    def _compiled_gradients(self) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        logits = self._model(input_ids=self._tokens[:, :-1]).logits
        loss, gradient = loss_and_gradient(
            logits.detach().flatten(0, 1), self._tokens[:, 1:].flatten(), self._vocabulary
        )
        parameters = self._optimizer.parameters
        return loss, torch.autograd.grad(logits, parameters, gradient.view_as(logits), materialize_grads=True)

    def _fused_gradients(self) -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        from tasks.train_torch.fused_gpt2 import loss_and_gradients

        loss, gradients = loss_and_gradients(self._model, self._tokens, self._vocabulary)
        return loss, [gradients[parameter] for parameter in self._optimizer.parameters]

    def _compile(self) -> torch.Tensor:
        with inductor.compiler_failure_as_unavailable():
            loss = self._train()
        self._run = self._record if self._tokens.is_cuda else self._train
        return loss

    def _record(self) -> torch.Tensor:
        with graphs.noting_waits() as waits:
            loss = self._train()
        self._run, self.uses_graph = self._train if waits else graphs.Recorded(self._train), not waits
        return loss


def build_fused_attention(config: PreTrainedConfig, batch: int, sequence: int) -> None:
    """cuDNN takes most of a second over each shape's kernels."""
    from tasks.train_torch.fused_gpt2 import attend

    with graphs.not_running(), sdpa_kernel(_ATTENTION, set_priority=True):
        together = torch.empty(batch, sequence, 3 * config.n_embd, dtype=torch.bfloat16, device="cuda")
        qkv, mixed = attend(together.unflatten(2, (3, config.n_head, -1)))
        torch.autograd.grad(mixed, qkv, torch.empty_like(mixed))


def loss_and_gradient(logits: torch.Tensor, labels: torch.Tensor, vocabulary: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Cross-entropy over the first `vocabulary` columns. On a GPU, no fp32 copy of the logits reaches memory."""
    if logits.is_cuda:
        from fleet_kernels import cross_entropy

        return cross_entropy.loss_and_gradient(logits, labels, vocabulary)
    loss = torch.nn.functional.cross_entropy(logits.requires_grad_()[:, :vocabulary].float(), labels)
    return loss.detach(), torch.autograd.grad(loss, logits)[0]


class FlatAdamW:
    """Clipping and AdamW in one pass over one buffer. The parameters become bf16 views of its output."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        self.parameters = parameters
        lengths = [math.ceil(each.numel() / ALIGNMENT) * ALIGNMENT for each in parameters]

        def views(flat: torch.Tensor) -> list[torch.Tensor]:
            return [part[: p.numel()].view_as(p) for part, p in zip(flat.split(lengths), parameters, strict=True)]

        self.master = torch.zeros(sum(lengths), device=parameters[0].device)
        torch._foreach_copy_(views(self.master), [each.detach() for each in parameters])
        weights = self.master.bfloat16()
        for parameter, view in zip(parameters, views(weights), strict=True):
            parameter.data = view
        self._gradient = torch.zeros_like(weights)
        self._gradients = views(self._gradient)
        self._state = (weights, self.master, torch.zeros_like(self.master), torch.zeros_like(self.master))
        self._count = self.master.new_zeros(())
        self._update = inductor.compiled(_adamw)

    def step(self, gradients: Sequence[torch.Tensor]) -> None:
        torch._foreach_copy_(self._gradients, gradients)
        norm = torch.linalg.vector_norm(self._gradient, dtype=torch.float32)
        self._count += 1
        clip = (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)
        self._update(*self._state, self._gradient, clip, 1 - BETAS[0] ** self._count, 1 - BETAS[1] ** self._count)


def _adamw(*tensors: torch.Tensor) -> None:
    weights, master, mean, square, gradient, clip, mean_bias, square_bias = tensors
    gradient = gradient.float() * clip
    mean.mul_(BETAS[0]).add_((1 - BETAS[0]) * gradient)
    square.mul_(BETAS[1]).add_((1 - BETAS[1]) * gradient.square())
    master.sub_(LEARNING_RATE * (WEIGHT_DECAY * master + mean / mean_bias / ((square / square_bias).sqrt() + EPSILON)))
    weights.copy_(master)


def _attend_without_a_mask(model: PreTrainedModel, sequence: int) -> None:
    """transformers waits for the device to see whether it needs a mask, and in a CUDA graph always makes one, which
    rules out the fastest kernels. It makes none for an attention function that it does not know."""
    text = model.config.get_text_config()
    window = min(getattr(text, key, None) or sequence for key in ("sliding_window", "attention_chunk_size"))
    if model.is_backend_compatible() and text._attn_implementation == "sdpa" and window >= sequence:
        AttentionInterface.register("causal", sdpa_attention_forward)
        text._attn_implementation = "causal"
