"""Lets CPU tensors take the kernels' route, with each private operator's formula in its kernel's place.

All that lies above the kernels then runs without a GPU: `convert`'s programs, the autograd functions, and
what they save.
"""

import contextlib

import torch

from paddle_ops._interop.inductor import decompositions
from paddle_ops._interop.routing import formulas
from paddle_ops._ops.recurrence import Options, run_layers

from support.launches import setting

OPTION_COUNT = len(Options._fields)


def _run(input, hx, cx, parameters, lengths, resets, batch_sizes, kept, options):
    states = [state[None] if options.flat_states else state for state in (hx, cx) if state is not None]
    output, *finals = run_layers(
        input, states, list(parameters), lengths, resets, batch_sizes, kept, options, False
    )
    return [output, *(final[0] if options.flat_states else final for final in finals)]


def _recurrence_forward(*arguments):
    results = _run(*arguments[:8], Options(*arguments[9:-1]))
    # The last result stands for the gates, which this backward pass does not need.
    return *results, *(arguments[0].new_empty(0) for _ in range(4 - len(results)))


def _recurrence_backward(input, hx, cx, parameters, *arguments):
    options, (*grads, output, _, wanted) = (
        Options(*arguments[5 : 5 + OPTION_COUNT]),
        arguments[5 + OPTION_COUNT :],
    )
    tensors = dict(enumerate([input, hx, cx, *parameters]))

    def run(own):
        input, hx, cx, *parameters = (tensors | own).values()
        return _run(input, hx, cx, parameters, *arguments[:4], options)

    results, pull_back = torch.func.vjp(
        run, {bit: each for bit, each in tensors.items() if wanted >> bit & 1}
    )
    torch.testing.assert_close(output, results[0], msg="the saved output has changed")  # the kernels read it
    [found] = pull_back(
        [torch.zeros_like(each) if grad is None else grad for each, grad in zip(results, grads, strict=False)]
    )
    return [each.contiguous() for each in found.values()]


def _scan_forward(source, counts, inputs, weight, bias, states, lengths, reverse, rounds_products, saves):
    results = formulas._scan_forward(source, inputs, weight, bias, states, lengths, reverse)
    meta = [None if each is None else each.to("meta") for each in (inputs, weight, bias, states, lengths)]
    slots = torch.ops.paddle_ops._scan_forward(source, counts, *meta, reverse, rounds_products, saves)[3]
    return *(each.contiguous() for each in results), inputs.new_zeros(slots.shape)


def _scan_backward(source, counts, inputs, weight, bias, states, lengths, reverse, _, *others):
    *grads, first, _, wanted = others
    operands = [inputs, weight, weight.new_zeros(len(weight)) if bias is None else bias, states]
    results, pull_back = torch.func.vjp(
        lambda *own: formulas._scan_forward(source, *own, lengths, reverse), *operands
    )
    torch.testing.assert_close(first, results[0], equal_nan=True, msg="the saved output has changed")
    found = pull_back(
        tuple(
            torch.zeros_like(each) if grad is None else grad
            for each, grad in zip(results, grads, strict=True)
        )
    )
    return [
        each.contiguous() if is_wanted else each.new_empty(0)
        for each, is_wanted in zip(found, wanted, strict=True)
    ]


def _as_kernel(formula):
    """A kernel's results are new tensors, and autocast has no effect on it."""

    def kernel(*arguments):
        with torch.autocast("cpu", enabled=False):
            return torch.utils._pytree.tree_map(torch.clone, formula(*arguments))

    return kernel


@contextlib.contextmanager
def cpu_kernels():
    names = [operator.name().partition("::")[2] for operator in decompositions]
    kernels = {name: getattr(formulas, name) for name in names}
    kernels |= {"_recurrence_forward": _recurrence_forward, "_recurrence_backward": _recurrence_backward}
    kernels |= {"_scan_forward": _scan_forward, "_scan_backward": _scan_backward}
    with torch.library._scoped_library("paddle_ops", "IMPL") as library, setting("has_cpu_kernels", True):
        for name, formula in kernels.items():
            library.impl(name, _as_kernel(formula), "CPU")
        yield
