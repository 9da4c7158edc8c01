"""Repeats matrix products, and compares every element of every one, bit for bit, with a first that was verified."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from tasks.integrity import workloads
from tasks.integrity.case import ProductCase
from tasks.integrity.freivalds import verify_on_host
from tasks.shared.torch_products import check_product, element_types, random_normal
from tasks.spec import Device, Workload

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_BESIDE = ThreadPoolExecutor(1)


class CheckedLoad:
    """Two left operands take turns, so that an output which was not written anew is a wrong one."""

    def __init__(self, case: ProductCase, device: Device) -> None:
        assert case.dtype and case.shape
        m, n, k = case.shape
        self._case, self._dtype = case, case.dtype
        torch.backends.cuda.matmul.allow_tf32 = case.dtype == "tf32"
        stored, _ = element_types(case.dtype, device)
        if case.inputs == "exact":
            bound = 1 if case.dtype == "fp8" else 8
            where = {"dtype": torch.int8, "device": device.torch_device}
            self._integers = [torch.randint(-bound, bound + 1, (rows, k), **where) for rows in (m, m, n)]
            *self._lefts, right = (integers.to(stored) for integers in self._integers)
        else:
            *self._lefts, right = (random_normal((rows, k), stored, device) for rows in (m, m, n))
        self._right = right.T
        self._multiply = _product(case, device)
        self._references = [self._multiply(left, self._right) for left in self._lefts]
        self._is_verified = False
        self._verifying: Future[None] | None = None
        self._turns = itertools.cycle(zip(self._lefts, self._references, strict=True))
        self._differs, self._ever_differed = torch.zeros((2, m, n), dtype=torch.bool, device=device.torch_device)
        self.products = 0

    def step(self) -> None:
        left, reference = next(self._turns)
        output = self._multiply(left, self._right)
        bits = _BITS[output.itemsize]
        torch.ne(output.view(bits), reference.view(bits), out=self._differs)
        self._ever_differed |= self._differs
        self.products += 1

    def check(self) -> None:
        """The host takes as long over a GPU's exact products as their timing does, so only the next check waits."""
        places = self._ever_differed.nonzero()
        if self._verifying:
            self._verifying.result()
        elif self._case.inputs == "exact" and places.is_cuda and not len(places):
            self._verifying = _BESIDE.submit(self._verify_beside_the_load)
        elif not self._is_verified:
            self._verify_references()
            self._is_verified = True
        if len(places):
            self._ever_differed.zero_()
            raise workloads.changed_elements(places, self._differs.numel(), self.products)

    def _verify_beside_the_load(self) -> None:
        with torch.cuda.stream(torch.cuda.Stream(self._right.device)):  # or each copy would wait for the load
            self._verify_references()

    def _verify_references(self) -> None:
        if self._case.inputs == "exact":
            *lefts, right = self._integers
            verify_on_host(lefts, right, self._references)
        else:
            for left, reference in zip(self._lefts, self._references, strict=True):
                check_product(left, self._right, reference, self._dtype)


def _product(case: ProductCase, device: Device) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """An exact product keeps its accumulator's width: rounding would hide an error in the low bits."""
    if case.dtype == "int8":
        return torch._int_mm
    if case.dtype == "fp8":
        one = torch.ones((), device=device.torch_device)
        return lambda a, b: torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
    if case.inputs == "exact" and case.dtype in ("bf16", "fp16"):
        return lambda a, b: torch.mm(a, b, out_dtype=torch.float32)
    return torch.mm


def workload(case: ProductCase, device: Device) -> Workload:
    return workloads.of_products(case, lambda: CheckedLoad(case, device))
