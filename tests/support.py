"""What the test files share: inputs, gradients, and the accuracy rule."""

import contextlib

import pytest
import torch

import paddle_ops as po
from paddle_ops._extension import extension

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: str(dtype).removeprefix("torch."))


def capabilities(*limits):
    return pytest.mark.parametrize("capability", limits, ids=lambda limit: "sm{}{}".format(*limit))


def randn(*shape, dtype=torch.float32, device="cuda", scale=1.0, shift=0.0):
    return (torch.randn(shape, device=device, dtype=torch.float64) * scale + shift).to(dtype)


def misaligned(tensor):
    """The same values, contiguous, one element past an aligned address."""
    buffer = tensor.new_empty(tensor.numel() + 1)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def kernels(fn, *args, **kwargs):
    return [launch.kernel for launch in po.debug.explain(fn, *args, **kwargs)]


def card():
    return extension.plans.card_of(torch.empty(1, device="cuda"))


def has_clusters():
    return card().capability >= 90


@contextlib.contextmanager
def plan_rank(rank):
    """Runs fc's or the GRU's plan of this rank instead of its best."""
    previous = extension.exchange_plan_rank(rank)
    try:
        yield
    finally:
        extension.exchange_plan_rank(previous)


def poison_free_memory():
    """Fills the allocator's free blocks with NaN, so that an element nobody wrote shows."""
    blocks = [torch.full((size,), -1, dtype=torch.int8, device="cuda") for size in [1 << 24] + [1 << 19] * 4]
    del blocks


def outputs_and_gradients(fn, inputs, seeds=None):
    """The outputs of `fn`, then the gradient of each input. Also returns the output gradients it used."""
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
    outputs = fn(*leaves)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    seeds = seeds or [torch.randn_like(output) for output in outputs]
    wanted = [leaf for leaf in leaves if leaf is not None]
    seeded = [seed.to(output.dtype) for seed, output in zip(seeds, outputs, strict=True)]
    grads = torch.autograd.grad(outputs, wanted, seeded, allow_unused=True, materialize_grads=True)
    return [output.detach() for output in outputs] + list(grads), seeds


def relative_error(got, exact):
    return ((got.double() - exact).norm() / exact.norm().clamp_min(1e-300)).item()


class Oracle:
    """The accuracy rule: against float64, within twice the error of `stock` plus `units` rounding units."""

    def __init__(self, stock, inputs, exact=None, units=1):
        self.inputs, self.units = inputs, units
        self.stock, self.seeds = outputs_and_gradients(stock, inputs)
        wide = [None if tensor is None else tensor.double() for tensor in inputs]
        self.exact, _ = outputs_and_gradients(exact or stock, wide, self.seeds)

    def check(self, fn, eps=None, label=""):
        if self.inputs[0].is_cuda:
            poison_free_memory()
        results, _ = outputs_and_gradients(fn, self.inputs, self.seeds)
        for index, (got, stock, exact) in enumerate(zip(results, self.stock, self.exact, strict=True)):
            assert (got.shape, got.dtype) == (stock.shape, stock.dtype), f"{label} result {index}"
            # In float64 the stock result is the exact one, and says nothing of its own error.
            floor = 1e-12 if got.dtype == torch.float64 else self.units * (eps or torch.finfo(got.dtype).eps)
            error, allowed = relative_error(got, exact), 2 * relative_error(stock, exact) + floor
            assert error <= allowed < 0.5, f"{label} result {index}: error {error:.3g}, allowed {allowed:.3g}"


def assert_accurate(fn, stock, inputs, **options):
    Oracle(stock, inputs, **options).check(fn)
