import torch
from torch import Tensor

from paddle_ops._extension import operators


def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax` along any axis. The result is contiguous.

    With `dtype`, the input is cast first; from 16 bits to float32 that takes no extra pass.
    """
    return operators(input).softmax(input, dim, dtype)


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`, with the arguments of `softmax`."""
    return operators(input).log_softmax(input, dim, dtype)
