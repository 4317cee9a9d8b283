"""Subclasses of torch's modules, with the same constructors, initialisation and `state_dict` keys."""

from paddle_ops.nn._gru import GRU, GRUCell
from paddle_ops.nn._layer_norm import LayerNorm
from paddle_ops.nn._linear import Linear
from paddle_ops.nn._softmax import LogSoftmax, Softmax

__all__ = ["GRU", "GRUCell", "LayerNorm", "Linear", "LogSoftmax", "Softmax"]

# Pickles then name the public path, and outlive any move of the private files.
for _name in __all__:
    globals()[_name].__module__ = __name__
