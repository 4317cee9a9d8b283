import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

import paddle_ops as po

from support import references
from support.accuracy import assert_accurate, outputs_and_gradients
from support.launches import kernels
from support.paths import targets_for
from support.tensors import floats, randn

reductions = pytest.mark.parametrize("reduction", ["none", "mean", "sum"])


@floats
@reductions
@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(7, 1), (300, 10), (33, 1000), (5, 50257), (2, 19, 33, 20), (2, 150, 3, 5, 4)], ids=str
)
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_accuracy(shape, smoothing, reduction, dtype):
    x, weight = randn(*shape, dtype=dtype, scale=3), torch.rand(shape[1], device="cuda").to(dtype) + 0.5
    options = {"target": targets_for(x), "reduction": reduction, "label_smoothing": smoothing}
    for each in (None, weight):
        ours, formula = (
            functools.partial(fn, weight=each, **options)
            for fn in (po.cross_entropy, references.cross_entropy)
        )
        assert_accurate(ours, formula, [x], units=2)


def test_known_values(device):
    first = torch.zeros(3, dtype=torch.int64, device=device)
    assert po.cross_entropy(torch.zeros(3, 30522, device=device), first).item() == pytest.approx(
        10.326203, abs=2e-6
    )
    assert po.cross_entropy(torch.full((2,), 1e8, device=device), first[0]).item() == pytest.approx(
        0.693147, abs=1e-6
    )


@reductions
def test_what_goes_to_torch(reduction, device):
    x, classes = randn(4, 5, device=device), torch.arange(4, device=device)
    for logits, target in [(x, x.softmax(1)), (x[:0], classes[:0]), (x, classes.byte())]:
        ours, stock = (
            functools.partial(fn, target=target, reduction=reduction)
            for fn in (po.cross_entropy, functional.cross_entropy)
        )
        want, seeds = outputs_and_gradients(stock, [logits])
        torch.testing.assert_close(outputs_and_gradients(ours, [logits], seeds)[0], want, equal_nan=True)


def test_an_ignored_class_is_not_counted(device):
    x, target = randn(6, 5, device=device), torch.tensor([0, 2, 2, 4, 1, 2], device=device)
    torch.testing.assert_close(
        po.cross_entropy(x, target, ignore_index=2),
        functional.cross_entropy(x[target != 2], target[target != 2]),
    )


@pytest.mark.gpu
@reductions
@pytest.mark.parametrize("order", [(0, 3, 1, 2), (3, 0, 2, 1), (2, 1, 0, 3)], ids=str)
def test_permuted_logits_are_read_in_place(order, reduction):
    x = randn(6, 10, 12, 20).permute(order)
    options = {"target": targets_for(x), "reduction": reduction}
    ours = functools.partial(po.cross_entropy, **options)
    assert_accurate(ours, functools.partial(functional.cross_entropy, **options), [x], units=2)
    (loss, grad), _ = outputs_and_gradients(ours, [x])
    assert loss.is_contiguous() and grad.stride() == x.stride()
    assert kernels(ours, x)[0].startswith("cross_entropy")


@pytest.mark.gpu
def test_autocast_gives_float32_and_makes_no_copy_of_the_logits():
    x = randn(512, 8000, dtype=torch.bfloat16).requires_grad_()
    target, weight = targets_for(x), torch.rand(8000, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        loss = po.cross_entropy(x, target, weight)
    assert torch.cuda.max_memory_allocated() - before < x.nbytes / 100
    loss.backward()
    assert torch.cuda.max_memory_allocated() - before < x.nbytes * 1.05
    torch.testing.assert_close(loss, functional.cross_entropy(x.float(), target, weight))


def test_the_module_is_torchs(device):
    stock = nn.CrossEntropyLoss(
        torch.rand(5, device=device), ignore_index=1, reduction="sum", label_smoothing=0.2
    )
    x, target = randn(4, 5, device=device), torch.arange(4, device=device)
    want = stock(x, target)
    assert type(po.convert(stock)) is po.nn.CrossEntropyLoss
    torch.testing.assert_close(stock(x, target), want)
    assert bool(kernels(stock, x, target)) == (device == "cuda")
    assert type(po.revert(stock)) is nn.CrossEntropyLoss


@pytest.mark.gpu
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cuda")])
def test_override(context):
    x = randn(40, 300, dtype=torch.float16)
    target = targets_for(x)
    with context():
        want = functional.cross_entropy(x, target, label_smoothing=0.1)
        with po.override():
            assert kernels(functional.cross_entropy, x, target) == [
                "cross_entropy_rows",
                "cross_entropy_total",
            ]
            torch.testing.assert_close(
                functional.cross_entropy(x, target, label_smoothing=0.1), want, rtol=2e-3, atol=0
            )
            assert functional.cross_entropy(x, x.softmax(1)).isfinite()
            with pytest.raises(ValueError, match="batch_size"):
                functional.cross_entropy(x, target[1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, target: {"target": target[1:]}, r"target must have shape \[4\]"),
        (lambda x, target: {"target": target.int()}, "target must have dtype"),
        (lambda x, target: {"weight": x[0, 1:]}, r"weight must have shape \[5\]"),
        (lambda x, target: {"weight": x[0].double()}, "weight must have dtype"),
        (lambda x, target: {"input": x.long()}, "input must have dtype"),
        (lambda x, target: {"reduction": "average"}, "reduction must be one of"),
        (lambda x, target: {"label_smoothing": 2}, "label_smoothing must be in"),
    ],
)
def test_a_bad_argument_is_named(change, message, device):
    x, target = randn(4, 5, device=device), torch.arange(4, device=device)
    with pytest.raises((RuntimeError, ValueError), match=f"cross_entropy: {message}"):
        po.cross_entropy(**{"input": x, "target": target} | change(x, target))
