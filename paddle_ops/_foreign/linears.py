"""`Conv1D`, which is a Linear with a `[K, N]` weight, and blocks that activate or gate a Linear."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32, float64
from torch.nn import Module

from paddle_ops import _fc, _stock
from paddle_ops._foreign.probe import (
    RECIPE,
    Recipe,
    Snapshot,
    attempt,
    call,
    is_close,
    stand_in,
    suits_kernels,
)
from paddle_ops._torch_internals import children_of, has_global_hooks, has_hooks, is_wrapped
from paddle_ops.nn._activation import LINEAR_ACTIVATIONS
from paddle_ops.nn._sequential import is_plain_linear

# The large ones would show a clamp.
_SCALES = (1.0, 1e2, 1e6)


class _Conv1D(Recipe):
    def run(self, module: Any, input: Tensor, activation: str | None = None) -> Tensor | None:
        weight, bias = module.weight, module.bias
        if input.dim() < 2 or not suits_kernels(input, weight, bias):
            return None
        return _fc.fc(input, weight, bias, activation, in_num_col_dims=input.dim() - 1)


def recognise_conv1d(module: Module) -> Recipe | None:
    return (
        _confirm_conv1d(module)
        if type(module).__name__.endswith("Conv1D") and not children_of(module)
        else None
    )


@attempt
def _confirm_conv1d(module: Any) -> Recipe | None:
    depth, width = module.weight.shape
    if {name for name, _ in module.named_parameters()} != {"weight", "bias"}:
        return None
    # Overlapping rows, since drawing a whole weight takes longer than all the rest.
    weight = torch.randn(2 * depth + width, dtype=float32).as_strided((depth, width), (2, 1))
    bias, x = torch.randn(width, dtype=float32) * depth**0.5, torch.randn(2, 3, depth, dtype=float32)
    results = (call(module, {"weight": weight, "bias": bias, "training": mode}, x) for mode in (False, True))
    return (
        _Conv1D(Snapshot.of(module))
        if all(is_close(each, x @ weight + bias, 1e-4) for each in results)
        else None
    )


def _is_conv1d(module: Module) -> bool:
    return isinstance(vars(module).get(RECIPE), _Conv1D) and not is_wrapped(module)


def _project(linear: Any, activation: str, input: Tensor) -> Tensor:
    if is_plain_linear(linear):
        return _fc.linear(input, linear.weight, linear.bias, activation)
    output = vars(linear)[RECIPE].run(linear, input, activation)
    return _stock.activate(linear(input), activation) if output is None else output


def _gate(gate: Any, up: Any, activation: str, input: Tensor) -> Tensor:
    return _fc.gated_linear(input, gate.weight, up.weight, gate.bias, up.bias, activation)


class _One:
    """What the up projection returns once the gate has taken its product."""

    def __mul__(self, other: Tensor) -> Tensor:
        return other

    __rmul__ = __mul__


def _is_bare(activation: object) -> bool:
    return not isinstance(activation, Module) or not (has_hooks(activation) or is_wrapped(activation))


def _can_fuse(linear: object, is_gated: bool) -> bool:
    if not isinstance(linear, Module) or has_hooks(linear):
        return False
    return is_plain_linear(linear) or (not is_gated and _is_conv1d(linear))


@dataclass(frozen=True)
class _Mlp(Recipe):
    """Runs the block's own `forward`, with a Linear that does the work of the others and they none."""

    linears: tuple[str, ...]  # the one that is activated, and any that it gates
    attribute: str  # that holds the activation
    found: Any  # there
    found_as: Snapshot | None  # if it is a module
    activation: str

    def __str__(self) -> str:
        return f"{' and '.join((self.attribute, *self.linears[1:]))} into {self.linears[0]}"

    def replacements(self, fused: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        ups = {name: lambda x: _One() for name in self.linears[1:]}
        return {self.linears[0]: fused, self.attribute: lambda x: x, **ups}

    def run(self, module: Module, input: Tensor) -> Tensor | None:
        activation = getattr(module, self.attribute)
        if activation is not self.found or not _is_bare(activation) or has_global_hooks():
            return None
        if self.found_as and not self.found_as.holds(type(activation), activation):
            return None
        linears, is_gated = [getattr(module, name) for name in self.linears], len(self.linears) > 1
        if not all(_can_fuse(linear, is_gated) for linear in linears):
            return None
        apply: Callable[..., Tensor] = _gate if is_gated else _project
        replacements = self.replacements(partial(apply, *linears, self.activation))
        return self.confirmed.forward(stand_in(module, type(module), replacements), input)


def recognise_mlp(module: Module, skipped: Collection[int]) -> Recipe | None:
    children = {name: child for name, child in children_of(module).items() if child is not None}
    linears = [name for name, child in children.items() if is_plain_linear(child) or _is_conv1d(child)]
    others = {name: child for name, child in children.items() if name not in linears}
    if not linears or any(map(children_of, others.values())) or isinstance(module, torch.nn.Sequential):
        return None
    allowed = [name for name in linears if id(children[name]) not in skipped]
    gates = itertools.permutations([name for name in allowed if is_plain_linear(children[name])], 2)
    choices = [*gates, *zip(allowed)]
    functions = {name: value for name, value in vars(module).items() if callable(value) and "act" in name}
    for attribute, found in (others | functions).items():
        is_module = isinstance(found, Module)
        if id(found) in skipped or not _is_bare(found) or (is_module and list(found.parameters())):
            continue
        if activation := _name_activation(found):
            found_as = Snapshot.of(found) if is_module else None
            for names in choices:
                mlp = _Mlp(Snapshot.of(module), names, attribute, found, found_as, activation)
                if any(_confirm_mlp(module, mlp, is_image) for is_image in (False, True)):
                    return mlp
    return None


@attempt
def _name_activation(function: Any) -> str | None:
    x = torch.cat([torch.linspace(-8, 8, 65, dtype=float64) * scale for scale in _SCALES])
    results = (
        [call(function, {"training": mode}, x) for mode in (False, True)]
        if isinstance(function, Module)
        else [function(x.clone())]
    )
    matches = (
        name
        for name in LINEAR_ACTIVATIONS
        if all(torch.allclose(each, _stock.activate(x, name), 1e-7, 1e-8) for each in results)
    )
    return next((name for name in matches if name != "identity"), None)


class _Dummy:
    """In place of a child: a cheap function that commutes with no other, and has a Linear's sizes."""

    def __init__(self, child: Any) -> None:
        self._child = child
        self._offset = torch.rand((), dtype=float32)
        shape = _matrix_shape(child)
        self._factors = shape and (
            torch.randn(shape[0], 3, dtype=float32),
            torch.randn(3, shape[1], dtype=float32),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._child, name)

    def __call__(self, input: Tensor) -> Tensor:
        x = input.float()
        return x @ self._factors[0] @ self._factors[1] if self._factors else x + x.abs().sqrt() - self._offset


def _matrix_shape(module: Any) -> tuple[int, int] | None:
    if isinstance(module, torch.nn.Linear):
        return module.in_features, module.out_features
    return module.weight.shape if _is_conv1d(module) else None


@attempt
def _confirm_mlp(module: Module, mlp: _Mlp, is_image: bool) -> bool:
    own = dict(itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
    shapes = [_matrix_shape(children_of(module)[name]) for name in mlp.linears]
    if any(tensor.dim() > 1 for tensor in own.values()) or shapes[0] != shapes[-1] or shapes[0] is None:
        return False
    dummies: dict[str, Any] = {
        name: _Dummy(child) for name, child in children_of(module).items() if child is not None
    }
    dummies |= {name: torch.randn(tensor.shape, dtype=float32) for name, tensor in own.items()}
    dummies[mlp.attribute] = partial(_stock.activate, activation=mlp.activation)

    def fused(input: Tensor) -> Tensor:
        gate, *ups = (dummies[name](input) for name in mlp.linears)
        return _stock.activate(gate, mlp.activation) * (ups[0] if ups else 1)

    x = torch.stack([torch.randn(2, shapes[0][0], dtype=float32) * scale for scale in _SCALES])
    x = x.mT[..., None].contiguous() if is_image else x
    for mode in ({"training": False}, {"training": True}):
        want = call(module, dummies | mode, x)
        got = call(module, dummies | mode | mlp.replacements(fused), x)
        # A block that never calls these children would pass the first test too.
        spoilt = call(module, dummies | mode | mlp.replacements(lambda x: fused(x) + 1), x)
        if not torch.allclose(got, want, 1e-5, 0) or torch.equal(spoilt, want):
            return False
    return True
