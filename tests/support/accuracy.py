"""The accuracy rule."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._pytree import tree_leaves

import paddle_ops as po

from support.launches import is_intact, poisoned
from support.tensors import randn


def outputs_and_gradients(fn, inputs, seeds=None):
    """The outputs of `fn`, then the gradient of each input. Also returns the output gradients it used."""
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
    outputs = tree_leaves(fn(*leaves))
    seeds = seeds or [torch.randn_like(output) for output in outputs]
    wanted = [leaf for leaf in leaves if leaf is not None]
    seeded = [seed.to(output.dtype) for seed, output in zip(seeds, outputs, strict=True)]
    grads = torch.autograd.grad(outputs, wanted, seeded, allow_unused=True, materialize_grads=True)
    return [output.detach() for output in outputs] + list(grads), seeds


def relative_error(got, exact):
    return ((got.double() - exact).norm() / exact.norm().clamp_min(1e-300)).item()


def worst_element_error(got, exact, size=None):
    """Each element's error counts against its own size plus a typical one, since sums cancel."""
    if not exact.numel():
        return 0.0
    typical = (exact.norm() if size is None else size) / exact.numel() ** 0.5
    sizes = exact.abs() + typical + torch.finfo(got.dtype).smallest_normal
    return ((got.double() - exact).abs() / sizes).max().item()


# Of the stock result's error, and of the rounding units. The worst of many elements is partly luck.
ALLOWANCES = {relative_error: (2, 1), worst_element_error: (4, 4)}


class Oracle:
    """The accuracy rule: against float64, within twice the error of `stock` plus `units` rounding units.

    That is for the norm of each result. Its worst element has a bound too.
    """

    def __init__(self, stock, inputs, exact=None, units=1, seeds=None):
        self.inputs, self.units = inputs, units
        self.stock, self.seeds = outputs_and_gradients(stock, inputs, seeds)
        wide = [None if tensor is None else tensor.double() for tensor in inputs]
        self.exact, _ = outputs_and_gradients(exact or stock, wide, self.seeds)

    def check(self, fn, eps=None, label=""):
        with poisoned():
            results, _ = outputs_and_gradients(fn, self.inputs, self.seeds)
        self.judge(results, eps, label)

    def judge(self, results, eps=None, label=""):
        for index, (got, stock, exact) in enumerate(zip(results, self.stock, self.exact, strict=True)):
            name = f"{label} result {index}"
            assert (got.shape, got.dtype) == (stock.shape, stock.dtype), name
            # In float64 the stock result is the exact one, and says nothing of its own error.
            floor = 1e-12 if got.dtype == torch.float64 else self.units * (eps or torch.finfo(got.dtype).eps)
            for measure, (of_stock, of_floor) in ALLOWANCES.items():
                error, allowed = measure(got, exact), of_stock * measure(stock, exact) + of_floor * floor
                assert error <= allowed < 0.5, (
                    f"{name}: {measure.__name__} {error:.3g}, allowed {allowed:.3g}"
                )


def assert_accurate(fn, stock, inputs, **options):
    Oracle(stock, inputs, **options).check(fn)


def assert_threads_equal_the_serial_run(fn, tensors, gemm_size):
    """Runs both passes from two threads on two streams, between torch's own matmuls."""
    square = randn(gemm_size, gemm_size)
    want, seeds = outputs_and_gradients(fn, tensors)
    torch.cuda.synchronize()

    def run(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [(square @ square, outputs_and_gradients(fn, tensors, seeds)[0])[1] for _ in range(3)]

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    torch.cuda.synchronize()
    assert all(all(map(torch.equal, got, want)) for got in first + second)


BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def assert_same_as_torch(x, target):
    with poisoned():
        got, want = po.cast(x, target), x.to(target)
    assert got is x or is_intact(got)
    assert (got.dtype, got.shape, got.stride()) == (want.dtype, want.shape, want.stride())
    same = got.view(BITS[target.itemsize]) == want.view(BITS[target.itemsize])
    if target.is_floating_point:
        # A NaN may differ in its payload, but not in its sign.
        signs = [
            each.view(torch.int8 if target.itemsize == 1 else BITS[target.itemsize]) < 0
            for each in (got, want)
        ]
        same |= got.double().isnan() & want.double().isnan() & (signs[0] == signs[1])
    assert same.all(), f"{x.dtype} to {target}: {x.double()[~same][:4]} gave {got.double()[~same][:4]}"
