import functools

import pytest
import torch
from torch.nn import functional

import paddle_ops as po

from support import references
from support.accuracy import Oracle, assert_accurate, outputs_and_gradients
from support.launches import kernels
from support.tensors import floats, randn

layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["contiguous", "channels_last"])


def images(*shape, channels_last=False, **options):
    x = randn(*shape, **options)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


def both(groups, **options):
    def with_groups(function, x, *parameters):
        return function(x, groups, *parameters, **options)

    return [functools.partial(with_groups, function) for function in (po.group_norm, references.group_norm)]


@floats
@layouts
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((9, 12), 2),
        ((3, 6, 50), 1),
        ((2, 6, 7, 7), 6),
        ((1, 64, 1, 1), 4),
        ((2, 20, 3, 5, 8), 5),
        ((2, 1, 333), 1),
        ((1, 320, 16, 16), 32),
    ],
    ids=str,
)
def test_accuracy(shape, groups, channels_last, dtype, computing_device):
    where = {"dtype": dtype, "device": computing_device}
    x = images(*shape, channels_last=channels_last, scale=2, shift=1, **where)
    assert_accurate(*both(groups), [x, randn(shape[1], **where), randn(shape[1], **where)], units=2)


@layouts
@pytest.mark.parametrize("activation", references.ACTIVATIONS)
@pytest.mark.parametrize("width", [5, 8], ids=["ragged", "whole_groups"])
@pytest.mark.parametrize("has", [(True, True), (True, False), (False, True), (False, False)], ids=str)
def test_each_activation_with_each_parameter(has, width, activation, channels_last, computing_device):
    x = images(3, 8, 9, width, channels_last=channels_last, device=computing_device)
    parameters = [randn(8, device=computing_device) if is_given else None for is_given in has]
    assert_accurate(*both(2, activation=activation), [x, *parameters], units=4)


@pytest.mark.parametrize("frozen", range(3))
def test_a_frozen_operand_leaves_the_other_gradients(frozen, computing_device):
    tensors = [randn(*shape, device=computing_device) for shape in [(3, 8, 20), (8,), (8,)]]
    fixed = tensors.pop(frozen)
    ours, stock = (
        lambda *others, fn=fn: fn(*others[:frozen], fixed, *others[frozen:])
        for fn in both(4, activation="gelu")
    )
    want, seeds = outputs_and_gradients(stock, tensors)
    torch.testing.assert_close(outputs_and_gradients(ours, tensors, seeds)[0], want)


def test_known_values(device):
    x = torch.tensor([[[1.0, 3], [5, 7], [2, 2], [2, 2]]], device=device)
    weight, bias = torch.tensor([1.0, 2, 3, 4], device=device), torch.tensor([0.0, 0, 1, -1], device=device)
    got = po.group_norm(x, 2, weight, bias, eps=4, activation="relu")
    assert got.flatten().tolist() == pytest.approx([0, 0, 2 / 3, 2, 1, 1, 0, 0])


@pytest.mark.gpu
@layouts
@pytest.mark.parametrize("pixels", [7, 201, 4000])
def test_a_group_far_from_zero(pixels, channels_last):
    """Sums of squares about zero would leave nothing of this variance."""
    x = images(2, 8, pixels, channels_last=channels_last, shift=1000)
    exact = references.group_norm(x.double(), 2)
    assert (po.group_norm(x, 2) - exact).abs().max() < 2e-4  # the mean itself is rounded to 3e-5


@pytest.mark.gpu
@layouts
@pytest.mark.parametrize("special", [torch.nan, torch.inf])
def test_a_special_value_stays_in_its_group(special, channels_last):
    x = images(3, 8, 201, channels_last=channels_last)
    x[1, 5, 200] = special
    (output, grad), _ = outputs_and_gradients(lambda x: po.group_norm(x, 4, activation="relu"), [x])
    want = torch.zeros_like(x, dtype=torch.bool)
    want[1, 4:6] = True
    assert torch.equal(output.isnan(), want) and torch.equal(grad.isnan(), want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_float32_parameters_beside_16_bits(dtype, computing_device):
    tensors = [randn(4, 6, 40, dtype=dtype, device=computing_device), *randn(2, 6, device=computing_device)]
    ours, stock = both(3, activation="silu")
    Oracle(stock, tensors, units=8).check(ours)


@layouts
@pytest.mark.parametrize("shape", [(2, 8, 12), (2, 8, 3, 4), (2, 8, 2, 3, 2)], ids=str)
def test_the_result_and_the_gradient_keep_the_layout(shape, channels_last, computing_device):
    x = images(*shape, channels_last=channels_last, device=computing_device)
    (output, grad), _ = outputs_and_gradients(lambda x: po.group_norm(x, 2), [x])
    assert output.stride() == grad.stride() == x.stride()
    with torch.overrides.BaseTorchFunctionMode():  # which gets the formula
        assert po.group_norm(x, 2).stride() == x.stride()


@pytest.mark.gpu
@layouts
def test_neither_layout_is_copied(channels_last):
    x, weight = images(2, 32, 12, 12, channels_last=channels_last), randn(32)
    stages = ["planes", "groups", "write"] if channels_last else ["whole"]
    assert kernels(outputs_and_gradients, lambda x, weight: po.group_norm(x, 8, weight), [x, weight]) == [
        *(f"group_norm_{stage}" for stage in stages),
        *(f"group_norm_grad_{stage}" for stage in stages),
        "fold_rows",
    ]


@pytest.mark.gpu
def test_one_group_fills_the_card():
    [first, _, last] = po.debug.explain(po.group_norm, randn(1, 512, 3000), 1)
    assert min(first.grid, last.grid) >= 512


def test_an_empty_batch(computing_device):
    assert po.group_norm(randn(0, 4, 3, device=computing_device), 2, activation="silu").shape == (0, 4, 3)


@layouts
@pytest.mark.parametrize("written", ["output", "bias"])
def test_what_torch_does_not_save_may_be_written(written, channels_last, computing_device):
    tensors = [images(2, 4, 3, 3, channels_last=channels_last, device=computing_device)]
    tensors += randn(2, 4, device=computing_device)

    def run(norm, x, weight, bias):
        bias = bias * 1
        output = norm(x, weight, bias)
        {"output": output, "bias": bias}[written].add_(1)
        return output

    def stock(x, *parameters):
        return functional.silu(functional.group_norm(x, 2, *parameters))

    want, seeds = outputs_and_gradients(functools.partial(run, stock), tensors)
    got, _ = outputs_and_gradients(functools.partial(run, both(2, activation="silu")[0]), tensors, seeds)
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"num_groups": 4}, "num_groups must divide the channels"),
        (lambda x: {"num_groups": 0}, "num_groups must divide the channels"),
        (lambda x: {"input": x[0, 0]}, "input must have at least 2 dimensions"),
        (lambda x: {"input": x.long()}, "input must have dtype"),
        (lambda x: {"weight": x[0, 0]}, r"weight must have shape \[6\]"),
        (lambda x: {"bias": x[0, :, 0].double()}, "bias must have dtype"),
        (lambda x: {"activation": "swish"}, "activation must be one of"),
    ],
)
def test_a_bad_argument_is_named(change, message, device):
    x = randn(2, 6, 5, device=device)
    with pytest.raises((RuntimeError, ValueError), match=f"group_norm: {message}"):
        po.group_norm(**{"input": x, "num_groups": 3} | change(x))
