from torch import Tensor

from paddle_ops import _stock
from paddle_ops._routing import operators, own_operators


@_stock.scripted_as(_stock.linear)
def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`activation(input @ weight.T + bias)`, for input `[..., K]`, weight `[N, K]` and bias `[N]`.

    The activation is None, "relu", "gelu" (erf), "gelu_tanh", "silu", "sigmoid" or "tanh".
    """
    ours = operators(input, weight, bias)
    return (_stock if ours is None else ours).linear(input, weight, bias, activation)


@_stock.scripted_as(_stock.gated_linear)
def gated_linear(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    activation: str | None = "silu",
) -> Tensor:
    """`linear(input, gate_weight, gate_bias, activation) * linear(input, up_weight, up_bias)`.

    Both weights are `[N, K]`, and are read where they lie.
    """
    ours = operators(input, gate_weight, up_weight, gate_bias, up_bias)
    return (_stock if ours is None else ours).gated_linear(
        input, gate_weight, up_weight, gate_bias, up_bias, activation
    )


def fc(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    in_num_col_dims: int = 1,
    padding_weights: bool = False,
) -> Tensor:
    """Paddle's `fc`: `activation(input @ weight + bias)`, for weight `[K, N]` and bias `[N]` or `[1, N]`.

    The first `in_num_col_dims` axes of the input stay, and the others are flattened to K. With
    `padding_weights` the weight is `[K + 4, N + 4]`, and only `weight[:K, :N]` counts.
    """
    return own_operators(input, weight, bias).fc(
        input, weight, bias, activation, in_num_col_dims, padding_weights
    )
