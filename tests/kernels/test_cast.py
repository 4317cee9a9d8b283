import pytest
import torch

import paddle_ops as po

from support.accuracy import BITS, assert_same_as_torch
from support.launches import kernels
from support.paths import CAST_TYPES
from support.tensors import randn

sources = pytest.mark.parametrize("source", CAST_TYPES, ids=str)


def encodings(dtype):
    """Every encoding of a narrow type. For a wide one, random bits, and values near narrow types' ties."""
    if dtype == torch.bool:
        return torch.rand(1000, device="cuda") < 0.5
    if dtype.itemsize <= 2:
        return torch.arange(1 << 8 * dtype.itemsize, device="cuda").to(BITS[dtype.itemsize]).view(dtype)
    random = torch.randint(256, (1 << 19,), dtype=torch.uint8, device="cuda").view(dtype)
    halves = encodings(torch.float16).double().nan_to_num(0, 65520, -65520)
    near = torch.cat(
        [halves * factor for factor in (1, 1 + 2**-11, 1 + 2**-11 + 2**-40, 1 + 2**-23, 1 - 2**-23)]
    )
    return torch.cat([random, near.to(dtype)])


@pytest.mark.gpu
@sources
def test_every_pair_equals_torch(source):
    x = encodings(source)
    for target in CAST_TYPES:
        assert_same_as_torch(x, target)
        assert_same_as_torch(x[1::3], target)


@pytest.mark.gpu
@sources
def test_any_size_and_offset(source):
    x = torch.randint(100, (5000,), device="cuda").to(source)
    for target in (torch.int8, torch.float16, torch.float32, torch.int64):
        for size in range(1, 34):
            assert_same_as_torch(x[size % 3 :][:size], target)
        for offset in range(17):
            assert_same_as_torch(x[offset : 4099 + 2 * offset], target)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("view", "kernel"),
    [
        (lambda x: x.flatten()[3:], "cast_flat"),
        (lambda x: x.permute(0, 3, 1, 2), "cast_flat"),
        (lambda x: x.transpose(0, 2), "cast_flat"),
        (lambda x: x[1, 2, 3, 4], "cast_flat"),
        (lambda x: x[:, 1:, ::2], "cast_strided"),
        (lambda x: x[..., 2:9].transpose(1, 3), "cast_strided"),
        (lambda x: x[:, :1].expand(4, 9, 6, 11), "cast_strided"),
        (lambda x: x[0, 0, 0, 0].expand(5, 3), "cast_strided"),
    ],
)
def test_layouts_are_kept_and_read_in_place(view, kernel):
    x = view(randn(4, 5, 6, 11))
    assert_same_as_torch(x, torch.bfloat16)
    assert kernels(po.cast, x, torch.bfloat16) == [kernel]


@pytest.mark.gpu
@pytest.mark.parametrize("step", [1, 2], ids=["flat", "strided"])
def test_overflow_rounding_and_range(step):
    def spaced(values, dtype=torch.float32):
        return torch.tensor(values * 9, dtype=dtype, device="cuda").repeat_interleave(step)[::step]

    assert_same_as_torch(spaced([448, 464, 465, 1000, torch.inf]), torch.float8_e4m3fn)
    assert po.cast(spaced([1 + 2**-11 + 2**-40], torch.float64), torch.float16).tolist() == [1] * 9
    assert po.cast(spaced([-1, -2, -0.5, 255.9]), torch.uint8).tolist() == [255, 254, 0, 255] * 9


@pytest.mark.gpu
@pytest.mark.parametrize("target", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_a_nan_keeps_its_sign_in_8_bits(target):
    nans = torch.tensor([-1, 0x7FC00000] * 20, dtype=torch.int32, device="cuda").view(torch.float32)
    assert po.cast(nans, target).view(torch.uint8).tolist() == [0xFF, 0x7F] * 20


def test_same_dtype_returns_the_input(device):
    x = randn(3, device=device)
    assert po.cast(x, torch.float32) is x


def test_empty_and_uncovered_dtypes(device):
    assert po.cast(torch.empty(0, 3, device=device), torch.int8).shape == (0, 3)
    x = randn(7, device=device)
    assert torch.equal(po.cast(x, torch.complex64), x.to(torch.complex64))


def test_gradient_returns_in_the_source_dtype(device):
    x = randn(9, device=device).requires_grad_()
    seed = randn(9, device=device, dtype=torch.bfloat16)
    po.cast(x, torch.bfloat16).backward(seed)
    assert torch.equal(x.grad, seed.float())
    assert not po.cast(x, torch.int32).requires_grad
