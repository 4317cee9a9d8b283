"""Finds the modules whose exact class the model's own code looks at, as in `type(self.rnn) == nn.LSTM`.

Such a test would change its answer with the class, so `convert` leaves those modules alone. This reads
bytecode, which needs no source, and errs towards finding too many.
"""

import dis
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.nn import Module

from paddle_ops._convert.source import nested_code
from paddle_ops._interop.internals import registered
from paddle_ops.nn._base import class_of

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_NO_EFFECT = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "CACHE")
# A converted class keeps these.
_NAMES = ("__name__", "__qualname__")
# Helpers of helpers are followed this far.
_DEEPEST_HELPER = 3


def static_attribute(kind: type, name: str) -> Any:
    """A class's member as it is stored, without running a descriptor."""
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)


@dataclass
class _Tests:
    """Whose class some code takes."""

    paths: set[tuple[str, ...]] = field(default_factory=set)  # chains of attributes from its first argument
    has_others: bool = False  # that of a local variable, an item, or anything else


@functools.cache
def _tests_in(code: CodeType) -> _Tests:
    tests = _Tests()
    if not {"type", "__class__"} & {*code.co_names, *(each for each in code.co_consts if type(each) is str)}:
        return tests
    own = code.co_varnames[0] if code.co_argcount and code.co_name[0] != "<" else "self"
    steps = [(each.opname, each.argval) for each in dis.get_instructions(code) if each.opname not in _NO_EFFECT]
    is_own = [op.startswith(("LOAD_FAST", "LOAD_DEREF")) and value == own for op, value in steps]
    for index, (op, value) in enumerate(steps):
        if op == "LOAD_GLOBAL" and value == "type":
            start = end = index + 1
            while steps[end + 1][0] in _LOADS_ATTRIBUTE if steps[end][0].startswith("LOAD") else False:
                end += 1
            is_simple = end + 1 < len(steps) and steps[end + 1][0].startswith("CALL") and steps[end + 1][1] == 1
            after = end + 2
        elif value == "__class__" and op in (*_LOADS_ATTRIBUTE, "LOAD_CONST"):
            start = end = index - 1
            while steps[start][0] in _LOADS_ATTRIBUTE:
                start -= 1
            is_simple, after = op != "LOAD_CONST", index + 1
        else:
            continue
        if is_simple and steps[after][0] in _LOADS_ATTRIBUTE and steps[after][1] in _NAMES:
            continue
        if is_simple and is_own[start]:
            tests.paths.add(tuple(name for _, name in steps[start + 1 : end + 1]))
        else:
            tests.has_others = True
    return tests


def _functions_in(member: Any) -> Iterator[FunctionType]:
    """The user's functions behind a class's member, an attribute or a global, decorators included."""
    kind = type(member)
    if kind is FunctionType:
        if member.__globals__.get("__name__", "").partition(".")[0] not in ("torch", "paddle_ops"):
            yield member
        yield from _functions_in(vars(member).get("__wrapped__"))
    elif kind in (staticmethod, classmethod, MethodType):
        yield from _functions_in(member.__func__)
    elif kind is property:
        yield from _functions_in(member.fget)
    elif kind in (functools.partial, functools.cached_property):
        yield from _functions_in(member.func)


def _names_in(function: FunctionType) -> set[str]:
    codes = list(nested_code(function.__code__))
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if type(name) is str}


def _named_by(function: FunctionType) -> list[Any]:
    """The globals, closed-over values and defaults that a function names, and what it names inside those."""
    names = _names_in(function)
    found = [function.__globals__[name] for name in names & function.__globals__.keys()]
    found += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    found += [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)[-8:]]
    seen = set()
    for each in found:
        if issubclass(type(each), ModuleType) and id(each) not in seen:
            seen.add(id(each))
            found += [vars(each)[name] for name in names & vars(each).keys()]
    return found


def _classes_in(value: Any) -> set[type]:
    if type(value) in (tuple, list, set, frozenset, dict):
        items = [*value, *value.values()] if type(value) is dict else value
        return {each for each in items if issubclass(type(each), type)}
    return {value} if issubclass(type(value), type) else set()


@dataclass
class _Findings:
    paths: set[tuple[str, ...]] = field(default_factory=set)
    # Code that takes the class of we know not what, the helpers' callers included, mentions these.
    names: set[str] = field(default_factory=set)
    classes: set[type] = field(default_factory=set)

    def add(self, function: FunctionType, depth: int = 0) -> bool:
        """Returns whether the function, or a helper of its own, takes the class of something unknown."""
        tests = [_tests_in(code) for code in nested_code(function.__code__)]
        has_others = any(each.has_others or (each.paths and depth > 0) for each in tests)
        self.paths.update(*(each.paths for each in tests if depth == 0))
        named = _named_by(function)
        if depth < _DEEPEST_HELPER:
            # A library's helpers take the classes of all kinds of things, but not for the model that calls them.
            package = function.__globals__.get("__name__", "").partition(".")[0]
            helpers = [each for value in named for each in _functions_in(value)]
            has_others |= any([self.add(each, depth + 1) for each in helpers if each is not function])  # noqa: C419
        if has_others:
            self.names |= _names_in(function)
            self.classes.update(*map(_classes_in, named))
        return has_others


@functools.cache
def _findings_in_class(kind: type) -> _Findings:
    findings = _Findings()
    for name, member in vars(kind).items():
        for function in _functions_in(member) if name != "__init__" else ():
            findings.add(function)
    return findings


def tested_modules(model: Module, modules: list[Module]) -> dict[int, str]:
    """The `id` of each module whose class is looked at, with the name of the class whose code does that."""
    tested = {}
    for module in modules:
        kind = class_of(module)
        own = _Findings()
        for function in (each for value in vars(module).values() for each in _functions_in(value)):
            own.add(function)
        for findings in [own, *map(_findings_in_class, kind.__mro__)]:
            for path in findings.paths:
                found: Module | None = module
                for name in path:
                    found = found and registered(found, "modules").get(name)
                if found is not None:
                    tested[id(found)] = kind.__name__
            if findings.names:
                members = (vars(module).get(name) or static_attribute(kind, name) for name in findings.names)
                classes = findings.classes.union(*map(_classes_in, members))
                tested.update((id(each), kind.__name__) for each in _descendants(module) if class_of(each) in classes)
    return tested


def _descendants(module: Module) -> Iterator[Module]:
    for child in registered(module, "modules").values():
        if child is not None:
            yield child
            yield from _descendants(child)
