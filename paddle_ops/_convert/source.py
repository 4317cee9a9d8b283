"""Looks at code without running it. A syntax tree counts only if it compiles to the code that runs."""

import __future__

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from paddle_ops._convert.program import Unreadable

Definition = ast.FunctionDef | ast.Lambda


def definition_of(function: FunctionType) -> Definition:
    linecache.lazycache(function.__code__.co_filename, function.__globals__)
    definition = _definition_of(function.__code__, function.__code__.co_filename)
    if definition is None:
        raise Unreadable(
            f"the source of {function.__name__} is missing, or has changed since it was imported"
        )
    return definition


@functools.cache
def _definition_of(code: CodeType, filename: str) -> Definition | None:
    source = "".join(linecache.getlines(filename))
    statements, whole = _parse(source, filename, code.co_flags & __future__.annotations.compiler_flag)
    for statement in statements:
        if _first_line(statement) <= code.co_firstlineno <= (statement.end_lineno or 0):
            found = [each for each in ast.walk(statement) if _starts(each, code)]
            # A notebook compiles each statement of a cell by itself, which can give other bytecode.
            if len(found) == 1 and (code in whole or code in _compile([statement], filename, code.co_flags)):
                return found[0]  # type: ignore[return-value]
    return None


@functools.lru_cache(maxsize=16)
def _parse(source: str, filename: str, flags: int) -> tuple[list[ast.stmt], set[CodeType]]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            statements = ast.parse(source).body
        return statements, _compile(statements, filename, flags)
    except SyntaxError:
        return [], set()


def _compile(statements: list[ast.stmt], filename: str, flags: int) -> set[CodeType]:
    flags &= __future__.annotations.compiler_flag
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return set(
            nested_code(compile(ast.Module(statements, []), filename, "exec", flags, dont_inherit=True))
        )


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


@functools.cache
def names_in(code: CodeType) -> frozenset[str]:
    """The globals, attributes and strings that the code mentions."""
    every_name = (name for each in nested_code(code) for name in (*each.co_names, *each.co_consts))
    return frozenset(name for name in every_name if type(name) is str and name.isidentifier())


def static_attribute(kind: type, name: str) -> Any:
    """A class's member as it is stored, without running a descriptor."""
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), None)


def _first_line(node: ast.stmt | ast.expr) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])


def _starts(node: ast.AST, code: CodeType) -> bool:
    is_function = isinstance(node, Definition) and _first_line(node) == code.co_firstlineno
    return is_function and getattr(node, "name", "<lambda>") == code.co_name
