"""Dynamo and torch.fx single out torch's own modules by class. These patches tell them about ours.

Each is applied when the first module that needs it is made. Dynamo takes seconds to import.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode


@functools.cache
def let_fx_keep_whole(is_whole: Callable[[torch.nn.Module], bool]) -> None:
    """torch.fx calls torch's own modules as they are, and traces through others, which fails in a GRU."""
    is_leaf_module = torch.fx.Tracer.is_leaf_module

    @functools.wraps(is_leaf_module)
    def is_leaf_or_ours(tracer: torch.fx.Tracer, m: torch.nn.Module, module_qualified_name: str) -> bool:
        return is_whole(m) or is_leaf_module(tracer, m, module_qualified_name)

    torch.fx.Tracer.is_leaf_module = is_leaf_or_ours  # type: ignore[method-assign, assignment]


@functools.cache
def let_dynamo_trace(rnn_class: type[torch.nn.Module]) -> None:
    """Exempts one class from Dynamo's refusal of every subclass of torch's RNN modules.

    Dynamo's own switch, `allow_rnn`, is global: left on, it would make torch unroll the user's other RNNs.
    """
    from torch._dynamo import config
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


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing Dynamo."""
    disabled = torch._disable_dynamo(function)

    def call(*arguments: Any) -> Any:
        is_loaded = torch.compiler.is_dynamo_compiling() or "torch._dynamo" in sys.modules
        return (disabled if is_loaded else function)(*arguments)

    return call


def hide_from_fake_kernel(operator: Any, argument: str) -> None:
    """Fake tensors refuse an operator with tensors on two devices. This one must not shape the results."""
    position = [each.name for each in operator._schema.arguments].index(argument)

    def run(mode: Any, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        others = (*arguments[:position], None, *arguments[position + 1 :])
        return mode.__torch_dispatch__(function, types, others, keywords)

    torch.library.register_torch_dispatch(operator, FakeTensorMode, run)
