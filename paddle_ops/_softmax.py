import torch
from torch import Tensor

from paddle_ops import _stock
from paddle_ops._routing import operators


@_stock.scripted_as(_stock.softmax)
def softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.softmax` along any axis. The result is contiguous.

    With `dtype`, the input is cast first; from 16 bits to float32 that takes no extra pass.
    """
    ours = operators(input)
    return (_stock if ours is None else ours).softmax(input, dim, dtype)


@_stock.scripted_as(_stock.log_softmax)
def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`, with the arguments of `softmax`."""
    ours = operators(input)
    return (_stock if ours is None else ours).log_softmax(input, dim, dtype)
