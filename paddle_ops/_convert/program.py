"""What reading a function leaves: guards on all that was read, and the tensor operations that it would run.

Both become one Python function of `(root, args, kwargs)`, which returns MISS unless every guard holds. Its
guards start from those arguments, so it serves every module of a class, and keeps none of them alive.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from paddle_ops._interop.patched import is_torchs

MISS, ABSENT, UNKNOWN = object(), object(), object()

_SINGLETONS = (type(None), type(Ellipsis), bool, torch.dtype, torch.memory_format, torch.layout)
_PLAIN = (*_SINGLETONS, int, float, str, range, torch.Size, torch.device, torch.finfo)


class Unreadable(Exception):
    """The code does something that we do not know. The message says what."""


@dataclass(eq=False)
class Value:
    """A variable of the program.

    One with an `example` is known before any tensor is computed, as an attribute or an input's shape is, and
    guards may test it. One without is a step: the result of an operation on tensors.
    """

    name: str
    example: Any = UNKNOWN
    op: str | None = None  # None for what was loaded, and not computed
    target: Any = None  # a function, a child module's Value, or the text of an attribute or method
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The steps of a child module's own forward, if that could be read, and what it returns.
    body: list["Value"] | None = None
    result: Any = None

    @property
    def is_step(self) -> bool:
        return self.example is UNKNOWN

    @property
    def is_tensor(self) -> bool:
        return self.is_step or issubclass(type(self.example), Tensor)

    def operands(self) -> list["Value"]:
        return list(values_in((self.args, self.kwargs)))


@dataclass
class Bound:
    """A method or a `functools.partial`: a function with its first arguments."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


def example_of(value: Any) -> Any:
    """A constant is its own example."""
    return value.example if type(value) is Value else value


def substitute(structure: Any, replace: Callable[[Value], Any]) -> Any:
    """The same tuples, lists, dicts and slices, with each Value replaced."""
    kind = type(structure)
    if kind in (tuple, list):
        return kind(substitute(each, replace) for each in structure)
    if kind is dict:
        return {key: substitute(each, replace) for key, each in structure.items()}
    if kind is slice:
        return slice(*substitute((structure.start, structure.stop, structure.step), replace))
    return replace(structure) if kind is Value else structure


def values_in(structure: Any) -> list[Value]:
    found: list[Value] = []
    substitute(structure, found.append)
    return found


def ancestors(values: list[Value]) -> set[Value]:
    """The values, and all that their steps need."""
    found, queue = set(values), list(values)
    for value in queue:
        fresh = {each for each in value.operands() if value.is_step} - found
        found |= fresh
        queue += fresh
    return found


def is_plain(data: Any) -> bool:
    """Whether operators on it run only Python's and torch's own code."""
    if type(data) is slice:
        data = (data.start, data.stop, data.step)
    return all(map(is_plain, data)) if type(data) in (tuple, list) else type(data) in _PLAIN


def run_step(step: Value, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not isinstance(step.target, str):
        return step.target(*args, **kwargs)
    member = getattr(args[0], step.target.removesuffix("()"))
    return member(*args[1:], **kwargs) if step.target.endswith("()") else member


class Program:
    def __init__(self) -> None:
        self._guards: dict[str, None] = {}  # its lines, in order and once each
        self._constants: dict[str, Any] = {"MISS": MISS}
        self._aliases: dict[str, str] = {}
        self._loaded: dict[str, Any] = {}
        self._count = 0

    def new_name(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def code(self, value: Any) -> str:
        kind = type(value)
        if kind is Value:
            return value.name
        if kind in (tuple, list):
            return ("({})" if kind is tuple else "[{}]").format(
                "".join(f"{self.code(each)}, " for each in value)
            )
        if kind is slice:
            return f"slice{self.code((value.start, value.stop, value.step))}"
        if kind in (Bound, dict):
            raise Unreadable("it passes a function or a dict on")
        return repr(value) if kind in (type(None), bool, int, str) else self.constant(value)

    def constant(self, value: Any) -> str:
        self._constants[name := f"c{id(value):x}"] = value
        return name

    def expression(self, step: Value) -> str:
        args = [
            *map(self.code, step.args),
            *(f"{name}={self.code(each)}" for name, each in step.kwargs.items()),
        ]
        if not isinstance(step.target, str):
            return f"{self.code(step.target)}({', '.join(args)})"
        return f"{args[0]}.{step.target}".replace("()", f"({', '.join(args[1:])})")

    def require(self, condition: str) -> None:
        self._guards[f"if not ({condition}): return MISS"] = None

    def members_of(self, kind: type) -> str:
        """The name of a live view of a class's own members."""
        self._constants[name := f"members{id(kind):x}"] = vars(kind)
        return name

    def alias(self, expression: str) -> str:
        """Evaluates `expression` once among the guards, and returns the variable that holds it."""
        if expression not in self._aliases:
            self._aliases[expression] = self.new_name()
            self._guards[f"{self._aliases[expression]} = {expression}"] = None
        return self._aliases[expression]

    def load(self, example: Any, expression: str) -> Any:
        """Evaluates `expression` among the guards. Returns a Value, or the one constant it can be."""
        name = self.alias(expression)
        if name not in self._loaded:
            self._loaded[name] = self._admit(example, name)
        return self._loaded[name]

    def _admit(self, example: Any, name: str) -> Any:
        kind = type(example)
        is_global = kind is BuiltinFunctionType and type(example.__self__) in (type(None), ModuleType)
        is_global = is_global or issubclass(kind, (type, ModuleType)) or example is inspect.signature
        if kind in _SINGLETONS or is_global or is_torchs(example):
            self.require(f"{name} is {self.constant(example)}")
            return example
        self.require(f"type({name}) is {self.constant(kind)}")
        if kind is MethodType:
            owner = self.load(example.__self__, f"{name}.__self__")
            return Bound(self.load(example.__func__, f"{name}.__func__"), (owner,))
        if kind is functools.partial:
            arguments = self.load_arguments(
                example.args, example.keywords, f"{name}.args", f"{name}.keywords"
            )
            return Bound(self.load(example.func, f"{name}.func"), *arguments)
        if issubclass(kind, Tensor) and kind not in (Tensor, torch.nn.Parameter):
            raise Unreadable(f"it has a tensor of the class {kind.__name__}")
        return Value(name, example)

    def load_arguments(
        self, args: Sequence[Any], kwargs: dict[str, Any], args_code: str, kwargs_code: str
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self.require(f"len({args_code}) == {len(args)}")
        self.require(f"list({kwargs_code}) == {[*kwargs]!r}" if kwargs else f"not {kwargs_code}")
        return (
            tuple(self.load(each, f"{args_code}[{index}]") for index, each in enumerate(args)),
            {name: self.load(each, f"{kwargs_code}[{name!r}]") for name, each in kwargs.items()},
        )

    def pin(self, structure: Any) -> Any:
        """Requires each Value in it to keep its present value, and returns that."""

        def pin_one(value: Value) -> Any:
            if not is_plain(value.example):
                raise Unreadable("an operation has an argument that is not a plain number or size")
            self.require(f"{value.name} == {self.constant(copy.copy(value.example))}")
            return value.example

        return substitute(structure, pin_one)

    def ask(self, function: Callable[..., Any], *values: Any) -> Any:
        """The answer of a function of ours, which must be the same at each call."""
        expression = f"{self.constant(function)}({', '.join(map(self.code, values))})"
        answer = function(*substitute(values, lambda value: value.example))
        self.require(f"{expression} == {self.constant(answer)}")
        return answer

    def compile(self, steps: Sequence[Value], result: str) -> Callable[..., Any]:
        """The function that checks the guards, runs the steps and returns the expression `result`."""
        guards = [
            "try:",
            *(f"    {line}" for line in [*self._guards, "pass"]),
            "except Exception: return MISS",
        ]
        source = "\n    ".join(["def run(root, args, kwargs):", *guards, *self._lines(steps, result)])
        exec(compile(source, "<paddle_ops.convert>", "exec"), namespace := dict(self._constants))
        return namespace.pop("run")

    def _lines(self, steps: Sequence[Value], result: str) -> Iterator[str]:
        """Each intermediate tensor is freed after its last use."""
        lines = [f"{step.name} = {self.expression(step)}" for step in steps]
        last_uses = {each.name: step for step in steps for each in step.operands() if each.is_step}
        returned = compile(result, "<result>", "eval").co_names
        for step, line in zip(steps, lines, strict=True):
            yield line
            yield from (
                f"del {name}" for name, last in last_uses.items() if last is step and name not in returned
            )
        yield f"return {result}"
