"""torch's tracers single out its own modules by class. These patches tell them about ours, and no others."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def let_dynamo_trace(rnn_class: type[torch.nn.Module]) -> None:
    """Exempts one class from Dynamo's refusal of every subclass of torch's RNN modules.

    Dynamo's own switch, `allow_rnn`, is global: left on, it would make torch unroll the user's other RNNs.
    """
    from torch._dynamo import config  # imported late, because it takes a second
    from torch._dynamo.variables.builder import VariableBuilder

    wrap_module = VariableBuilder.wrap_module

    @functools.wraps(wrap_module)
    def wrap_module_allowing(builder: Any, value: Any) -> Any:
        if not isinstance(value, rnn_class):
            return wrap_module(builder, value)
        with config.patch(allow_rnn=True):
            return wrap_module(builder, value)

    VariableBuilder.wrap_module = wrap_module_allowing  # type: ignore[method-assign, assignment]
    # Beside torch's RNNs Dynamo gives up the whole caller. Beside ours it would go on to this, and fail.
    torch._dynamo.disallow_in_graph(torch._pad_packed_sequence)


def let_fx_keep_whole(is_whole: Callable[[torch.nn.Module], bool]) -> None:
    """torch.fx calls torch's own modules as they are, and traces through others, which fails in a GRU."""
    is_leaf_module = torch.fx.Tracer.is_leaf_module

    @functools.wraps(is_leaf_module)
    def is_leaf_or_ours(tracer: torch.fx.Tracer, m: torch.nn.Module, module_qualified_name: str) -> bool:
        return is_whole(m) or is_leaf_module(tracer, m, module_qualified_name)

    torch.fx.Tracer.is_leaf_module = is_leaf_or_ours  # type: ignore[method-assign, assignment]
