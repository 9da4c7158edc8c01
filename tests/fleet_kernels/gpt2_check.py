"""Compares our GPT-2's gradients with transformers' in fp32, on a GPU or in Triton's interpreter."""

import copy

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from tasks.train_torch.fused_gpt2 import loss_and_gradients


def errors_of_gpt2(torch_device, dtype, width=192, batch=3, sequence=47):
    """Relative: of the loss, and of each parameter's gradient."""
    torch.manual_seed(0)
    still = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(n_embd=width, n_head=width // 64, n_layer=2, vocab_size=384, initializer_range=0.05, **still)
    model = GPT2LMHeadModel(config).to(torch_device, dtype)
    for vector in (each.data for each in model.parameters() if each.ndim == 1):
        vector += 0.2 * torch.randn_like(vector)
    exact, text = copy.deepcopy(model).float(), torch.randint(301, (batch, sequence + 1), device=torch_device)
    labels = text[:, 1:].flatten()
    expected = torch.nn.functional.cross_entropy(exact(text[:, :-1]).logits.flatten(0, 1)[:, :301], labels)
    expected.backward()
    loss, gradients = loss_and_gradients(model, text, 301)
    pairs = zip(model.named_parameters(), exact.parameters(), strict=True)
    errors = {name: (gradients[ours] - theirs.grad).norm() / theirs.grad.norm() for (name, ours), theirs in pairs}
    return {name: error.item() for name, error in (errors | {"loss": abs(loss / expected - 1)}).items()}
