"""Recognises a layer norm or an RMS norm over one axis, however a module spells it."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch

from paddle_ops._convert.algebra import Polynomial, X, atom, call_known, elementwise
from paddle_ops._convert.program import Unreadable, Value, ancestors, example_of, substitute
from paddle_ops._convert.reader import Reader

_EPS = atom("eps")
_CASTS = {"to", "type_as", "float", "half", "bfloat16", "contiguous"}
_PERMUTATIONS = {"permute", "transpose", "movedim"}
_METADATA = {"dtype", "device", "shape", "size", "getitem"}

Axes = tuple[int, ...]  # which of the input's axes each of a tensor's own is


@dataclass
class Form:
    """A tensor that depends on the input."""

    polynomial: Polynomial
    axes: Axes


def normalized(x: Polynomial, centres: bool, eps: Polynomial = _EPS) -> Polynomial:
    deviation = x + atom("mean", x) * -1 if centres else x
    return deviation * (atom("mean", deviation**2) + eps) ** -0.5


class NormFormula:
    """Raises Unreadable unless the steps that were read are a norm of the one input."""

    def __init__(self, reader: Reader, result: Any) -> None:
        self.reader, self.result, self.input = reader, result, reader.args[0]
        self.rank: int = reader.pin(reader.attribute(self.input, "ndim"))
        self.forms = {self.input: Form(X, tuple(range(self.rank)))}
        self.metadata: set[Value] = set()  # dtypes and sizes of tensors that have a form
        self.operands: dict[Value, Axes] = {}  # tensors that have none, with the axes that they meet
        self.axis = -1  # until something is reduced
        self.eps: Any = None
        for step in reader.steps:
            self._follow(step)

        form = self.forms.get(result) if type(result) is Value else None
        if form is None or self.axis < 0 or form.axes != tuple(range(self.rank)):
            raise Unreadable("it returns something other than a norm of its input")
        if set(reader.steps) - ancestors([result]):
            raise Unreadable("it computes more than it returns")
        self.centres, self.weight, self.bias = self._identify(form.polynomial)

    def _identify(self, polynomial: Polynomial) -> tuple[bool, Value | None, Value | None]:
        roles = itertools.permutations([*self.operands, None, None][: max(2, len(self.operands))], 2)
        for centres, (weight, bias) in itertools.product((False, True), roles):
            scaled = normalized(X, centres) * (atom("operand", weight) if weight else 1)
            if polynomial == scaled + (atom("operand", bias) if bias else 0):
                return centres, weight, bias
        raise Unreadable("its formula is not a layer norm's or an RMS norm's")

    def _follow(self, step: Value) -> None:
        op, first = step.op or "", step.args[0] if step.args and type(step.args[0]) is Value else None
        inputs = [each for each in step.operands() if each in self.forms]
        if op in _METADATA and (first in self.metadata or (inputs and op != "getitem")):
            self.metadata.add(step)
        elif op in _CASTS and first:
            if torch.float64 in (*step.args, *step.kwargs.values()):
                raise Unreadable("it computes in float64")
            if first in self.forms:
                self.forms[step] = self.forms[first]
        elif inputs:
            axes = self.forms[inputs[0]].axes
            if any(self.forms[each].axes != axes for each in inputs):
                raise Unreadable("it combines tensors whose axes are in different orders")
            self.forms[step] = self._form_of(step, op, axes)
        elif op in ("module", "projection") or self.metadata.intersection(step.operands()):
            raise Unreadable(f"it calls {op}")

    def _form_of(self, step: Value, op: str, axes: Axes) -> Form:
        if op in _PERMUTATIONS:
            args, kwargs = self.reader.pin((step.args[1:], step.kwargs))
            # A tensor with one size for each of the input's axes shows where the call moves them.
            moved = self.reader.attempt(
                lambda: getattr(torch.empty(axes, device="meta"), op)(*args, **kwargs)
            )
            return Form(self._polynomial(step.args[0], axes), tuple(moved.shape))
        if op in ("mean", "var", "layer_norm", "rms_norm"):
            return Form(call_known(getattr(self, f"_{op}"), op, (axes, *step.args), step.kwargs), axes)
        if op.endswith("_"):  # in place, it must change a fresh tensor that nothing else reads
            written = step.args[0]
            if written.op in _CASTS | _PERMUTATIONS or len(self.reader.users_of(written)) > 1:
                raise Unreadable("it writes in place to a tensor that it uses again")
        if op in ("add", "add_") and len(step.args) == 2 and not step.kwargs:
            for mean, number in (step.args, step.args[::-1]):
                if _is_number(number) and self.forms[mean].polynomial.as_atom()[:1] == ("mean",):
                    return Form(self.forms[mean].polynomial + self._as_eps(number), axes)
        args, kwargs = substitute((step.args, step.kwargs), lambda value: self._polynomial(value, axes))
        return Form(elementwise(op.removesuffix("_"), args, kwargs), axes)

    def _polynomial(self, value: Any, axes: Axes) -> Any:
        if type(value) is not Value or not value.is_tensor:
            return self.reader.pin(value)
        if value in self.forms:
            return self.forms[value].polynomial
        if value in self.metadata or self.operands.setdefault(value, axes) != axes:
            raise Unreadable("it computes with the sizes of a result")
        return atom("operand", value)

    def _as_eps(self, number: Any) -> Polynomial:
        if self.eps is not None or not _is_number(number):
            raise Unreadable("it does not add one number for an eps")
        self.eps = number
        return _EPS

    def mean_over(self, axes: Axes, dim: Any, keepdim: Any, of: Polynomial) -> Polynomial:
        dim, keepdim = self.reader.pin((dim, keepdim))
        dim = dim[0] if type(dim) in (tuple, list) and len(dim) == 1 else dim
        is_axis = type(dim) is int and -len(axes) <= dim < len(axes)
        if not is_axis or not keepdim or self.axis not in (-1, axes[dim]):
            raise Unreadable("it does not reduce over one axis, and keep that")
        self.axis = axes[dim]
        return atom("mean", of)

    # ---- These have the arguments of their namesakes in torch.

    def _mean(
        self,
        axes: Axes,
        input: Value,
        dim: Any = None,
        keepdim: Any = False,
        *,
        axis: Any = None,
        keepdims: Any = False,
    ) -> Polynomial:
        of = self._polynomial(input, axes)
        return self.mean_over(axes, axis if dim is None else dim, keepdim or keepdims, of)

    def _var(
        self,
        axes: Axes,
        input: Value,
        dim: Any = None,
        unbiased: Any = True,
        keepdim: Any = False,
        *,
        correction: Any = None,
    ) -> Polynomial:
        x = self._polynomial(input, axes)
        mean = self.mean_over(axes, dim, keepdim, x)
        if self.reader.pin(unbiased if correction is None else correction):
            raise Unreadable("its variance is the unbiased one")
        return self.mean_over(axes, dim, keepdim, (x + mean * -1) ** 2)

    def _layer_norm(
        self,
        axes: Axes,
        input: Value,
        normalized_shape: Any,
        weight: Any = None,
        bias: Any = None,
        eps: Any = 1e-5,
    ) -> Polynomial:
        scaled = self._rms_norm(axes, input, normalized_shape, weight, eps, _centres=True)
        return scaled + (self._polynomial(bias, axes) or 0)

    def _rms_norm(
        self,
        axes: Axes,
        input: Value,
        normalized_shape: Any,
        weight: Any = None,
        eps: Any = None,
        *,
        _centres: bool = False,
    ) -> Polynomial:
        if len(self.reader.unpack(normalized_shape)) != 1:
            raise Unreadable("it normalises over several axes")
        x = self._polynomial(input, axes)
        if self.mean_over(axes, -1, True, x) != atom("mean", x):
            raise Unreadable("it mixes norms over different axes")
        y = normalized(x, _centres, self._as_eps(eps))
        return y * (self._polynomial(weight, axes) or 1)


def _is_number(value: Any) -> bool:
    return type(example_of(value)) in (int, float)
