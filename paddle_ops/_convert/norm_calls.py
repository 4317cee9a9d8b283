"""Turns a norm's formula into one call of our kernel, with the module's own dtype, strides and rounding.

torch alone knows those. So the steps that were read, which are all torch's, run once on a tiny tensor that
has this call's dtype and layout.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from paddle_ops._convert.algebra import X
from paddle_ops._convert.norms import NormFormula, normalized
from paddle_ops._convert.operations import autocast_dtype
from paddle_ops._convert.program import Unreadable, Value, ancestors, run_step, substitute, values_in
from paddle_ops._convert.reader import Reader
from paddle_ops._interop.internals import unobserved
from paddle_ops._loading import extension


class Norm(NormFormula):
    def __init__(self, reader: Reader, result: Any) -> None:
        super().__init__(reader, result)
        self.width = reader.pin(
            reader.operate(operator.getitem, reader.attribute(self.input, "shape"), self.axis)
        )
        leaves = [each for each in ancestors(list(self.operands)) if each.is_tensor and not each.is_step]
        if leaves and self.width not in [reader.ask(Tensor.numel, each) for each in leaves]:
            raise Unreadable("its parameters do not have a value for each element of one axis")

    def steps(self) -> list[Value]:
        self.samples = self._run_on_samples()
        input, output = self.samples[self.input], self.samples[self.result]
        wide = torch.promote_types(input.dtype, torch.float32)
        for sample in map(self.samples.get, self.forms):
            if sample.dtype not in (input.dtype, wide) or sample.device != input.device:  # type: ignore[union-attr]
                raise Unreadable("it computes in another dtype than its input's or float32")
        for operand, axes in self.operands.items():
            sample, shape = (
                self.samples[operand],
                tuple(self.width if each == self.axis else 1 for each in axes),
            )
            if (1,) * (self.rank - sample.dim()) + sample.shape != shape or not sample.is_floating_point():
                raise Unreadable("a parameter does not have one value for each element of the axis")

        # What is left computes the parameters, as Gemma's `1 + weight` does.
        steps = [each for each in self.reader.steps if each not in self.forms and each not in self.metadata]
        weight, bias = (each and self._as_vector(each, steps) for each in (self.weight, self.bias))
        target, arguments = self.kernel_call(weight, bias, input, output)
        norm = Value(self.result.name, target=target, args=arguments)
        return [*(self._without_results(step) for step in steps if step in ancestors([norm])), norm]

    def kernel_call(
        self, weight: Any, bias: Any, input: Tensor, output: Tensor
    ) -> tuple[Any, tuple[Any, ...]]:
        """The function and its arguments, given the samples of the input and of the result."""
        wide = torch.promote_types(input.dtype, torch.float32)
        unscaled = [
            each for each, form in self.forms.items() if form.polynomial == normalized(X, self.centres)
        ]
        rounds = self.weight is not None and any(self.samples[each].dtype != wide for each in unscaled)
        order = (
            () if output.is_contiguous() else tuple(sorted(range(self.rank), key=output.stride, reverse=True))
        )
        arguments = (self.input, weight, bias, self.eps, self.axis, order, self.centres, rounds)
        return extension.converted_norm, (*arguments, output.dtype != input.dtype)

    def _run_on_samples(self) -> dict[Value, Any]:
        reader = self.reader
        dtype, own_device, _, sizes, ranks = reader.ask(_describe_input, self.input)
        # Meta tensors would import much of torch's compiler, and autocast passes over them.
        device = torch.device("cpu") if own_device.type == "meta" else own_device
        if 0 in sizes:
            raise Unreadable("its input overlaps itself")
        order = sorted(range(self.rank), key=ranks.__getitem__) if ranks else list(range(self.rank))
        sizes = [
            self.width if axis == self.axis else sizes[axis] if sizes else 2 for axis in range(self.rank)
        ]

        def sample_of(value: Value) -> Any:
            if value is self.eps:
                return 1.0
            if not value.is_tensor:
                return device if reader.pin(value) == own_device else value.example
            if value not in samples:
                shape, own_dtype, is_beside = reader.ask(_describe_parameter, value, self.input)
                if not is_beside:
                    raise Unreadable("a parameter is on another device")
                samples[value] = torch.ones(shape, dtype=own_dtype, device=device)
            return samples[value]

        # A parameter may pass through dropout. While a graph is captured, its generator cannot be read.
        has_generator = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        with unobserved(), torch.no_grad(), torch.random.fork_rng([device] * has_generator):
            samples = {self.input: torch.empty_permuted(sizes, order, dtype=dtype, device=device).fill_(1)}
            for step in reader.steps:
                arguments = substitute((step.args, step.kwargs), sample_of)
                samples[step] = reader.attempt(functools.partial(run_step, step, *arguments))
        return samples

    def _as_vector(self, operand: Value, steps: list[Value]) -> Value:
        """Views that only add axes of size 1 are left out, since each costs a microsecond."""
        while self._only_adds_axes(operand):
            operand = operand.args[0]
        if self.samples[operand].dim() > 1:
            steps.append(operand := Value(self.reader.new_name(), target="flatten()", args=(operand,)))
        return operand

    def _only_adds_axes(self, step: Value) -> bool:
        if step.op not in ("view", "reshape", "unsqueeze", "getitem") or values_in(step.args[1:]):
            return False
        view, base = self.samples[step], self.samples[step.args[0]]
        return (view.data_ptr(), view.dtype, (view.numel(),)) == (base.data_ptr(), base.dtype, base.shape)

    def _without_results(self, step: Value) -> Value:
        """A parameter may be cast like a result that no longer exists. Its sample has the same dtype."""
        if step.op == "type_as" and step.args[1] in self.forms:
            return Value(step.name, target="to()", args=(step.args[0], self.samples[step.args[1]].dtype))

        def replace(value: Value) -> Any:
            if value in self.forms:
                raise Unreadable("it casts a parameter like a result")
            if value not in self.metadata:
                return value
            return self.input.example.device if value.op == "device" else self.samples[value]

        args, kwargs = substitute((step.args, step.kwargs), replace)
        return Value(step.name, target=step.target, args=args, kwargs=kwargs)


def _describe_parameter(parameter: Tensor, input: Tensor) -> tuple[torch.Size, torch.dtype, bool]:
    return parameter.shape, parameter.dtype, parameter.device == input.device


def _describe_input(input: Tensor) -> tuple[Any, ...]:
    """All that the dtype and the order in memory of a result can depend on.

    For an input that is not contiguous, that includes the order of its strides, and whether each axis has
    one element, or more, or repeats one, for which the size is given as 0.
    """
    sizes, ranks = [], []
    if not input.is_contiguous():
        strides = input.stride()
        sizes = [
            min(size, 2) if stride or size == 1 else 0
            for size, stride in zip(input.shape, strides, strict=True)
        ]
        ranks = list(map(sorted(strides, reverse=True).index, strides))
    return input.dtype, input.device, autocast_dtype(input), sizes, ranks
