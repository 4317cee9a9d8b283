"""Fast CUDA kernels for PyTorch: recurrent layers, norms, softmax, cross-entropy, fc and cast."""

from paddle_ops import _stored, debug, nn  # noqa: F401  (the first registers itself)
from paddle_ops._convert import convert, revert
from paddle_ops._interop import inductor as _inductor
from paddle_ops._interop.override import override
from paddle_ops._loading import build as _facts
from paddle_ops._ops.cast import cast
from paddle_ops._ops.cross_entropy import cross_entropy
from paddle_ops._ops.group_norm import group_norm
from paddle_ops._ops.linear import fc, gated_linear, linear
from paddle_ops._ops.linear_cross_entropy import linear_cross_entropy
from paddle_ops._ops.norm import (
    add_layer_norm,
    add_rms_norm,
    layer_norm,
    layer_norm_forward,
    layer_norm_grad,
    rms_norm,
)
from paddle_ops._ops.recurrent import dynamic_gru, gru, lstm
from paddle_ops._ops.scan import scan
from paddle_ops._ops.softmax import log_softmax, softmax

_inductor.register_when_imported()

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
    "group_norm",
    "gru",
    "layer_norm",
    "layer_norm_forward",
    "layer_norm_grad",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "lstm",
    "nn",
    "override",
    "revert",
    "rms_norm",
    "scan",
    "softmax",
]
