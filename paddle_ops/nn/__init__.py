"""Subclasses of torch's modules, with the same constructors, initialisation and `state_dict` keys."""

from paddle_ops.nn import _fx
from paddle_ops.nn._linear import Linear
from paddle_ops.nn._norms import LayerNorm, RMSNorm
from paddle_ops.nn._rnn import GRU, LSTM, RNN
from paddle_ops.nn._rnn_cells import GRUCell, LSTMCell, RNNCell
from paddle_ops.nn._softmax import CrossEntropyLoss, LogSoftmax, Softmax

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "CrossEntropyLoss",
    "GRUCell",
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

# Subclasses are traced through, as those of torch's modules are, but for those whose code fx cannot follow.
_RECURRENT_FORWARDS = [kind.forward for kind in (GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell)]
_fx.let_fx_keep_whole(
    lambda module: type(module).__module__ == __name__ or type(module).forward in _RECURRENT_FORWARDS
)
