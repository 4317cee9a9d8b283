"""A cell's arithmetic on one hidden unit: its few primitives, their values and their gradients.

Truth values are the numbers 0 and 1.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

Node = TypeVar("Node")


class Term:
    """A primitive on other terms, or a leaf that `data` names. Equal terms are the same object."""

    _all: ClassVar["weakref.WeakValueDictionary[Hashable, Term]"] = weakref.WeakValueDictionary()
    kind: str
    operands: tuple["Term", ...]
    data: Any

    def __new__(cls, kind: str, *given: "Term | float", data: Hashable = None) -> "Term":
        operands = tuple(each if isinstance(each, Term) else number(each) for each in given)
        term = object.__new__(cls)
        term.kind, term.operands, term.data = kind, operands, data
        return cls._all.setdefault((kind, operands, data), term)

    def __add__(self, other: "Term | float") -> "Term":
        return Term("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return Term("sub", self, other)

    def __rsub__(self, other: float) -> "Term":
        return Term("sub", other, self)

    def __mul__(self, other: "Term | float") -> "Term":
        return Term("mul", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return Term("div", self, other)

    def __neg__(self) -> "Term":
        return Term("neg", self)


def number(value: float) -> Term:
    """As text, -0.0 differs from 0.0, and NaN equals itself."""
    return Term("number", data=repr(float(value)))


def where(condition: Term, if_true: Term | float, if_false: Term | float) -> Term:
    return Term("where", condition, if_true, if_false)


def _steep(grad: Term, slope: Term) -> Term:
    """A branch that `where` did not take has no gradient, even where its slope is infinite."""
    return where(grad, grad * slope, 0)


def _share(grad: Term, own: Term, loses: Term, other: Term) -> Term:
    """A tie of `maximum` or `minimum` halves the gradient."""
    return where(loses, 0, where(Term("eq", own, other), grad * 0.5, grad))


def _of_power(grad: Term, power: Term, base: Term, exponent: Term) -> Sequence[Term]:
    of_base = where(exponent, exponent * Term("pow", base, exponent - 1), 0)
    return _steep(grad, of_base), _steep(grad, where(base, power * Term("log", base), 0))


class Primitive(NamedTuple):
    source: str  # a C++ expression of its operands
    compute: Callable[..., Tensor]
    # From the term's gradient, the term and its operands, to the operands' gradients.
    gradients: Callable[..., Sequence[Term | None]] | None = None


def _function(name: str, slope: Callable[[Term, Term], Term] | None = None, source: str = "") -> Primitive:
    """One of CUDA's that torch has too. `slope(y, x)` is its derivative."""
    gradients = None if slope is None else lambda grad, y, x: [_steep(grad, slope(y, x))]
    return Primitive(f"{source or name}({{}})", getattr(torch, name), gradients)


def _comparison(symbol: str, compare: Callable[..., Tensor]) -> Primitive:
    return Primitive(f"Real({{}} {symbol} {{}})", lambda a, b: compare(a, b).to(torch.result_type(a, b)))


def _rounding(name: str, dtype: torch.dtype) -> Primitive:
    return Primitive(f"rounded_to<{name}>({{}})", lambda x: x.to(dtype).to(x.dtype), lambda grad, *_: [grad])


ROUNDINGS = {torch.float16: "to_float16", torch.bfloat16: "to_bfloat16", torch.float32: "to_float32"}

PRIMITIVES = {
    "add": Primitive("{} + {}", torch.add, lambda grad, *_: [grad, grad]),
    "sub": Primitive("{} - {}", torch.sub, lambda grad, *_: [grad, -grad]),
    "neg": Primitive("-{}", torch.neg, lambda grad, *_: [-grad]),
    "mul": Primitive("{} * {}", torch.mul, lambda grad, _, a, b: [grad * b, grad * a]),
    "div": Primitive(
        "{} / {}",
        torch.div,
        lambda grad, y, a, b: [_steep(grad, number(1) / b), _steep(grad, -y * (number(1) / b))],
    ),
    "pow": Primitive("pow({}, {})", torch.pow, _of_power),
    "maximum": Primitive(
        "maximum({}, {})",
        torch.maximum,
        lambda grad, _, a, b: [_share(grad, a, Term("lt", a, b), b), _share(grad, b, Term("lt", b, a), a)],
    ),
    "minimum": Primitive(
        "minimum({}, {})",
        torch.minimum,
        lambda grad, _, a, b: [_share(grad, a, Term("lt", b, a), b), _share(grad, b, Term("lt", a, b), a)],
    ),
    "where": Primitive(
        "{} != 0 ? {} : {}",
        lambda condition, a, b: torch.where(condition != 0, a, b),
        lambda grad, _, condition, a, b: [None, where(condition, grad, 0), where(condition, 0, grad)],
    ),
    "sigmoid": Primitive("sigmoid({})", torch.sigmoid, lambda grad, y, _: [grad * (y * (1 - y))]),
    "tanh": Primitive("tanh({})", torch.tanh, lambda grad, y, _: [grad * (1 - y * y)]),
    "exp": _function("exp", lambda y, x: y),
    "expm1": _function("expm1", lambda y, x: y + 1),
    "log": _function("log", lambda y, x: number(1) / x),
    "log1p": _function("log1p", lambda y, x: number(1) / (x + 1)),
    "sqrt": _function("sqrt", lambda y, x: number(0.5) / y),
    "rsqrt": _function("rsqrt", lambda y, x: y * y * y * -0.5),
    "sin": _function("sin", lambda y, x: Term("cos", x)),
    "cos": _function("cos", lambda y, x: -Term("sin", x)),
    "atan": _function("atan", lambda y, x: number(1) / (x * x + 1)),
    "erf": _function("erf", lambda y, x: Term("exp", -(x * x)) * (2 / math.sqrt(math.pi))),
    "abs": _function("abs", lambda y, x: Term("lt", 0, x) - Term("lt", x, 0), "fabs"),
    "floor": _function("floor"),
    "ceil": _function("ceil"),
    "trunc": _function("trunc"),
    "round": _function("round", source="rint"),
    "lt": _comparison("<", torch.lt),
    "le": _comparison("<=", torch.le),
    "eq": _comparison("==", torch.eq),
    "ne": _comparison("!=", torch.ne),
    "detach": Primitive("{}", torch.detach),
    "to_float16": _rounding("half", torch.float16),
    "to_bfloat16": _rounding("bfloat16", torch.bfloat16),
    "to_float32": _rounding("float", torch.float32),
    # Over all units of a sequence, each of which gets the result.
    "sum": Primitive(
        "", lambda x: x.sum(-1, keepdim=True).expand_as(x), lambda grad, *_: [Term("sum", grad)]
    ),
}


def post_order(roots: Iterable[Node], operands_of: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """These and all that they depend on, each after its operands."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for operand in operands_of(node):
                visit(operand)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def in_order(roots: Iterable[Term]) -> list[Term]:
    return post_order(roots, lambda term: term.operands)


def substitute(roots: Sequence[Term], replacements: Mapping[Term, Term]) -> list[Term]:
    done = dict(replacements)
    for term in in_order(roots):
        if term not in done:
            done[term] = Term(term.kind, *(done[operand] for operand in term.operands), data=term.data)
    return [done[root] for root in roots]


def differentiate(seeds: Sequence[tuple[Term, Term]]) -> dict[Term, Term]:
    """The gradient of each term that has one, from those of some results."""
    grads: dict[Term, Term] = {}

    def add(term: Term, grad: Term) -> None:
        grads[term] = grads[term] + grad if term in grads else grad

    for result, grad in seeds:
        add(result, grad)
    for term in reversed(in_order(result for result, _ in seeds)):
        if term in grads and term.operands and (gradients := PRIMITIVES[term.kind].gradients):
            for operand, part in zip(
                term.operands, gradients(grads[term], term, *term.operands), strict=True
            ):
                if part is not None:
                    add(operand, part)
    return grads


def evaluate(roots: Sequence[Term], leaves: Mapping[Term, Tensor], like: Tensor) -> list[Tensor]:
    """In plain torch. Every value has the shape `[..., units]` of `like`."""
    values = dict(leaves)
    for term in in_order(roots):
        if term.kind == "number":
            values[term] = like.new_full((), float(term.data)).expand_as(like)
        elif term not in values:
            values[term] = PRIMITIVES[term.kind].compute(*(values[operand] for operand in term.operands))
    return [values[root] for root in roots]
