"""Inputs of each type and layout."""

import pytest
import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: str(dtype).removeprefix("torch."))


def randn(*shape, dtype=torch.float32, device="cuda", scale=1.0, shift=0.0):
    return (torch.randn(shape, device=device, dtype=torch.float64) * scale + shift).to(dtype)


def misaligned(tensor):
    """The same values, contiguous, one element past an aligned address."""
    buffer = tensor.new_empty(tensor.numel() + 1)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    """The same values, with the first axis innermost."""
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def describe(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
