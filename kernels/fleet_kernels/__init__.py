"""Fleetmark's own GEMM kernels: tensors in, tensors out."""
