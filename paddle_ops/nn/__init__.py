"""Subclasses of torch's modules, with the same constructors, initialisation and `state_dict` keys."""

from paddle_ops.nn._cells import GRUCell, LSTMCell, RNNCell
from paddle_ops.nn._layers import GRU, LSTM, RNN
from paddle_ops.nn._linear import Linear
from paddle_ops.nn._norms import GroupNorm, LayerNorm, RMSNorm
from paddle_ops.nn._softmax import CrossEntropyLoss, LogSoftmax, Softmax

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "CrossEntropyLoss",
    "GRUCell",
    "GroupNorm",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "LogSoftmax",
    "RMSNorm",
    "RNNCell",
    "Softmax",
]

# Pickles then name the public path, and outlive any move of the private files.
for _name in __all__:
    globals()[_name].__module__ = __name__
