"""Recognises a call of torch's `group_norm`, and a norm over all of a sample, which is one with one group."""

from typing import Any

from torch import Tensor

from paddle_ops._convert.algebra import Polynomial, atom, call_known
from paddle_ops._convert.norm_calls import Norm
from paddle_ops._convert.norms import Axes
from paddle_ops._convert.program import Unreadable, Value
from paddle_ops._convert.reader import Reader
from paddle_ops._loading import extension
from paddle_ops._ops.group_norm import group_norm_in_torchs_layout

_CHANNEL_AXIS = 1


def _arguments(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> tuple[Any, ...]:
    return input, num_groups, weight, bias, eps


class GroupNormCall:
    """All other steps stay as they are."""

    def __init__(self, reader: Reader, result: Any) -> None:
        self._steps = [self._ours(step) if step.op == "group_norm" else step for step in reader.steps]

    @staticmethod
    def _ours(step: Value) -> Value:
        arguments = call_known(_arguments, "group_norm", step.args, step.kwargs)
        return Value(step.name, target=group_norm_in_torchs_layout, args=arguments)

    def steps(self) -> list[Value]:
        return self._steps


class SampleNorm(Norm):
    """Raises Unreadable unless means are over every axis but the first, and parameters per channel."""

    def __init__(self, reader: Reader, result: Any) -> None:
        super().__init__(reader, result)
        if not self.centres:
            raise Unreadable("it normalises over several axes, and does not centre")

    def mean_over(self, axes: Axes, dim: Any, keepdim: Any, of: Polynomial) -> Polynomial:
        """The axes may be taken a few at a time."""
        dim, keepdim = self.reader.pin((dim, keepdim))
        dims = dim if type(dim) in (tuple, list) else [dim]
        if (
            not keepdim
            or not dims
            or not all(type(each) is int and -len(axes) <= each < len(axes) for each in dims)
        ):
            raise Unreadable("it does not reduce over axes, and keep them")
        reduced = frozenset(axes[each] for each in dims)
        match of.as_atom():
            case ("partial mean", inner, earlier):
                of, reduced = inner, reduced | earlier
        if reduced != frozenset(range(1, self.rank)):
            return atom("partial mean", of, reduced)
        self.axis = _CHANNEL_AXIS
        return atom("mean", of)

    def kernel_call(
        self, weight: Any, bias: Any, input: Tensor, output: Tensor
    ) -> tuple[Any, tuple[Any, ...]]:
        channels_last = not output.is_contiguous()
        if channels_last and not output.movedim(1, -1).is_contiguous():
            raise Unreadable("its result is neither contiguous nor channels-last")
        widens = output.dtype != input.dtype
        return extension.converted_sample_norm, (self.input, weight, bias, self.eps, channels_last, widens)
