"""Layer norms and RMS norms, over the last axis or over channels, as each module scales and rounds them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from paddle_ops._extension import extension
from paddle_ops._foreign.probe import Recipe, Snapshot, attempt, call, is_close, suits_kernels
from paddle_ops._torch_internals import children_of, is_autocast_operator

# A probe's eps is large enough to show where the module adds it. Its scales would show a clamp.
_EPS, _SCALES = 0.3, (1.0, 100.0)
_RANKS = (2, 3, 4, 5)
_WIDTH_WITHOUT_PARAMETERS = 24
# Of a value's size. A formula in 16 bits throughout rounds several times.
_TOLERANCES = {float32: 2e-5, float16: 8e-3, bfloat16: 6e-2}
_GRADIENT_TOLERANCE = 1e-3


class _Layout(NamedTuple):
    """The axis, and the strides of the result, on which the code after the module may rely."""

    axis: int
    apply: Callable[[Callable[[Tensor, int | None], Tensor], Tensor], Tensor]


_LAYOUTS = (
    _Layout(-1, lambda norm, x: norm(x, None)),
    _Layout(-1, lambda norm, x: norm(x, -1)),
    _Layout(1, lambda norm, x: norm(x, 1)),
    _Layout(1, lambda norm, x: norm(x, 1).contiguous()),
    _Layout(1, lambda norm, x: norm(x.movedim(1, -1), None).movedim(-1, 1)),
)


class _Types(NamedTuple):
    input: torch.dtype
    weight: torch.dtype | None
    autocast: bool


class _Precision(NamedTuple):
    rounds: bool = False  # to the input's type, before the weight applies
    widens_weight: bool = False  # before it adds 1
    widens: bool = False  # the result, to float32


@dataclass(frozen=True)
class _Norm(Recipe):
    parameters: tuple[str, ...]  # the names of the weight and the bias, of the weight, or of neither
    eps: str
    centres: bool
    adds_one: bool  # to the weight
    # What is not listed was not confirmed.
    layouts: dict[int, _Layout]  # by the input's rank
    precisions: dict[_Types, _Precision]

    def run(self, module: Module, input: Tensor) -> Tensor | None:
        weight, bias, *_ = *(getattr(module, name) for name in self.parameters), None, None
        types = input.dtype, None if weight is None else weight.dtype, torch.is_autocast_enabled("cuda")
        layout, precision = self.layouts.get(input.dim()), self.precisions.get(types)  # type: ignore[call-overload]
        if layout is None or precision is None or not suits_kernels(weight, bias):
            return None
        if weight is not None and (
            weight.shape != (input.shape[layout.axis],) or weight.device != input.device
        ):
            return None
        if bias is not None and bias.dtype != types[1]:
            return None
        operands = self.scale(weight, precision), bias, getattr(module, self.eps)
        options = self.centres, precision.rounds, precision.widens
        return layout.apply(lambda x, dim: extension.foreign_norm(x, *operands, dim, *options), input)

    def scale(self, weight: Tensor | None, precision: _Precision) -> Tensor | None:
        if weight is None or not self.adds_one:
            return weight
        return (weight.float() if precision.widens_weight else weight) + 1

    def formula(self, input: Tensor, tensors: list[Tensor], layout: _Layout, precision: _Precision) -> Tensor:
        """What `run` gives, in plain torch."""
        weight, bias, *_ = *tensors, None, None
        scale = self.scale(weight, precision)

        def norm(x: Tensor, dim: int | None) -> Tensor:
            y = x.float().movedim(dim or -1, -1)
            y = y - y.mean(-1, keepdim=True) if self.centres else y
            y = y * (y.square().mean(-1, keepdim=True) + _EPS).rsqrt()
            y = y.to(x.dtype).float() if precision.rounds else y
            y = y * (1 if scale is None else scale) + (0 if bias is None else bias)
            y = y.movedim(-1, dim or -1).to(float32 if precision.widens else x.dtype)
            return y.contiguous() if dim is None else y

        return layout.apply(norm, input)


def recognise_norm(module: Module) -> Recipe | None:
    is_named = any("Norm" in kind.__name__ for kind in type(module).__mro__)
    if not is_named or children_of(module) or next(module.buffers(), None) is not None:
        return None
    return _confirm(module)


@attempt
def _confirm(module: Module) -> Recipe | None:
    parameters = dict(module.named_parameters())
    [eps] = [name for name, value in vars(module).items() if "eps" in name and isinstance(value, float)]
    [(width,)] = {tuple(each.shape) for each in parameters.values()} or {(_WIDTH_WITHOUT_PARAMETERS,)}
    if len(parameters) > 2:
        return None
    probe = _Probe(module, width, eps, {name: torch.randn(width, dtype=float32) for name in parameters})
    for centres, adds_one in itertools.product((False, True), (False, True)):
        norm = _Norm(Snapshot.of(module), tuple(parameters), eps, centres, adds_one, {}, {})
        layouts = {rank: layout for rank in _RANKS if (layout := probe.find_layout(norm, rank))}
        if layouts.keys() - {2}:  # on a matrix, a group norm can be a layer norm too
            rank = min(layouts)
            found = {
                types: probe.find_precision(norm, rank, layouts[rank], types) for types in probe.every_types()
            }
            return replace(
                norm, layouts=layouts, precisions={types: each for types, each in found.items() if each}
            )
    return None


@dataclass
class _Probe:
    module: Module
    width: int
    eps: str
    parameters: dict[str, Tensor]

    def input(self, rank: int, axis: int) -> Tensor:
        x = torch.randn(*(2, 3, 2, 2)[: rank - 1], self.width, dtype=float32) + 0.5
        return (
            (x.movedim(0, -1) * torch.tensor(_SCALES, dtype=float32))
            .movedim(-1, 0)
            .movedim(-1, axis)
            .contiguous()
        )

    def find_layout(self, norm: _Norm, rank: int) -> _Layout | None:
        return next((layout for layout in _LAYOUTS if self.has_layout(norm, rank, layout)), None)

    @attempt
    def has_layout(self, norm: _Norm, rank: int, layout: _Layout) -> bool:
        """Values, strides and gradients, from a contiguous input and from a permuted one, in both modes."""
        contiguous = self.input(rank, layout.axis)
        for x, training in [
            (contiguous, True),
            (contiguous.transpose(0, -1).contiguous().transpose(0, -1), False),
        ]:
            x, *tensors = leaves = [each.detach().requires_grad_() for each in (x, *self.parameters.values())]
            attributes = dict(zip(self.parameters, tensors, strict=True)) | {
                self.eps: _EPS,
                "training": training,
            }
            own, ours = call(self.module, attributes, x), norm.formula(x, tensors, layout, _Precision())
            if own.stride() != ours.stride() or not is_close(ours, own, _TOLERANCES[float32]):
                return False
            seed = torch.randn_like(own)
            got, want = (torch.autograd.grad(output, leaves, seed) for output in (ours, own))
            if not all(is_close(a, b, _GRADIENT_TOLERANCE) for a, b in zip(got, want, strict=True)):
                return False
        return True

    def every_types(self) -> Iterator[_Types]:
        for dtype, autocast in itertools.product(_TOLERANCES, (False, True)):
            yield from (
                _Types(dtype, weight, autocast)
                for weight in ({dtype, float32} if self.parameters else [None])
            )

    @attempt
    def find_precision(self, norm: _Norm, rank: int, layout: _Layout, types: _Types) -> _Precision | None:
        x = self.input(rank, layout.axis).to(types.input)
        tensors = {name: tensor.to(types.weight) for name, tensor in self.parameters.items()}
        with _AsUnderAutocast.if_(types.autocast):
            own = call(self.module, tensors | {self.eps: _EPS}, x)
        results = {
            precision: norm.formula(x, list(tensors.values()), layout, precision)
            for precision in itertools.starmap(
                _Precision, itertools.product((False, True), (False, True), [own.dtype != x.dtype])
            )
        }
        best = min(results, key=lambda precision: float((results[precision].float() - own).abs().sum()))
        return (
            best
            if results[best].dtype == own.dtype and is_close(results[best], own, _TOLERANCES[x.dtype])
            else None
        )


class _AsUnderAutocast(TorchFunctionMode):
    """Does on the CPU what autocast does on a GPU, where all that it casts in a norm runs in float32."""

    @classmethod
    @contextlib.contextmanager
    def if_(cls, wanted: bool) -> Iterator[None]:
        was_enabled = torch.is_autocast_enabled("cuda")
        torch.set_autocast_enabled("cuda", wanted)  # torch.autocast would refuse without a GPU
        try:
            with torch.autocast("cpu", enabled=wanted), cls():
                yield
        finally:
            torch.set_autocast_enabled("cuda", was_enabled)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        def widen(value: object) -> object:
            return value.float() if isinstance(value, Tensor) else value

        keywords = keywords or {}
        is_enabled = torch.is_autocast_enabled("cuda") and torch.is_autocast_enabled("cpu")
        if is_enabled and is_autocast_operator(function.__name__.strip("_")):
            return function(
                *map(widen, arguments), **{name: widen(value) for name, value in keywords.items()}
            )
        return function(*arguments, **keywords)
