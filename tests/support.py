"""What the test files share: inputs, gradients, and the accuracy rule."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

import paddle_ops as po
from paddle_ops._loading import extension

GUARD_BYTES, POISON = 64, 0xFF
FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: str(dtype).removeprefix("torch."))
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 removed it")


def capabilities(*limits):
    return pytest.mark.parametrize("capability", limits, ids=lambda limit: "sm{}{}".format(*limit))


def randn(*shape, dtype=torch.float32, device="cuda", scale=1.0, shift=0.0):
    return (torch.randn(shape, device=device, dtype=torch.float64) * scale + shift).to(dtype)


def misaligned(tensor):
    """The same values, contiguous, one element past an aligned address."""
    buffer = tensor.new_empty(tensor.numel() + 1)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    """The same values, with the first axis innermost."""
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def kernels(fn, *args, **kwargs):
    return [launch.kernel for launch in po.debug.explain(fn, *args, **kwargs)]


def card():
    return extension.plans.card_of(torch.empty(1, device="cuda"))


def has_clusters():
    return card().capability >= 90


@contextlib.contextmanager
def setting(name, value):
    exchange = getattr(extension, f"exchange_{name}")
    previous = exchange(value)
    try:
        yield
    finally:
        exchange(previous)


def plan_rank(rank):
    """Runs fc's or the GRU's plan of this rank instead of its best."""
    return setting("plan_rank", rank)


@contextlib.contextmanager
def poisoned():
    """Results and scratch start as NaN, and so do some bytes past each result, which must stay so."""
    start = extension.start_recording()
    try:
        with setting("poisons", True):
            yield
    finally:
        launches, guards = extension.stop_recording(start), extension.take_guards()
    assert guards or not launches, "kernels ran, but no result had guard bytes"
    assert not guards or (torch.cat(guards) == POISON).all(), "a result was written past its end"


def bytes_past(tensor):
    """What the storage holds after the last element of a dense tensor."""
    storage = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    return storage[tensor.storage_offset() * tensor.itemsize + tensor.nbytes :]


def is_intact(tensor):
    """Whether this is a `poisoned` result of ours, with all its guard bytes."""
    guard = bytes_past(tensor)
    return len(guard) == GUARD_BYTES and bool((guard == POISON).all())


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
