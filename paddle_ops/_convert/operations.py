"""The calls and operators that the reader knows, and which of them become steps."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from paddle_ops._convert.attributes import Absent, Attributes
from paddle_ops._convert.program import (
    ABSENT,
    Bound,
    Unreadable,
    Value,
    example_of,
    is_plain,
    run_step,
    substitute,
    values_in,
)
from paddle_ops._interop.internals import has_global_hooks, is_bare
from paddle_ops._interop.patched import is_torchs
from paddle_ops.nn._linear import is_plain_linear

# What a tensor says without its values. Guards can ask the inputs and parameters for these.
METADATA = {"dtype", "device", "shape", "ndim", "is_cuda", "requires_grad", "layout"}
METADATA |= {"dim", "size", "stride", "numel", "is_contiguous", "is_floating_point", "len"}
# Writes in place that change only values, and so leave all of that as it was.
IN_PLACE = {"add_", "sub_", "mul_", "div_", "clamp_", "floor_", "bernoulli_", "relu_", "sigmoid_", "tanh_"}
_PURE_BUILTINS = (len, int, float, bool, min, max, abs, sum, tuple, list, range)
_LOOKUPS = {(op, kind) for op in ("getitem", "len") for kind in (dict, tuple, list)} | {("contains", dict)}
_HAS_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_QUERIES = {
    "is_autocast_enabled",
    "get_autocast_dtype",
    "is_grad_enabled",
    "is_scripting",
    "is_tracing",
    "is_compiling",
}
# Each of these gives the type that its tensors promote to.
_KEEPS_DTYPE = {
    "add",
    "sub",
    "mul",
    "div",
    "pow",
    "erf",
    "tanh",
    "sigmoid",
    "relu",
    "gelu",
    "silu",
    "dropout",
}


def _name_of(function: Callable[..., Any]) -> str:
    """One name for an operation, as a function, a method or an operator."""
    name = function.__name__
    name = name[1:] + "_" if name in ("iadd", "isub", "imul", "itruediv") else name
    return name.replace("truediv", "div")


def _stem(name: str) -> str:
    """torch defines `__rtruediv__` as `__rdiv__`, and `__neg__` as `neg`."""
    return name.replace("__", "").replace("true", "")


def _unpack(sequence: Any, count: int) -> tuple[Any, ...]:
    if len(items := tuple(sequence)) != count:
        raise ValueError(f"expected {count} values to unpack, but got {len(items)}")
    return items


class Operations(Attributes):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Value] = []
        self.args: tuple[Any, ...] = ()  # those of the call that is read
        self._unknown_call: str | None = None

    def call_python(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def users_of(self, value: Value) -> list[Value]:
        return [step for step in self.steps if value in step.operands()]

    def check_state_is_known(self) -> None:
        """A child that we cannot read may change anything, so nothing may be read after its call."""
        if self._unknown_call:
            raise Unreadable(self._unknown_call)

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) is Value and owner.is_tensor:
            member = self._torchs(self.class_attribute(Tensor, name), name)
            if not owner.is_step:  # a tensor can have attributes of its own
                self.require(f"{name!r} not in {self.alias(f'{owner.name}.__dict__')}")
            return self.apply(name, name, (owner,)) if member is None else Bound(f"{name}()", (owner,))
        if type(owner) is Value and type(owner.example) in (torch.device, torch.finfo):
            return self.apply(name, name, (owner,))
        self.check_state_is_known()
        return super().attribute(owner, name)

    def _torchs(self, member: Any, name: str) -> Any:
        """A member of torch or of Tensor, unless it has been replaced. None stands for a property."""
        if type(member) is Value and type(member.example).__name__ == "getset_descriptor":
            return None
        # `torch.relu = torch.tanh` uses only functions of torch.
        if not is_torchs(member) or _stem(member.__name__) != _stem(name):
            raise Unreadable(f"torch's {name} has been replaced")
        return member

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        example = example_of(function)
        if type(function) is Bound:
            return self.call(function.function, (*function.args, *args), function.kwargs | kwargs)
        if type(function) is str:
            return self.apply(function.removesuffix("()"), function, args, kwargs)
        if issubclass(type(example), Module):
            return self._call_module(function, args, kwargs)
        if function is object.__getattribute__:
            return self.plain_attribute(args[0], self.pin(args[1]))
        if (
            function is dict.get
            and len(args) > 1
            and type(args[0]) is Value
            and type(key := self.pin(args[1])) is str
        ):
            found = self.entry(args[0].example, args[0].name, key)
            return (*args[2:], None)[0] if found is ABSENT else found
        if function is getattr or function is hasattr:
            return self._probe_attribute(function is hasattr, *args)
        if function is inspect.signature and len(args) == 1 and type(args[0]) is Bound and not args[0].kwargs:
            # transformers' `apply_chunking_to_forward` counts a method's parameters.
            return SimpleNamespace(
                parameters=self.ask(_parameter_names, args[0].function)[len(args[0].args) :]
            )
        if function is isinstance or function is torch.is_tensor:
            return self._is_instance(*args)
        is_math = type(function) is BuiltinFunctionType and function.__self__ is math
        if is_math or function is torch.finfo or any(function is each for each in _PURE_BUILTINS):
            return self.apply(function.__name__, function, args, kwargs)
        if is_torchs(function) and function.__name__ in _QUERIES:
            return self.apply(function.__name__, function, args, kwargs, is_constant=False)
        is_functional = type(function) is FunctionType and function.__globals__ is vars(functional)
        if is_functional or (is_torchs(function) and type(function) is not FunctionType):
            return self._call_torch(function, args, kwargs)
        if type(example) is FunctionType:
            return self.call_python(function, args, kwargs)
        raise Unreadable(f"it calls {getattr(function, '__name__', f'a {type(example).__name__}')}")

    def _call_torch(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        if not any(value.is_tensor for value in values_in((args, kwargs))):
            raise Unreadable(f"it calls {name}")
        if type(function) is FunctionType:  # most of these call their namesake in torch
            inner = self.entry(vars(torch), self.constant(vars(torch)), name)
            if inner is not ABSENT:
                self._torchs(inner, name)
        return self.apply(name, function, args, kwargs)

    def operate(self, function: Callable[..., Any], *args: Any) -> Any:
        """Applies one of Python's operators."""
        if type(args[0]) in (tuple, list, dict) and function is operator.getitem:
            return self.attempt(lambda: args[0][self.pin(args[1])])
        if any(type(each) is Value and each.is_tensor for each in args):
            for prefix in ("", "r"):
                if (member := self.class_attribute(Tensor, f"__{prefix}{function.__name__}__")) is not ABSENT:
                    self._torchs(member, f"__{prefix}{function.__name__}__")
        return self.apply(_name_of(function), function, args)

    def apply(
        self,
        op: str,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        is_constant: bool = True,
    ) -> Any:
        """Computes what is known now, and makes a step of the rest."""
        value = Value("", op=op, target=target, args=args, kwargs=kwargs or {})
        operands = value.operands()
        if any(each.is_step or (each.is_tensor and op not in METADATA) for each in operands):
            return self._add_step(value)

        examples, named_examples = substitute((args, value.kwargs), lambda each: each.example)
        first = type(examples[0]) if examples else type(None)
        # These only look at a tensor or into a container, and run no code of what that holds.
        only_looks = (op in METADATA and issubclass(first, Tensor)) or (op, first) in _LOOKUPS
        if not is_plain((*examples[only_looks:], *named_examples.values())) or (
            first is list and op[-1] == "_"
        ):
            raise Unreadable(f"it applies {op} to an object that we do not know")
        example = self.attempt(lambda: run_step(value, examples, named_examples), operands)
        if is_constant and not operands:
            return example
        loaded = self.load(example, self.expression(value))
        if type(loaded) is Value and not loaded.is_tensor:
            loaded.op, loaded.args = op, args
        return loaded

    def attempt(self, compute: Callable[[], Any], operands: Any = ()) -> Any:
        try:
            return compute()
        except (ArithmeticError, LookupError, TypeError, ValueError, RuntimeError) as error:
            # The module's own code must raise this error, but only for such a call.
            for each in operands:
                self.ask(_describe, each)
            raise Unreadable(f"it fails with: {error}") from None

    def _add_step(self, step: Value) -> Value:
        assert step.op is not None
        self.expression(step)  # refuses what a program could not pass on
        writes = step.op.endswith("_") or (
            step.op[0] == "i" and getattr(operator, step.op, None) is step.target
        )
        if (
            "out" in step.kwargs
            or (writes and step.op not in IN_PLACE)
            or step.op in ("backward", "register_hook")
        ):
            raise Unreadable(f"it calls {step.op}")
        if writes and not (type(step.args[0]) is Value and step.args[0].is_step):
            raise Unreadable("it writes to an input or a buffer in place")
        step.name = self.new_name()
        self.steps.append(step)
        return step

    def _call_module(self, module: Value, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        """A child is called as it is. Its `forward` shows what it is, and that it changes nothing."""
        step, label = (
            Value("", op="module", target=module, args=args, kwargs=kwargs),
            type(module.example).__name__,
        )
        if self.ask(has_global_hooks):
            raise Unreadable("there is a global hook")
        if self._unknown_call:
            return self._add_step(step)
        if self.ask(is_plain_linear, module) and len(args) == 1 and not kwargs:
            step.op = "projection"
            return self._add_step(step)
        outer, self.steps = self.steps, []
        try:
            if not self.ask(is_bare, module):
                raise Unreadable("it is hooked or wrapped")
            step.result = self.call(
                self.class_attribute(type(module.example), "forward"), (module, *args), kwargs
            )
            step.body = self.steps
        except Unreadable as error:
            self._unknown_call = self._unknown_call or f"its {label} cannot be read, since {error}"
        self.steps = outer
        return self._add_step(step)

    def _probe_attribute(self, only_asks: bool, owner: Any, name: Any, default: Any = ABSENT) -> Any:
        try:
            found = self.attribute(owner, self.pin(name))
        except Absent:
            if only_asks or default is not ABSENT:
                return False if only_asks else default
            raise
        return True if only_asks else found

    def _is_instance(self, value: Any, kinds: Any = Tensor) -> bool:
        example = example_of(value)
        kinds = kinds if type(kinds) is tuple else (kinds,)
        is_usual = all(type(kind) in (type, type(Tensor), type(torch.nn.Parameter)) for kind in kinds)
        if not is_usual or type(value) is Bound or (type(value) is Value and value.is_step):
            raise Unreadable("it tests the class of a result")
        return issubclass(type(example), kinds)

    def is_true(self, value: Any) -> bool:
        if type(value) is not Value:
            return bool(value)
        if value.is_tensor:
            value = self._resolve_dtypes(value)
            return value if type(value) is bool else self.is_true(value)
        if is_plain(value.example):
            return self.apply("bool", bool, (value,))
        if any(
            self.class_attribute(type(value.example), name) is not ABSENT for name in ("__bool__", "__len__")
        ):
            raise Unreadable(f"it branches on a {type(value.example).__name__}")
        return True

    def _resolve_dtypes(self, value: Any) -> Any:
        """A condition on the dtypes of results, which follow from those of the inputs."""
        if type(value) is not Value or not value.is_tensor:
            return value
        if value.op == "dtype":
            return self.dtype_of(value.args[0])
        if value.op in ("eq", "ne", "contains"):
            return self.apply(value.op, value.target, substitute(value.args, self._resolve_dtypes))
        raise Unreadable("it branches on a tensor")

    def dtype_of(self, value: Value) -> torch.dtype:
        """The dtype of a tensor in an MLP, by torch's rules for the few operations that those have."""
        if not value.is_step:
            return self.attribute(value, "dtype")
        if value.body is not None and type(value.result) is Value:
            return self.dtype_of(value.result)
        if value.op == "view":
            return self.dtype_of(value.args[0])
        tensors = [each for each in value.operands() if each.is_tensor]
        is_cuda, autocast = self.ask(_is_cuda, self.args[0]), self.ask(autocast_dtype, self.args[0])
        if value.op in ("projection", "addmm"):
            dtype = self.dtype_of(tensors[value.op == "addmm"])
            return autocast if autocast and dtype != torch.float64 else dtype
        # A parameter may have no axes, and would then promote by other rules.
        if value.op not in _KEEPS_DTYPE or not (len(tensors) == 1 or all(each.is_step for each in tensors)):
            raise Unreadable(f"it depends on the dtype that {value.op} gives")
        widened = [torch.float32] if autocast and is_cuda and value.op == "pow" else []
        return functools.reduce(torch.promote_types, [*map(self.dtype_of, tensors), *widened])

    def is_same(self, left: Any, right: Any) -> bool:
        """The operator `is`. A guard on the type has told each Value from every constant."""
        values = [each for each in (left, right) if type(each) is Value]
        if len(values) == 1 and values[0].op == "float" and (left is None or right is None):
            return False  # other steps, such as a child's call, may give None
        if any(each.is_step for each in values) or Bound in (type(left), type(right)):
            raise Unreadable("it compares a result by identity")
        if len(values) == 2:
            return self.ask(operator.is_, left, right)
        other = right if values and values[0] is left else left
        if values and type(other) is type(values[0].example):
            raise Unreadable("it compares numbers or strings by identity")
        return left is right

    def unpack(self, value: Any, count: int | None = None) -> list[Any]:
        if type(value) is Value and value.is_step and count is not None:
            items = self.apply("unpack", _unpack, (value, count))
            return [self.apply("getitem", operator.getitem, (items, index)) for index in range(count)]
        if type(value) is Value and type(value.example) in (tuple, list, torch.Size):
            length = self.pin(self.apply("len", len, (value,)))
            value = [self.operate(operator.getitem, value, index) for index in range(length)]
        if type(value) not in (tuple, list, range) or count not in (None, len(value)):
            raise Unreadable("it unpacks a value of a length that we do not know")
        return list(value)


def _is_cuda(input: Tensor) -> bool:
    return input.is_cuda


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    device = "cuda" if input.is_cuda else "cpu"
    return (
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and not input.is_meta else None
    )


def _parameter_names(function: Any) -> tuple[str, ...]:
    if type(function) is not FunctionType or vars(function) or function.__code__.co_flags & _HAS_STARS:
        raise Unreadable("it inspects a decorated function")
    code = function.__code__
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _describe(operand: Any) -> Any:
    return operand.shape if isinstance(operand, Tensor) else operand if is_plain(operand) else len(operand)
