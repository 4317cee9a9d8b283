import math

import pytest
import torch

import paddle_ops as po

from support.accuracy import Oracle, assert_accurate, outputs_and_gradients
from support.launches import POISON, bytes_past, capabilities, has_clusters, kernels, poisoned
from support.tensors import floats, misaligned, randn

INF, NAN = math.inf, math.nan
PAIRS = [(po.softmax, torch.softmax), (po.log_softmax, torch.log_softmax)]


def check_both(x, dim=-1, **options):
    for ours, stock in PAIRS:
        oracle = Oracle(lambda x, f=stock: f(x, dim, **options), [x], exact=lambda x, f=stock: f(x, dim))
        oracle.check(lambda x, f=ours: f(x, dim, **options), label=f"{ours.__name__} {list(x.shape)}")


@pytest.mark.gpu
@floats
@capabilities((9, 0), (8, 0))
def test_rows_of_every_strategy(dtype, capability):
    shapes = [
        (70_001, 3),
        (9001, 7),
        (90_001, 10),
        (4001, 101),
        (20_000, 96),
        (9000, 197),
        (5000, 32),
        (3001, 197),
        (700, 512),
        (600, 1001),
        (300, 4096),
        (300, 9000),
        (5, 777),
    ]
    shapes += [
        (1, 32000),
        (3, 50257),
        (150, 50257),
        (40, 131072),
        (2, 300_001),
        (2, 1_200_003),
        (13, 600_001),
        (23, 600_000),
        (1, 40_000_001),
    ]
    with po.debug.limit_capability(capability):
        for shape in shapes:
            check_both(randn(*shape, dtype=dtype, scale=2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_width(dtype):
    source = randn(3 * 4097, dtype=dtype, shift=50)
    errors, gradient_errors, guards = [], [], []
    for width in range(1, 4098):
        x = source[: 3 * width].view(3, width)
        with poisoned():
            (y, dx), [dy] = outputs_and_gradients(po.softmax, [x])
        guards += map(bytes_past, (y, dx))
        errors.append((y / x.double().softmax(-1) - 1).abs().max())
        products = y.double() * dy
        gradient_errors.append((dx - products + y * products.sum(-1, True)).norm() / products.norm())
    worst = torch.stack([*errors, *gradient_errors]).max()
    assert worst < 8 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps
    assert torch.cat(guards).unique().tolist() == [POISON]


@pytest.mark.gpu
@floats
def test_other_axes(dtype):
    shapes = [
        (2, 19, 4096),
        (3, 5, 7),
        (70_001, 4, 5),
        (999, 21, 49),
        (5, 3, 5041),
        (5, 7, 5041),
        (2001, 150, 2),
        (4, 4000, 256),
        (1, 8192, 64),
        (1, 3000, 1001),
        (500, 300, 3),
        (2, 100_000, 2),
        (1, 600, 40_000),
    ]
    for shape in shapes:
        check_both(randn(*shape, dtype=dtype, scale=2), 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 2, 2, 2), 1), ((4, 9, 8), 1), ((300, 197), -1), ((2, 50257), -1)]
)
def test_float32_from_16_bits(device, dtype, shape, dim):
    check_both(randn(*shape, dtype=dtype, device=device), dim, dtype=torch.float32)


@pytest.mark.gpu
def test_one_vocabulary_row_gets_enough_threads():
    x = randn(1, 32000)
    if has_clusters():
        [launch] = po.debug.explain(po.softmax, x)
        assert launch.kernel == "softmax_cluster"
        assert launch.cluster > 1
    with po.debug.limit_capability((8, 0)):
        [launch] = po.debug.explain(po.softmax, x)
    assert (launch.kernel, launch.grid, launch.block, launch.cluster) == ("softmax_block", 1, 1024, 1)


@pytest.mark.parametrize("width", [64, 131072, 2_000_000])
@pytest.mark.parametrize("dim", [0, 1])
def test_partly_masked_rows(device, width, dim):
    x = torch.full((3, width), -INF, device=device)
    for row, start in enumerate([0, width // 2, width - 2]):
        x[row, start : start + 2] = 0
    x = x if dim == 1 else x.T.contiguous()
    assert torch.equal(po.softmax(x, dim), (x == 0) * 0.5)


@pytest.mark.parametrize("padding", [0, 50_000])
@pytest.mark.parametrize("dim", [0, 1])
def test_special_values_stay_in_their_rows(device, padding, dim):
    rows = [
        [-INF, -INF, -INF],
        [0, 0, -INF],
        [-INF, NAN, -INF],
        [1e8, 1e8, 0],
        [INF, 0, 0],
        [-1000, -1000, -INF],
    ]
    x = torch.nn.functional.pad(torch.tensor(rows, device=device), (0, padding), value=-INF)
    x = x if dim == 1 else x.T.contiguous()
    for ours, stock in PAIRS:
        torch.testing.assert_close(ours(x, dim), stock(x.double(), dim).float(), equal_nan=True)


@pytest.mark.gpu
@floats
@pytest.mark.parametrize("shape", [(300, 8), (70, 385), (70, 1024), (3, 40_000), (3, 500, 64)], ids=str)
def test_a_misaligned_input_is_read_in_place(shape, dtype):
    x = misaligned(randn(*shape, dtype=dtype))
    check_both(x, 1)
    assert all(name.startswith("softmax") for name in kernels(po.softmax, x, 1))


def test_strided_and_misaligned(device):
    check_both(randn(90, device=device).as_strided((3, 3, 3), (30, 3, 1)))
    check_both(randn(64, 50, device=device).T)
    check_both(misaligned(randn(8, 64, device=device)))
    assert_accurate(
        lambda x: po.log_softmax(x).sum(), lambda x: x.log_softmax(-1).sum(), [randn(8, 64, device=device)]
    )


def test_empty_and_scalar(device):
    for shape in [(0, 5), (5, 0)]:
        x = torch.empty(shape, device=device, requires_grad=True)
        po.softmax(x).sum().backward()
        assert x.grad.shape == shape
    assert po.softmax(torch.tensor(3.0, device=device)) == 1
    assert po.log_softmax(torch.tensor(3.0, device=device), 0) == 0


def test_integers_need_a_dtype(device):
    x = torch.arange(4, device=device)
    torch.testing.assert_close(po.softmax(x, dtype=torch.float32), x.float().softmax(0))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2, 197, 32000])
def test_bfloat16_keeps_its_smallest_probabilities(width):
    x = torch.full((3, width), -89.0, dtype=torch.bfloat16, device="cuda")
    x[:, 0] = 0
    torch.testing.assert_close(po.softmax(x).double(), x.double().softmax(-1), rtol=0.05, atol=0)
