import functools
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
