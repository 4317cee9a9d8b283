"""Inputs of each type and layout."""

import pytest
import torch

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
floats = pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: str(dtype).removeprefix("torch."))


def randn(*shape, dtype=torch.float32, device="cuda", scale=1.0, shift=0.0):
    return (torch.randn(shape, device=device, dtype=torch.float64) * scale + shift).to(dtype)


def misaligned(tensor):
    """The same values, contiguous, one element past an aligned address."""
    # Kernels may read and discard the rest of the first pack, so it must not look unwritten to initcheck.
    buffer = tensor.new_full([tensor.numel() + 1], torch.nan if tensor.is_floating_point() else 1)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def transposed(tensor):
    """The same values, with the first axis innermost."""
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def in_wider_rows(tensor, gap=8):
    """The same values, with so many NaNs after each row."""
    return torch.nn.functional.pad(tensor, (0, gap), value=torch.nan)[..., :-gap]


def views_of(tensor):
    """Its rows a pack apart, an element apart, misaligned and transposed."""
    return [in_wider_rows(tensor), in_wider_rows(tensor, 1), misaligned(tensor), transposed(tensor)]


def describe(tensors):
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
