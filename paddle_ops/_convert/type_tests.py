"""Finds the modules whose exact class the model's own code looks at, as in `type(self.rnn) == nn.LSTM`.

Such a test would change its answer with the class, so `convert` leaves those modules alone. This reads
bytecode, which needs no source, and errs towards finding too many.
"""

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch.nn import Module

from paddle_ops._convert.source import names_in, nested_code
from paddle_ops._interop.internals import registered
from paddle_ops.nn._base import class_of

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
# A converted class keeps these.
_NAMES = ("__name__", "__qualname__")
# Helpers of helpers are followed this far.
_DEEPEST_HELPER = 2


class _Tests(NamedTuple):
    """Whose class some code takes."""

    paths: set[tuple[str, ...]]  # chains of attributes from `self`
    has_others: bool  # it also takes the class of a local variable, an item or anything else
    names: set[str]  # what it mentions, if it does, and so may compare that class with
    classes: set[type]


def _operands_of_type(code: CodeType) -> Iterator[tuple[list[dis.Instruction], dis.Instruction]]:
    """The instructions of each `x` in `type(x)` or `x.__class__`, and the one that takes the class."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if (step.opname, step.argval) == ("LOAD_GLOBAL", "type"):
            end, depth = index, dis.stack_effect(step.opcode, step.arg)
            while end + 2 < len(steps) and not (steps[end].opname.startswith("CALL") and depth == 1):
                end += 1
                depth += dis.stack_effect(steps[end].opcode, steps[end].arg)
            yield [each for each in steps[index + 1 : end] if each.opname != "PRECALL"], steps[end + 1]
        elif step.argval == "__class__" and step.opname in _LOADS_ATTRIBUTE:
            start = next(i for i in reversed(range(index)) if steps[i].opname not in _LOADS_ATTRIBUTE)
            yield steps[start:index], steps[index + 1]
        elif step.argval == "__class__" and step.opname == "LOAD_CONST":  # for `getattr`
            yield [], step


@functools.cache  # disassembling is slow, and many of a model's methods reach the same helpers
def _own_tests(outermost: CodeType) -> tuple[set[tuple[str, ...]], bool]:
    paths, has_others = set(), False
    may_test = {"type", "__class__"} & names_in(outermost)
    for code in nested_code(outermost) if may_test else ():
        for operand, user in _operands_of_type(code):
            if user.opname in _LOADS_ATTRIBUTE and user.argval in _NAMES:
                continue
            is_path = all(each.opname in _LOADS_ATTRIBUTE for each in operand[1:])
            path = [each.argval for each in operand] if is_path else []
            is_message = user.opname.startswith(("FORMAT", "CONVERT"))
            if path[:1] == ["self"] and (path[1:] or not is_message):
                paths.add(tuple(path[1:]))
            elif not is_message:
                has_others = True
    return paths, has_others


def _functions_in(members: Iterable[Any]) -> Iterator[FunctionType]:
    """The user's functions behind members of a class, attributes or globals, decorators included."""
    for member in members:
        kind = type(member)
        if kind is FunctionType:
            if member.__globals__.get("__name__", "").partition(".")[0] not in ("torch", "paddle_ops"):
                yield member
            yield from _functions_in([vars(member).get("__wrapped__")])
        elif kind in (staticmethod, classmethod, MethodType):
            yield from _functions_in([member.__func__])
        elif kind is property:
            yield from _functions_in([member.fget])
        elif kind in (functools.partial, functools.cached_property):
            yield from _functions_in([member.func])


def _named_by(function: FunctionType, owner: type) -> list[Any]:
    """The globals, members, closed-over values and defaults that a function names."""
    names = names_in(function.__code__)
    scopes = [function.__globals__, *map(vars, owner.__mro__)]
    found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    found += [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    for scope in scopes:  # grows by each package that is named, as `nn` is in `torch.nn.LSTM`
        found += (values := [scope[name] for name in names if name in scope])
        packages = (vars(each) for each in values if issubclass(type(each), ModuleType))
        scopes += [package for package in packages if not any(package is each for each in scopes)]
    return found


def _classes_in(values: Iterable[Any]) -> set[type]:
    items: list[Any] = []
    for value in values:
        items += value if type(value) in (tuple, list, set, frozenset, dict) else [value]
        items += value.values() if type(value) is dict else []
    return {each for each in items if issubclass(type(each), type) and issubclass(each, Module)}


def _tests_in(function: FunctionType, owner: type, depth: int = 0) -> _Tests:
    (paths, has_others), named = _own_tests(function.__code__), _named_by(function, owner)
    names: set[str] = set()
    classes: set[type] = set()
    for helper in _functions_in(named) if depth < _DEEPEST_HELPER else ():
        its = _tests_in(helper, owner, depth + 1)
        names, classes = names | its.names, classes | its.classes
        has_others |= its.has_others and not its.classes  # the comparison is then its caller's
    if has_others:
        names, classes = names | names_in(function.__code__), classes | _classes_in(named)
    return _Tests(paths, has_others, names, classes)


@functools.cache
def _tests_in_class(kind: type) -> list[_Tests]:
    methods = _functions_in(member for name, member in vars(kind).items() if name != "__init__")
    return [tests for each in methods if any(tests := _tests_in(each, kind))]


def tested_modules(modules: list[Module]) -> dict[int, str]:
    """The `id` of each module whose class is looked at, with the name of the class whose code does that."""
    tested = {}
    for module in modules:
        kind, attributes = class_of(module), vars(module)
        every_test = [_tests_in(each, kind) for each in _functions_in(attributes.values())]
        for tests in every_test + [tests for each in kind.__mro__ for tests in _tests_in_class(each)]:
            found = [child for path in tests.paths if (child := _follow(module, path)) is not None]
            classes = tests.classes | _classes_in(
                attributes[name] for name in tests.names & attributes.keys()
            )
            if tests.has_others:
                classes.update(map(class_of, found))
            found += [each for each in _descendants(module) if class_of(each) in classes] if classes else []
            tested.update(dict.fromkeys(map(id, found), kind.__name__))
    return tested


def _follow(module: Module | None, path: tuple[str, ...]) -> Module | None:
    for name in path:
        module = None if module is None else registered(module, "modules").get(name)
    return module


def _descendants(module: Module) -> Iterable[Module]:
    found = {id(module): module}
    for each in (queue := [module]):
        children = (child for child in registered(each, "modules").values() if child is not None)
        queue += [found.setdefault(id(child), child) for child in children if id(child) not in found]
    return queue[1:]
