"""Fast CUDA kernels for PyTorch: fc, cast, norms, recurrent layers, softmax and cross-entropy."""

from paddle_ops import _inductor, _reference_operators, debug, nn  # noqa: F401  (two register themselves)
from paddle_ops._cast import cast
from paddle_ops._convert import convert, revert
from paddle_ops._extension import build as _facts
from paddle_ops._fc import fc, gated_linear, linear
from paddle_ops._norms import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    layer_norm_forward,
    layer_norm_grad,
    rms_norm,
)
from paddle_ops._override import override
from paddle_ops._rnn import dynamic_gru, gru, lstm
from paddle_ops._softmax import cross_entropy, log_softmax, softmax

__version__: str = _facts["version"]

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "cast",
    "convert",
    "cross_entropy",
    "debug",
    "dynamic_gru",
    "fc",
    "gated_linear",
    "gru",
    "layer_norm",
    "layer_norm_forward",
    "layer_norm_grad",
    "linear",
    "log_softmax",
    "lstm",
    "nn",
    "override",
    "revert",
    "rms_norm",
    "softmax",
]
