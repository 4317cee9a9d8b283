"""A normal form for arithmetic, in which two spellings of one formula are equal.

A formula is a polynomial in atoms, such as a variable, `tanh(p)` or `p ** -0.5` for another polynomial p.
Equal polynomials are the same function of real numbers, and so have the same gradients too. An operation that
is not listed here, such as `detach` or `clamp`, has no form.
"""

import inspect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from paddle_ops._convert.program import Unreadable

Monomial = frozenset[tuple[Hashable, int]]  # each atom, with its exponent

_HIGHEST_EXPANDED_POWER = 3


class Polynomial:
    def __init__(self, terms: dict[Monomial, float]) -> None:
        if not all(0 < abs(coefficient) < math.inf for coefficient in terms.values()):
            raise Unreadable("it multiplies by zero or infinity")
        self.terms = terms
        # Libraries write constants such as sqrt(2 / pi) to fewer digits than a double has.
        self._key = frozenset((monomial, f"{coefficient:.6e}") for monomial, coefficient in terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def as_atom(self) -> tuple[Any, ...]:
        """The one atom that this is, or an empty tuple."""
        match list(self.terms.items()):
            case [(monomial, 1)] if [exponent for _, exponent in monomial] == [1]:
                return next(iter(monomial))[0]  # type: ignore[return-value]
        return ()

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        return _sum([*self.terms.items(), *_lift(other).terms.items()])

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        pairs = itertools.product(self.terms.items(), _lift(other).terms.items())
        return _sum(
            [(frozenset((Counter(dict(a)) + Counter(dict(b))).items()), c * d) for (a, c), (b, d) in pairs]
        )

    __radd__, __rmul__ = __add__, __mul__

    def __pow__(self, exponent: float) -> "Polynomial":
        if not isinstance(exponent, int | float):
            raise Unreadable("it has a tensor for an exponent")
        if exponent in range(1, _HIGHEST_EXPANDED_POWER + 1):
            return math.prod([self] * int(exponent))  # type: ignore[return-value]
        match self.as_atom():
            case ("power", base, 0.5) if exponent == -1:
                return base**-0.5
        return atom("power", self, exponent)


def atom(*description: Hashable) -> Polynomial:
    return Polynomial({frozenset({(description, 1)}): 1})


def _lift(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial({frozenset(): value} if value else {})


def _sum(terms: list[tuple[Monomial, float]]) -> Polynomial:
    total: dict[Monomial, float] = {}
    for monomial, coefficient in terms:
        # In floating point, terms that cancel do not: `(x + 1e8) - 1e8` rounds x.
        if total.get(monomial, 0) * coefficient < 0:
            raise Unreadable("it has terms that cancel")
        total[monomial] = total.get(monomial, 0) + coefficient
    return Polynomial(total)


def _multiply(input: Any, other: Any) -> Polynomial:
    if 0 in (input, other):
        raise Unreadable("it multiplies by zero")
    return input * other


def _gelu(input: Polynomial, approximate: str = "none") -> Polynomial:
    if approximate == "tanh":
        return 0.5 * input * (1 + atom("tanh", math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)))
    return 0.5 * input * (1 + atom("erf" if approximate == "none" else approximate, input * 0.5**0.5))


# Each takes the arguments of its namesake in torch that it understands.
_ELEMENTWISE: dict[str, Callable[..., Polynomial]] = {
    "add": lambda input, other: input + other,
    "sub": lambda input, other: input + other * -1,
    "neg": lambda input: input * -1,
    "mul": _multiply,
    "div": lambda input, other: _multiply(input, other**-1),
    "pow": lambda input, exponent: _lift(input) ** exponent,
    "square": lambda input: input**2,
    "sqrt": lambda input: input**0.5,
    "rsqrt": lambda input: input**-0.5,
    "reciprocal": lambda input: input**-1,
    "erf": lambda input: atom("erf", input),
    "tanh": lambda input: atom("tanh", input),
    "sigmoid": lambda input: atom("sigmoid", input),
    "relu": lambda input, inplace=False: atom("relu", input),
    "silu": lambda input, inplace=False: input * atom("sigmoid", input),
    "gelu": _gelu,
}


def call_known(
    function: Callable[..., Any] | None, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls our version of an operation, if there is one, and if it takes these arguments."""
    if function is None:
        raise Unreadable(f"it calls {op}")
    try:
        inspect.signature(function).bind(*args, **kwargs)
        return function(*args, **kwargs)
    except (TypeError, ArithmeticError):
        raise Unreadable(f"it calls {op} with arguments that we do not know") from None


def elementwise(op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Polynomial:
    return call_known(_ELEMENTWISE.get(op), op, args, kwargs)


X = atom("x")
# The activations of `linear`, as functions of X.
ACTIVATION_FORMS = {_ELEMENTWISE[name](X): name for name in ("relu", "sigmoid", "tanh", "gelu", "silu")}
ACTIVATION_FORMS[_gelu(X, "tanh")] = "gelu_tanh"
