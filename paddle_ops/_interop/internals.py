"""What we read of torch's private state. tests/interop/test_internals.py has a test for each name."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.nn import Module
from torch.nn.modules import module as every_module
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from paddle_ops._interop.patched import watch

# ---- Modes, tracers and compilers.

_compiler: Any = torch.compiler
_HAS_EXPORTING_FLAG = hasattr(_compiler, "_is_exporting_flag")


def is_compilers_tensor(tensor: Tensor) -> bool:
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


def is_in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hides the block from modes, and from torch.jit.trace."""
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


class FakeDispatchMode(TorchDispatchMode):
    """Hands `on_operator` each of torch's operators that is called on its tensors, which have no values."""

    def __init__(self) -> None:
        super().__init__()
        self._fakes = FakeTensorMode()

    def on_operator(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, target: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:  # an operator that `on_operator` calls arrives whole, since it has passed by autograd
            parts = target.decompose(*args, **kwargs or {}) if target.namespace == "aten" else NotImplemented
        return self.on_operator(target, args, kwargs or {}) if parts is NotImplemented else parts

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._fakes, self:
            yield

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Tensor:
        return FakeTensor(self._fakes, torch.empty(shape, dtype=dtype, device="meta"), device)


def writes_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def decomposition_of(operator: Any) -> Callable[..., Any] | None:
    """An operator in terms of simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


def process_groups() -> dict[Any, Any]:
    """The dict in which torch.distributed lists them, for as long as the process lives."""
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_pg_map", {})


# ---- Tensors.

_Subclass = TypeVar("_Subclass", bound="TensorWithoutValues")


class TensorWithoutValues(Tensor):
    """For a subclass whose `__torch_function__` computes everything. What gets past that raises `REFUSAL`."""

    REFUSAL: str

    @classmethod
    def create(
        cls: type[_Subclass],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool,
    ) -> _Subclass:
        tensor = Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device, requires_grad=requires_grad
        )
        if requires_grad:  # a custom autograd function would otherwise lose its gradient here, in silence
            tensor.describe(Tensor.register_hook, (tensor, cls.__torch_dispatch__), {})
        return tensor

    @staticmethod
    def describe(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls a function that needs no values."""
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError(cls.REFUSAL)


def version_of(tensor: Tensor) -> int:
    """Counts the writes in place, which inference tensors do not."""
    return 0 if tensor.is_inference() else tensor._version


def map_instances(kind: type, function: Callable[[Any], Any], nested: Any) -> Any:
    return tree_map_only(kind, function, nested)


flatten, unflatten, leaves_of = tree_flatten, tree_unflatten, tree_leaves


# ---- Modules.

# Where `Module.__getattr__` looks, in order.
MODULE_REGISTRIES = ("_parameters", "_buffers", "_modules")


def parameters_of(module: Module, ours: type, names: Sequence[str] | None = None) -> list[Any]:
    """What `getattr` gives, without its failed search of the instance and the class, at 0.3 us a name.

    That search finds something only in a subclass of `ours`, or where the instance was given such a name.
    Without `names`, this gives all of a recurrent layer's parameters.
    """
    attributes = module.__dict__
    names = attributes["_flat_weights_names"] if names is None else names
    own = attributes["_parameters"] if type(module) is ours else {}
    return [own[name] if name in own and name not in attributes else getattr(module, name) for name in names]


def weight_and_bias(module: Module, ours: type) -> tuple[Any, Any]:
    """`parameters_of` for these two, without the loop, which would cost half of what it saves."""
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


def registered(module: Module, registry: str) -> dict[str, Any]:
    """A module's own "parameters" or "modules", read without any of its code. A child may appear twice."""
    return module.__dict__.get(f"_{registry}", {})


def is_bare(module: Module) -> bool:
    """Whether a call of the module is just a call of its class's `forward`, but for global hooks."""
    own = module.__dict__
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
        or own.get("_compiled_call_impl")
        or type(module).__call__ is not Module.__call__
    )


def is_bare_but_for_fsdp(module: Module) -> bool:
    """`is_bare`, but for the hooks of `fully_shard`, which never look at a module's values."""
    own = module.__dict__
    hooks = [*own["_forward_pre_hooks"].values(), *own["_forward_hooks"].values()]
    if not all(getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.") for hook in hooks):
        return False
    unhooked = object.__new__(type(module))
    vars(unhooked).update(own, _forward_pre_hooks={}, _forward_hooks={})
    return is_bare(unhooked)


def call_with_forward(module: Module, forward: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Calls a module that `is_bare_but_for_fsdp`, with this function between its hooks."""
    if is_bare(module):
        return forward(input)
    vars(module)["forward"] = forward  # FSDP allows only one call of a module at a time
    try:
        return module(input)
    finally:
        del vars(module)["forward"]


_MODULE_CALL = Module._wrapped_call_impl
_is_call_patched = watch("nn.Module._wrapped_call_impl", "nn.Module._call_impl")


def has_global_hooks() -> bool:
    """A patch of `Module.__call__` counts as one."""
    return bool(
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or Module.__call__ is not _MODULE_CALL
        or _is_call_patched()
    )


def has_patched_recurrent_functions() -> bool:
    """torch's recurrent modules call `torch._VF`, which holds such a name only if somebody has set it."""
    return not _RECURRENT_FUNCTIONS.isdisjoint(_VF_ATTRIBUTES)


_VF_ATTRIBUTES = vars(torch._VF)
_RECURRENT_FUNCTIONS = frozenset(
    name + form for name in ("gru", "lstm", "rnn_tanh", "rnn_relu") for form in ("", "_cell")
)


def flatten_weights(rnn: torch.nn.RNNBase) -> None:
    """Puts the parameters into the one buffer that cuDNN wants."""
    rnn._init_flat_weights()
