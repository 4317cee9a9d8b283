import math

import torch
from torch import Tensor
from torch.nn import functional

from paddle_ops._interop.inductor import private_formula
from paddle_ops._interop.routing import formula_of, route, route_to_kernels
from paddle_ops._loading import extension
from paddle_ops._ops.activation import ACTIVATIONS, activate, activation_gradient
from paddle_ops._ops.cast import widen
from paddle_ops._ops.norm import as_float, is_wider


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm` of `[N, C, ...]`, and then any activation of `linear`.

    Beside a 16-bit input, the weight and bias may be float32. A channels-last input gives a channels-last
    result, and any other a contiguous one.
    """
    return route(input, weight, bias).group_norm(input, num_groups, weight, bias, eps, activation)


def group_norm_in_torchs_layout(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str | None = None,
) -> Tensor:
    """Whether torch keeps a channels-last layout depends on its version, and on the device."""
    if isinstance(input, Tensor) and (input.is_nested or not input.is_contiguous()):
        if torch.compiler.is_compiling() or route_to_kernels(input, weight, bias) is None:
            return activate(functional.group_norm(input, num_groups, weight, bias, eps), activation)
        input = extension.in_torchs_group_layout(input)
    return route(input, weight, bias).group_norm(input, num_groups, weight, bias, eps, activation)


def _in_layout(images: Tensor, channels_last: bool) -> Tensor:
    last = images.dim() - 1  # the older ONNX exporter takes no negative axis here
    return images.movedim(1, last).contiguous().movedim(last, 1) if channels_last else images.contiguous()


@formula_of("group_norm")
def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    # On a channels-last input, torch's forward-mode AD fails, and its older GPU kernels drop that layout.
    is_permuted = isinstance(input, Tensor) and input.dim() > 2 and not input.is_contiguous()
    x = input.contiguous() if is_permuted else input
    if is_wider(weight, input) or is_wider(bias, input):
        y = functional.group_norm(x.float(), num_groups, as_float(weight), as_float(bias), eps)
        y = activate(y, activation).to(input.dtype)
    else:
        y = activate(functional.group_norm(x, num_groups, weight, bias, eps), activation)
    return _in_layout(y, input.movedim(1, input.dim() - 1).is_contiguous()) if is_permuted else y


# ---- The private operators. Their formulas see a tensor as [batch, groups, a group's channels, pixels].

_GROUP_AXES = [2, 3]


def _in_groups(images: Tensor, groups: int) -> Tensor:
    batch, channels, *pixels = images.shape
    return widen(images).reshape(batch, groups, channels // groups, math.prod(pixels))


def _statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x, _GROUP_AXES, correction=0)
    return mean, (variance + eps).rsqrt()


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (*x.shape[1:3], 1)
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


@private_formula("_group_norm_forward")
def _forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int,
    eps: float,
    activation: int,
    channels_last: bool,
    widens: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and each group's mean and inverse deviation."""
    x = _in_groups(input, groups)
    mean, inverse_deviation = _statistics(x, eps)
    normalized = (x - mean[..., None, None]) * inverse_deviation[..., None, None]
    y = activate(_affine(normalized, weight, bias), ACTIVATIONS[activation]).reshape(input.shape)
    return _in_layout(y if widens else y.to(input.dtype), channels_last), mean, inverse_deviation


@private_formula("_group_norm_backward")
def _backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    eps: float,
    activation: int,
    channels_last: bool,
    wide_parameters: bool,
    mask: list[bool],
) -> tuple[Tensor, ...]:
    """Returns the gradients of the input, the weight and the bias."""
    x, grad = (_in_groups(each, mean.shape[1]) for each in (input, grad_output))
    if torch.is_grad_enabled() and input.requires_grad:  # a higher derivative must see how these depend on it
        mean, inverse_deviation = _statistics(x, eps)
    scale, name = inverse_deviation[..., None, None], ACTIVATIONS[activation]
    normalized = (x - mean[..., None, None]) * scale
    preactivation = _affine(normalized, weight, bias)
    grad = activation_gradient(grad, name, preactivation, activate(preactivation, name))

    plane_sums = [each.sum(-1, keepdim=True) for each in (grad * normalized, grad)]
    slope, offset = (
        _affine(sums, weight, None).mean(_GROUP_AXES, keepdim=True) / x.shape[-1] for sums in plane_sums
    )
    dx = (_affine(grad, weight, None) - offset - normalized * slope) * scale
    grads = [_in_layout(dx.reshape(input.shape).to(input.dtype), channels_last)]
    grads += [sums.sum(0).flatten().to(x.dtype if wide_parameters else input.dtype) for sums in plane_sums]
    return tuple(
        each if is_wanted else each.new_empty(0) for each, is_wanted in zip(grads, mask, strict=True)
    )
