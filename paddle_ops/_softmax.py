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


@_stock.scripted_as(_stock.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`, for logits `[C]` or `[N, C, ...]`, without making probabilities.

    The kernels take int64 class indices. There a target outside the classes makes its loss and gradient NaN.
    """
    ours = operators(input, target, weight)
    if ours is None or reduction == "elementwise_mean":  # which torch still takes, with a warning
        ours = _stock
    return ours.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)
