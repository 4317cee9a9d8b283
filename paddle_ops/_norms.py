from collections.abc import Sequence

from torch import Tensor

from paddle_ops import _stock
from paddle_ops._routing import operators, own_operators


@_stock.scripted_as(_stock.layer_norm)
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
) -> Tensor:
    """`torch.nn.functional.layer_norm`. Beside a 16-bit input, the weight and bias may be float32.

    With `dim`, the normalised axes start there, and need not be the last. The result then has the strides of
    a contiguous or channels-last input.
    """
    sizes = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    ours = operators(input, weight, bias)
    return (_stock if ours is None else ours).layer_norm(input, sizes, weight, bias, eps, dim)


@_stock.scripted_as(_stock.rms_norm)
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    dim: int | None = None,
) -> Tensor:
    """`torch.nn.functional.rms_norm`, with the `dim` of `layer_norm`."""
    sizes = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    ours = operators(input, weight)
    return (_stock if ours is None else ours).rms_norm(input, sizes, weight, eps, dim)


@_stock.scripted_as(_stock.add_layer_norm)
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """Returns `layer_norm(input + residual, ...)` and that sum: in one pass, if shapes and dtypes agree."""
    sizes = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    ours = operators(input, residual, weight, bias)
    return (_stock if ours is None else ours).add_layer_norm(input, residual, sizes, weight, bias, eps)


@_stock.scripted_as(_stock.add_rms_norm)
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> tuple[Tensor, Tensor]:
    """As `add_layer_norm`, with `rms_norm`."""
    sizes = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    ours = operators(input, residual, weight)
    return (_stock if ours is None else ours).add_rms_norm(input, residual, sizes, weight, eps)


def layer_norm_forward(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    begin_norm_axis: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Paddle's `layer_norm`, over the axes from `begin_norm_axis` on. Returns `(y, mean, variance)`.

    The weight and bias are flat, or shaped like those axes. The variance is biased and excludes `eps`.
    Both statistics are shaped like the axes before, and are float32 for a 16-bit input.
    """
    return own_operators(input, weight, bias).layer_norm_forward(input, weight, bias, eps, begin_norm_axis)


def layer_norm_grad(
    grad_output: Tensor,
    input: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-5,
    begin_norm_axis: int = -1,
    output_mask: Sequence[bool] = (True, True, True),
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Paddle's `layer_norm_grad`, from the statistics of `layer_norm_forward`.

    Returns `(dx, dweight, dbias)`, with None where `output_mask` is false. The last two have the weight's
    shape and dtype; without a weight they are flat, in the dtype of `grad_output`.
    """
    return own_operators(grad_output, input, mean, variance, weight).layer_norm_grad(
        grad_output, input, mean, variance, weight, eps, begin_norm_axis, output_mask
    )
