import itertools

import pytest
import torch
from torch.nn import functional

import paddle_ops as po

from support.accuracy import Oracle, outputs_and_gradients, relative_error
from support.launches import POISON, bytes_past, capabilities, poisoned
from support.references import layer_norm as formula
from support.tensors import floats, misaligned, randn


def ours(x, weight=None, bias=None):
    return po.layer_norm(x, x.shape[-1:], weight, bias)


def stock(x, weight=None, bias=None):
    return functional.layer_norm(x, x.shape[-1:], weight, bias)


def inputs(rows, width, dtype=torch.float32, device="cuda", parameter_dtype=None):
    options = {"dtype": parameter_dtype or dtype, "device": device}
    x = randn(rows, width, dtype=dtype, device=device, shift=torch.randn(rows, 1, device=device))
    return [x, randn(width, shift=1, **options), randn(width, **options)]


def check(tensors, fn=ours, stock=stock):
    Oracle(stock, tensors, exact=formula).check(fn, label=list(tensors[0].shape))


@pytest.mark.gpu
@floats
@capabilities((9, 0), (8, 0))
def test_every_strategy(dtype, capability):
    shapes = [
        (500_001, 3),
        (9001, 7),
        (90_001, 10),
        (4001, 101),
        (20_000, 96),
        (5000, 32),
        (3001, 96),
        (30_001, 197),
        (2000, 768),
        (2500, 1001),
        (1100, 4096),
        (8, 4096),
    ]
    shapes += [
        (600, 9001),
        (500, 16384),
        (3, 50257),
        (150, 50257),
        (40, 131072),
        (19, 300_001),
        (3, 1_200_000),
        (13, 600_001),
        (23, 600_000),
        (2, 5_000_001),
    ]
    with po.debug.limit_capability(capability):
        for shape in shapes:
            check(inputs(*shape, dtype))


@pytest.mark.parametrize("rows", [1025, 65_536, 100_000])
@pytest.mark.parametrize("width", [4, 129])
def test_gradients_of_many_rows(device, rows, width):
    """Paddle's layer_norm_grad kept the row count in grid.y, which ends at 65,535."""
    x, weight, bias = inputs(rows, width, device=device)
    exact, [dy] = outputs_and_gradients(formula, [x.double(), weight.double(), bias.double()])
    _, mean, variance = po.layer_norm_forward(x, weight, bias)
    for got, want in zip(po.layer_norm_grad(dy.float(), x, mean, variance, weight), exact[1:], strict=True):
        assert relative_error(got, want) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_width_far_from_zero(dtype):
    source, parameters = randn(3 * 4097, dtype=dtype, shift=30), randn(2, 4104, dtype=dtype, shift=3)
    errors, guards = [], []
    for width in range(8, 4098):
        tensors = [source[: 3 * width].view(3, width), *parameters[:, :width]]
        with poisoned():
            got, seeds = outputs_and_gradients(ours, tensors)
        guards += map(bytes_past, got)
        want, _ = outputs_and_gradients(formula, [tensor.double() for tensor in tensors], seeds)
        errors += [(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)]
    assert torch.stack(errors).max() < 1e-5 + torch.finfo(dtype).eps
    assert torch.cat(guards).unique().tolist() == [POISON]


@floats
def test_the_narrowest_widths(device, dtype):
    """A large eps keeps the gradients of so few columns from being all cancellation."""
    for width in range(1, 8):
        tensors = inputs(300, width, dtype, device)
        got, seeds = outputs_and_gradients(
            lambda x, *others: po.layer_norm(x, x.shape[1], *others, 1), tensors
        )
        want, _ = outputs_and_gradients(lambda *args: formula(*args, 1), [t.double() for t in tensors], seeds)
        joined = [torch.cat([result.flatten() for result in results]) for results in (got, want)]
        assert relative_error(*joined) < max(1e-12, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(300, 96), (300, 197), (9, 4096), (5, 40_001)])
def test_float32_parameters_beside_16_bits(device, dtype, shape):
    tensors = inputs(*shape, dtype, device, torch.float32)
    check(tensors, stock=lambda x, *parameters: stock(x.float(), *parameters).to(dtype))
    if device == "cuda":
        check(tensors, torch.autocast("cuda", dtype)(ours), torch.autocast("cuda", dtype)(stock))


@pytest.mark.parametrize("width", [64, 33])
def test_optional_and_misaligned_operands(device, width):
    x, weight, bias = inputs(50, width, device=device)
    for tensors in [[x, None, None], [x, weight, None], [x, None, bias], [x.T.contiguous().T, weight, bias]]:
        check(tensors)
    check([misaligned(tensor) for tensor in (x, weight, bias)])


def test_any_subset_of_gradients(device):
    x, weight, bias = inputs(40, 24, device=device)
    y, mean, variance = po.layer_norm_forward(x, weight, bias)
    arguments = (torch.randn_like(y), x, mean, variance, weight)
    everything = po.layer_norm_grad(*arguments)
    for mask in itertools.product([False, True], repeat=3):
        for got, want, wanted in zip(
            po.layer_norm_grad(*arguments, output_mask=mask), everything, mask, strict=True
        ):
            assert torch.equal(got, want) if wanted else got is None


def test_several_normalized_axes(device):
    x = randn(100_000, 8, 16, device=device)
    bias = torch.zeros(8, 16, device=device, requires_grad=True)
    po.layer_norm(x, (8, 16), None, bias).sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 100_000))


@pytest.mark.parametrize(
    ("row", "dtype", "expected"),
    [
        ([40000, 40001, 40002, 40003], torch.float32, [-1.341635, -0.447212, 0.447212, 1.341635]),
        ([99, 101] * 768, torch.float32, [-0.999995, 0.999995] * 768),
        ([60000, -60000], torch.float16, [1, -1]),
        ([1000.1] * 777, torch.float32, [0] * 777),
    ],
)
def test_hard_rows(device, row, dtype, expected):
    x = torch.tensor([row] * 3, dtype=dtype, device=device)
    torch.testing.assert_close(ours(x), torch.tensor([expected] * 3, dtype=dtype, device=device))


def test_nan_stays_in_its_row(device):
    x, weight, bias = inputs(5, 13, device=device)
    x[2] = torch.nan
    (y, dx, _, _), _ = outputs_and_gradients(ours, [x, weight, bias])
    assert torch.equal(y.isnan(), x.isnan())
    assert torch.equal(dx.isnan(), x.isnan())


@pytest.mark.parametrize("shape", [(0, 8), (1, 0)])
def test_empty(device, shape):
    (y, dx, dweight, dbias), _ = outputs_and_gradients(ours, inputs(*shape, device=device))
    assert y.shape == dx.shape == shape
    assert dweight.tolist() == dbias.tolist() == [0] * shape[1]


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(262_144, 768), (1000, 65_536)])
def test_equal_inputs_give_equal_bits(shape):
    tensors = inputs(*shape, torch.bfloat16)
    first, seeds = outputs_and_gradients(ours, tensors)
    for _ in range(20):
        assert all(map(torch.equal, first, outputs_and_gradients(ours, tensors, seeds)[0]))
