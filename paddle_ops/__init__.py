"""Fast CUDA kernels for PyTorch: fc, cast, layer_norm, GRU, LSTM and softmax."""

from paddle_ops import _inductor, _reference_operators, debug, nn  # noqa: F401  (two register themselves)
from paddle_ops._cast import cast
from paddle_ops._convert import convert, revert
from paddle_ops._extension import build as _facts
from paddle_ops._fc import fc, linear
from paddle_ops._layer_norm import layer_norm, layer_norm_forward, layer_norm_grad
from paddle_ops._override import override
from paddle_ops._rnn import dynamic_gru, gru, lstm
from paddle_ops._softmax import log_softmax, softmax

__version__: str = _facts["version"]

__all__ = [
    "cast",
    "convert",
    "debug",
    "dynamic_gru",
    "fc",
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
    "softmax",
]
