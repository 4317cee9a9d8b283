"""torch's operators in the terms of one unit, or else in simpler operators.

An operator that is not here may have a decomposition of torch's own. It is here if it has none, or if that
has another gradient at a kink.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paddle_ops._scan.recording import Unfusable
from paddle_ops._scan.terms import Term, where

Operand = Term | float


def _scaled(term: Operand, alpha: float) -> Operand:
    return term if alpha == 1 else Term("mul", term, alpha)


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode:
        raise Unfusable("calls div with a rounding mode")
    return Term("div", a, b)


def _power(base: Operand, exponent: Operand) -> Term:
    if isinstance(base, Term) and exponent in (1, 2, 3):
        return functools.reduce(Term.__mul__, [base] * int(exponent))
    roots: dict[Operand, str] = {0.5: "sqrt", -0.5: "rsqrt"}
    return Term(roots[exponent], base) if exponent in roots else Term("pow", base, exponent)


def _hardtanh(x: Term, min_val: float = -1, max_val: float = 1) -> Term:
    return where(Term("le", x, min_val), min_val, where(Term("le", max_val, x), max_val, x))


_NAMESAKES = "neg mul maximum minimum where sigmoid tanh exp expm1 log log1p sqrt rsqrt sin cos atan erf abs"
_NAMESAKES += " floor ceil trunc round lt le eq ne detach"

ELEMENTWISE: dict[str, Callable[..., Term]] = {
    name: functools.partial(Term, name) for name in _NAMESAKES.split()
}
ELEMENTWISE |= {
    "add": lambda a, b, alpha=1: Term("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: Term("sub", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: Term("sub", b, _scaled(a, alpha)),
    "div": _divide,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "reciprocal": lambda x: Term("div", 1, x),
    "pow": _power,
    "hardtanh": _hardtanh,
    "sign": lambda x: Term("lt", 0, x) - Term("lt", x, 0),
    "gt": lambda a, b: Term("lt", b, a),
    "ge": lambda a, b: Term("le", b, a),
    "isnan": lambda x: Term("ne", x, x),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
}
for kind in ("logical", "bitwise"):  # the second only on truth values, since no other integers get here
    ELEMENTWISE[f"{kind}_not"] = lambda x: Term("eq", x, 0)
    ELEMENTWISE[f"{kind}_and"] = lambda a, b: where(a, Term("ne", b, 0), 0)
    ELEMENTWISE[f"{kind}_or"] = lambda a, b: where(a, 1, Term("ne", b, 0))


def _count(x: Tensor, dim: list[int] | None) -> int:
    return math.prod(x.shape[axis] for axis in dim) if dim else x.numel()


def _mean(x: Tensor, dim: list[int] | None = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.sum(dim, keepdim, dtype=dtype) * (1 / _count(x, dim))


def _var_mean(
    x: Tensor, dim: list[int] | None = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    freedom = _count(x, dim) - (1 if correction is None else correction)
    # The distances add up to zero, so the mean has no gradient here, and the backward pass one sum less.
    squares = (x - _mean(x, dim, True).detach()).square().sum(dim, keepdim)
    return squares * (1 / freedom if freedom > 0 else math.nan), _mean(x, dim, keepdim)


def _root(x: Tensor) -> Tensor:
    """torch gives a norm or a deviation of zero no gradient."""
    return torch.where(x == 0, 0, x.sqrt())


def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    if ord != 2:
        raise Unfusable("takes a norm of another order than 2")
    return _root(x.square().sum(dim, keepdim, dtype=dtype))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = a @ b if alpha == 1 else a @ b * alpha
    return product if beta == 0 else product.add(bias, alpha=beta)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


# On a GPU, these two are all of `nn.LSTMCell` and `nn.GRUCell` but their products. Their last result is saved
# for a backward pass that will not run.
def _fused_lstm_cell(
    of_input: Tensor, of_state: Tensor, c: Tensor, bias_ih: Any = None, bias_hh: Any = None
) -> Any:
    i, f, g, o = (_biased(of_state, bias_hh) + _biased(of_input, bias_ih)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def _fused_gru_cell(
    of_input: Tensor, of_state: Tensor, h: Tensor, bias_ih: Any = None, bias_hh: Any = None
) -> Any:
    (r, z, n), (own_r, own_z, own_n) = (
        _biased(of_input, bias_ih).chunk(3, 1),
        _biased(of_state, bias_hh).chunk(3, 1),
    )
    n = (n + (own_r + r).sigmoid() * own_n).tanh()
    return (n + (own_z + z).sigmoid() * (h - n),)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "mean": _mean,
    "var_mean": _var_mean,
    "var": lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: _root(_var_mean(*args, **kwargs)[0]),
    "linalg_vector_norm": _norm,
    "addmm": _addmm,
    "mv": lambda matrix, vector: (vector[None] @ matrix.t())[0],
    "copy": lambda to, source, non_blocking=False: source.to(to.dtype).expand(to.shape),
    "_thnn_fused_lstm_cell": _fused_lstm_cell,
    "_thnn_fused_gru_cell": _fused_gru_cell,
}
