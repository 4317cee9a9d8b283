"""Reads a function for one call, without running any of it.

This is an interpreter for the part of Python that a `forward` usually is. It follows calls into the user's
functions, decides each branch, and lists the operations on tensors as steps. All that it consults on the way
becomes a guard. Any other statement, call or store is `Unreadable`.
"""

import ast
import inspect
import operator
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from paddle_ops._convert.attributes import Super
from paddle_ops._convert.operations import Operations
from paddle_ops._convert.program import ABSENT, Bound, Unreadable, example_of
from paddle_ops._convert.source import definition_of

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_DEEPEST_CALL = 12


class Reader(Operations):
    """After `read`, `steps` holds the operations on tensors, in order."""

    depth = 0

    def read(self, root: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Reads a call of `root`, which is a function, or a module's `forward`. Returns its result."""
        function = self.load(root, "root")
        self.args, self.kwargs = self.load_arguments(args, kwargs, "args", "kwargs")
        if issubclass(type(root), torch.nn.Module):
            function = Bound(self.class_attribute(type(root), "forward"), (function,))
        return self.call(function, self.args, self.kwargs)

    def call_python(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.depth == _DEEPEST_CALL:
            raise Unreadable("its calls nest too deeply")
        self.depth += 1
        try:
            return _Frame(self, function).run(args, kwargs)
        finally:
            self.depth -= 1


class _Frame:
    """One call of a Python function."""

    def __init__(self, reader: Reader, function: Any) -> None:
        self.reader, self.name = reader, reader.code(function)
        self.function: FunctionType = example_of(function)
        self.code = self.function.__code__
        reader.require(f"{self.name}.__code__ is {reader.constant(self.code)}")
        self.locals: dict[str, Any] = {}

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        definition = definition_of(self.function)
        if self.code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
            raise Unreadable(f"{self.code.co_name} is a generator")
        self._bind(definition.args, args, dict(kwargs))
        if isinstance(definition, ast.Lambda):
            return self._evaluate(definition.body)
        result = self._execute(definition.body)
        return None if result is ABSENT else result

    def _bind(self, signature: ast.arguments, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = [each.arg for each in (*signature.posonlyargs, *signature.args)]
        self.locals.update(zip(names, args, strict=False))
        defaults, keyword_defaults = self.function.__defaults__ or (), self.function.__kwdefaults__ or {}
        unbound = names[len(args) :]
        # Defaults are numbered from the end, and keywords come after them.
        for index, name in enumerate(unbound + [each.arg for each in signature.kwonlyargs], -len(unbound)):
            if name in kwargs:
                self.locals[name] = kwargs.pop(name)
            elif name in keyword_defaults:
                self.locals[name] = self.reader.entry(keyword_defaults, f"{self.name}.__kwdefaults__", name)
            elif -len(defaults) <= index < 0:
                self.locals[name] = self.reader.load(defaults[index], f"{self.name}.__defaults__[{index}]")
            else:
                raise Unreadable(f"{self.code.co_name} needs the argument {name}")
        has_too_many = (args[len(names) :] and not signature.vararg) or (kwargs and not signature.kwarg)
        if has_too_many or kwargs.keys() & names:
            raise Unreadable(f"{self.code.co_name} does not take these arguments")
        for rest, value in [(signature.vararg, args[len(names) :]), (signature.kwarg, kwargs)]:
            if rest:
                self.locals[rest.arg] = value

    def _execute(self, statements: list[ast.stmt]) -> Any:
        """Returns ABSENT if the statements end without returning."""
        reader = self.reader
        for statement in statements:
            match statement:
                case ast.Return(value):
                    return value and self._evaluate(value)
                case ast.If(test, body, orelse):
                    result = self._execute(body if reader.is_true(self._evaluate(test)) else orelse)
                    if result is not ABSENT:
                        return result
                case ast.Assign(targets, value):
                    result = self._evaluate(value)
                    for target in targets:
                        self._assign(target, result)
                case ast.AnnAssign(target, _, value) if value:
                    self._assign(target, self._evaluate(value))
                case ast.AugAssign(ast.Name() as target, op, value) if type(op) in _OPERATORS:
                    in_place = getattr(operator, "i" + _OPERATORS[type(op)].__name__)
                    self._assign(
                        target, reader.operate(in_place, self._load(target.id), self._evaluate(value))
                    )
                case ast.Assert(test) if not __debug__ or reader.is_true(self._evaluate(test)):
                    pass
                case ast.Expr(value):
                    self._evaluate(value)
                case ast.Pass():
                    pass
                case _:
                    raise _unknown(statement)
        return ABSENT

    def _assign(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.locals[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                for each, item in zip(targets, self.reader.unpack(value, len(targets)), strict=True):
                    self._assign(each, item)
            case _:
                raise Unreadable(f"it writes to `{ast.unparse(target)}`")

    def _load(self, name: str) -> Any:
        reader, function = self.reader, self.function
        if name in self.locals:
            return self.locals[name]
        reader.check_state_is_known()
        if name in self.code.co_freevars:
            index = self.code.co_freevars.index(name)
            contents = reader.attempt(lambda: (function.__closure__ or ())[index].cell_contents)
            return reader.load(contents, f"{self.name}.__closure__[{index}].cell_contents")
        if name not in (*self.code.co_varnames, *self.code.co_cellvars):
            for scope in ("__globals__", "__builtins__"):
                if (
                    found := reader.entry(getattr(function, scope), f"{self.name}.{scope}", name)
                ) is not ABSENT:
                    return found
        raise Unreadable(f"it reads {name}, which has no value")

    def _evaluate(self, node: ast.expr) -> Any:
        reader, evaluate = self.reader, self._evaluate
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._load(name)
            case ast.Attribute(owner, name):
                return reader.attribute(evaluate(owner), name)
            case ast.Call(ast.Name("super"), [], []) if self._load("super") is super:
                return Super(self._load("__class__"), self.locals[self.code.co_varnames[0]])
            case ast.Call(callee, args, keywords):
                function, positional = evaluate(callee), self._items(args)
                named: dict[str, Any] = {}
                for each in keywords:
                    more = {each.arg: evaluate(each.value)} if each.arg else evaluate(each.value)
                    if type(more) is not dict or more.keys() & named:
                        raise _unknown(node)
                    named |= more
                return reader.call(function, positional, named)
            case ast.Tuple(items):
                return self._items(items)
            case ast.List(items):
                return list(self._items(items))
            case ast.Slice(lower, upper, step):
                return slice(*(each and evaluate(each) for each in (lower, upper, step)))
            case ast.Subscript(owner, index):
                return reader.operate(operator.getitem, evaluate(owner), evaluate(index))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return reader.operate(_OPERATORS[type(op)], evaluate(left), evaluate(right))
            case ast.UnaryOp(ast.Not(), operand):
                return not reader.is_true(evaluate(operand))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return reader.operate(_OPERATORS[type(op)], evaluate(operand))
            case ast.IfExp(test, body, orelse):
                return evaluate(body if reader.is_true(evaluate(test)) else orelse)
            case ast.BoolOp(op, [*firsts, last]):
                for result in map(evaluate, firsts):
                    if reader.is_true(result) == isinstance(op, ast.Or):
                        return result
                return evaluate(last)
            case ast.Compare(left, ops, rights):
                before = evaluate(left)
                for comparison, right in zip(ops, rights, strict=True):
                    result = self._compare(comparison, before, before := evaluate(right))
                    if right is not rights[-1] and not reader.is_true(result):
                        break
                return result
        raise _unknown(node)

    def _items(self, nodes: list[ast.expr]) -> tuple[Any, ...]:
        items: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.reader.unpack(self._evaluate(node.value))
            else:
                items.append(self._evaluate(node))
        return tuple(items)

    def _compare(self, comparison: ast.cmpop, left: Any, right: Any) -> Any:
        reader = self.reader
        if isinstance(comparison, ast.Is | ast.IsNot):
            return reader.is_same(left, right) == isinstance(comparison, ast.Is)
        if isinstance(comparison, ast.In | ast.NotIn):
            return reader.is_true(reader.operate(operator.contains, right, left)) == isinstance(
                comparison, ast.In
            )
        return reader.operate(_OPERATORS[type(comparison)], left, right)


def _unknown(node: ast.AST) -> Unreadable:
    return Unreadable(f"it has `{ast.unparse(node).splitlines()[0]}`")
