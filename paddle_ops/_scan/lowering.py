"""From operators on tensors that depend on the state to terms on one unit.

Such a tensor is `[*batch, ..., k * units]`. For each sequence it is a few blocks of `units` values, and each
block is one term. A last size of 1 is a block whose units all have the same value.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from paddle_ops._interop.internals import decomposition_of
from paddle_ops._scan.operators import DECOMPOSITIONS, ELEMENTWISE
from paddle_ops._scan.recording import Recorder, Unfusable, Value, Varies, replay
from paddle_ops._scan.terms import ROUNDINGS, Term, number

Shape = tuple[int, ...]
Blocks = list[Term]

_RESHAPES = ("reshape", "unsqueeze", "squeeze", "alias", "clone")
_PERMUTATIONS = ("permute", "transpose", "t")
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes", "unbind")


class Source(NamedTuple):
    """A block of a tensor that does not depend on the state. This is the data of a "source" term."""

    value: Value
    batch: Shape  # the leading sizes of what it meets
    own_batch: Shape  # its own, which broadcast to those
    block: int  # among its own
    is_ahead: bool = False  # that of the next step

    def moved(self, blocks: int) -> "Source":
        return self._replace(block=self.block + blocks)


class Columns(NamedTuple):
    """A block of the columns of a weight `[units, k * units]`. This is the data of a "product" term."""

    weight: Value
    block: int

    def moved(self, blocks: int) -> "Columns":
        return Columns(self.weight, self.block + blocks)


class OtherWidth(Unfusable):
    def __init__(self, width: int) -> None:
        super().__init__(
            f"has a tensor of {width} values for each sequence, which is no multiple of its units"
        )
        self.width = width


class Lowering:
    def __init__(self, recorder: Recorder, states: Sequence[Value], units: int) -> None:
        self.recorder, self.units, self.rows = recorder, units, math.prod(states[0].shape[:-1])
        self.lowered: dict[Value, Any] = {}
        self.states: list[Term] = []
        self._respelt: dict[Value, Value] = {}
        for state in states:
            count = math.prod(self._grid(state.shape))
            self.lowered[state] = [Term("state", data=len(self.states) + index) for index in range(count)]
            self.states += self.lowered[state]

    def blocks(self, value: Value, shape: Shape | None = None) -> Blocks:
        """Broadcast to a shape."""
        shape = value.shape if shape is None else shape
        aligned, batch_rank = (1,) * (len(shape) - len(value.shape)) + value.shape, self._batch_rank(shape)
        own_grid = (1,) * batch_rank + self._count_blocks(aligned[batch_rank:])
        if (filling := _filling_of(value)) is not None:
            own = [number(filling)] * math.prod(own_grid)
        elif value.varies < Varies.WITH_STATE:
            whole, first = self._whole_of(_uncast(value), math.prod(aligned[batch_rank:]))
            place = (whole, shape[:batch_rank], aligned[:batch_rank])
            own = [Term("source", data=Source(*place, first + index)) for index in range(math.prod(own_grid))]
        elif aligned[:batch_rank] == shape[:batch_rank]:
            own = self._lower(value)
        else:
            raise Unfusable("mixes the sequences of its batch")
        picks = (
            range(size) if size > 1 else [0] * full
            for size, full in zip(own_grid, self._grid(shape), strict=True)
        )
        strides = [math.prod(own_grid[axis + 1 :]) for axis in range(len(own_grid))]
        return [own[sum(map(int.__mul__, at, strides))] for at in itertools.product(*picks)]

    def _whole_of(self, value: Value, size: int) -> tuple[Value, int]:
        """What a chunk of columns was cut from, and its first block there. Neighbours then need no copy."""
        if value.target is operator.getitem and value.args[0].name in _SPLITS and value.shape[-1:] == (size,):
            split, index = value.args
            whole, widths = split.args[0], [shape[-1] for shape in split.shapes]
            is_of_columns = len(whole.shape) == len(value.shape) and whole.shape[:-1] == value.shape[:-1]
            if is_of_columns and not any(width % self.units for width in widths):
                return whole, sum(widths[:index]) // self.units
        return value, 0

    def _batch_rank(self, shape: Shape) -> int:
        for rank in range(len(shape) + 1):
            if math.prod(shape[:rank]) == self.rows:
                return rank
        raise Unfusable("mixes the sequences of its batch")

    def _count_blocks(self, sizes: Shape) -> Shape:
        if sizes[-1:] in ((), (1,)):
            return sizes
        if sizes[-1] % self.units or not math.prod(sizes):
            raise OtherWidth(sizes[-1])
        return (*sizes[:-1], sizes[-1] // self.units)

    def _grid(self, shape: Shape) -> Shape:
        """How many blocks lie along each axis."""
        rank = self._batch_rank(shape)
        return (1,) * rank + self._count_blocks(shape[rank:])

    def _is_narrow(self, shape: Shape) -> bool:
        return self.units > 1 and shape[self._batch_rank(shape) :][-1:] in ((), (1,))

    def _lower(self, value: Value) -> Any:
        if value not in self.lowered:
            if not value.shapes and not (value.dtype.is_floating_point or value.dtype == torch.bool):
                raise Unfusable(f"computes in {value.dtype}")
            if (
                any(each.shape and each.device != value.device for each in value.operands())
                and not value.shapes
            ):
                raise Unfusable("uses two devices")
            self.lowered[value] = self._apply(value, value.name, *value.args, **value.kwargs)
        return self.lowered[value]

    def _apply(self, value: Value, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if (
            name in ELEMENTWISE
            and not (value.dtype == torch.bool and name in ("add", "sub"))
            and "decimals" not in kwargs
        ):
            count = math.prod(self._grid(value.shape))
            columns = (
                self.blocks(each, value.shape) if isinstance(each, Value) else [each] * count for each in args
            )
            return [ELEMENTWISE[name](*operands, **kwargs) for operands in zip(*columns, strict=True)]
        if name == "getitem":
            result = self._lower(args[0])[args[1]]
            return self.blocks(result) if isinstance(result, Value) else result
        if (respelt := self._respell(value)) is not value:
            return self.blocks(respelt)
        if name in (*_RESHAPES, *_PERMUTATIONS):
            return self._rearrange(value)
        if name in _SPLITS:
            return self._split(value, *args, **kwargs)
        if name in ("_to_copy", "expand", "slice", "select", "cat", "sum", "mm"):
            return getattr(self, "_" + name.strip("_"))(value, *args, **kwargs)
        decomposition = DECOMPOSITIONS.get(name) or decomposition_of(value.target)
        try:
            result = self.recorder.call(decomposition, *args, **kwargs) if decomposition else None
        except Unfusable:
            result = None
        if result is None or result is NotImplemented:
            raise Unfusable(f"calls {name} on what depends on the state")
        return self.blocks(result) if isinstance(result, Value) else result

    def _respell(self, value: Value) -> Value:
        """A lone `bmm`, or a product whose state is on the right, as views of an `mm` with it on the left."""
        if value.target is None or value.name not in ("mm", "bmm") or math.prod(value.shape[:-2]) > 1:
            return value
        is_flipped = value.args[0].varies < value.args[1].varies
        if value not in self._respelt and (is_flipped or value.name == "bmm"):
            self._respelt[value] = self.recorder.call(_multiply_rows, *value.args, is_flipped)
        return self._respelt.get(value, value)

    def _rearrange(self, value: Value) -> Blocks:
        """A whole chain of views, since an einsum's passes through shapes that have no blocks."""
        views: list[Value] = []
        source = value
        while source.target is not None and source.name in (*_RESHAPES, *_PERMUTATIONS):
            views.insert(0, source)
            source = self._respell(source.args[0])
        blocks = self._reshape(self.blocks(source), source.shape, value.shape)
        if not any(view.name in _PERMUTATIONS for view in views):
            return blocks
        # The same views of each element's index show where it goes.
        moved = indices = torch.arange(math.prod(source.shape)).view(source.shape)
        for view in views:
            moved = replay([view], {view.args[0]: moved})[view]
        moved, indices = (each.reshape(self.rows, len(blocks), -1) for each in (moved, indices))
        order = moved[0, :, 0] // moved.shape[2] % len(blocks)
        if not torch.equal(moved, indices[:, order]):
            raise Unfusable("transposes its sequences or its units")
        return [blocks[index] for index in order.tolist()]

    def _reshape(self, blocks: Blocks, shape: Shape, to: Shape) -> Blocks:
        if len(blocks) != math.prod(self._grid(to)) or self._is_narrow(shape) != self._is_narrow(to):
            raise Unfusable(f"reshapes {list(shape)} to {list(to)}")
        return blocks

    def _to_copy(self, value: Value, source: Value, **_: Any) -> Blocks:
        if value.dtype == torch.bool:
            return [Term("ne", block, 0) for block in self.blocks(source)]
        if _widens(source.dtype, value.dtype):
            return self.blocks(source)
        return [Term(ROUNDINGS[value.dtype], block) for block in self.blocks(source)]

    def _expand(self, value: Value, source: Value, *_: Any, **__: Any) -> Blocks:
        return self.blocks(source, value.shape)

    def _narrow(self, source: Value, axis: int, start: int, length: int) -> Blocks:
        blocks, grid, axis = self.blocks(source), self._grid(source.shape), axis % len(source.shape)
        if length == source.shape[axis]:
            return blocks
        if axis < self._batch_rank(source.shape):
            raise Unfusable("mixes the sequences of its batch")
        if axis == len(grid) - 1:
            if start % self.units or length % self.units or not length:
                raise OtherWidth(math.gcd(start, length))
            start, length = start // self.units, length // self.units
        inner = math.prod(grid[axis + 1 :])
        return [
            block for at, block in enumerate(blocks) if start <= at // inner % grid[axis] < start + length
        ]

    def _slice(
        self, value: Value, source: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
    ) -> Blocks:
        if step != 1:
            raise Unfusable("slices with a stride")
        return self._narrow(source, dim, slice(start, end).indices(source.shape[dim])[0], value.shape[dim])

    def _select(self, value: Value, source: Value, dim: int, index: int) -> Blocks:
        return self._reshape(
            self._narrow(source, dim, index % source.shape[dim], 1), source.shape, value.shape
        )

    def _split(self, value: Value, source: Value, *args: Any, **kwargs: Any) -> list[Blocks]:
        unbinds = value.name == "unbind"
        dim = kwargs.get("dim", (*args[0 if unbinds else 1 :], 0)[0])
        lengths = [1 if unbinds else shape[dim] for shape in value.shapes]
        starts = itertools.accumulate(lengths, initial=0)
        parts = [
            self._narrow(source, dim, start, length) for length, start in zip(lengths, starts, strict=False)
        ]
        return [
            self._reshape(part, source.shape, shape) for part, shape in zip(parts, value.shapes, strict=True)
        ]

    def _cat(self, value: Value, parts: Sequence[Value], dim: int = 0) -> Blocks:
        if len(parts) == 1:
            return self.blocks(parts[0], value.shape)
        dim, grid = dim % len(value.shape), self._grid(value.shape)
        if dim < self._batch_rank(value.shape):
            raise Unfusable("mixes the sequences of its batch")
        if any(self._is_narrow(part.shape) != self._is_narrow(value.shape) for part in parts):
            raise OtherWidth(1)
        outer, each = math.prod(grid[:dim]), [self.blocks(part) for part in parts]
        return [
            block
            for at in range(outer)
            for own in each
            for block in own[at * len(own) // outer :][: len(own) // outer]
        ]

    def _sum(self, value: Value, source: Value, dim: Any = None, keepdim: bool = False, **_: Any) -> Blocks:
        rank, grid = len(source.shape), self._grid(source.shape)
        axes = {axis % rank for axis in dim or range(rank)}
        if any(source.shape[axis] > 1 for axis in axes if axis < self._batch_rank(source.shape)):
            raise Unfusable("sums over its batch")
        totals: dict[Shape, Term] = {}
        for at, block in zip(itertools.product(*map(range, grid)), self.blocks(source), strict=True):
            kept = tuple(index for axis, index in enumerate(at) if axis not in axes)
            totals[kept] = totals[kept] + block if kept in totals else block
        over_units = rank - 1 in axes and not self._is_narrow(source.shape)
        kept_shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
        return self._reshape(
            [Term("sum", each) if over_units else each for each in totals.values()], kept_shape, value.shape
        )

    def _mm(self, value: Value, left: Value, weight: Value) -> Blocks:
        if weight.varies != Varies.NEVER:
            raise Unfusable("multiplies by a matrix that changes from step to step")
        if left.shape[0] != self.rows:
            raise Unfusable("mixes the sequences of its batch")
        parts = self._joined_parts(left)
        if len(parts) > 1:
            return self.blocks(self.recorder.call(_multiply_apart, parts, weight))
        [count], operands = self._count_blocks(value.shape[1:]), self.blocks(left)
        if self._is_narrow(left.shape):
            return self.blocks(self.recorder.call(torch.mul, left, weight))
        if len(operands) > 1:
            chunks = self.recorder.call(torch.split, left, self.units, 1)
            return self.blocks(self.recorder.call(_multiply_apart, chunks, weight))
        # A product rounds its operand by itself.
        operand = operands[0]
        while operand.kind == ROUNDINGS.get(value.dtype):
            [operand] = operand.operands
        return [Term("product", operand, data=Columns(weight, index)) for index in range(count)]

    def _joined_parts(self, value: Value) -> list[Value]:
        """Those of a matrix that is `cat([x, h], -1)`, whose x may have any width."""
        if value.target is None or value.varies < Varies.WITH_STATE:
            return [value]
        if value.name == "cat" and (*value.args, value.kwargs.get("dim", 0))[1] in (-1, len(value.shape) - 1):
            return list(value.args[0])
        if value.name in (*_RESHAPES, "_to_copy") and value.args[0].shape[-1:] == value.shape[-1:]:
            parts = self._joined_parts(value.args[0])
            if len(parts) > 1:
                return [
                    self.recorder.call(lambda x: x.reshape(*value.shape[:-1], -1), part) for part in parts
                ]
        return [value]


def _multiply_apart(parts: Sequence[torch.Tensor], weight: torch.Tensor) -> torch.Tensor:
    rows = weight.split([part.shape[1] for part in parts])
    first, *others = (part.to(weight.dtype) @ own for part, own in zip(parts, rows, strict=True))
    return sum(others, first)


def _multiply_rows(left: torch.Tensor, right: torch.Tensor, is_flipped: bool) -> torch.Tensor:
    a, b = left.flatten(0, -2), right.flatten(0, -2)
    return ((b.T @ a.T).T if is_flipped else a @ b).reshape(*left.shape[:-1], -1)


def _filling_of(value: Value) -> float | None:
    """The one number in a tensor that the step made of it."""
    if value.target is None:
        return None
    if value.name == "scalar_tensor":
        return float(torch.tensor(value.args[0], dtype=value.dtype))
    return {"zeros": 0, "ones": 1}.get(value.name.removeprefix("new_").removesuffix("_like"))


def _widens(dtype: torch.dtype, to: torch.dtype) -> bool:
    return dtype in (to, torch.bool) or (dtype.is_floating_point and to.itemsize > dtype.itemsize)


def _uncast(value: Value) -> Value:
    """The kernels widen what they read."""
    while (
        value.target is torch.ops.aten._to_copy.default
        and value.dtype.is_floating_point
        and _widens(value.args[0].dtype, value.dtype)
    ):
        value = value.args[0]
    return value
