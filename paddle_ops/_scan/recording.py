"""One step as a graph of torch's operators, none of which writes in place."""

import enum
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from paddle_ops._interop.internals import FakeDispatchMode, leaves_of, map_instances, writes_in_place
from paddle_ops._scan.terms import post_order

aten = torch.ops.aten


class Unfusable(Exception):
    """Its message completes "the step ..."."""


class Varies(enum.IntEnum):
    NEVER = 0
    WITH_INPUT = 1
    WITH_STATE = 2


@dataclass(eq=False)
class Value:
    """A tensor, or all results of an operator that has several. One without a target is given."""

    varies: Varies
    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    device: torch.device | None = None
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shapes: Sequence[tuple[int, ...]] = ()  # of several results

    def operands(self) -> list["Value"]:
        return [leaf for leaf in leaves_of((self.args, self.kwargs)) if isinstance(leaf, Value)]

    @property
    def name(self) -> str:
        return "getitem" if self.target is operator.getitem else self.target.overloadpacket.__name__


def ancestors(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """These and all that they depend on, each after its operands, up to the values that `stop` it."""
    return post_order(roots, lambda value: [] if stop(value) else value.operands())


def replay(values: Sequence[Value], known: Mapping[Value, Any]) -> dict[Value, Any]:
    """Runs their operators in order, on real tensors."""
    results = dict(known)

    def given(argument: Any) -> Any:
        if isinstance(argument, list):
            return [given(each) for each in argument]
        return results[argument] if isinstance(argument, Value) else argument

    for value in values:
        results[value] = value.target(
            *map(given, value.args), **{k: given(v) for k, v in value.kwargs.items()}
        )
    return results


# Real tensors may have other strides than the fake ones, and these would notice.
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_NEEDS_STRIDES = ("as_strided", "_reshape_alias")


def _are_apart(a: Tensor, b: Tensor) -> bool:
    """Whether two views of one storage are different columns of a matrix, as its chunks are."""
    if a.stride() != b.stride() or a.shape[:-1] != b.shape[:-1] or a.dim() == 0 or a.stride(-1) != 1:
        return False
    left, right = sorted((a, b), key=Tensor.storage_offset)
    gap = right.storage_offset() - left.storage_offset()
    return left.shape[-1] <= gap and all(gap + right.shape[-1] <= stride for stride in a.stride()[:-1])


class Recorder(FakeDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._values: dict[
            int, tuple[Tensor, Value]
        ] = {}  # by the tensor's id, which holding it keeps its own
        self._given: list[Tensor] = []

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function of tensors on values."""
        args, kwargs = map_instances(Value, self._fake, (args, kwargs))
        with self.active():
            results = function(*args, **kwargs)
        return map_instances(Tensor, self._value, results)

    def on_operator(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = target.overloadpacket.__name__
        if target is torch.ops.prim.device.default:
            return target(*args, **kwargs)
        if target is aten.lift_fresh.default:  # a tensor that the step made of Python numbers
            raise Unfusable("calls torch.tensor")
        if torch.Tag.nondeterministic_seeded in target.tags:
            raise Unfusable(f"draws random numbers, in {name}")
        if target.namespace != "aten" or name in _NEEDS_STRIDES or "batch_norm" in name:
            raise Unfusable(f"calls {name}")

        own_args, own_kwargs = map_instances(Tensor, self._value, (args, kwargs))
        if name.startswith("new_") or name.endswith("_like"):
            first = own_args[0]
            blank = {"dtype": first.dtype, "device": first.device}
            own_args = (
                Value(
                    Varies.NEVER,
                    first.shape,
                    **blank,
                    target=aten.empty.memory_format,
                    args=(first.shape,),
                    kwargs=blank,
                ),
                *own_args[1:],
            )
        results = target(*args, **kwargs)
        if writes_in_place(target):
            self._record_write(target, args[0], own_args, own_kwargs)
        else:
            self._record(
                aten.reshape.default if target in _RESHAPES else target, own_args, own_kwargs, results
            )
        return results

    def _record(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], results: Any) -> None:
        value = Value(Varies.NEVER, target=target, args=args, kwargs=kwargs)
        value.varies = max((operand.varies for operand in value.operands()), default=Varies.NEVER)
        if isinstance(results, Tensor):
            value.shape, value.dtype, value.device = tuple(results.shape), results.dtype, results.device
            self._values[id(results)] = results, value
        elif isinstance(results, (tuple, list)):
            value.shapes = [() if each is None else tuple(each.shape) for each in results]
            for index, each in enumerate(results):
                if each is not None:
                    self._record(operator.getitem, (value, index), {}, each)
        else:
            raise Unfusable(f"reads a tensor's value, in {value.name}")

    def _record_write(
        self, target: Any, tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """The tensor now stands for a new value, and no other view of its memory for any."""
        name = target.overloadpacket.__name__
        overload = target.__name__.partition(".")[2]
        functional = getattr(getattr(aten, name[:-1], None), overload, None) if name[-1] == "_" else None
        if functional is None:
            raise Unfusable(f"writes in place, in {name}")
        if torch.Tag.inplace_view not in target.tags:
            storage = tensor.untyped_storage()
            if any(given.untyped_storage() is storage for given in self._given):
                raise Unfusable(f"changes a tensor that it did not make, in {name}")
            for key, (other, _) in list(self._values.items()):
                if (
                    other is not tensor
                    and other.untyped_storage() is storage
                    and not _are_apart(tensor, other)
                ):
                    self._values[key] = other, _OVERWRITTEN
        fresh = self.call(lambda *own: functional(*own, **kwargs).to(tensor.dtype), *args)
        self._values[id(tensor)] = tensor, fresh

    def _fake(self, value: Value) -> Tensor:
        tensor = self.empty(value.shape, value.dtype, value.device)
        self._values[id(tensor)] = tensor, value
        self._given.append(tensor)
        return tensor

    def _value(self, tensor: Tensor) -> Value:
        _, value = self._values.get(id(tensor), (None, _OVERWRITTEN))
        if value is _OVERWRITTEN:
            raise Unfusable("reads a tensor that it changed through another view")
        return value


_OVERWRITTEN = Value(Varies.NEVER)
