"""Subclasses of torch's modules, with the same constructors, initialisation and `state_dict` keys."""

from paddle_ops.nn import _fx
from paddle_ops.nn._gru import GRU
from paddle_ops.nn._gru_cell import GRUCell
from paddle_ops.nn._layer_norm import LayerNorm
from paddle_ops.nn._linear import Linear
from paddle_ops.nn._softmax import LogSoftmax, Softmax

__all__ = ["GRU", "GRUCell", "LayerNorm", "Linear", "LogSoftmax", "Softmax"]

# Pickles then name the public path, and outlive any move of the private files.
for _name in __all__:
    globals()[_name].__module__ = __name__

# Subclasses are traced through, as those of torch's modules are, but for the two whose code fx cannot follow.
_fx.let_fx_keep_whole(
    lambda module: (
        type(module).__module__ == __name__ or type(module).forward in (GRU.forward, GRUCell.forward)
    )
)
