"""Compares our decoder with transformers' on small models of awkward sizes, on a GPU or in Triton's interpreter."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tasks.inference.engine import Engine
from tasks.inference.products import OfFewTokens


def errors_of_the_decoder(torch_device, dtype, is_fp8=False, layers=2, few=False):
    """Relative, of the logits: after a prompt, and after one and two more tokens, for each model and batch."""
    torch.manual_seed(0)
    for heads, kv_heads, batch, tokens in ((6, 2, 1, 66), (2, 2, 3, 5)):
        sizes = {"hidden_size": 48, "intermediate_size": 80, "vocab_size": 37, "head_dim": 32}
        config = LlamaConfig(
            **sizes,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            initializer_range=0.1,
        )
        model = LlamaForCausalLM(config).to(torch_device, dtype).requires_grad_(False)
        for gain in (each for each in model.parameters() if each.ndim == 1):
            gain.uniform_(0.5, 1.5)
        text = torch.randint(37, (batch, tokens + 2), device=torch_device)
        engine = Engine(model, is_fp8, batch, tokens + 2, dict.fromkeys([batch, 15], OfFewTokens()) if few else {})
        logits = [engine.prefill(text[:, :tokens])]
        logits += [engine.decode(text[:, [position]], position) for position in (tokens, tokens + 1)]
        for ours, expected in zip(logits, model(text).logits[:, -3:].float().unbind(1), strict=True):
            yield ((ours - expected).norm() / expected.norm()).item()
