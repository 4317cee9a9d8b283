"""The reference as operators, which is how C++ reaches it. Traced programs name them, so none may go."""

from collections.abc import Callable
from typing import Any

import torch

from paddle_ops import _onnx, _reference, _reference_rnn

_library = torch.library.Library("paddle_ops", "FRAGMENT")


def _register(
    function: Callable[..., Any],
    schema: str | None = None,
    *,
    loops: bool = False,
    for_onnx: Callable[..., Any] | None = None,
) -> None:
    # A trace of the loop itself would fit only one number of steps.
    traceable = torch.jit.script_if_tracing(function) if loops else function

    def run(*arguments: Any) -> Any:
        if for_onnx and torch.onnx.is_in_onnx_export():
            return for_onnx(*arguments)
        return traceable(*arguments)

    name = f"_reference_{function.__name__}"
    _library.define(name + (schema or torch.library.infer_schema(function, mutates_args=())))
    # With a kernel for Tracer, a trace records the torch operators inside, and so needs none of ours.
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Tracer"):
        _library.impl(name, run, key)


_register(_reference.softmax)
_register(_reference.softmax_grad)
_register(_reference.cross_entropy_grad)
_register(_reference.layer_norm)
_register(_reference.layer_norm_grad)
_register(_reference.linear)
_register(
    _reference.linear_grad,
    "(Tensor? grad_output, Tensor? grad_preactivation, Tensor? input, Tensor? weight, Tensor? saved, "
    "str activation) -> (Tensor?, Tensor?, Tensor)",
)
_register(
    _reference.gated_linear_grad,
    "(Tensor? grad_output, Tensor? grad_gate_sums, Tensor? grad_up_sums, Tensor? input, Tensor? gate_weight, "
    "Tensor? up_weight, Tensor gate_sums, Tensor up_sums, str activation) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor, Tensor)",
)
_register(_reference_rnn.gru, loops=True)
_register(_reference_rnn.rnn_layer, loops=True, for_onnx=_onnx.rnn_layer)
_register(_reference_rnn.dynamic_gru, loops=True)
