import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from paddle_ops._interop.inductor import LONG_ROW, has_few_rows, is_known, private_formula
from paddle_ops._interop.routing import formula_of, formulas, route
from paddle_ops._loading import extension
from paddle_ops._ops.cast import widen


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

    The kernels take int64 class indices. As in torch, one outside the classes fails an assertion on the GPU.
    """
    # torch still takes this old name, with a warning.
    operators = formulas if reduction == "elementwise_mean" else route(input, target, weight)
    return operators.cross_entropy(input, target, weight, ignore_index, reduction, label_smoothing)


@formula_of("cross_entropy")
def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    return functional.cross_entropy(
        input, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )


def _keeps_kernel(input: Tensor, target: Tensor, weight: Tensor | None, axis: int, *_: Any) -> bool:
    if not (is_known(math.prod(input.shape[axis + 1 :]) == 1) and is_known(input.shape[axis] >= LONG_ROW)):
        return False
    # Float32 logits have often just been cast, and Inductor never stores those.
    return input.dtype.itemsize == 2 or has_few_rows(input, input.shape[axis])


def _class_weights(logits: Tensor, weight: Tensor | None, axis: int) -> Tensor:
    weights = logits.new_ones(logits.shape[axis]) if weight is None else weight
    return weights.view(-1, *[1] * (logits.dim() - 1 - axis))


def _labels(
    logits: Tensor, target: Tensor, weight: Tensor | None, axis: int, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's class, its weight, and whether the row is ignored, with an axis of 1 for the classes."""
    is_ignored = (target == ignore_index).unsqueeze(axis)
    classes = target.unsqueeze(axis).masked_fill(is_ignored, 0)
    # Indexing would count a negative label from the end. Past the end it fails the check of its bounds.
    classes = classes.masked_fill(classes < 0, logits.shape[axis])
    return classes, logits.new_ones(classes.shape) if weight is None else weight[classes], is_ignored


@private_formula("_cross_entropy_forward", _keeps_kernel)
def _forward(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    axis: int,
    reduction: int,
    ignore_index: int,
    smoothing: float,
    widens: bool,
    saves: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the loss, the normalizers and the totals of csrc/api/cross_entropy.h."""
    x = widen(input)
    largest = x.amax(axis, keepdim=True)
    log_sum = (x - largest).exp().sum(axis, keepdim=True).log()
    logarithms, weights = x - largest - log_sum, _class_weights(x, weight, axis)
    classes, label_weights, is_ignored = _labels(x, target, weight, axis, ignore_index)
    losses = (smoothing - 1) * label_weights * logarithms.gather(axis, classes)
    if smoothing > 0:
        losses = losses - smoothing * (logarithms * weights).mean(axis, keepdim=True)
    losses, kind = losses.masked_fill(is_ignored, 0).squeeze(axis), extension.reductions[reduction]
    divisor = label_weights.masked_fill(is_ignored, 0).sum() if kind == "mean" else x.new_ones(())
    loss = losses.contiguous() if kind == "none" else losses.sum() / divisor
    normalizers = torch.stack([largest.squeeze(axis), log_sum.squeeze(axis)], -1).contiguous()
    return (
        loss if widens else loss.to(input.dtype),
        normalizers if saves else x.new_empty(0),
        torch.stack([divisor, weights.sum() if smoothing > 0 else x.new_zeros(())]),
    )


@private_formula("_cross_entropy_backward")
def _backward(
    grad_loss: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizers: Tensor,
    totals: Tensor,
    axis: int,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    """This is elementwise, so Inductor does as well as our kernel, and can fuse it with a cast."""
    x = widen(input)
    largest, log_sum = (each.unsqueeze(axis) for each in normalizers.unbind(-1))
    # A higher derivative must see that the normalizers depend on the logits.
    is_differentiated = torch.is_grad_enabled() and input.requires_grad
    probabilities = x.softmax(axis) if is_differentiated else (x - largest - log_sum).exp()
    classes, label_weights, is_ignored = _labels(x, target, weight, axis, ignore_index)
    scale = (grad_loss / totals[0]).expand(target.shape).unsqueeze(axis).masked_fill(is_ignored, 0)
    weights = _class_weights(x, weight, axis)
    is_label = torch.arange(len(weights), device=target.device).view(weights.shape) == classes
    label_scale = scale * (1 - smoothing) * label_weights
    grad = label_scale * probabilities - label_scale.where(is_label, 0)
    if smoothing > 0:
        grad = grad + scale * smoothing * (weights.mean() * probabilities - weights / len(weights))
    return grad.to(input.dtype).contiguous()
