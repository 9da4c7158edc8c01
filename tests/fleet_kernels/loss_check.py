"""Compares the loss kernel with torch's cross-entropy, on a GPU or in Triton's interpreter."""

import torch

from fleet_kernels.cross_entropy import loss_and_gradient


def assert_loss_agrees_with_torch(torch_device):
    torch.manual_seed(0)
    for vocabulary, columns in ((101, 128), (50257, 50304)):
        logits = (8 * torch.randn(3, columns, device=torch_device)).bfloat16()
        labels = torch.tensor([0, 77, vocabulary - 1], device=torch_device)
        exact = logits.double().requires_grad_()
        expected = torch.nn.functional.cross_entropy(exact[:, :vocabulary], labels)
        expected.backward()
        loss, gradient = loss_and_gradient(logits, labels, vocabulary)
        assert torch.allclose(loss.double(), expected, rtol=1e-5, atol=0)
        assert torch.allclose(gradient.double(), exact.grad, rtol=0.01, atol=1e-12)
