"""Every use of what torch keeps private in Python. tests/test_torch_internals.py has a test for each name.

Dynamo and Inductor are imported late, because they take seconds.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Module
from torch.nn.modules import module as every_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

# ---- Who is watching.

_compiler: Any = torch.compiler
_HAS_EXPORTING_FLAG = hasattr(_compiler, "_is_exporting_flag")


def is_stand_in(tensor: Tensor) -> bool:
    """Whether a compiler made it, in place of a plain tensor."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def overrides_torch(kind: type) -> bool:
    disabled = torch._C._disabled_torch_function_impl
    return kind is not Tensor and getattr(kind, "__torch_function__", disabled) is not disabled


def has_function_mode() -> bool:
    """torch.set_default_device is a mode too, but one that changes only how tensors are made."""
    return any(not isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


def is_exporting() -> bool:
    """torch 2.11's public function is true under torch.compile too. 2.16 has no flag, and needs none."""
    return _compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else _compiler.is_exporting()


def is_under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Hides the block from torch.jit.trace."""
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def is_autocast_operator(name: str) -> bool:
    """Whether autocast on a GPU casts the arguments of torch's operator of this name."""
    overloads = getattr(torch.ops.aten, name, None)
    return overloads is not None and any(
        torch._C._dispatch_has_kernel_for_dispatch_key(getattr(overloads, each).name(), "AutocastCUDA")
        for each in overloads.overloads()
        if torch._C._dispatch_has_kernel(getattr(overloads, each).name())
    )


# ---- Modules.


def parameters_of(module: Module, ours: type, names: Sequence[str] | None = None) -> list[Any]:
    """What `getattr` gives, without its failed search of the instance and the class, at 0.3 us a name.

    That search finds something only in a subclass of `ours`, or where the instance was given such a name.
    Without `names`, gives all of a recurrent layer's.
    """
    attributes = module.__dict__
    names = attributes["_flat_weights_names"] if names is None else names
    own = attributes["_parameters"] if type(module) is ours else {}
    return [own[name] if name in own and name not in attributes else getattr(module, name) for name in names]


def weight_and_bias(module: Module, ours: type) -> tuple[Any, Any]:
    """The same for these two, without the loop, which would cost half of what it saves."""
    attributes = module.__dict__
    own = attributes["_parameters"]
    if (
        type(module) is ours
        and "weight" in own
        and "bias" in own
        and "weight" not in attributes
        and "bias" not in attributes
    ):
        return own["weight"], own["bias"]
    return module.weight, module.bias


def children_of(module: Module) -> dict[str, Any]:
    """Unlike `named_children`, this keeps a child that appears twice."""
    return module._modules


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_wrapped(module: Module) -> bool:
    return (
        "forward" in module.__dict__
        or module._compiled_call_impl is not None
        or type(module).__call__ is not Module.__call__
    )


def flatten_weights(rnn: torch.nn.RNNBase) -> None:
    """Into the one buffer that cuDNN wants."""
    rnn._init_flat_weights()


class RNNWithWeightList(torch.nn.RNNBase):
    """TorchScript cannot look parameters up by name, so it reads the list that torch keeps for cuDNN."""

    _flat_weights: list[Tensor]  # type: ignore[assignment]

    def _refresh_weight_list(self) -> None:
        self._update_flat_weights()

    def _weight_list(self) -> list[Tensor]:
        return self._flat_weights


# ---- Dynamo.


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, without importing Dynamo."""
    return torch._disable_dynamo(function)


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


def hide_from_fake_kernel(operator: Any, argument: str) -> None:
    """Fake tensors refuse an operator with tensors on two devices. This one must not shape the results."""
    position = [each.name for each in operator._schema.arguments].index(argument)

    def run(mode: Any, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        others = (*arguments[:position], None, *arguments[position + 1 :])
        return mode.__torch_dispatch__(function, types, others, keywords)

    torch.library.register_torch_dispatch(operator, FakeTensorMode, run)


# ---- Inductor.

DECOMPOSITION_TABLE = "torch._inductor.decomposition"


def register_decompositions(decompositions: dict[Any, Callable[..., Any]]) -> None:
    """One that returns NotImplemented keeps its operator."""
    table = sys.modules[DECOMPOSITION_TABLE]
    for operator, decomposition in decompositions.items():
        table.register_decomposition(operator)(_or_kernel(operator, decomposition))
    table.fast_random_decomps.cache_clear()  # a copy of the table, if something was compiled already


def _or_kernel(operator: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor calls an operator that has a decomposition only once it has been told that it may."""

    def decompose(*arguments: Any) -> Any:
        from torch._inductor import lowering  # which imports the table, and so cannot come before it

        results = decomposition(*arguments)
        if results is NotImplemented and operator not in lowering.lowerings:
            lowering.make_fallback(operator, lowering.constrain_to_fake_tensors, override_decomp=True)
        return results

    return decompose


def compiles_ahead_of_time() -> bool:
    from torch._inductor.virtualized import V

    return V.aot_compilation is True
