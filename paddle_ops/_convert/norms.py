"""Layer and RMS norms over one axis, however a module spells them, and as it scales and rounds them."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paddle_ops._convert.algebra import Polynomial, X, atom, call_known, elementwise
from paddle_ops._convert.program import Unreadable, Value, run_step, substitute
from paddle_ops._convert.reader import Reader
from paddle_ops._interop.internals import unobserved
from paddle_ops._loading import extension

_EPS = atom("eps")
_CASTS = {"to", "type_as", "float", "half", "bfloat16", "contiguous"}
_VIEWS = {"view", "reshape", "unsqueeze", "getitem"}
_METADATA = {"dtype", "device", "shape", "size", "getitem"}


@dataclass
class _Form:
    """A tensor that depends on the input."""

    polynomial: Polynomial
    axes: tuple[int, ...]  # which of the input's axes each of its own is


def _normalized(x: Polynomial, centres: bool, eps: Any = _EPS) -> Polynomial:
    deviation = x + atom("mean", x) * -1 if centres else x
    return deviation * (atom("mean", deviation**2) + eps) ** -0.5


class Norm:
    """Raises Unreadable unless the steps that were read are a norm of the one input."""

    def __init__(self, reader: Reader, result: Any) -> None:
        self.reader, self.result, self.input = reader, result, reader.args[0]
        self.rank = reader.pin(reader.attribute(self.input, "ndim"))
        self.forms = {self.input: _Form(X, tuple(range(self.rank)))}
        self.metadata: set[Value] = set()  # dtypes and sizes of tensors that have a form
        self.operands: dict[Value, tuple[int, ...]] = {}  # tensors that do not, with the axes that they meet
        self.axis: int | None = None
        self.eps: Any = None
        for step in reader.steps:
            self._follow(step)

        form = self.forms.get(result) if type(result) is Value else None
        if form is None or self.axis is None or form.axes != tuple(range(self.rank)):
            raise Unreadable("it returns something other than a norm of its input")
        if set(reader.steps) - _ancestors([result]):
            raise Unreadable("it computes more than it returns")
        self.centres, self.weight, self.bias = self._identify(form.polynomial)
        width = reader.pin(reader.operate(operator.getitem, reader.attribute(self.input, "shape"), self.axis))
        leaves = [each for each in _ancestors(list(self.operands)) if not each.is_step and each.is_tensor]
        if not any(each.example.numel() == width for each in leaves) and leaves:
            self.reader.ask(_shapes, *leaves)
            raise Unreadable("its parameters do not have a value for each element of one axis")

    def __str__(self) -> str:
        return "a layer norm" if self.centres else "an RMS norm"

    def _identify(self, polynomial: Polynomial) -> tuple[bool, Value | None, Value | None]:
        roles = itertools.permutations([*self.operands, None, None][: max(2, len(self.operands))], 2)
        for centres, (weight, bias) in itertools.product((False, True), roles):
            scaled = _normalized(X, centres) * (atom("operand", weight) if weight else 1)
            if polynomial == scaled + (atom("operand", bias) if bias else 0):
                return centres, weight, bias
        raise Unreadable("its formula is not a layer norm's or an RMS norm's")

    # ---- The formula.

    def _follow(self, step: Value) -> None:
        op, first = step.op or "", step.args[0] if step.args else None
        inputs = [each for each in step.operands() if each in self.forms]
        if op in _METADATA and type(first) is Value and (first in self.metadata or (inputs and op != "getitem")):
            self.metadata.add(step)
        elif op in _CASTS and type(first) is Value:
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

    def _form_of(self, step: Value, op: str, axes: tuple[int, ...]) -> _Form:
        if op in ("permute", "transpose", "movedim"):
            args, kwargs = self.reader.pin((step.args[1:], step.kwargs))
            # A tensor with one size for each of the input's axes shows where the call moves them.
            moved = self.reader.attempt(lambda: getattr(torch.empty(axes, device="meta"), op)(*args, **kwargs))
            return _Form(self._polynomial(step.args[0], axes), tuple(moved.shape))
        if op in ("mean", "var", "layer_norm", "rms_norm"):
            return _Form(call_known(getattr(self, f"_{op}"), op, (axes, *step.args), step.kwargs), axes)
        if op.endswith("_"):  # in place, it must change a fresh tensor that nothing else reads
            written = step.args[0]
            if written.op in (*_CASTS, "permute", "transpose", "movedim") or sum(written in each.operands() for each in self.reader.steps) > 1:
                raise Unreadable("it writes in place to a tensor that it uses again")
        if op in ("add", "add_") and len(step.args) == 2 and not step.kwargs:
            for mean, number in (step.args, step.args[::-1]):
                if type(mean) is Value and mean in self.forms and self.forms[mean].polynomial.as_atom()[:1] == ("mean",) and _is_number(number):
                    return _Form(self.forms[mean].polynomial + self._as_eps(number), axes)
        args, kwargs = substitute((step.args, step.kwargs), lambda value: self._polynomial(value, axes))
        return _Form(elementwise(op.removesuffix("_"), args, kwargs), axes)

    def _polynomial(self, value: Any, axes: tuple[int, ...]) -> Any:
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

    def _reduce_over(self, axes: tuple[int, ...], dim: Any, keepdim: Any) -> None:
        dim, keepdim = self.reader.pin((dim, keepdim))
        dim = dim[0] if type(dim) in (tuple, list) and len(dim) == 1 else dim
        if type(dim) is not int or not -len(axes) <= dim < len(axes) or not keepdim or self.axis not in (None, axes[dim]):
            raise Unreadable("it does not reduce over one axis, and keep that")
        self.axis = axes[dim]

    def _mean(self, axes: tuple[int, ...], input: Value, dim: Any = None, keepdim: Any = False, *, axis: Any = None, keepdims: Any = False) -> Polynomial:
        self._reduce_over(axes, axis if dim is None else dim, keepdim or keepdims)
        return atom("mean", self._polynomial(input, axes))

    def _var(
        self, axes: tuple[int, ...], input: Value, dim: Any = None, unbiased: Any = True, keepdim: Any = False, *, correction: Any = None
    ) -> Polynomial:
        self._reduce_over(axes, dim, keepdim)
        if self.reader.pin(unbiased if correction is None else correction):
            raise Unreadable("its variance is the unbiased one")
        x = self._polynomial(input, axes)
        return atom("mean", (x + atom("mean", x) * -1) ** 2)

    def _layer_norm(
        self, axes: tuple[int, ...], input: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
    ) -> Polynomial:
        return self._whole_norm(axes, input, normalized_shape, weight, eps, True) + (self._polynomial(bias, axes) or 0)

    def _rms_norm(
        self, axes: tuple[int, ...], input: Value, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Polynomial:
        return self._whole_norm(axes, input, normalized_shape, weight, eps, False)

    def _whole_norm(self, axes: tuple[int, ...], input: Value, shape: Any, weight: Any, eps: Any, centres: bool) -> Polynomial:
        if len(self.reader.unpack(shape)) != 1:
            raise Unreadable("it normalises over several axes")
        self._reduce_over(axes, -1, True)
        return _normalized(self._polynomial(input, axes), centres, self._as_eps(eps)) * (self._polynomial(weight, axes) or 1)

    # ---- The dtypes and strides, which torch itself gives for a tiny input like this call's.

    def steps(self) -> list[Value]:
        reader, x, axis = self.reader, self.input, self.axis
        assert axis is not None
        samples = self._samples()
        dtype, wide = samples[x].dtype, torch.promote_types(samples[x].dtype, torch.float32)
        if any(samples[each].dtype not in (dtype, wide) or samples[each].device != samples[x].device for each in self.forms):
            raise Unreadable("it computes in another dtype than its input's or float32")
        for operand, axes in self.operands.items():
            shape = (samples[x].shape[axis], *[1] * (len(axes) - 1 - axes.index(axis)))
            if (1,) * (self.rank - samples[operand].dim()) + samples[operand].shape != (1,) * (self.rank - len(shape)) + shape or not samples[operand].is_floating_point():
                raise Unreadable("a parameter does not have one value for each element of the axis")

        output, normalized = samples[self.result], _normalized(X, self.centres)
        rounds = any(form.polynomial == normalized and samples[each].dtype != wide for each, form in self.forms.items())
        order = sorted(range(self.rank), key=output.stride, reverse=True)
        options = (axis, () if output.is_contiguous() else tuple(order), self.centres, rounds and self.weight is not None, output.dtype != dtype)
        steps = [step for step in reader.steps if step not in self.forms and step not in self.metadata]
        weight, bias = (each and self._as_vector(each, samples, steps) for each in (self.weight, self.bias))
        norm = Value(self.result.name, target=extension.converted_norm, args=(x, weight, bias, self.eps, *options))
        return [*(self._without_results(step, samples) for step in steps if step in _ancestors([norm])), norm]

    def _samples(self) -> dict[Value, Any]:
        reader = self.reader
        dtype, device, _, layout = reader.ask(_describe_input, self.input)
        # Meta tensors would import much of torch's compiler, and autocast passes over them.
        device = torch.device("cpu") if device.type == "meta" else device
        if layout and 0 in layout[0]:
            raise Unreadable("its input overlaps itself")
        order = [index for _, index in sorted(zip(layout[1], range(self.rank), strict=True))] if layout else range(self.rank)
        width = self.input.example.shape[self.axis]
        sizes = [width if index == self.axis else layout[0][index] if layout else 2 for index in range(self.rank)]

        def sample(value: Value) -> Any:
            if value not in samples and value.is_tensor:
                shape, own_dtype, is_beside = reader.ask(_describe_parameter, value, self.input)
                if not is_beside:
                    raise Unreadable("a parameter is on another device")
                samples[value] = torch.ones(shape, dtype=own_dtype, device=device)
            if value in samples or value is self.eps:
                return samples.get(value, 1.0)
            return device if type(reader.pin(value)) is torch.device and value.example == self.input.example.device else value.example

        with unobserved(), torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            samples = {self.input: torch.empty_permuted(sizes, list(order), dtype=dtype, device=device).fill_(1)}
            for step in reader.steps:
                arguments = substitute((step.args, step.kwargs), sample)
                samples[step] = reader.attempt(lambda: run_step(step, *arguments))  # noqa: B023
        return samples

    def _as_vector(self, operand: Value, samples: dict[Value, Any], steps: list[Value]) -> Value:
        """Views that only add axes of size 1 are left out, since each costs a microsecond."""
        while operand.op in _VIEWS and samples[operand].dim() > 1 and samples[operand.args[0]].shape == (samples[operand].numel(),) and len(operand.operands()) == 1 and samples[operand].dtype == samples[operand.args[0]].dtype and not _has_list(operand):
            operand = operand.args[0]
        if samples[operand].dim() > 1:
            steps.append(operand := Value(self.reader.new_name(), target="flatten()", args=(operand,)))
        return operand

    def _without_results(self, step: Value, samples: dict[Value, Any]) -> Value:
        """A parameter may be cast like a result that no longer exists. Its sample has the same dtype."""
        if step.op == "type_as" and step.args[1] in self.forms:
            return Value(step.name, target="to()", args=(step.args[0], samples[step.args[1]].dtype))

        def replace(value: Value) -> Any:
            if value in self.forms:
                raise Unreadable("it casts a parameter like a result")
            is_device = value in self.metadata and value.op == "device"
            return self.input.example.device if is_device else samples[value] if value in self.metadata else value

        args, kwargs = substitute((step.args, step.kwargs), replace)
        return Value(step.name, target=step.target, args=args, kwargs=kwargs)


def _has_list(step: Value) -> bool:
    index = step.args[1] if step.op == "getitem" else None
    return type(index) is list or (type(index) is tuple and any(type(each) in (list, tuple) for each in index))


def _is_number(value: Any) -> bool:
    return type(value.example if type(value) is Value else value) in (int, float)


def _ancestors(values: list[Value]) -> set[Value]:
    found = set(values)
    for value in values:
        fresh = [each for each in value.operands() if each not in found and value.is_step]
        found.update(fresh)
        values += fresh
    return found


def _shapes(*tensors: Tensor) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in tensors)


def _describe_parameter(parameter: Tensor, input: Tensor) -> tuple[torch.Size, torch.dtype, bool]:
    return parameter.shape, parameter.dtype, parameter.device == input.device


def _describe_input(input: Tensor) -> tuple[Any, ...]:
    """All that the dtype and the order in memory of a result can depend on."""
    autocast = torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu") and torch.get_autocast_dtype("cuda" if input.is_cuda else "cpu")
    if input.is_contiguous():
        return input.dtype, input.device, autocast, None
    strides = input.stride()
    descending = sorted(strides, reverse=True)
    sizes = [min(size, 2) if stride else size == 1 for size, stride in zip(input.shape, strides, strict=True)]
    return input.dtype, input.device, autocast, ([*map(int, sizes)], [*map(descending.index, strides)])
